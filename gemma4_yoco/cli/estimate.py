"""The numbers behind `plan`, from the config that an engine would have."""

from dataclasses import dataclass, replace
from typing import Any

from jax.typing import DTypeLike

from gemma4_yoco.cli.options import MemoryOptions
from gemma4_yoco.engine import memory
from gemma4_yoco.engine.config import EngineArgs, EngineConfig, Role, resolve
from gemma4_yoco.errors import SettingError
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.partition import check_divides
from gemma4_yoco.models.registry import format_names, weight_bytes
from gemma4_yoco.runtime import device
from gemma4_yoco.runtime.device import Device
from kv_layout import StateGroup

_MOST_DEVICES = 8  # to advise: the commands run on one host


@dataclass(frozen=True)
class GroupCost:
    layers: int
    window: int | None
    bytes_per_token: int


@dataclass(frozen=True)
class Estimate:
    model: str
    dtype: str
    quantization: str | None
    tensor_parallel: int  # every size is for one of so many devices
    weight_bytes: int
    tower_bytes: int  # of the vision and audio towers, which load on first use
    groups: dict[str, GroupCost]
    kv_bytes_per_token: int
    state_bytes: int  # of one sequence's recurrent layers, at any length
    max_model_len: int
    max_batch_tokens: int
    sequence_bytes: int  # at full length, decoding
    prefill_bytes: int  # more, since sliding layers keep a whole chunk beside their window
    kv_cache_bytes: int
    sequences: int  # at full length, one of them in prefill
    longest_sequence: int  # that fits alone, which is the engine's default max_model_len
    advice: list[str]  # what to change, if no sequence fits
    role: Role | None
    transfer_bytes: int | None  # of a full-length prompt's pages, from all of a worker's devices


def estimate(options: MemoryOptions, gpu_bytes: int | None, role: Role | None = None) -> Estimate:
    """For a GPU that has `gpu_bytes` of memory or, without them, for the present device."""
    if gpu_bytes is not None and options.kv_cache_bytes is not None:
        raise SettingError("give only one of --memory and --kv-cache-bytes")
    args = EngineArgs(**options.arguments())
    if gpu_bytes is None:
        device.start(args.gpu_memory_utilization or device.GPU_MEMORY_UTILIZATION)
        card = Device.present(None, args.gpu_memory_utilization)
    else:
        card = Device.gpu(gpu_bytes, args.gpu_memory_utilization)
    config = resolve(args, device=card, role=role)

    model, geometry = config.model, config.geometry
    kept, whole = config.kept_geometry, replace(geometry, groups=model.cache_groups)
    budget, step = config.kv_cache_bytes, config.max_batch_tokens
    length = args.max_model_len or model.max_positions
    decoding, prefill = (memory.bytes_needed(kept, length, 1, n) for n in (1, step))
    longest = memory.longest_sequence(kept, budget, model.max_positions, step)
    states = (group for group in geometry.groups if isinstance(group, StateGroup))
    return Estimate(
        model=options.model,
        dtype=config.dtype.name,
        quantization=format_names(model),
        tensor_parallel=options.tensor_parallel,
        weight_bytes=config.weight_bytes,
        tower_bytes=config.tower_bytes,
        groups={
            g.name: GroupCost(g.layers, g.window, geometry.token_bytes(g))
            for g in geometry.kv_groups
        },
        kv_bytes_per_token=sum(map(geometry.token_bytes, geometry.groups)),
        state_bytes=sum(map(geometry.page_bytes, states)),
        max_model_len=length,
        max_batch_tokens=step,
        sequence_bytes=decoding,
        prefill_bytes=prefill,
        kv_cache_bytes=budget,
        sequences=max(1 + (budget - prefill) // decoding, 0),
        longest_sequence=longest,
        advice=[] if prefill <= budget else _advice(config, longest),
        role=role,
        transfer_bytes=memory.bytes_needed(whole, length, 1, 1) if role else None,
    )


def _advice(config: EngineConfig, longest: int) -> list[str]:
    """The changes that would each let a longer sequence fit, or ask for a shorter one."""
    args, model, card = config.args, config.model, config.device
    count: Any = args.tensor_parallel
    has_pools = config.kv_cache_bytes > 0
    has_windows = any(group.window for group in config.geometry.groups)
    is_automatic = args.kv_cache_bytes is None

    def grows_pools(
        model: ModelConfig = model,
        dtype: DTypeLike = config.dtype,
        count: int = count,
        towers: int = config.tower_bytes,
        card: Device = card,
    ) -> bool:
        others = towers + (memory.STAGING_BYTES if config.role else 0)
        left = memory.default_cache_bytes(card, weight_bytes(model, dtype, count) + others)
        return is_automatic and left > config.kv_cache_bytes

    share = args.gpu_memory_utilization or device.GPU_MEMORY_UTILIZATION
    whole_card = card if card.is_cpu else replace(card, free_bytes=int(card.free_bytes / share))
    splits = (n for n in range(count + 1, _MOST_DEVICES + 1) if _divides(model, n))
    split = next((n for n in splits if has_pools or grows_pools(count=n)), None)
    options = {
        f"--max-model-len {longest}": longest > 1,
        "a lower --max-batch-tokens": has_pools and has_windows,
        "--kv-dtype fp8": has_pools and not args.kv_dtype,
        "a higher --kv-cache-bytes": has_pools and (card.is_cpu or not is_automatic),
        "a higher --gpu-memory-utilization": grows_pools(card=whole_card),
        "--dtype bfloat16": config.dtype.name == "float32"
        and (has_pools or grows_pools(dtype="bfloat16")),
        "--quantization fp8": not model.quantized
        and grows_pools(replace(model, quantization="fp8")),
        "--quantization int4": not model.stored_formats
        and grows_pools(replace(model, quantization="int4")),
        "--embedding-quantization int8": model.quantized
        and grows_pools(replace(model, embedding_quantization="int8")),
        "--language-model-only": grows_pools(towers=0),
        f"--tensor-parallel {split}": split is not None,
    }
    return [option for option, helps in options.items() if helps] or ["more memory"]


def _divides(model: ModelConfig, devices: int) -> bool:
    try:
        check_divides(model, devices)
    except SettingError:
        return False
    return True
