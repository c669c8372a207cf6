import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kv_layout import (
    Cache,
    Geometry,
    Group,
    Layout,
    LayoutError,
    Pool,
    StateGroup,
    convert_layout,
    gather_pages,
    move_pages,
    scatter_pages,
)

GROUP, PAGES = Group("kv", layers=3, kv_heads=2, head_dim=64), 6


@pytest.fixture(params=["bfloat16", "float16", "float32"])
def pages(request):
    """Random bits, so NaNs with payloads, infinities and subnormals are among them."""
    dtype, shape = jnp.dtype(request.param), (PAGES, 3, 2, 2, 4, 64)
    raw = np.random.default_rng(0).bytes(np.prod(shape) * dtype.itemsize)
    pages = np.frombuffer(raw, dtype).reshape(shape)
    with np.errstate(invalid="ignore"):
        assert np.isnan(pages).any(axis=(1, 2, 3, 4, 5)).all()
    return pages


@pytest.fixture(params=[lambda function: function, jax.jit], ids=["eager", "jit"])
def wrap(request):
    return request.param


def pool_of(pages, layout):
    return Pool(jnp.array(pages if layout == "page-major" else pages.swapaxes(0, 1)), GROUP, layout)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{expected.dtype.itemsize}"
    np.testing.assert_array_equal(np.asarray(actual).view(bits), np.asarray(expected).view(bits))


def test_gather_is_bit_exact(pages, layout, wrap):
    ids = np.array([5, 0, 2, 2])
    assert_same_bits(wrap(gather_pages)(pool_of(pages, layout), ids), pages[ids])


def test_scatter_is_bit_exact_and_leaves_other_pages_alone(pages, layout, wrap):
    pool = wrap(scatter_pages)(pool_of(pages, layout), np.array([4, 1]), pages[[0, 5]])
    assert_same_bits(pool.data, pool_of(pages[[0, 5, 2, 3, 0, 5]], layout).data)


def test_a_move_may_overlap_itself(pages, layout, wrap):
    pool = wrap(move_pages)(pool_of(pages, layout), np.array([0, 1, 2]), np.array([1, 2, 0]))
    assert_same_bits(pool.data, pool_of(pages[[2, 0, 1, 3, 4, 5]], layout).data)


@pytest.mark.parametrize("target", list(Layout))
def test_conversion_keeps_every_page_under_its_id(pages, layout, target, wrap):
    cache = Cache({"kv": pool_of(pages, layout)})
    pool = wrap(lambda cache: convert_layout(cache, target.value))(cache)["kv"]
    assert pool.layout is target
    assert_same_bits(pool.data, pool_of(pages, target).data)


@pytest.mark.parametrize("name", ["kv", "state"])
def test_fp8_pages_and_state_slots_move_whole_and_bit_for_bit(layout, name):
    state = StateGroup("state", 3, 4, 48, 4, 4, 8)
    geometry = Geometry((GROUP, state), layout, 4, kv_dtype="fp8")
    cache = Cache.zeros(geometry, {"kv": PAGES, "state": PAGES})
    rng = np.random.default_rng(0)
    pool = jax.tree.map(
        lambda x: np.frombuffer(rng.bytes(x.nbytes), x.dtype).reshape(x.shape), cache[name]
    )
    (other,) = set(Layout) - {layout}

    @jax.jit
    def shuffle(pool):
        saved = gather_pages(pool, [5, 0])
        pool = convert_layout(Cache({name: move_pages(pool, [0, 1], [1, 2])}), other)[name]
        return scatter_pages(pool, [3, 4], saved)

    before, after = jax.tree.leaves(pool), jax.tree.leaves(shuffle(pool))
    assert len(before) == (2 if name == "kv" else 1)
    for old, new in zip(before, after, strict=True):
        moved = np.take(old, [0, 0, 1, 5, 0, 5], axis=layout.order(0, 1)[0])
        assert_same_bits(new, moved.swapaxes(0, 1))

    big = jax.eval_shape(lambda: Cache.zeros(geometry, {"kv": 4096, "state": 4096}))[name]
    compiled = jax.jit(move_pages, donate_argnums=0).lower(big, np.r_[0], np.r_[1]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < big.nbytes / 100


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [None, "fp8"])
def test_a_gpu_moves_pages_with_no_copy_of_the_pool(layout, kv_dtype):
    geometry = Geometry((GROUP,), layout, kv_dtype=kv_dtype)
    big = jax.eval_shape(lambda: Cache.zeros(geometry, {"kv": 4096}))["kv"]
    compiled = jax.jit(move_pages, donate_argnums=0).lower(big, np.r_[0], np.r_[1]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < big.nbytes / 100


def test_fp8_pages_without_their_scales_are_refused(layout):
    pool = Cache.zeros(Geometry((GROUP,), layout, kv_dtype="fp8"), {"kv": PAGES})["kv"]
    with pytest.raises(LayoutError, match="with float32"):
        scatter_pages(pool, [0], gather_pages(pool, [1])[0])


def test_no_ids_move_nothing(pages, layout):
    pool = pool_of(pages, layout)
    assert_same_bits(move_pages(pool, [], []).data, pool.data)


def test_a_traced_id_outside_the_pool_reads_nan_and_writes_nothing(pages, layout):
    pool, ids = pool_of(pages, layout), np.array([-1, PAGES, 2**30])
    assert np.isnan(jax.jit(gather_pages)(pool, ids)).all()
    assert_same_bits(jax.jit(scatter_pages)(pool, ids, pages[:3]).data, pool.data)


def test_a_traced_move_from_outside_the_pool_writes_nan(pages, layout):
    pool = jax.jit(move_pages)(pool_of(pages, layout), np.array([PAGES]), np.array([1]))
    assert np.isnan(gather_pages(pool, [1])).all()


@pytest.mark.parametrize("ids", [[-1], [PAGES], [2**32], [0.5], [True], [[0]], 0], ids=str)
def test_a_bad_id_is_refused(ids, layout):
    pool = Cache.zeros(Geometry((GROUP,), layout), {"kv": PAGES})["kv"]
    for call in (
        lambda: gather_pages(pool, ids),
        lambda: scatter_pages(pool, ids, gather_pages(pool, [0])),
        lambda: move_pages(pool, [0], ids),
    ):
        with pytest.raises(LayoutError, match="page"):
            call()


def test_pages_of_another_dtype_or_model_are_refused(pages, layout):
    pool = pool_of(pages, layout)
    for foreign in (np.zeros(pages[:1].shape, "f8"), pages[:1, :2], pages[:1, ..., :2, :], pages):
        with pytest.raises(LayoutError, match="the pool takes"):
            scatter_pages(pool, [0], foreign)
    with pytest.raises(LayoutError, match="twice"):
        scatter_pages(pool, [1, 1], pages[:2])


@pytest.mark.parametrize(
    ("layers", "heads", "page_size", "dtype"),
    [(3, 2, 16, "bfloat16"), (1, 2, 16, "float32"), (3, 1, 16, "bfloat16"), (3, 2, 1, "float32")],
)
def test_a_donated_pool_is_written_in_place(layout, layers, heads, page_size, dtype):
    geometry, ids = Geometry((Group("kv", layers, heads, 64),), layout, page_size, dtype), np.r_[:2]
    cache = jax.eval_shape(lambda: Cache.zeros(geometry, {"kv": 4096}))

    def write(pool, ids):
        pool = move_pages(pool, ids, ids + 1)
        return pool.with_data(pool.data.reshape(-1, 64).at[ids].set(1)), ids

    compiled = jax.jit(write, donate_argnums=0).lower(cache["kv"], ids).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.nbytes / 100
