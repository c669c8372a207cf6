"""A model's weights under transformers' names.

The model joins some tensors for its matmuls, and cuts others in two. Its `WeightSpec`s say how, and
these functions follow them in both directions. They can be traced and differentiated.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from gemma4_yoco.errors import SettingError
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.model import Model, check_loaded
from gemma4_yoco.models.registry import weight_specs
from gemma4_yoco.models.weight_spec import Part, WeightSpec

_FLOATS = ("bfloat16", "float32")


class _Piece(NamedTuple):
    """Where a part of a tensor is: in which of the model's arrays, and in which of its rows."""

    part: Part
    array: int
    rows: slice


def state_dict(model: Model) -> dict[str, Array]:
    """The tensors by their names within the text model, such as "layers.0.mlp.up_proj.weight"."""
    _check_unsharded(model)
    return {name: tensor_of(model, name) for name in tensor_names(model.config)}


def with_weights(model: Model, tensors: Mapping[str, ArrayLike]) -> Model:
    """A model with these tensors in place of its own, named as in `state_dict`."""
    _check_unsharded(model)
    if not isinstance(tensors, Mapping):
        raise SettingError(f"give a mapping of names to arrays, not {type(tensors).__name__}")
    given = {name: _checked(model, name, tensor) for name, tensor in tensors.items()}
    weights, specs = list(model.weights), weight_specs(model.config)
    for index in {piece.array for name in given for piece in _pieces(model.config)[name]}:
        spec, old = specs[index], weights[index]
        runs = [
            spec.finish(given[part.name][part.index])
            if part.name in given
            else _run(spec, old, rows)
            for part, rows in _rows_of(spec)
        ]
        weights[index] = jnp.concatenate(runs, axis=spec.device_axis(0))
    return replace(model, weights=tuple(weights))


def tensor_names(config: ModelConfig) -> list[str]:
    return sorted(_pieces(config))


def tensor_of(model: Model, name: str) -> Array:
    """One tensor, as a checkpoint holds it."""
    pieces, specs = _pieces(model.config)[name], weight_specs(model.config)
    undone = replace(spec := specs[pieces[0].array], offset=-spec.offset)
    runs = [undone.finish(_run(spec, model.weights[piece.array], piece.rows)) for piece in pieces]
    part = pieces[0].part
    return jnp.concatenate(runs, axis=0 if part.shape[1:] == part.tensor_shape[1:] else 1)


@cache
def _pieces(config: ModelConfig) -> dict[str, list[_Piece]]:
    """Each tensor's pieces, in its own order."""
    found = defaultdict(list)
    for index, spec in enumerate(weight_specs(config)):
        for part, rows in _rows_of(spec):
            found[part.name].append(_Piece(part, index, rows))
    return {
        name: sorted(pieces, key=lambda piece: [side.start for side in piece.part.box])
        for name, pieces in found.items()
    }


def _rows_of(spec: WeightSpec) -> Iterator[tuple[Part, slice]]:
    start = 0
    for part in spec.parts:
        yield part, slice(start, start := start + part.shape[0])


def _run(spec: WeightSpec, array: Array, rows: slice) -> Array:
    return array[:, rows] if spec.device_axis(0) else array[rows]


def _checked(model: Model, name: str, tensor: Any) -> Array:
    if name not in (pieces := _pieces(model.config)):
        raise SettingError(f"the model has no tensor {name!r}; state_dict lists those that it has")
    part, index, _ = pieces[name][0]
    if (shape := getattr(tensor, "shape", None)) != part.tensor_shape:
        found = type(tensor).__name__ if shape is None else list(shape)
        raise SettingError(
            f"{name} must be an array of shape {list(part.tensor_shape)}, not {found}"
        )
    tensor, dtype = jnp.asarray(tensor), model.weights[index].dtype
    if tensor.dtype != dtype and dtype.name not in _FLOATS:
        raise SettingError(f"{name} is held as {dtype}, so it cannot be given as {tensor.dtype}")
    return tensor.astype(dtype)


def _check_unsharded(model: Model) -> None:
    check_loaded(model)
    if model.mesh is not None:
        raise SettingError("weights have names only in a model loaded without tensor_parallel")
