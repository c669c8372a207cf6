"""One warpgroup for each run of a token's heads, which it loads, finishes and stores.

For an FP8 pool it also finds each key's and value's scale, and stores that.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from kv_layout import Pool
from pallas_kernels.mosaic import common, internals
from pallas_kernels.mosaic.common import LANES, Ref, div, load_vector, rem
from pallas_kernels.norm.xla import sum_partials
from pallas_kernels.quantized import E4M3, scale_for
from pallas_kernels.rope.reference import Halves, finish_head
from pallas_kernels.rope.types import Rotation

_FEW_TOKENS = 128
_FEW_SMALL_HEADS = 8  # tokens


def suits(dim: int, tokens: int, *, reduces: bool) -> bool:
    """Each half of a head is spread over the lanes. A smaller one leaves most of them repeating."""
    return dim % (2 * LANES) == 0 or (tokens <= _FEW_SMALL_HEADS and not reduces)


@jax.jit(static_argnames=("heads", "eps", "v_eps", "k_is_v"))
def rotate_and_write(
    qkv: Float[Array, "splits tokens all_heads dim"],
    rotation: Rotation,
    pool: Pool,
    places: tuple[Array, Array, Array],  # the layer, then each token's page and offset in it
    heads: int,
    eps: float | None,
    v_eps: float | None,
    q_norm: Float[Array, " dim"] | None,
    k_norm: Float[Array, " dim"] | None,
    k_is_v: bool,
) -> tuple[Float[Array, "tokens heads dim"] | None, Pool]:
    splits, tokens, all_heads, dim = qkv.shape
    halves = pl.ds(0, dim // 2), pl.ds(dim // 2, dim // 2)
    kv_heads, slabs, scales = (all_heads - heads) // (1 if k_is_v else 2), None, None
    # A warpgroup finishes its heads one after another, so few tokens get one for each head.
    q_run, kv_run = (1, 1) if tokens <= _FEW_TOKENS else (math.gcd(heads, 8), math.gcd(kv_heads, 4))
    q_runs, runs = heads // q_run, heads // q_run + kv_heads // kv_run
    if kv_heads:
        slabs = jax.new_ref(pool.slabs)
        if pool.scales is not None:
            scales = jax.new_ref(lax.collapse(pool.scales, 0, 2))

    def load(*refs: Ref) -> Halves:
        a, b = (sum_partials([load_vector(ref.at[half]) for ref in refs]) for half in halves)
        return a, b

    def store(ref: Ref, head: Halves) -> None:
        for half, values in zip(halves, head, strict=True):
            common.store_small(ref.at[half], values)

    def store_kv(slab: Array, place: tuple[int, Array, Array], head: Halves) -> None:
        assert slabs is not None
        if scales is not None:
            scales[slab, *place] = scale = scale_for(jnp.maximum(*map(jnp.abs, head)).max())
            a, b = (lax.bitcast_convert_type((x / scale).astype(E4M3), slabs.dtype) for x in head)
            head = a, b
        store(slabs.at[slab].at[place], head)

    def rotate_and_write(qkv_ref: Ref, angles: Ref, places: Ref, norms: Ref, q_ref: Ref) -> None:
        token, run = (split(lax.axis_index("block"), runs) for split in (div, rem))
        own = Rotation(*(load_vector(ref.at[token]) for ref in angles))

        def load_head(head: Array) -> Halves:
            return load(*(qkv_ref.at[split, token, head] for split in range(splits)))

        def load_runs(count: int, *firsts: Array) -> list[list[Halves]]:
            """Loads runs of heads before any is stored: the compiler cannot reorder the two."""
            internals.await_inputs()
            return [[load_head(first + n) for n in range(count)] for first in firsts]

        def queries() -> None:
            weight, first = None if norms[0] is None else load(norms[0]), run * q_run
            (run_of_heads,) = load_runs(q_run, first)
            for head, q in enumerate(run_of_heads):
                store(q_ref.at[token, first + head], finish_head(q, eps, weight, own))

        def keys_and_values() -> None:
            weight, first = None if norms[1] is None else load(norms[1]), (run - q_runs) * kv_run
            layer, page, offset = places[0][0], places[1][token], places[2][token]
            keys, values = load_runs(kv_run, heads + first, all_heads - kv_heads + first)

            @pl.when(page >= 0)
            def _() -> None:
                slab = pool.slab_index(page, layer)
                for head, (k, v) in enumerate(zip(keys, values, strict=True)):
                    store_kv(slab, (0, first + head, offset), finish_head(k, eps, weight, own))
                    store_kv(slab, (1, first + head, offset), finish_head(v, v_eps, None, None))

        if heads:
            pl.when(run < q_runs)(queries)
        if kv_heads:
            pl.when(run >= q_runs)(keys_and_values)

    (q,) = common.kernel(
        rotate_and_write,
        grid={"block": tokens * runs},  # CUDA's other axes end at 65,535
        out_type=(jax.ShapeDtypeStruct((tokens, heads, dim), jnp.bfloat16) if heads else None,),
    )(qkv, rotation, places, (q_norm, k_norm))
    if slabs is None:
        return q, pool
    return q, pool.with_data(jax.freeze(slabs), None if scales is None else jax.freeze(scales))
