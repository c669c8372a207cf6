"""Which devices a model can be split over, and how its weights get there."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from gemma4_yoco.errors import SettingError
from gemma4_yoco.models.config import DeltaConfig, ModelConfig
from gemma4_yoco.models.model import Model
from gemma4_yoco.models.registry import packed_specs, weight_specs
from gemma4_yoco.models.weight_spec import WeightSpec
from gemma4_yoco.runtime.compilation import prepare_for_several_processes
from gemma4_yoco.runtime.sharding import AXIS, along


def mesh_for(config: ModelConfig, tensor_parallel: int | Mesh) -> Mesh | None:
    """A one-axis mesh of that many devices, or of a given mesh's. None for one device."""
    if isinstance(tensor_parallel, Mesh):
        check_divides(config, tensor_parallel.size)
        devices = list(tensor_parallel.devices.flat)
    else:
        check_divides(config, tensor_parallel)
        if tensor_parallel == 1:
            return None
        local = tensor_parallel <= jax.local_device_count()
        devices = (jax.local_devices() if local else jax.devices())[:tensor_parallel]
        if len(devices) < tensor_parallel:
            raise SettingError(
                f"tensor_parallel is {tensor_parallel}, but JAX sees {len(devices)} "
                f"{devices[0].platform} device(s); for those of other hosts, call "
                "jax.distributed.initialize() first"
            )
    processes = {device.process_index for device in devices}
    if processes != {jax.process_index()} and len(processes) < jax.process_count():
        raise SettingError("tensor_parallel must take devices of this process alone, or of all")
    if len(processes) > 1:
        prepare_for_several_processes()
    return Mesh(np.array(devices), (AXIS,))


def check_divides(config: ModelConfig, devices: int) -> None:
    if isinstance(devices, bool) or not isinstance(devices, int | np.integer) or devices < 1:
        raise SettingError(f"tensor_parallel must be a positive integer, not {devices!r}")
    if misfit := next(_misfits(config, devices), None):
        fits = [str(n) for n in range(1, 129) if not any(_misfits(config, n))]
        raise SettingError(
            f"tensor_parallel={devices} does not divide the {misfit}; use {' or '.join(fits)}"
        )


def _misfits(config: ModelConfig, devices: int) -> Iterator[str]:
    counts = []
    for layer in dict.fromkeys(config.layers):
        kind = layer.attention
        if isinstance(kind, DeltaConfig):
            counts.append((kind.key_heads, "recurrent key heads"))
        else:
            counts.append((kind.heads, "query heads"))
            counts += [(kind.kv_heads, "KV heads")] if devices % kind.kv_heads else []
        counts.append((layer.mlp_size, "channels of an MLP"))
    counts += [(config.experts.count, "experts")] if config.experts else []
    counts.append((config.vocab_size, "tokens of the vocabulary"))
    for spec in packed_specs(config):
        if spec.format and spec.shard_spec and spec.shard_spec.axis:
            size = spec.format.alignment
            counts.append((spec.shape[1] // size, f"groups of {size} in {spec.parts[0].name}"))
    return (f"{count} {what}" for count, what in counts if count % devices)


def place(mesh: Mesh | None, weight: WeightSpec, fill: Callable[[WeightSpec], Any]) -> Any:
    """A weight as its array or, if packed, arrays. `fill` reads one shard for each local device."""
    if mesh is None:
        return fill(weight)
    shards = []
    for rank, device in enumerate(mesh.devices.flat):
        if device.process_index == jax.process_index():
            with jax.default_device(device):
                shards.append(jax.device_put(fill(weight.shard(rank, mesh.size)), device))

    def join(spec: WeightSpec, *arrays: Array) -> Array:
        whole = placed(mesh, spec, arrays[0].dtype)
        return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, list(arrays))

    return jax.tree.map(join, weight.arrays(), *shards)


def as_loaded(model: Model, device: Any = None) -> Model:
    """Weights that a caller may have cast or sharded, as `load` would have left them.

    They go to the model's mesh, or to `device`, or to the first device that they are on. Those in
    place are not copied.
    """
    weights, dtype = [], model.dtype
    for spec, weight in zip(weight_specs(model.config), model.weights, strict=True):
        wanted = placed(model.mesh, spec, dtype) if model.mesh else spec.struct(dtype)
        name = spec.parts[0].name
        if not isinstance(weight, np.ndarray | jax.Array) or weight.shape != wanted.shape:
            raise SettingError(f"the model's {name} is not an array of the shape that it loaded in")
        if isinstance(weight, jax.Array) and weight.is_deleted():
            raise SettingError(f"the model's {name} has been donated or deleted")
        if weight.dtype != wanted.dtype:
            weight = weight.astype(wanted.dtype)
        device = device or _first_device(weight)
        weights.append(jax.device_put(weight, wanted.sharding or device))
    return replace(model, weights=tuple(weights))


def _first_device(array: np.ndarray | Array) -> Any:
    own = array.sharding.addressable_devices if isinstance(array, jax.Array) else ()
    return min(own or jax.local_devices(), key=lambda device: device.id)


def placed(mesh: Mesh, spec: WeightSpec, dtype: np.dtype) -> jax.ShapeDtypeStruct:
    """The global shape and sharding of an array that `place` has put on the mesh."""
    shard = spec.shard(0, mesh.size).struct(dtype)
    axes = P() if spec.shard_spec is None else along(spec.device_axis(spec.shard_spec.axis))
    shape = [n * mesh.size if AXIS in axes[i : i + 1] else n for i, n in enumerate(shard.shape)]
    return jax.ShapeDtypeStruct(shape, shard.dtype, sharding=NamedSharding(mesh, axes))
