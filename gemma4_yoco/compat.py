"""Flax NNX, imported so that it works on every JAX that is supported.

Flax 0.12.12 and older import a private table of pytree types, which JAX 0.12.2 does not have. They
only ask whether a type is in it, so they are given a stand-in that asks JAX.
"""

import jax
from jax._src import tree_util

__all__ = ["nnx"]


class _PytreeTypes:
    def __contains__(self, kind: type) -> bool:
        return jax.tree_util.is_tree_node(kind)


vars(tree_util).setdefault("_registry", _PytreeTypes())

from flax import nnx  # noqa: E402
