"""A checkpoint's weights, checked and ready to be read."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gemma4_yoco.checkpoint.stream import Read, read_quantized
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.registry import abstract_model
from gemma4_yoco.models.weight_spec import SCALES_SUFFIX, WeightSpec
from pallas_kernels.quantized import FP8


@dataclass(frozen=True)
class Weights:
    config: ModelConfig
    read: Read
    dtypes: Mapping[str, str]  # of the source's tensors, by name
    quantizes: bool  # the config wants FP8, and the source is unquantised

    def fill(self, weight: Any, dtype: np.dtype) -> Any:
        """Reads a `WeightSpec`, or a packed pair of them, onto the default device."""
        if isinstance(weight, FP8) and self.quantizes:
            return read_quantized(self.read, *jax.tree.leaves(weight.values))
        return jax.tree.map(lambda leaf: self.read(leaf, dtype), weight)

    @cached_property
    def tensors(self) -> dict[str, WeightSpec]:
        """Every tensor that the model is made of, whole."""
        leaves = jax.tree.leaves(abstract_model(self.config))
        return {name: tensor for leaf in leaves for name, tensor in leaf.tensors().items()}

    def dtype(self, name: str) -> np.dtype:
        """The dtype to store a tensor in: the source's, unless it is quantised here."""
        own = self.tensors[name].dtype
        return jnp.dtype(own if own == "float8_e4m3fn" else self.dtypes.get(name, own))

    def rows(self, name: str, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop` of a tensor, as a checkpoint holds them."""
        block = self.tensors[name].slice(start, stop)
        if name not in self.dtypes:
            values = self.tensors[name.removesuffix(SCALES_SUFFIX)].slice(start, stop)
            return np.asarray(read_quantized(self.read, values).scales)
        if self.quantizes and block.dtype == "float8_e4m3fn":
            array = read_quantized(self.read, block).values
        else:
            array = self.read(block, self.dtype(name))
        return block.finish(np.asarray(array, self.dtype(name)))  # undoes a transposition
