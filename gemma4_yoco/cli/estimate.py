"""The numbers behind `plan`, from the arithmetic that sizes the engine's pools."""

from dataclasses import dataclass

from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.checkpoint.loader import resolve_dtype
from gemma4_yoco.cli.options import MemoryOptions
from gemma4_yoco.engine import memory
from gemma4_yoco.errors import SettingError
from gemma4_yoco.models import partition
from gemma4_yoco.models.registry import weight_bytes
from gemma4_yoco.runtime import device
from kv_layout import Geometry, StateGroup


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
    groups: dict[str, GroupCost]
    kv_bytes_per_token: int
    state_bytes: int  # of one sequence's recurrent layers, at any length
    max_model_len: int
    max_batch_tokens: int
    sequence_bytes: int  # at full length, decoding
    prefill_bytes: int  # more, since sliding layers keep a whole chunk beside their window
    kv_cache_bytes: int
    sequences: int  # at full length, one of them in prefill


def estimate(options: MemoryOptions, gpu_bytes: int | None) -> Estimate:
    """For a GPU with `gpu_bytes` free or, without them, for the present device."""
    if gpu_bytes is not None and options.kv_cache_bytes is not None:
        raise SettingError("give only one of --memory and --kv-cache-bytes")
    checkpoint = open_checkpoint(options.model, quantization=options.quantization)
    config, on_gpu = checkpoint.config, gpu_bytes is not None
    dtype = resolve_dtype(
        "bfloat16" if on_gpu and options.dtype == "auto" else options.dtype, checkpoint
    )
    partition.check_divides(config, devices := options.tensor_parallel)
    geometry = Geometry(
        config.device_groups(devices),
        page_size=options.page_size,
        dtype=dtype,
        kv_dtype=options.kv_dtype,
    )
    step = options.max_batch_tokens or (
        device.GPU_BATCH_TOKENS if on_gpu else device.default_batch_tokens()
    )
    length = options.max_model_len or config.max_positions
    if length > config.max_positions:
        raise SettingError(
            f"max_model_len is {length}, but the model has {config.max_positions} positions"
        )

    weights = weight_bytes(config, dtype, devices)
    budget = options.kv_cache_bytes
    if budget is None:
        budget = _cache_bytes(weights, gpu_bytes)
    decoding, prefill = (memory.bytes_needed(geometry, length, 1, n) for n in (1, step))
    return Estimate(
        model=options.model,
        dtype=dtype.name,
        quantization=config.quantization,
        tensor_parallel=devices,
        weight_bytes=weights,
        groups={
            g.name: GroupCost(g.layers, g.window, geometry.token_bytes(g))
            for g in geometry.kv_groups
        },
        kv_bytes_per_token=sum(map(geometry.token_bytes, geometry.groups)),
        state_bytes=sum(
            geometry.page_bytes(g) for g in geometry.groups if isinstance(g, StateGroup)
        ),
        max_model_len=length,
        max_batch_tokens=step,
        sequence_bytes=decoding,
        prefill_bytes=prefill,
        kv_cache_bytes=budget,
        sequences=max(1 + (budget - prefill) // decoding, 0),
    )


def _cache_bytes(weights: int, gpu_bytes: int | None) -> int:
    if gpu_bytes is None:
        return memory.default_cache_bytes(weights) if weights < device.free_device_bytes() else 0
    return memory.gpu_cache_bytes(gpu_bytes - weights)
