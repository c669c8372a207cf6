"""The private parts of JAX that this package reads or patches, apart from `runtime.dispatch`'s.

Each has an answer for a JAX that lacks it. Import `nnx` from here, since Flax needs a patch.
"""

from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from gemma4_yoco.errors import SettingError

if TYPE_CHECKING:
    from flax import nnx

__all__ = ["as_invariant", "backends_are_initialized", "delete_unreadable_cache_entries", "nnx"]


def backends_are_initialized() -> bool:
    """Whether JAX has opened its devices, and so read its memory settings. True if it won't say."""
    try:
        from jax._src.xla_bridge import backends_are_initialized
    except ImportError:
        return True
    return backends_are_initialized()


def delete_unreadable_cache_entries() -> None:
    """Patches JAX's compile cache to delete an entry that it fails to read.

    JAX warns and compiles the program again, but never overwrites a file. So without this, one
    truncated entry costs a warning and a compilation in every later run.
    """
    try:
        from jax._src import compilation_cache

        read = compilation_cache.get_executable_and_time
    except (ImportError, AttributeError):
        return

    def read_or_delete(cache_key: str, *args: Any, **options: Any) -> Any:
        try:
            return read(cache_key, *args, **options)
        except Exception:
            if folder := jax.config.values["jax_compilation_cache_dir"]:
                with suppress(OSError):
                    (Path(folder) / f"{cache_key}-cache").unlink()
            raise

    compilation_cache.get_executable_and_time = read_or_delete


def as_invariant(x: jax.Array) -> jax.Array:
    """`x`, with a type that does not say that it varies over a `shard_map`'s devices.

    That is safe around code with no collectives, whose results are then marked as varying again.
    """
    try:
        primitive = _invariant_primitive()
    except (ImportError, AttributeError) as error:
        raise SettingError("on this JAX, call jax.shard_map with check_vma=False") from error
    return primitive.bind(x)


@cache
def _invariant_primitive() -> Any:
    from jax.extend.core import Primitive
    from jax.interpreters import batching, mlir

    primitive, invariant = Primitive("as_invariant"), jax.sharding.ManualAxisType()
    primitive.def_abstract_eval(lambda x: x.update(manual_axis_type=invariant))
    mlir.register_lowering(primitive, lambda _, x: [x])
    batching.defvectorized(primitive)
    return primitive


class _PytreeTypes:
    def __contains__(self, kind: type) -> bool:
        return jax.tree_util.is_tree_node(kind)


def _restore_pytree_table() -> None:
    """Flax 0.12.12 and older import a private table of pytree types, which JAX 0.12.2 lacks.

    They only ask whether a type is in it, so they get a stand-in that asks JAX.
    """
    try:
        from jax._src import tree_util
    except ImportError:
        return  # a Flax that works with this JAX does not look there
    vars(tree_util).setdefault("_registry", _PytreeTypes())


def __getattr__(name: str) -> Any:
    """Imports Flax on first use."""
    if name != "nnx":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("flax.nnx")


_restore_pytree_table()
