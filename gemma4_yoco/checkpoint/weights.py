"""A checkpoint's weights, checked and ready to be read."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from gemma4_yoco.checkpoint.stream import Read, read_array, read_quantized, read_repacked
from gemma4_yoco.models.config import ModelConfig, StoredFormats
from gemma4_yoco.models.registry import unpacked_model
from gemma4_yoco.models.weight_spec import Part, WeightSpec


class Source(Protocol):
    """Published files, whose tensors have been matched to a model's."""

    @property
    def formats(self) -> StoredFormats:
        """For each quantised tensor, the format that holds it on the device."""

    @property
    def dtypes(self) -> Mapping[str, str]:
        """Of the other tensors."""

    def read_part(self, part: Part) -> np.ndarray:
        """A box of one of those."""

    def read_levels(self, parts: list[Part]) -> Partial:
        """Whole rows of a quantised tensor as stored, with the function that gives their levels."""


@dataclass(frozen=True)
class Weights:
    config: ModelConfig
    read: Read  # of plain tensors
    dtypes: Mapping[str, str]  # of those, by name
    packed: Collection[str] = ()  # the tensors that are stored quantised
    read_packed: Callable[[WeightSpec, np.dtype], Any] | None = None

    @classmethod
    def of(cls, config: ModelConfig, source: Source) -> Self:
        config = replace(config, stored_formats=source.formats)
        packed = {name for name, _ in config.stored_formats}

        def read_rows(parts: list[Part]) -> Any:
            if parts[0].name in packed:
                return source.read_levels(parts)
            return np.concatenate(list(map(source.read_part, parts)))

        read = partial(read_array, source.read_part)
        return cls(config, read, source.dtypes, packed, partial(read_repacked, read_rows))

    def fill(self, spec: WeightSpec, dtype: np.dtype) -> Any:
        """Reads a weight onto the default device, packed if it has a format."""
        if self.read_packed and any(part.name in self.packed for part in spec.parts):
            return self.read_packed(spec, dtype)
        return read_quantized(self.read, spec) if spec.format else self.read(spec, dtype)

    @cached_property
    def tensors(self) -> dict[str, WeightSpec]:
        """Every tensor that the model is made of, whole."""
        leaves = jax.tree.leaves(unpacked_model(self.config))
        return {name: tensor for leaf in leaves for name, tensor in leaf.tensors().items()}

    @cached_property
    def arrays(self) -> dict[str, tuple[WeightSpec, WeightSpec, int]]:
        """Every array to store, with its tensor and its place among that tensor's arrays."""
        return {
            array.parts[0].name: (array, tensor, index)
            for tensor in self.tensors.values()
            for index, array in enumerate(jax.tree.leaves(tensor.arrays()))
        }

    def dtype(self, name: str) -> np.dtype:
        """The dtype to store an array in: its format's, the source's, or one to dequantise to."""
        array, tensor, _ = self.arrays[name]
        return jnp.dtype(array.dtype if tensor.format else self.dtypes.get(name, "float32"))

    def rows(self, name: str, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop` of an array, as a checkpoint holds them."""
        (array, tensor, index), dtype = self.arrays[name], self.dtype(name)
        rows = jax.tree.leaves(self.fill(tensor.slice(start, stop), dtype))[index]
        return array.finish(np.asarray(rows, dtype))  # undoes a transposition
