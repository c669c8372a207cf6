"""The portable backend: a ragged convolution, then one step or a scan over chunks.

Within a chunk of 64 tokens the delta rule is a triangular system, which is solved for many chunks
at once (Yang et al., "Gated Delta Networks"). Only the state passes from one chunk to the next.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from kv_layout import Batch, Pool, StateGroup
from kv_layout.batch import locate, starts_of
from pallas_kernels.gated_delta.reference import Tokens, advance
from pallas_kernels.gated_delta.slots import History, Slots, States

_CHUNK = 64
_CHUNKS_AT_ONCE = 32  # bounds the temporaries, and the work on chunks that turn out to be empty

type Outputs = tuple[Float[Array, "tokens heads value_dim"], Pool[StateGroup]]
type Path = Callable[[Pool[StateGroup], Batch], Outputs]


def step(tokens: Tokens, pool: Pool[StateGroup], slots: Slots) -> Outputs:
    """Advances each sequence by one token. Row `i` of the tokens and the result is sequence `i`."""
    out, states = advance(slots.read_states(pool), tokens)
    return out, slots.write_states(pool, states)


def gated_delta(
    qkv: Float[Array, "tokens channels"],
    conv_weight: Float[Array, "channels taps"],
    log_decay: Float[Array, "tokens heads"],
    beta: Float[Array, "tokens heads"],
    pool: Pool[StateGroup],
    layer: Int[Array, ""],
    batch: Batch,
    step: Callable[[Tokens, Pool[StateGroup], Slots], Outputs] = step,
) -> Outputs:
    slots = Slots.of(batch, pool, layer)
    history = slots.read_history(pool, qkv.dtype)
    tokens = Tokens.of(_convolve(qkv, conv_weight, history, batch), log_decay, beta, pool.group)
    pool = slots.write_history(pool, next_history(qkv, history, batch))

    def decode(pool: Pool[StateGroup], batch: Batch) -> Outputs:
        own = jax.tree.map(lambda x: x[batch.query_starts[:-1]], tokens)
        out, pool = step(own, pool, Slots.of(batch, pool, layer))
        sequence, _, real = batch.places()
        return jnp.where(real[:, None, None], out[sequence], 0), pool

    def prefill(pool: Pool[StateGroup], batch: Batch) -> Outputs:
        precision = "highest" if qkv.dtype == jnp.float32 else None
        return _prefill(tokens, pool, Slots.of(batch, pool, layer), batch, precision)

    return by_kind(decode, prefill, pool, batch)


def by_kind(decode: Path, prefill: Path, pool: Pool[StateGroup], batch: Batch) -> Outputs:
    """Sends the sequences that decode down one path, and the others down the other."""
    if batch.max_query_len == 1:
        return decode(pool, batch)
    decodes, prompts = batch.split()
    out, pool = prefill(pool, prompts)
    if decodes is None:
        return out, pool
    first, pool = decode(pool, decodes)
    return decodes.overlay(first.astype(out.dtype), out), pool


def most_chunks(batch: Batch, size: int) -> int:
    """The most chunks that a batch of this shape needs, when no two sequences share one."""
    seqs = batch.num_seqs
    return min(
        (batch.num_tokens + seqs * (size - 1)) // size, seqs * -(-batch.max_query_len // size)
    )


def next_history(x: Float[Array, "tokens channels"], history: History, batch: Batch) -> History:
    seqs, past, _ = history.shape
    last = batch.query_lens[:, None] + jnp.arange(-past, 0)
    return _inputs(x, history, batch, jnp.arange(seqs)[:, None], last)


def _convolve(
    x: Float[Array, "tokens channels"],
    weight: Float[Array, "channels taps"],
    history: History,
    batch: Batch,
) -> Float[Array, "tokens channels"]:
    past, (sequence, offset, _) = history.shape[1], locate(batch.query_starts, len(x))
    inputs = partial(_inputs, x, history, batch, sequence)
    taps = [inputs(offset + tap - past) * weight[:, tap] for tap in range(past + 1)]
    return sum(taps[1:], taps[0])


def _inputs(
    x: Float[Array, "tokens channels"],
    history: History,
    batch: Batch,
    sequence: Int[Array, "*#rows"],
    offset: Int[Array, "*rows"],
) -> Float[Array, "*rows channels"]:
    """The convolution's input at an offset into the new tokens, or into the history if negative."""
    seqs, past, _ = history.shape
    first = jnp.where(offset < 0, (sequence + 1) * past, seqs * past + batch.query_starts[sequence])
    return jnp.concatenate([lax.collapse(history, 0, 2), x])[first + offset]


def _prefill(
    tokens: Tokens, pool: Pool[StateGroup], slots: Slots, batch: Batch, precision: str | None
) -> Outputs:
    size = min(batch.max_query_len, _CHUNK)
    most = most_chunks(batch, size)
    rounds = -(-most // _CHUNKS_AT_ONCE)
    count = -(-most // rounds)

    # Each sequence gets whole chunks. Zeros fill them, and leave the state as it is.
    first_chunks = starts_of(-(-batch.query_lens // size))
    owners, index, _ = (x.reshape(rounds, count, 1) for x in locate(first_chunks, rounds * count))
    offsets = index * size + jnp.arange(size)
    rows = batch.query_starts[owners] + offsets
    rows = jnp.where(offsets < batch.query_lens[owners], rows, batch.num_tokens)

    def one_round(i: Array, carry: tuple[Array, States]) -> tuple[Array, States]:
        own = (jnp.atleast_3d(x).at[rows[i]].get(mode="fill", fill_value=0) for x in tokens)
        chunks = Tokens(*(x.swapaxes(1, 2) for x in own))
        out, states = _scan_chunks(chunks, owners[i, :, 0], carry[1], precision)
        return carry[0].at[rows[i]].set(out.swapaxes(1, 2), mode="drop"), states

    carry = jnp.zeros_like(tokens.v), slots.read_states(pool)
    out, states = lax.fori_loop(0, -(-first_chunks[-1] // count), one_round, carry)
    return out, slots.write_states(pool, states)


def _scan_chunks(
    chunks: Tokens, owners: Int[Array, " chunks"], states: States, precision: str | None
) -> tuple[Float[Array, "chunks heads size value_dim"], States]:
    """Every array of `chunks` is `[chunks, heads, size, width]`; the gates have a width of 1."""
    q, k, v, log_decay, beta = chunks
    matmul = partial(jnp.matmul, precision=precision)
    decayed = jnp.cumsum(log_decay, axis=2)  # since the chunk began
    between = jnp.exp(jnp.where(jnp.tri(q.shape[2], dtype=bool), decayed - decayed.mT, -jnp.inf))
    # Each token's update is `fixed - recalled @ state`, with the state that its chunk began with.
    solved = lax.linalg.triangular_solve(
        beta * matmul(k, k.mT) * between,
        beta * jnp.concatenate([v, k * jnp.exp(decayed)], axis=-1),
        left_side=True,
        lower=True,
        unit_diagonal=True,
    )
    fixed, recalled = jnp.split(solved, [v.shape[-1]], axis=-1)
    readers = jnp.concatenate([recalled, q * jnp.exp(decayed)], axis=2)
    whole = decayed[:, :, -1:]

    def add_chunk(states: Array, chunk: Any) -> Any:
        owner, fixed, readers, keys, decay = chunk
        known, out = jnp.split(matmul(readers, states[owner]), 2, axis=1)
        updates = fixed - known
        state = states[owner] * decay + matmul(keys.mT, updates)
        return lax.dynamic_update_index_in_dim(states, state, owner, 0), (out, updates)

    steps = owners, fixed, readers, k * jnp.exp(whole - decayed), jnp.exp(whole)
    results: tuple[Array, Array]
    states, results = lax.scan(add_chunk, states, steps)
    out, updates = results
    return out + matmul(matmul(q, k.mT) * between, updates), states
