"""A loaded model, in the form that crosses `jax.jit` cheaply."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from gemma4_yoco.errors import SettingError
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.decoder import Decoder
from gemma4_yoco.sampling.params import GenerationDefaults


@dataclass(frozen=True, eq=False)
class _Structure:
    """A module tree without its arrays. Interned, so that jit compares it by identity."""

    treedef: Any
    config: ModelConfig
    generation: GenerationDefaults
    dtype: np.dtype
    mesh: Mesh | None
    specs: tuple[PartitionSpec, ...]  # of the weights, if there is a mesh


_intern = cache(_Structure)


@dataclass(frozen=True)
class Origin:
    """The `Checkpoint` that a model was loaded from, for its tokenizer and configs.

    Fine-tunes with the same tokenizer files are equal, and so share a tree structure and programs.
    Others must differ, since a jitted function's result has the structure of its first call.
    """

    tokenizer_digest: str
    checkpoint: Any = field(compare=False, repr=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Model:
    """A pytree of weights. It is flat: walking the module tree on each call costs milliseconds."""

    weights: tuple[Array, ...]
    _structure: _Structure = field(metadata={"static": True})
    origin: Origin | None = field(default=None, metadata={"static": True})

    @classmethod
    def of(
        cls,
        decoder: Decoder,
        generation: GenerationDefaults,
        mesh: Mesh | None = None,
        origin: Origin | None = None,
    ) -> Self:
        weights, treedef = jax.tree.flatten(decoder)
        specs = () if mesh is None else tuple(weight.sharding.spec for weight in weights)
        structure = _intern(treedef, decoder.config, generation, decoder.dtype, mesh, specs)
        return cls(tuple(weights), structure, origin)

    @property
    def decoder(self) -> Decoder:
        """The Flax modules, rebuilt around the same arrays."""
        return jax.tree.unflatten(self._structure.treedef, self.weights)

    @property
    def config(self) -> ModelConfig:
        return self._structure.config

    @property
    def generation(self) -> GenerationDefaults:
        return self._structure.generation

    @property
    def dtype(self) -> np.dtype:
        """Of the activations and most weights. Some weights are packed, and some float32."""
        return self._structure.dtype

    @property
    def mesh(self) -> Mesh | None:
        """None for a model on the default device alone."""
        return self._structure.mesh

    @property
    def nbytes(self) -> int:
        return sum(weight.size * weight.dtype.itemsize for weight in self.weights)

    def partition_specs(self) -> "Model":
        return replace(self, weights=self._structure.specs)  # type: ignore[arg-type]


def check_loaded(model: Any) -> None:
    if not isinstance(model, Model):
        raise SettingError(f"the model must come from load, not be {type(model).__name__}")
