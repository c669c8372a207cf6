"""Choose each sequence's next token.

Every setting is an array, so one program serves them all. Nothing sorts the vocabulary: top-k and
top-p each come down to a threshold on the logits, which a search finds exactly.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, Num, UInt32

from gemma4_yoco.runtime import sharding
from gemma4_yoco.sampling.params import SamplingParams

_BITS_PER_PASS = 4  # a pass over the logits tries 15 thresholds at once, and 8 passes settle one
_BLOCK = 128  # 262,144 logits make 2,048 blocks, and the best 20 blocks hold about as many logits
_GREEDY = SamplingParams(temperature=0, top_k=0, top_p=1, min_p=0, seed=0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampling:
    """The sampling settings of a batch, a row for each sequence."""

    temperature: Float32[Array, " seqs"]  # 0 takes the likeliest token
    top_k: Int32[Array, " seqs"]  # off below 1
    top_p: Float32[Array, " seqs"]
    min_p: Float32[Array, " seqs"]
    seed: UInt32[Array, "seqs 2"]

    @classmethod
    def of(cls, params: Sequence[SamplingParams], size: int) -> Self:
        """Host arrays of resolved `params`, padded with greedy rows to `size`."""
        if len(params) > size:
            raise ValueError(f"{len(params)} sequences do not fit in {size} rows")
        rows = [*params, *[_GREEDY] * (size - len(params))]

        def column(name: str, dtype: type) -> Any:
            values = [getattr(row, name) for row in rows]
            if None in values:
                raise ValueError(f"{name} is unset: call SamplingParams.resolved first")
            return np.array(values, dtype)

        seeds = [secrets.randbits(64) if row.seed is None else row.seed for row in rows]
        words: Any = np.array([divmod(seed, 2**32) for seed in seeds], np.uint32)
        return cls(
            temperature=column("temperature", np.float32),
            top_k=column("top_k", np.int32),
            top_p=column("top_p", np.float32),
            min_p=column("min_p", np.float32),
            seed=words,
        )


def sample(
    logits: Float32[Array, "seqs vocab"], sampling: Sampling, positions: Int32[Array, " seqs"]
) -> Int32[Array, " seqs"]:
    """A token for each row, which depends on that row's logits, settings and position alone."""
    # Outside the branch, so that no device can skip a collective that another waits in.
    sampling = replace(sampling, seed=sharding.broadcast(sampling.seed))
    return lax.cond(
        sampling.temperature.any(),
        lambda: jax.vmap(_sample_row)(logits, sampling, positions),
        lambda: greedy(logits),
    )


def greedy(logits: Float32[Array, "seqs vocab"]) -> Int32[Array, " seqs"]:
    return lax.argmax(logits, 1, jnp.int32)


def top_logprobs(
    logprobs: Float32[Array, "seqs vocab"], k: int
) -> tuple[Float32[Array, "seqs k"], Int32[Array, "seqs k"]]:
    """What `lax.top_k` gives, from two short sorts: the best k lie in the k best blocks."""
    seqs, vocab = logprobs.shape
    padded = jnp.pad(logprobs, ((0, 0), (0, -vocab % _BLOCK)), constant_values=-jnp.inf)
    blocks = padded.reshape(seqs, -1, _BLOCK)
    _, best = lax.top_k(blocks.max(axis=-1), min(k, blocks.shape[1]))
    best = jnp.sort(best)  # so that a tie goes to the lower id, and never to padding
    candidates = jnp.take_along_axis(blocks, best[..., None], axis=1)
    values, places = lax.top_k(lax.collapse(candidates, 1), k)
    return values, jnp.take_along_axis(best, places // _BLOCK, axis=1) * _BLOCK + places % _BLOCK


def _sample_row(
    logits: Float32[Array, " vocab"], row: Sampling, position: Int32[Array, ""]
) -> Int32[Array, ""]:
    cold = row.temperature < jnp.finfo(jnp.float32).tiny
    # With the maximum at 0, a tiny temperature can overflow only to -inf, which is harmless.
    scaled = (logits - logits.max()) / jnp.where(cold, 1, row.temperature)
    key = jax.random.fold_in(jax.random.wrap_key_data(row.seed, impl="threefry2x32"), position)
    # The default noise ends near 16, which would never draw a token rarer than about 1e-8.
    noise = jax.random.gumbel(key, logits.shape, jnp.float32, mode="high")
    perturbed = jnp.where(_kept(logits, jnp.exp(scaled), row), scaled + noise, -jnp.inf)
    return lax.argmax(jnp.where(cold, logits, perturbed), 0, jnp.int32)


def _kept(
    logits: Float32[Array, " vocab"], odds: Float32[Array, " vocab"], row: Sampling
) -> Bool[Array, " vocab"]:
    """What passes top-k, then top-p, then min-p. `odds` are against the likeliest token.

    Tokens with equal logits pass or fail together.
    """
    ranks = _ordered_bits(logits)
    top_k = _threshold(ranks, jnp.ones(ranks.shape, jnp.int32), row.top_k)
    in_top_k = (ranks >= top_k) | (row.top_k < 1)
    mass = jnp.where(in_top_k, odds, 0)
    # The likeliest token has a mass of 1 and always stays.
    top_p = _threshold(ranks, mass, jnp.maximum(row.top_p * mass.sum(), 1))
    in_top_p = (ranks >= top_p) | (row.top_p >= 1)
    return in_top_k & in_top_p & (odds >= row.min_p)


def _ordered_bits(x: Float32[Array, " vocab"]) -> UInt32[Array, " vocab"]:
    """Integers that compare as the floats do, with -0 equal to 0."""
    bits, sign = lax.bitcast_convert_type(x, jnp.uint32), jnp.uint32(1 << 31)
    return jnp.where(bits >= sign, -bits, bits | sign)


def _threshold(
    ranks: UInt32[Array, " vocab"], weights: Num[Array, " vocab"], target: Num[Array, ""]
) -> UInt32[Array, ""]:
    """The highest rank with at least `target` weight at or above it, or 0, digit by digit."""
    digits = jnp.arange(1, 2**_BITS_PER_PASS, dtype=jnp.uint32)

    def add_digit(found: Array, shift: Array) -> tuple[Array, None]:
        tried = found | (digits << shift)
        above = _sums(tuple(jnp.where(ranks >= rank, weights, 0) for rank in tried))
        return jnp.where(above >= target, tried, found).max(), None

    shifts: Any = np.arange(0, 32, _BITS_PER_PASS, dtype=np.uint32)[::-1]
    # A loop costs a GPU time in every pass. A CPU would take seconds to compile them unrolled.
    return lax.scan(add_digit, jnp.uint32(0), shifts, unroll=jax.default_backend() != "cpu")[0]


def _sums(terms: tuple[Num[Array, " vocab"], ...]) -> Num[Array, " terms"]:
    """One reduction of many operands, which reads their common inputs once, not once for each."""
    zeros = (jnp.zeros((), terms[0].dtype),) * len(terms)
    return jnp.stack(lax.reduce(terms, zeros, lambda a, b: tuple(map(lax.add, a, b)), (0,)))
