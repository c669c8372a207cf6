"""Calls a compiled program without JAX's checks of its arguments.

On every call, JAX compares the shape, sharding and layout of each of a model's 600 weights, used or
not. That takes the host a millisecond, and the engine has chosen the program by its shapes already.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, Sharding
from jax.stages import Compiled
from jaxlib.xla_client import ArrayImpl, batched_device_put


def launcher(compiled: Compiled, place: Mesh | Sharding) -> Callable[..., Any]:
    """The JAX arrays that the result is given must be in `place` already."""
    inner: Any = compiled._executable
    if isinstance(place, Mesh) or inner.unsafe_call.has_host_callbacks:  # as in `jax.debug.print`
        return compiled
    constants = jax.device_put(compiled._params.const_args, place)  # large ones are arguments
    used, devices = sorted(inner._kept_var_idx), list(place.device_set)
    outputs: Any = compiled.out_tree

    def launch(*args: Any) -> Any:
        if jax.debug_nans.value or jax.debug_infs.value:
            return compiled(*args)
        leaves = [*constants, *jax.tree.leaves(args)]
        arrays = [
            # jax.device_put would take three times as long.
            x if type(x) is ArrayImpl else batched_device_put(jax.typeof(x), place, [x], devices)
            for x in map(leaves.__getitem__, used)
        ]
        results = inner.xla_executable.execute_sharded(arrays)
        return outputs.unflatten(x for (x,) in results.disassemble_into_single_device_arrays())

    return launch
