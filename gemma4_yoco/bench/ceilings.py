"""The most that the device computes and reads in a second, as measured now."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Ceilings(NamedTuple):
    flops: float  # of a large bfloat16 matmul
    bytes: float  # of a sum over 2 GiB


def seconds_per_call(call: Callable[[], Any], calls: int, rounds: int = 3) -> float:
    """The median of some rounds. Within one, calls queue up, so launching them costs nothing."""
    jax.block_until_ready(call())
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        jax.block_until_ready(result)
        times.append((time.perf_counter() - start) / calls)
    return sorted(times)[rounds // 2]


def measure_ceilings(side: int = 8192) -> Ceilings:
    """Times a matmul and a sum. It needs over 4 GiB: XLA tunes the sum on a copy of its input."""
    # Random, because a GPU multiplies zeros faster.
    matrix = jax.random.normal(jax.random.key(0), (side, side), jnp.bfloat16)
    stack = jnp.tile(matrix, (16, 1))
    matmul, total = jax.jit(lambda x: x @ x.T), jax.jit(lambda x: x.sum(axis=1))
    return Ceilings(
        2 * side**3 / seconds_per_call(lambda: matmul(matrix), calls=20),
        stack.nbytes / seconds_per_call(lambda: total(stack), calls=40),
    )
