"""Calls a compiled program without JAX's checks of its arguments.

On every call, JAX compares the shape, sharding and layout of each of a model's 600 weights, used or
not. That takes the host a millisecond, and the engine has chosen the program by its shapes already.
The direct launch uses private parts of JAX. Where they have changed, the public call takes over.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
from jax.sharding import Mesh, Sharding
from jax.stages import Compiled

logger = logging.getLogger("gemma4_yoco")


def launcher(compiled: Compiled, place: Mesh | Sharding) -> Callable[..., Any]:
    """A function that runs `compiled`. The JAX arrays that it is given must be in `place`."""
    if isinstance(place, Mesh):
        return compiled
    try:
        return _direct_launcher(compiled, place)
    except (ImportError, AttributeError):
        _warn_once()
        return compiled


def _direct_launcher(compiled: Any, place: Sharding) -> Callable[..., Any]:
    """Looks up every private name now, since a launch that has donated its arguments is final."""
    from jaxlib._jax import ExecuteResults  # type: ignore[import-not-found]
    from jaxlib.xla_client import ArrayImpl, batched_device_put

    inner, outputs = compiled._executable, compiled.out_tree
    if inner.unsafe_call.has_host_callbacks:  # as in `jax.debug.print`
        return compiled
    constants = jax.device_put(compiled._params.const_args, place)  # large ones are arguments
    used, devices = sorted(inner._kept_var_idx), list(place.device_set)
    execute = inner.xla_executable.execute_sharded
    unpack = ExecuteResults.disassemble_into_single_device_arrays

    def upload(x: Any) -> Any:  # `jax.device_put` would take three times as long
        return batched_device_put(jax.typeof(x), place, [x], devices)

    def launch(*args: Any) -> Any:
        if jax.debug_nans.value or jax.debug_infs.value:
            return compiled(*args)
        leaves = map([*constants, *jax.tree.leaves(args)].__getitem__, used)
        try:
            results = execute([x if type(x) is ArrayImpl else upload(x) for x in leaves])
        except TypeError:  # a private signature has changed, unless the public call fails too
            results = compiled(*args)
            _warn_once()
            return results
        return outputs.unflatten(x for (x,) in unpack(results))

    return launch


@cache
def _warn_once() -> None:
    logger.warning("on JAX %s, programs take the slower, checked launch", jax.__version__)
