"""Small host arrays as one. A copy to the device costs the host about 0.1 ms, whatever its size."""

import math
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedInputs[Contents]:
    words: Int[Array, " words"]
    structure: Any = field(metadata={"static": True})
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...] = field(metadata={"static": True})

    @staticmethod
    def of[Tree](tree: Tree) -> "PackedInputs[Tree]":
        """Packs a pytree of 32-bit NumPy arrays, on the host."""
        arrays, structure = jax.tree.flatten(tree)
        words: Any = np.concatenate([array.reshape(-1).view(np.int32) for array in arrays])
        return PackedInputs(words, structure, tuple((array.shape, array.dtype) for array in arrays))

    def unpack(self) -> Contents:
        """The original pytree, inside a jitted program."""
        ends = list(accumulate(math.prod(shape) for shape, _ in self.leaves))
        pieces = zip(jnp.split(self.words, ends[:-1]), self.leaves, strict=True)
        arrays = [words.view(dtype).reshape(shape) for words, (shape, dtype) in pieces]
        return jax.tree.unflatten(self.structure, arrays)
