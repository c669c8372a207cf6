"""Differentiable attention over one sequence's keys and values, held as plain arrays.

Queries go a block at a time, and the backward pass computes each block's scores again, so memory
is linear in length. With a window, a block reads only the keys within its reach. Without one, the
blocks form a few runs, and each run reads the keys up to its own end.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

_BLOCK = 512  # queries
_RUNS = 4  # each is a loop to compile. Four skip 3/8 of the scores, where 1/2 are masked
_ALIGNMENT = 64  # of a block's queries and keys, for the matmuls


def attend(
    q: Float[Array, "queries heads dim"],
    k: Float[Array, "keys kv_heads dim"],
    v: Float[Array, "keys kv_heads dim"],
    *,
    window: int | None,
    scale: float,
    sinks: Float[Array, " heads"] | None = None,
    block: int = _BLOCK,
) -> Float[Array, "queries heads dim"]:
    """Causal attention, where the queries are those of the sequence's last tokens."""
    past, blocks = len(k) - len(q), -(-len(q) // block)
    size = min(_aligned(-(-len(q) // blocks)), block)
    queries = _padded(q, blocks * size).reshape(blocks, size, k.shape[1], -1, q.shape[-1])
    # In float32, so that the blocks' gradients are added up in it.
    kv = _padded(jnp.stack([k, v], axis=1), _aligned(past + blocks * size)).astype(jnp.float32)
    einsum = partial(
        jnp.einsum,
        precision="highest" if q.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )

    def attend_block(span: int, own: tuple[Array, Int[Array, ""]]) -> Array:
        """A block's queries, and the first one's position, against `span` keys."""
        queries, position = own
        first = jnp.maximum(position + size - span, 0)
        keys, values = lax.dynamic_slice_in_dim(kv, first, span).astype(q.dtype).swapaxes(0, 1)
        age = (position + jnp.arange(size))[:, None] - (first + jnp.arange(span))
        scores = einsum("thgd,khd->hgtk", queries, keys) * scale
        scores = jnp.where((age >= 0) & (age < (window or len(kv))), scores, -jnp.inf)
        total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
        if sinks is not None:
            total = jnp.logaddexp(total, sinks.reshape(*scores.shape[:2], 1, 1))
        weights = jnp.exp(scores - total).astype(q.dtype)
        return einsum("hgtk,khd->thgd", weights, values).astype(q.dtype)

    outputs, step = [], blocks if window else -(-blocks // _RUNS)
    for start in range(0, blocks, step):
        stop = min(start + step, blocks)
        span = _aligned(min(past + stop * size, (window or len(kv)) + size - 1))
        run = queries[start:stop], past + size * jnp.arange(start, stop)
        outputs.append(lax.map(jax.checkpoint(partial(attend_block, span)), run))
    return jnp.concatenate(outputs).reshape(-1, *q.shape[1:])[: len(q)]


def _aligned(count: int) -> int:
    return count + -count % _ALIGNMENT


def _padded(x: Array, rows: int) -> Array:
    return jnp.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1))
