"""Choose each sequence's next token.

Every setting is an array, so one program serves them all. Nothing sorts the vocabulary: top-k and
top-p each come down to a cutoff on the logits. For a small top-k, as Gemma's, it is read off a
sorted shortlist, which is then all that the draw looks at. Otherwise a search over the whole
vocabulary finds it exactly.
"""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, Num, UInt32

from gemma4_yoco.runtime import sharding
from gemma4_yoco.sampling.params import SamplingParams

_BITS_PER_PASS = 4  # a pass over the logits tries 15 thresholds at once, and 8 passes settle one
_SHORTLIST = 64
_BLOCK = 64  # 262,144 logits make 4,096 blocks, and the best 64 blocks hold as many logits
_GREEDY = SamplingParams(temperature=0, top_k=0, top_p=1, min_p=0, seed=0)

type Logits = Float32[Array, "seqs vocab"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampling:
    """The sampling settings of a batch, a row for each sequence."""

    temperature: Float32[Array, " seqs"]  # 0 takes the likeliest token
    top_k: Int32[Array, " seqs"]  # off below 1
    top_p: Float32[Array, " seqs"]
    min_p: Float32[Array, " seqs"]
    seed: UInt32[Array, "seqs 2"]
    suppressed: tuple[int, ...] = field(default=(), metadata={"static": True})  # ids, for all rows

    @classmethod
    def of(
        cls, params: Sequence[SamplingParams], size: int, suppressed: tuple[int, ...] = ()
    ) -> Self:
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
            suppressed=suppressed,
        )


def sample(
    logits: Logits,
    sampling: Sampling,
    positions: Int32[Array, " seqs"],
    process: tuple[Bool[Array, ""], Callable[[Logits], Logits]] | None = None,
) -> Int32[Array, " seqs"]:
    """A token for each row, which depends on that row's logits, settings and position alone.

    `process` is whether any row has logits processors, and the function that applies them.
    """
    # Outside the branches, so that no device can skip a collective that another waits in.
    sampling = replace(sampling, seed=sharding.broadcast(sampling.seed))

    def allowed(logits: Logits) -> Logits:
        for token in sampling.suppressed:
            logits = jnp.where(jnp.arange(logits.shape[1]) == token, -jnp.inf, logits)
        return logits

    def draw() -> Int32[Array, " seqs"]:
        own = allowed(lax.cond(*process, lambda x: x, logits) if process else logits)
        best, ids = top_k(own, _SHORTLIST)
        in_list = jax.vmap(_is_in_shortlist)(own, best, sampling).all()

        def from_list() -> Int32[Array, " seqs"]:
            cutoffs = jax.vmap(_cutoff_in_shortlist)(best, best, sampling)
            return each_row(best, ids, cutoffs, sampling, positions)

        def from_all(search: bool) -> Int32[Array, " seqs"]:
            return each_row(own, None, _cutoffs(own, best, sampling, search), sampling, positions)

        each_row = jax.vmap(partial(_draw, logits.shape[1]))
        # One switch, since branches inside these hang a CUDA graph that has parallel paths.
        ways = from_list, partial(from_all, search=False), partial(from_all, search=True)
        return lax.switch(jnp.where(in_list, 0, 1 + _needs_search(sampling).any()), ways)

    draws = sampling.temperature.any() | (process[0] if process else False)
    return lax.cond(draws, draw, lambda: greedy(allowed(logits)))


def greedy(logits: Logits) -> Int32[Array, " seqs"]:
    return lax.argmax(logits, 1, jnp.int32)


def top_k(logits: Logits, k: int) -> tuple[Float32[Array, "seqs k"], Int32[Array, "seqs k"]]:
    """What `lax.top_k` gives, from two short sorts: the best k lie in the k best blocks."""
    seqs, vocab = logits.shape
    padded = jnp.pad(logits, ((0, 0), (0, -vocab % _BLOCK)), constant_values=-jnp.inf)
    blocks = padded.reshape(seqs, -1, _BLOCK)
    _, best = lax.top_k(blocks.max(axis=-1), min(k, blocks.shape[1]))
    best = jnp.sort(best)  # so that a tie goes to the lower id, and never to padding
    candidates = jnp.take_along_axis(blocks, best[..., None], axis=1)
    values, places = lax.top_k(lax.collapse(candidates, 1), min(k, vocab))
    return values, jnp.take_along_axis(best, places // _BLOCK, axis=1) * _BLOCK + places % _BLOCK


def _draw(
    vocab: int,
    logits: Float32[Array, " n"],
    ids: Int32[Array, " n"] | None,  # None for the whole vocabulary
    cutoff: UInt32[Array, ""],
    row: Sampling,
    position: Int32[Array, ""],
) -> Int32[Array, ""]:
    scaled = _scaled(logits, logits.max(), row)
    key = jax.random.fold_in(jax.random.wrap_key_data(row.seed, impl="threefry2x32"), position)
    # The default noise ends near 16, which would never draw a token rarer than about 1e-8.
    noise = jax.random.gumbel(key, (vocab,), jnp.float32, mode="high")
    noise = noise if ids is None else noise[ids]  # on a GPU, XLA then computes no other
    kept = (_ordered_bits(logits) >= cutoff) & (jnp.exp(scaled) >= row.min_p)
    perturbed = jnp.where(kept, scaled + noise, -jnp.inf)
    place = lax.argmax(jnp.where(_is_greedy(row), logits, perturbed), 0, jnp.int32)
    return place if ids is None else ids[place]


def _has_small_top_k(sampling: Sampling) -> Bool[Array, "*seqs"]:
    return (sampling.top_k > 0) & (sampling.top_k <= _SHORTLIST)


def _needs_search(sampling: Sampling) -> Bool[Array, "*seqs"]:
    filtered = ~_is_greedy(sampling) & ((sampling.top_k > 0) | (sampling.top_p < 1))
    return filtered & ~_has_small_top_k(sampling)


def _kth(best: Float32[Array, " shortlist"], row: Sampling) -> Float32[Array, ""]:
    return best[jnp.clip(row.top_k, 1, len(best)) - 1]


def _is_in_shortlist(
    logits: Float32[Array, " vocab"], best: Float32[Array, " shortlist"], row: Sampling
) -> Bool[Array, ""]:
    """Whether no other token can be drawn, not even by a tie with the kth."""
    kth = _kth(best, row)
    is_whole = ((logits >= kth).sum(dtype=jnp.int32) <= len(best)) | (kth == -jnp.inf)
    return _is_greedy(row) | (_has_small_top_k(row) & is_whole)


def _is_greedy(sampling: Sampling) -> Bool[Array, "*seqs"]:
    return sampling.temperature < jnp.finfo(jnp.float32).tiny


def _scaled(logits: Float32[Array, " n"], highest: Array, row: Sampling) -> Float32[Array, " n"]:
    """With the maximum at 0, a tiny temperature can overflow only to -inf, which is harmless."""
    return (logits - highest) / jnp.where(_is_greedy(row), 1, row.temperature)


def _cutoffs(
    logits: Logits, best: Float32[Array, "seqs shortlist"], sampling: Sampling, search: bool
) -> UInt32[Array, " seqs"]:
    """The `_ordered_bits` of each row's lowest logit that passes top-k and then top-p.

    Tokens with equal logits pass or fail together. A row's own settings choose its method.
    Without `search`, no row may need one.
    """
    listed = jax.vmap(_cutoff_in_shortlist)(logits, best, sampling)
    searched = jax.vmap(_cutoff_by_search)(logits, sampling) if search else jnp.uint32(0)
    return jnp.where(_has_small_top_k(sampling), listed, searched)


def _cutoff_in_shortlist(
    logits: Float32[Array, " vocab"], best: Float32[Array, " shortlist"], row: Sampling
) -> UInt32[Array, ""]:
    kth = _kth(best, row)
    odds = jnp.exp(_scaled(jnp.append(best, kth), best[0], row))
    # Ties with the kth logit count towards top-p's total, and may lie beyond the shortlist.
    total = odds[:-1].sum(where=best > kth) + odds[-1] * (logits == kth).sum(dtype=jnp.int32)
    enough = (odds[:-1].cumsum() >= row.top_p * total) & (row.top_p < 1)
    return _ordered_bits(jnp.where(enough, best, -jnp.inf).max().clip(kth))


def _cutoff_by_search(logits: Float32[Array, " vocab"], row: Sampling) -> UInt32[Array, ""]:
    ranks = _ordered_bits(logits)
    kth = jnp.where(
        row.top_k > 0, _threshold(ranks, jnp.ones(ranks.shape, jnp.int32), row.top_k), 0
    )
    mass = jnp.where(ranks >= kth, jnp.exp(_scaled(logits, logits.max(), row)), 0)
    # The likeliest token has a mass of 1 and always stays.
    nucleus = _threshold(ranks, mass, jnp.maximum(row.top_p * mass.sum(), 1))
    return jnp.where(row.top_p < 1, jnp.maximum(kth, nucleus), kth)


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
