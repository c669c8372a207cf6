"""`kv_layout` and `pallas_kernels`, on the XLA backend and against NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kv_layout import (
    Allocator,
    Batch,
    Cache,
    Geometry,
    Group,
    Layout,
    LayoutError,
    OutOfPagesError,
    Pool,
    Rows,
    StateGroup,
    convert_layout,
    gather_pages,
    move_pages,
    ring_tables,
    scatter_pages,
)
from kv_layout.prefix import PrefixAllocator
from pallas_kernels import Backend, BackendError, choose_backend, paged_attention, write_kv
from pallas_kernels.gated_delta.api import gated_delta
from pallas_kernels.grouped_matmul.api import experts
from pallas_kernels.matmul.api import Gated, gated_matmul, matmul, normed_matmul
from pallas_kernels.norm.api import Normed, Residual, add_norm
from pallas_kernels.quantized import FP8, MXFP4, dequantize, quantize
from pallas_kernels.rope.api import Rotation, rotate_and_write

GROUP = Group("kv", layers=2, kv_heads=1, head_dim=8, window=3)
GEOMETRY = Geometry((GROUP,), "page-major", page_size=4, dtype=jnp.float32)
EPS = 1e-6


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def assert_close(actual, expected, tolerance=1e-3):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=1e-4)


def on_xla(operation, **settings):
    return jax.jit(partial(operation, backend=Backend.XLA, **settings))


def rms(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS)


def one_prompt(geometry):
    """An empty pool, and a batch of one prompt of 8 tokens."""
    tables = ring_tables(geometry, seqs=1, max_len=8, max_step=8)
    [(name, table)] = tables.items()
    batch = Batch(jnp.arange(8), jnp.array([0, 8]), jnp.array([8]), tables, 8)
    return Cache.zeros(geometry, {name: table.size})[name], batch


@pytest.mark.parametrize(
    ("layout", "axes", "strides", "slab"),
    [("page-major", (3, 2), (2, 1), 3), ("layer-major", (2, 3), (1, 3), 4)],
)
def test_a_layout_places_each_byte(layout, axes, strides, slab):
    geometry = Geometry((GROUP,), layout, 4, jnp.float32)
    cache = Cache.zeros(geometry, {"kv": 3})
    pool = cache["kv"]
    assert isinstance(pool, Pool) and (pool.group, pool.scales) == (GROUP, None)
    assert pool.layout is geometry.layout is Layout.parse(layout)
    assert pool.data.shape == geometry.pool_shape(GROUP, 3) == (*axes, 2, 1, 4, 8)
    assert (pool.num_pages, pool.page_size, pool.strides) == (3, 4, strides)
    assert (pool.slab_index(1, 1), pool.slabs.shape) == (slab, (6, 2, 1, 4, 8))
    assert (geometry.token_bytes(GROUP), geometry.page_bytes(GROUP)) == (128, 512)
    assert cache.nbytes == pool.nbytes == 3 * 512
    offset = geometry.byte_offset(GROUP, 3, page=1, layer=1, kv=1, head=0, token=2)
    assert offset == slab * 256 + 128 + 64


def test_pages_move_between_places_and_layouts():
    cache, [pages] = Cache.zeros(GEOMETRY, {"kv": 3}), normal((1, 2, 2, 1, 4, 8))
    pool = move_pages(scatter_pages(cache["kv"], [0], pages), [0], [2])
    other = convert_layout(cache.with_pool(pool), Layout.LAYER_MAJOR)["kv"]
    assert other.layout == "layer-major"
    np.testing.assert_array_equal(gather_pages(other, [2]), pages)
    with pytest.raises(LayoutError):
        gather_pages(pool, [3])


def test_a_batch_and_its_rows():
    tables = {"kv": np.zeros((2, 2), int)}
    batch = Batch(jnp.arange(8), jnp.array([0, 1, 6]), jnp.array([4, 5]), tables, 8, decoding=1)
    assert (batch.num_tokens, batch.num_seqs) == (8, 2)
    assert (batch.query_lens.tolist(), batch.past_lens.tolist()) == ([1, 5], [3, 0])
    assert [part.num_seqs for part in batch.split()] == [1, 1]
    assert jax.jit(Batch.places)(batch)[1].tolist() == [3, 0, 1, 2, 3, 4, 0, 0]
    index, rows = jax.jit(Batch.gather)(batch, Rows(jnp.array([1]), jnp.array([2]), 2, 2))
    assert (index.tolist(), rows.context_lens.tolist()) == ([4, 5], [5])


def test_the_allocator():
    allocator = Allocator(GEOMETRY, {"kv": 3}, max_len=16, max_step=8)
    allocator.extend("a", 8)
    assert (allocator.held_pages("a", "kv"), allocator.free_pages("kv")) == (2, 1)
    assert (allocator.tables(["a"], 2)["kv"] >= 0).sum(axis=1).tolist() == [2, 0]
    with pytest.raises(OutOfPagesError):
        allocator.extend("b", 8)
    allocator.trim("a", 8)
    assert allocator.free_pages("kv") == 2
    allocator.free("a")
    assert allocator.free_pages("kv") == 3
    assert issubclass(OutOfPagesError, LayoutError) and issubclass(LayoutError, ValueError)


def test_the_prefix_allocator():
    geometry, tokens = Geometry((Group("kv", 1, 1, 8),), page_size=4), np.arange(9)
    allocator, tables = PrefixAllocator(geometry, {"kv": 8}, max_len=16, max_step=16), []
    for sequence, hit in (("a", 0), ("b", 8)):
        assert allocator.match(sequence, tokens) == hit
        allocator.resume(sequence)
        allocator.extend(sequence, 9)
        assert allocator.drain() == []
        allocator.publish(sequence, tokens, 9)
        allocator.trim(sequence, 9)
        tables.append(allocator.tables([sequence], 1)["kv"][0, :2].tolist())
        allocator.free(sequence)
    assert tables[0] == tables[1]


def test_backends():
    assert {"mosaic", "xla", "reference"} <= set(Backend)
    assert choose_backend("auto", [GROUP], jnp.float32) is Backend.XLA
    assert choose_backend("reference", [GROUP], jnp.float32) is Backend.REFERENCE
    with pytest.raises(BackendError):
        choose_backend("mosaic", [GROUP], jnp.float32)
    assert issubclass(BackendError, ValueError)


@pytest.mark.parametrize(
    ("layout", "kv_dtype", "backend"),
    [
        ("page-major", None, "auto"),
        ("layer-major", "fp8", "xla"),
        ("page-major", None, "reference"),
    ],
)
def test_write_and_attend(layout, kv_dtype, backend):
    @jax.jit
    def run(pool, batch):
        pool = write_kv(k, v, pool, 1, batch, backend=backend)
        out = paged_attention(q, pool, 1, batch, scale=0.5, sinks=sinks, backend=backend)
        return out, gather_pages(pool, [0])

    q, k, v, sinks = normal((8, 2, 8), (8, 1, 8), (8, 1, 8), 2)
    out, page = run(*one_prompt(Geometry((GROUP,), layout, 4, jnp.float32, kv_dtype)))
    age = np.arange(8)[:, None, None] - np.arange(8)
    weights = np.exp(0.5 * q @ k[:, 0].T) * ((age >= 0) & (age < 3))
    expected = weights @ v[:, 0] / (weights.sum(-1) + np.exp(sinks))[..., None]
    assert_close(out, expected, 0.2 if kv_dtype else 1e-3)
    assert isinstance(page, tuple) == bool(kv_dtype)


def test_rotate_and_write():
    qkv, angle, q_norm, k_norm = normal((1, 8, 24), (8, 4), 8, 8)
    (pool, batch), cos, sin = one_prompt(GEOMETRY), np.cos(angle), np.sin(angle)
    run = on_xla(rotate_and_write, heads=1, eps=EPS, q_norm=q_norm, k_norm=k_norm)
    queries, pool = run(qkv, Rotation(cos, sin), pool, jnp.int32(1), batch)

    def rotate(x):
        return np.hstack([x[:, :4] * cos - x[:, 4:] * sin, x[:, 4:] * cos + x[:, :4] * sin])

    q, k, v = map(rms, np.split(qkv[0], 3, axis=1))
    assert_close(queries[:, 0], rotate(q * q_norm))
    stored = np.asarray(pool.data)[:, 1].swapaxes(0, 1).reshape(2, 8, 8)
    assert_close(stored, [rotate(k * k_norm), v])


def test_gated_delta():
    group = StateGroup("state", layers=1, conv_taps=2, channels=12, heads=1, key_dim=4, value_dim=4)
    qkv, taps, decay, beta = normal((8, 12), (12, 2), (8, 1), (8, 1))
    decay, beta = -abs(decay), np.tanh(abs(beta))
    pool, batch = one_prompt(Geometry((group,), dtype=jnp.float32))
    out, pool = on_xla(gated_delta)(qkv, taps, decay, beta, pool, 0, batch)

    mixed = np.vstack([np.zeros(12), qkv[:-1]]) * taps[:, 0] + qkv * taps[:, 1]
    state, expected = np.zeros((4, 4)), []
    for t, (q, k, v) in enumerate((mixed / (1 + np.exp(-mixed))).reshape(8, 3, 4)):
        q, k, state = q / np.linalg.norm(q), k / np.linalg.norm(k), state * np.exp(decay[t])
        state += np.outer(k, beta[t] * (v - k @ state))
        expected.append(q @ state / 2)
    assert_close(out[:, 0], expected)
    assert_close(np.asarray(pool.data)[0, 0, 0, :4].view(np.float32), state)


def test_norms_and_products():
    x, terms, weight, inner, outer = normal((2, 8), (1, 2, 8), (16, 8), 8, 8)
    gate, up = np.split(x @ weight.T, 2, axis=1)
    assert_close(on_xla(matmul)(x, weight).sum(0), x @ weight.T)
    assert_close(on_xla(gated_matmul, activation=jnp.tanh)(x, weight), np.tanh(gate) * up)
    gated = Gated.of(gate[None], up, jnp.int32(0), jnp.tanh)
    assert_close(on_xla(matmul)(gated, weight).sum(0), np.tanh(gate) * up @ weight.T)

    residual = Residual(x, terms, inner, np.float32([0.5]))
    hidden = (x + rms(terms[0]) * inner) / 2
    normed = rms(hidden) * outer
    assert_close(on_xla(add_norm, eps=EPS)(residual, outer), [hidden, normed])
    *both, product = on_xla(normed_matmul)(Normed(residual, outer, EPS), weight)
    assert_close(both, [hidden, normed])
    assert_close(product.sum(0), normed @ weight.T)


def test_experts():
    x, weights, gate_up, down = normal((2, 8), (2, 2), (3, 8, 8), (3, 8, 4))
    chosen = np.array([[0, 2], [1, -1]])
    out = on_xla(experts, glu=jnp.multiply)(x, chosen, weights, gate_up, down)
    gate, up = np.split(np.einsum("tkoh,th->tko", gate_up[chosen], x), 2, axis=-1)
    assert_close(
        out, np.einsum("tk,tkhs,tks->th", weights * (chosen >= 0), down[chosen], gate * up)
    )


def test_quantized_weights():
    x, weight = normal((2, 8), (16, 8))
    packed = jax.jit(quantize)(weight)
    assert isinstance(packed, FP8) and packed.shape == weight.shape
    assert packed.values.dtype == jnp.float8_e4m3fn
    held = np.asarray(packed.values, np.float32) * np.asarray(packed.scales)[:, None]
    assert_close(held, weight, 0.2)
    assert_close(on_xla(matmul)(x, packed).sum(0), x @ held.T)

    blocks = MXFP4(np.full((1, 1, 16), 0xF1, np.uint8), np.full((1, 1), 128, np.uint8))
    assert jax.jit(partial(dequantize, dtype=jnp.float32))(blocks).tolist() == [[1, -12] * 16]
