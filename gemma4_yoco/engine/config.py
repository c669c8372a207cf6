"""An engine's settings: as a caller gives them, and resolved against a checkpoint and a device."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, Literal

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from gemma4_yoco.checkpoint import Checkpoint, open_checkpoint
from gemma4_yoco.checkpoint.loader import checkpoint_of, resolve_dtype
from gemma4_yoco.checkpoint.towers import Towers, open_towers
from gemma4_yoco.engine import memory
from gemma4_yoco.engine.adapters import Adapters, plan_adapters
from gemma4_yoco.errors import SettingError
from gemma4_yoco.media.settings import MediaSettings
from gemma4_yoco.models import partition
from gemma4_yoco.models.assistant import LOOK_BACK, widened
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.kv_cache import backend_for, geometry_for
from gemma4_yoco.models.model import Model
from gemma4_yoco.models.registry import weight_bytes
from gemma4_yoco.models.towers.tower import tower_bytes
from gemma4_yoco.runtime import device as devices
from gemma4_yoco.runtime import sharding
from gemma4_yoco.runtime.device import Device
from gemma4_yoco.sampling.validation import integer
from gemma4_yoco.speculative.drafter import Drafting, plan_drafts
from kv_layout import Geometry, Group
from pallas_kernels import Backend

type Role = Literal["prefill", "decode"]


@dataclass(frozen=True)
class EngineArgs:
    """The arguments of `LLM`. None leaves the choice to the device or the checkpoint."""

    model: str | os.PathLike[str]
    dtype: DTypeLike = "auto"
    kv_layout: str = "page-major"
    page_size: int = 16
    fast_prefill: bool = True
    attention: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_batch_tokens: int | None = None
    kv_cache_bytes: int | None = None
    prefix_cache: bool = True
    host_cache_bytes: int = 0
    draft: str | os.PathLike[str] | None = None
    num_draft_tokens: int = 4
    kv_dtype: str | None = None
    quantization: str | None = None
    tensor_parallel: int | Mesh = 1
    progress: bool = False
    gpu_memory_utilization: float | None = None
    revision: str | None = None
    chat_template: str | None = None
    default_chat_template_kwargs: Mapping[str, Any] | None = None
    override_generation_config: Mapping[str, Any] | None = None
    lora_modules: Mapping[str, str | os.PathLike[str]] | None = None
    embedding_quantization: str | None = None
    language_model_only: bool = False
    limit_mm_per_prompt: Mapping[str, int] | None = None
    mm_processor_kwargs: Mapping[str, int] | None = None
    allowed_media_domains: Sequence[str] | None = None
    allowed_local_media_path: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        for name in ("fast_prefill", "prefix_cache", "language_model_only"):
            if not isinstance(flag := getattr(self, name), bool | np.bool_):
                raise SettingError(f"{name} must be True or False, not {flag!r}")
        for name in ("max_model_len", "max_num_seqs", "max_batch_tokens", "kv_cache_bytes"):
            if (size := getattr(self, name)) is not None:
                object.__setattr__(self, name, integer(name, size))
        if integer("host_cache_bytes", self.host_cache_bytes, least=0) and not self.prefix_cache:
            raise SettingError("host_cache_bytes needs the prefix cache, whose pages it keeps")
        integer("num_draft_tokens", self.num_draft_tokens)
        share: Any = self.gpu_memory_utilization
        if share is not None and not (isinstance(share, Real) and 0 < float(share) <= 1):
            raise SettingError(f"gpu_memory_utilization must be above 0 and up to 1, not {share!r}")


@dataclass(frozen=True)
class EngineConfig:
    """Every setting with its value. Resolving reads no weight, so a refusal comes at once.

    `limits` and `backend` can refuse too. They wait until asked, so that a plan can be made for a
    model that does not fit, or for a GPU that is not there.
    """

    args: EngineArgs
    checkpoint: Checkpoint
    device: Device
    mesh: Mesh | None
    geometry: Geometry  # of one device's pools
    drafting: Drafting
    adapters: Adapters
    weight_bytes: int  # that are still to be loaded, on each device
    kv_cache_bytes: int
    max_num_seqs: int  # `limits` has fewer of these two if memory is short
    max_batch_tokens: int
    model: ModelConfig  # the part of the checkpoint's that is loaded
    role: Role | None  # of a worker that shares each request with another
    towers: Towers
    media: MediaSettings
    tower_bytes: int  # that the default KV cache leaves for them, on each device

    @property
    def dtype(self) -> np.dtype:
        return self.geometry.dtype

    @property
    def kept_geometry(self) -> Geometry:
        """The geometry to lend pages by. A prefill worker's peer may have an assistant."""
        if self.role != "prefill":
            return self.drafting.kept(self.geometry)
        groups = self.geometry.groups
        wide = (widened(g, LOOK_BACK) if isinstance(g, Group) else g for g in groups)
        return replace(self.geometry, groups=tuple(wide))

    @cached_property
    def backend(self) -> Backend:
        return backend_for(self.args.attention, self.geometry)

    @cached_property
    def limits(self) -> memory.Limits:
        args, model, count = self.args, self.checkpoint.config, sharding.size_of(self.mesh)
        self.device.check_fits(self.weight_bytes)
        limits = memory.fit(
            self.kept_geometry,
            self.kv_cache_bytes,
            model.max_positions,
            max_model_len=args.max_model_len,
            max_num_seqs=self.max_num_seqs,
            max_batch_tokens=self.max_batch_tokens,
            prefix_cache=bool(args.prefix_cache),
            host_cache_bytes=int(args.host_cache_bytes),
            draft_tokens=self.drafting.tokens,
            decode_steps=memory.default_decode_steps(model, self.geometry, self.device, count),
        )
        self.device.check_fits(self.weight_bytes, memory.pool_bytes(self.geometry, limits.pages))
        memory.check_host_tier(self.geometry, limits.host_cache_bytes, count)
        if media := self.towers.config:
            limits = replace(limits, media=True, two_way=media.two_way)
        return replace(limits, loras=tuple(self.adapters.by_name))

    def check(self) -> None:
        """Refuses all that can be refused without reading a weight."""
        _ = self.limits, self.backend
        self.drafting.check_weights()


def resolve(
    args: EngineArgs,
    *,
    sharing: Model | None = None,
    device: Device | None = None,
    role: Role | None = None,
) -> EngineConfig:
    """Starts JAX if need be, and settles every default.

    `sharing` is a loaded model, whose weights the engine will use. `device` stands in for
    each of the real ones, to plan for.
    """
    _check_role(args, role)
    if device is None:
        devices.start(args.gpu_memory_utilization or devices.GPU_MEMORY_UTILIZATION)
    if sharing:
        _check_shareable(args, sharing)
        checkpoint, mesh = checkpoint_of(sharing), sharing.mesh
    else:
        checkpoint = open_checkpoint(
            args.model,
            quantization=args.quantization,
            embedding_quantization=args.embedding_quantization,
            progress=args.progress,
            revision=args.revision,
        )
        mesh = None if device else partition.mesh_for(checkpoint.config, args.tensor_parallel)
    model = replace(checkpoint.config, self_decoder_only=role == "prefill")
    count: Any = args.tensor_parallel if device else sharding.size_of(mesh)
    partition.check_divides(model, count)
    if (length := args.max_model_len or 0) > (positions := model.max_positions):
        raise SettingError(f"max_model_len is {length}, but the model has {positions} positions")

    device = device or Device.present(mesh, args.gpu_memory_utilization)
    dtype = sharing.dtype if sharing else resolve_dtype(args.dtype, checkpoint, device)
    drafting = plan_drafts(model, args.draft, args.num_draft_tokens, count, args.progress)
    weights = 0 if sharing else weight_bytes(model, dtype, count)
    adapters = plan_adapters(args.lora_modules, checkpoint, count, model)
    weights += drafting.weight_bytes(dtype, count) + adapters.weight_bytes(dtype)
    staging = memory.STAGING_BYTES if role else 0
    towers, media = _plan_media(args, checkpoint)
    for_towers = sum(tower_bytes(tower, dtype) for tower in media.towers_in_use(towers.config))
    reserved = weights + staging + for_towers
    geometry = geometry_for(model, dtype, count, args.kv_layout, args.page_size, args.kv_dtype)
    cache_bytes = args.kv_cache_bytes or memory.default_cache_bytes(device, reserved)
    step, seqs, _ = device.defaults(reserved)
    step = memory.default_batch_tokens(drafting.kept(geometry), cache_bytes, length, step)
    return EngineConfig(
        args,
        checkpoint,
        device,
        mesh,
        geometry,
        drafting,
        adapters,
        weights,
        cache_bytes,
        args.max_num_seqs or seqs,
        args.max_batch_tokens or step,
        model,
        role,
        towers,
        media,
        for_towers,
    )


def _plan_media(args: EngineArgs, checkpoint: Checkpoint) -> tuple[Towers, MediaSettings]:
    sources = args.allowed_media_domains, args.allowed_local_media_path
    media = MediaSettings.of(args.limit_mm_per_prompt, args.mm_processor_kwargs, *sources)
    if args.language_model_only:
        return Towers(checkpoint, None, "language_model_only makes this engine text-only"), media
    return open_towers(checkpoint), media


def _check_role(args: EngineArgs, role: Role | None) -> None:
    if role and not args.prefix_cache:
        raise SettingError(f"a {role} worker needs the prefix cache, whose keys name the pages")
    if role == "prefill" and (args.draft is not None or not args.fast_prefill):
        raise SettingError(
            "a prefill worker has no cross-decoder; give draft and no-fast-prefill to the decode "
            "worker alone"
        )


def _check_shareable(args: EngineArgs, loaded: Model) -> None:
    checkpoint, model, mesh = checkpoint_of(loaded), loaded.config, loaded.mesh
    dtype = resolve_dtype(args.dtype, checkpoint, Device(devices.is_cpu(), 0))
    if args.dtype != "auto" and dtype != loaded.dtype:
        raise SettingError(f"the loaded weights are {loaded.dtype}, not {args.dtype}")
    if args.quantization not in (None, model.quantization):
        raise SettingError(
            f"the loaded weights were not quantised to {args.quantization} as they loaded, and "
            "keep their format; leave quantization out"
        )
    if args.embedding_quantization not in (None, model.embedding_quantization):
        raise SettingError(f"the loaded tables are not quantised to {args.embedding_quantization}")
    if args.tensor_parallel != 1 and partition.mesh_for(model, args.tensor_parallel) != mesh:
        raise SettingError("the loaded weights are on other devices")
    if args.revision not in (None, checkpoint.revision):
        raise SettingError(f"the loaded weights are not of revision {args.revision}")
