"""Calls a compiled program without JAX's checks of its arguments.

On every call, JAX compares the shape, sharding and layout of each of a model's 600 weights, used or
not. That takes the host a millisecond, and the engine has chosen the program by its shapes already.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import jax
from jax.sharding import Mesh, Sharding
from jax.stages import Compiled
from jaxlib.xla_client import ArrayImpl, batched_device_put

# These work through JAX's own call.
_NEED_JAX = ("jax_debug_infs", "jax_debug_nans", "jax_use_simplified_jaxpr_constants")


def launcher(compiled: Compiled, place: Mesh | Sharding) -> Callable[..., Any]:
    """The JAX arrays that the result is given must be in `place` already."""
    if isinstance(place, Mesh) or any(map(jax.config.values.get, _NEED_JAX)):
        return compiled
    parts: Any = compiled.runtime_executable(), compiled.in_tree, compiled.out_tree
    executable, inputs, outputs = parts
    used = [sharding is not None for sharding in inputs.flatten_up_to(compiled.input_shardings)]
    devices = list(place.device_set)

    def launch(*args: Any) -> Any:
        arrays = [
            # jax.device_put would take three times as long.
            x if type(x) is ArrayImpl else batched_device_put(jax.typeof(x), place, [x], devices)
            for x in compress(jax.tree.leaves(args), used)
        ]
        results = executable.execute_sharded(arrays).disassemble_into_single_device_arrays()
        return outputs.unflatten(array for (array,) in results)

    return launch
