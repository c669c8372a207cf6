"""Merges the decode kernel's splits: each is a mean of values, with the log of its weight."""

import math
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels import hopper
from pallas_kernels.hopper import LANES, Ref, div, load_vector

_FEW_SPLITS = 16  # more mean few sequences, so there are SMs to share a head's channels among


def merge(
    means: Float[Array, "seqs kv_heads splits columns dim"],
    log_weights: Float[Array, "seqs kv_heads splits columns"],
    sequences: Int[Array, " tokens"],  # -1 for padding
    columns: Int[Array, "tokens heads"],
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "tokens heads dim"]:
    (tokens, heads), (_, kv_heads, splits, _, dim) = columns.shape, means.shape
    group = heads // kv_heads
    if dim % LANES:  # too few channels to spread over a warpgroup
        ours = (sequences[:, None], jnp.arange(heads) // group, slice(None), columns)
        logs = log_weights[ours] * math.log(2)
        weights = jax.nn.softmax(logs)
        if sinks is not None:
            weights *= jax.nn.sigmoid(jax.nn.logsumexp(logs, axis=2) - sinks)[..., None]
        out = (weights[..., None] * means[ours]).sum(axis=2).astype(means.dtype)
        return jnp.where(sequences[:, None, None] >= 0, out, 0)

    width = LANES if splits > _FEW_SPLITS else dim

    def merge_splits(
        means: Ref, log_weights: Ref, sequences: Ref, columns: Ref, sinks: Ref, out: Ref
    ) -> None:
        token, head = lax.axis_index("token"), lax.axis_index("head")
        channels = pl.ds(lax.axis_index("part") * width, width)
        hopper.await_inputs()
        sequence, column = sequences[token], columns[token, head]
        ours = [(jnp.maximum(sequence, 0), div(head, group), s, column) for s in range(splits)]
        logs = [log_weights[place] for place in ours]
        peak = reduce(jnp.maximum, logs)
        weights = [jnp.exp2(log - peak) for log in logs]
        vectors = [load_vector(means.at[(*place, channels)]) for place in ours]
        terms = [weight * vector for weight, vector in zip(weights, vectors, strict=True)]
        if sinks is not None:
            weights.append(jnp.exp2(sinks[head] * math.log2(math.e) - peak))
        mean = reduce(jnp.add, terms) / reduce(jnp.add, weights)
        real = jnp.full(width, sequence) >= 0
        out[token, head, channels] = jnp.where(real, mean, 0).astype(out.dtype)

    return hopper.kernel(
        merge_splits,
        grid={"token": tokens, "head": heads, "part": dim // width},
        infer_layouts=False,
        out_type=jax.ShapeDtypeStruct((tokens, heads, dim), means.dtype),
    )(means, log_weights, sequences, columns, sinks)
