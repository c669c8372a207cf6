from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kv_layout import Batch, Cache, Geometry, Group, Layout
from pallas_kernels import Backend, paged_attention, write_kv
from tests.pallas_kernels.cases import LAYER, Case

LENGTHS = ((9, 9), (0, 0), (1, 40), (19, 300))
CASES = [
    Case(LENGTHS, dim=64, kv_heads=3, page=16),
    Case(LENGTHS, dim=128, kv_heads=32, page=256, padding=0),
    Case(LENGTHS, dim=256, kv_heads=1, page=1, window=20),
    Case(LENGTHS, dim=512, kv_heads=2, page=4, window=7, padding=5),
    Case(LENGTHS, dim=64, kv_heads=3, page=8, fp8=True),
]


def arguments(case, layout):
    """A pool that lacks the batch's tokens, what to write, and the pool as it should end up."""
    _, full, batch, dense = case.build(layout)
    table, pool = np.asarray(batch.page_tables["kv"]), jax.tree.map(np.array, full)
    new = []
    for row, kv, (queries, context) in zip(table, dense, case.lengths, strict=True):
        t = np.arange(context - queries, context)
        for array in jax.tree.leaves(pool):
            by_page = array if layout is Layout.PAGE_MAJOR else array.swapaxes(0, 1)
            by_page[row[t // case.page % len(row)], LAYER, :, :, t % case.page] = 0
        new.append(kv[t])
    kv = np.concatenate([*new, np.ones((case.padding, *new[0].shape[1:]), jnp.bfloat16)])
    return (kv[:, 0], kv[:, 1], jax.tree.map(jnp.asarray, pool), LAYER, batch), full


def check(case, layout, backend):
    args, expected = arguments(case, layout)
    pool = jax.jit(partial(write_kv, backend=backend))(*args)
    np.testing.assert_array_equal(np.asarray(pool.data, "f4"), np.asarray(expected.data, "f4"))
    if case.fp8:
        np.testing.assert_allclose(pool.scales, expected.scales, rtol=1e-6)


@pytest.mark.parametrize("case", CASES, ids=str)
class TestWritesItsTokensAndNothingElse:
    @pytest.mark.parametrize("backend", [Backend.XLA, Backend.REFERENCE])
    def test_portable(self, case, layout, backend):
        check(case, layout, backend)

    def test_interpreter(self, case, layout, interpreter):
        check(case, layout, Backend.MOSAIC)

    @pytest.mark.gpu
    def test_gpu(self, case, layout):
        check(case, layout, "mosaic")

    @pytest.mark.gpu
    def test_sm80_gpu(self, case, layout, as_for_ampere):
        check(case, layout, "mosaic-sm80")


def test_sm80_writes_its_tokens_in_the_interpreter(interpreter):
    check(CASES[0], Layout.LAYER_MAJOR, Backend.MOSAIC_SM80)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_mosaic_lowers_for_cuda_in_place(case, layout):
    traced = jax.jit(partial(write_kv, backend=Backend.MOSAIC)).trace(*arguments(case, layout)[0])
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    (call,) = (line for line in text.splitlines() if "@mosaic_gpu" in line)
    assert "output_operand_alias<" in call


@pytest.mark.parametrize("backend", [Backend.XLA, Backend.REFERENCE])
def test_a_page_outside_the_pool_is_not_written(layout, backend):
    (k, v, pool, layer, batch), _ = arguments(CASES[0], layout)
    outside = jnp.full_like(batch.page_tables["kv"], pool.num_pages).at[0].set(-1)
    after = write_kv(
        k, v, pool, layer, replace(batch, page_tables={"kv": outside}), backend=backend
    )
    np.testing.assert_array_equal(np.asarray(after.data, "f4"), np.asarray(pool.data, "f4"))


IN_TURN = [pytest.mark.gpu, pytest.mark.xdist_group("large-pools")]  # each takes 4.4 GiB


@pytest.mark.parametrize(
    ("layout", "backend", "tokens"),
    [
        (Layout.PAGE_MAJOR, Backend.XLA, 1),
        pytest.param(Layout.LAYER_MAJOR, Backend.XLA, 48, marks=pytest.mark.slow),
        *(pytest.param(one, "mosaic", n, marks=IN_TURN) for one in Layout for n in (1, 48)),
        *(pytest.param(Layout.PAGE_MAJOR, "mosaic-sm80", n, marks=IN_TURN) for n in (1, 48)),
    ],
)
def test_offsets_above_two_to_the_31_land_right_and_in_place(layout, backend, tokens):
    group, pages = Group("kv", layers=4, kv_heads=2, head_dim=256), 36_000
    geometry = Geometry((group,), layout)
    table, layer = [pages - 1, pages - 3, pages - 2], 3
    batch = Batch(
        jnp.zeros(tokens, int),
        jnp.array([0, tokens]),
        jnp.array([tokens]),
        {"kv": jnp.array([table])},
        tokens,
    )
    v = jax.random.normal(jax.random.key(0), (tokens, 2, 256), jnp.bfloat16)

    def step(pool):
        pool = write_kv(jnp.zeros_like(v), v, pool, layer, batch, backend=backend)
        return pool, paged_attention(v, pool, layer, batch, scale=1.0, backend=backend)

    pool = Cache.zeros(geometry, {"kv": pages})["kv"]
    compiled = jax.jit(step, donate_argnums=0).lower(pool).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**24
    pool, out = compiled(pool)

    page, token = divmod(tokens - 1, 16)
    place = {"page": table[page], "layer": layer, "kv": 1, "head": 1, "token": token}
    element = geometry.byte_offset(group, pages, **place) // 2
    assert element > 2**31
    np.testing.assert_array_equal(
        pool.data[np.unravel_index(element, pool.data.shape)[:-1]], v[-1, 1]
    )
    # With equal keys, attention is the mean of the values so far.
    np.testing.assert_allclose(out[-1].astype(float), v.astype(float).mean(0), atol=0.01)
