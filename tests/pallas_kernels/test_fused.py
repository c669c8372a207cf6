"""The matmuls, norms and rotation around attention, against float32 NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kv_layout import Layout
from pallas_kernels import Backend
from pallas_kernels.card import H100
from pallas_kernels.matmul.api import add_bias, gated_matmul, matmul, normed_matmul
from pallas_kernels.matmul.gated import Gated
from pallas_kernels.matmul.sm90 import gated_gemm
from pallas_kernels.norm.api import add_norm, sum_of_norms
from pallas_kernels.norm.types import Normed, Residual
from pallas_kernels.quantized import FP8
from pallas_kernels.rope import mosaic as rope_kernel
from pallas_kernels.rope.api import rotate_and_write
from pallas_kernels.rope.types import Rotation
from tests.pallas_kernels.cases import LAYER, Case, assert_rows_close
from tests.pallas_kernels.conftest import EVERY_WAY, SM80_ON_THE_GPU_TOO, ways
from tests.pallas_kernels.weights import random_weight

EPS = 0.1  # large enough to show


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape, std=1.0: (std * rng.standard_normal(shape)).astype(jnp.bfloat16)


def f32(x):
    return np.asarray(x).astype(np.float32)


def rms(x, weight=1.0):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * f32(weight)


def gelu(x):
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def run(function, backend, *args, **static):
    """Also checks that the Mosaic backend took its kernel for this shape."""
    traced = jax.jit(partial(function, backend=backend, **static)).trace(*args)
    assert ("mpmd_map" in str(traced.jaxpr)) == backend.is_mosaic
    return traced.lower().compile()(*args)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(8, 128, 64), (32, 4096, 128), (8, 896, 192), (16, 2880, 64), (1, 6144, 128), (1, 64, 64)],
)
@SM80_ON_THE_GPU_TOO
def test_matmul_partial_sums_add_up_to_the_product(backend, normal, rows, inputs, outputs):
    x, weight = normal(rows, inputs), normal(outputs, inputs)
    assert_rows_close(f32(run(matmul, backend, x, weight)).sum(0), f32(x) @ f32(weight).T, 4e-3)


@pytest.mark.parametrize("rows", [40, 128])
@ways("interpreter", "gpu")
def test_hopper_streams_bfloat16_weights_for_up_to_128_rows(backend, normal, rows):
    x, weight = normal(rows, 768), normal(128, 768, std=1 / 28)
    product = f32(x) @ f32(weight).T
    assert_rows_close(f32(run(matmul, backend, x, weight)).sum(0), product, 4e-3)
    out = run(gated_matmul, backend, x, weight, activation=jax.nn.gelu)
    assert_rows_close(out, gelu(product[:, :64]) * product[:, 64:], 8e-3)


@pytest.mark.parametrize("rows", [1, 8, 24])
@EVERY_WAY
def test_gated_matmul_multiplies_by_the_second_half_or_by_given_factors(backend, normal, rows):
    x, weight, factors = normal(rows, 1024), normal(256, 1024, std=1 / 32), normal(rows, 768)
    product = f32(x) @ f32(weight).T

    def gated(x, weight, factors, backend):
        return gated_matmul(x, weight, jax.nn.gelu, factors, backend=backend)

    out = run(gated, backend, x, weight, None)
    assert_rows_close(out, gelu(product[:, :128]) * product[:, 128:], 8e-3)
    out = run(gated, backend, x, weight, (factors, np.int32(2)))
    assert_rows_close(out, gelu(product) * f32(factors[:, 512:]), 8e-3)


@pytest.mark.parametrize("rows", [1, 5, 140])
@SM80_ON_THE_GPU_TOO
def test_the_matmuls_take_fp8_weights_at_any_number_of_rows(backend, normal, rows):
    weight, dense = random_weight("fp8", (128, 384), np.random.default_rng(0))
    x, factors = normal(rows, 384), normal(rows, 256)
    product = f32(x) @ dense.T

    def all_three(x, weight, factors, backend):
        gated = partial(gated_matmul, x, weight, jax.nn.gelu, backend=backend)
        return matmul(x, weight, backend=backend), gated(), gated(factors)

    terms, with_up, with_factors = run(all_three, backend, x, weight, (factors, np.int32(1)))
    assert_rows_close(f32(terms).sum(0), product, 4e-3)
    assert_rows_close(with_up, gelu(product[:, :64]) * product[:, 64:], 8e-3)
    assert_rows_close(with_factors, gelu(product) * f32(factors[:, 128:]), 8e-3)


@ways("interpreter", "gpu")
def test_one_row_keeps_all_its_bits_against_fp8_weights_at_any_magnitude(backend, normal):
    x = (f32(normal(1, 192)) * 2.0 ** np.linspace(-22, 27, 192)).astype(jnp.bfloat16)
    weight = FP8(np.eye(192, dtype=jnp.float8_e4m3fn), np.ones(192, np.float32))
    np.testing.assert_array_equal(f32(run(matmul, backend, x, weight)).sum(0), f32(x))


def test_a_gated_matmul_of_many_rows_takes_its_tiles_in_turn(backend, normal, monkeypatch):
    """Each block has several tiles, and the last tile of rows is partial."""
    monkeypatch.setattr(gated_gemm, "current_card", lambda: H100._replace(sms=4))
    monkeypatch.setattr(gated_gemm, "_BAND", 3)
    x, weight = normal(696, 192), normal(512, 192, std=1 / 14)
    gate, up = np.split(f32(x) @ f32(weight).T, 2, axis=1)
    out = run(gated_matmul, backend, x, weight, activation=jax.nn.gelu)
    assert_rows_close(out, gelu(gate) * up, 8e-3)


@pytest.mark.parametrize(
    ("rows", "width", "kind"),
    [(1, 2560, "plain"), (1, 576, "plain"), (1, 256, "fp8"), (8, 256, "plain")],
)
@SM80_ON_THE_GPU_TOO
def test_a_matmul_takes_a_deferred_norm_or_gate(backend, normal, rows, width, kind):
    weight, dense = random_weight(kind, (256, width), np.random.default_rng(0))
    hidden, terms, scalar = normal(rows, width), f32(normal(3, rows, width)), normal(1)
    (before, after), factors = normal(2, width), normal(rows, 3 * width)
    residual = Residual(hidden, terms, before, scalar)

    def all_three(residual, weight, backend):
        return (
            normed_matmul(Normed(residual, after, EPS), weight, jax.nn.gelu, backend=backend),
            normed_matmul(Normed(residual, None, EPS), weight, backend=backend),
            matmul(Gated.of(terms, factors, jnp.int32(2), jax.nn.gelu), weight, backend=backend),
        )

    (own, normed, (glu,)), (*twice, product), gated = run(all_three, backend, residual, weight)
    settled = (f32(hidden) + rms(terms.sum(0), before)) * f32(scalar)
    assert_rows_close(np.stack([own, *twice]), np.stack([settled] * 3), 6e-3)
    assert_rows_close(normed, rms(settled, after), 6e-3)
    gate, up = np.split(f32(normed) @ dense.T, 2, axis=1)
    assert_rows_close(glu, gelu(gate) * up, 8e-3)
    assert_rows_close(f32(product).sum(0), f32(own) @ dense.T, 4e-3)
    x = gelu(terms.sum(0)) * f32(factors[:, 2 * width :])
    assert_rows_close(f32(gated).sum(0), x @ dense.T, 6e-3)


@pytest.mark.parametrize(("rows", "width"), [(1, 1152), (1, 192), (8, 320)])
@SM80_ON_THE_GPU_TOO
def test_a_matmul_takes_a_deferred_gate_and_up_and_then_a_bias(backend, normal, rows, width):
    terms, weight, bias = f32(normal(2, rows, 2 * width)), normal(192, width), normal(192, std=9)

    def down(terms, weight, backend):
        x = Gated.of_halves(terms, jax.nn.gelu, jnp.bfloat16)
        return add_bias(matmul(x, weight, backend=backend), bias, backend)

    gate, up = np.split(terms.sum(0), 2, axis=1)
    (out,) = run(down, backend, terms, weight)
    assert_rows_close(out, (gelu(gate) * up) @ f32(weight).T + f32(bias), 6e-3)


@SM80_ON_THE_GPU_TOO
def test_sum_of_norms_norms_each_part_with_its_own_weight(backend, normal):
    parts = [(f32(normal(splits, 2, 320)), normal(320)) for splits in (1, 3)]
    out = run(sum_of_norms, backend, parts, eps=EPS, dtype=jnp.bfloat16)
    assert_rows_close(out, sum(rms(terms.sum(0), weight) for terms, weight in parts), 4e-3)


@pytest.mark.parametrize("width", [128, 2560, 2880])
@SM80_ON_THE_GPU_TOO
def test_add_norm_norms_adds_scales_and_norms_again(backend, normal, width):
    hidden, terms, scalar = normal(3, width), f32(normal(4, 3, width)), normal(1)
    before, after = normal(2, width)
    settled = (f32(hidden) + rms(terms.sum(0), before)) * f32(scalar)
    out = run(add_norm, backend, Residual(hidden, terms, before, scalar), after, eps=EPS)
    assert_rows_close(np.stack(out), np.stack([settled, rms(settled, after)]), 6e-3)

    out, normed = run(add_norm, backend, Residual(hidden, terms), None, eps=EPS)
    assert_rows_close(out, f32(hidden) + terms.sum(0), 4e-3)
    assert normed is None


@pytest.mark.parametrize(
    ("parts", "dim", "eps", "few_tokens"),
    [
        ("qkv", 256, EPS, 8),
        ("qkv", 256, EPS, 0),
        ("kv", 512, EPS, 8),
        ("q", 512, None, 0),
        ("qk", 256, EPS, 8),  # the keys are the values too
        ("qkv", 64, None, 8),
    ],
)
@SM80_ON_THE_GPU_TOO
def test_rotate_and_write_returns_queries_and_stores_the_rest(
    backend, layout, normal, parts, dim, eps, few_tokens, monkeypatch
):
    monkeypatch.setattr(rope_kernel, "_FEW_TOKENS", few_tokens)
    rope_kernel.rotate_and_write.clear_cache()
    case = Case(((2, 2), (0, 0), (3, 34)), dim=dim, kv_heads=2, padding=1)
    _, pool, batch, _ = case.build(layout)
    pool, heads = pool.with_data(jnp.ones_like(pool.data)), 4 * ("q" in parts)
    qkv, angles = f32(normal(2, 6, heads + 4 * ("k" in parts), dim)), f32(normal(6, dim // 2))
    q_norm, k_norm = normal(2, dim) if eps else (None, None)

    def rotated(x, weight):
        x = rms(x, weight) if eps else x
        turned = (x[..., : dim // 2] + 1j * x[..., dim // 2 :]) * np.exp(1j * angles[:, None])
        return np.concatenate([turned.real, turned.imag], axis=-1)

    rotation = Rotation(np.cos(angles), np.sin(angles))
    features = qkv
    if k_is_v := parts == "qk":
        features, qkv[:, :, -2:] = qkv[:, :, :-2], qkv[:, :, -4:-2]
    args = (features.reshape(2, 6, -1), rotation, pool, np.int32(LAYER), batch)
    norms = {"eps": eps, "q_norm": q_norm, "k_norm": k_norm}
    q, after = run(rotate_and_write, backend, *args, heads=heads, k_is_v=k_is_v, **norms)

    qkv, expected = qkv.sum(0), f32(pool.data)
    if heads:
        assert_rows_close(q, rotated(qkv[:, :heads], q_norm), 4e-3)
    if "k" in parts:
        values = rms(qkv[:, -2:]) if eps else qkv[:, -2:]
        kv = np.stack([rotated(qkv[:, -4:-2], k_norm), values], axis=1)
        for token, (sequence, position) in enumerate([(0, 0), (0, 1), (2, 31), (2, 32), (2, 33)]):
            page = int(batch.page_tables["kv"][sequence, position // 16])
            expected[layout.order(page, LAYER)][:, :, position % 16] = kv[token]
    assert_rows_close(after.data, expected, 4e-3)


@SM80_ON_THE_GPU_TOO
def test_rotate_and_write_quantises_each_head_for_an_fp8_pool(backend, layout, normal):
    _, pool, batch, _ = Case(((2, 18),), dim=256, kv_heads=2, padding=1, fp8=True).build(layout)
    qkv = f32(normal(3, 5, 256)) * np.array([1, 1e3, 1e-3, 0, 1], "f4")[:, None]
    qkv = qkv.astype(jnp.bfloat16)
    args = qkv.reshape(1, 3, -1), Rotation(np.ones((3, 128), "f4"), np.zeros((3, 128), "f4")), pool
    q, after = run(rotate_and_write, backend, *args, np.int32(LAYER), batch, heads=1)
    np.testing.assert_array_equal(q, qkv[:, :1], strict=True)

    place = (
        *layout.order(int(batch.page_tables["kv"][0, 1]), LAYER),
        slice(None),
        slice(None),
        slice(2),
    )
    values, scales = np.array(after.data), np.array(after.scales)
    expected = f32(qkv[:2, 1:]).reshape(2, 2, 2, 256).transpose(1, 2, 0, 3)
    np.testing.assert_allclose(scales[place], np.abs(expected).max(-1) / 448, rtol=1e-6, atol=1e-29)
    # Three bits of mantissa, and subnormals in steps of 2**-9.
    error = np.abs(f32(values[place].view(jnp.float8_e4m3fn)) * scales[place][..., None] - expected)
    assert (error <= np.abs(expected) / 16 + scales[place][..., None] / 1024).all()
    values[place], scales[place] = pool.data[place], pool.scales[place]
    np.testing.assert_equal((values, scales), jax.device_get((pool.data, pool.scales)))


@pytest.mark.parametrize(
    ("rows", "hidden", "kind"),
    [(1, 2880, "plain"), (32, 2880, "plain"), (1, 768, "fp8"), (8, 768, "fp8"), (200, 2112, "fp8")],
)
def test_each_fused_kernel_lowers_for_cuda(normal, rows, hidden, kind):
    case = Case(((1, 1),) * rows, dim=256, page=1, padding=0, fp8=kind == "fp8")
    _, pool, batch, _ = case.build(Layout.PAGE_MAJOR)
    x, (weight, _) = (
        normal(rows, hidden),
        random_weight(kind, (768, hidden), np.random.default_rng(0)),
    )

    def layer(pool):
        qkv = matmul(x, weight, backend=Backend.MOSAIC)
        rotation = Rotation(*f32(normal(2, rows, 128)))
        return (
            rotate_and_write(
                qkv, rotation, pool, np.int32(0), batch, heads=1, eps=EPS, backend=Backend.MOSAIC
            ),
            add_norm(Residual(x, x[None], x[0], x[0, :1]), x[-1], EPS, backend=Backend.MOSAIC),
            gated_matmul(x, weight, jax.nn.silu, backend=Backend.MOSAIC),
        )

    lowered = jax.jit(layer).trace(pool).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("@mosaic_gpu") == 4


@pytest.mark.parametrize(("inputs", "kernels"), [(32768, 1), (53248, 0)])
def test_a_row_too_wide_for_shared_memory_goes_to_xla(inputs, kernels):
    x, weight = (jax.ShapeDtypeStruct((n, inputs), jnp.bfloat16) for n in (1, 64))
    traced = jax.jit(partial(matmul, backend=Backend.MOSAIC)).trace(x, weight)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == kernels
