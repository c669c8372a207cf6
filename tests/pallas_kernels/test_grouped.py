"""The matmuls on grouped and W8A8 weights, against float32 NumPy."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Backend
from pallas_kernels.matmul import api
from pallas_kernels.matmul.api import float32_matmul, gated_matmul, matmul, normed_matmul
from pallas_kernels.matmul.gated import Gated
from pallas_kernels.matmul.sm90 import tuning
from pallas_kernels.matmul.sm90.grouped import GroupedWeights
from pallas_kernels.norm.types import Normed, Residual
from pallas_kernels.quantized import W8A8, dequantize
from tests.pallas_kernels.cases import assert_rows_close
from tests.pallas_kernels.conftest import ways
from tests.pallas_kernels.published import packed
from tests.pallas_kernels.test_fused import EPS, f32, gelu, rms, run
from tests.pallas_kernels.weights import GROUPED, random_weight

SLOW = pytest.mark.slow
ON_HOPPER = ways("interpreter", "gpu")


def operands(kind, rows, inputs, outputs=128):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, inputs)).astype(jnp.bfloat16)
    return x, *random_weight(kind, (outputs, inputs), rng)


def glu(product):
    gate, up = np.split(product, 2, axis=1)
    return gelu(gate) * up


def lowered_for_cuda(function, *args, **static):
    traced = jax.jit(partial(function, backend=Backend.MOSAIC, **static)).trace(*args)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("kind", GROUPED)
def test_packing_keeps_every_weight(kind):
    _, weight, dense = operands(kind, 1, 256)
    rows = np.array([[5, 127], [0, 5]])
    both = jax.jit(lambda x: (dequantize(x, "f4"), x.take(rows).dequantize("f4")))(weight)
    np.testing.assert_allclose(both[0], dense, 1e-6, 1e-8)
    np.testing.assert_allclose(both[1], dense[rows], 1e-6, 1e-8)


def test_xla_converts_a_grouped_weight_a_block_at_a_time():
    x, weight, dense = operands("q4_k", 3, 1024, 8500)  # the last block is not whole
    compiled = jax.jit(partial(matmul, backend=Backend.XLA)).lower(f32(x), weight).compile()
    assert_rows_close(compiled(f32(x), weight)[0], f32(x) @ dense.T, 2e-5)
    assert compiled.memory_analysis().temp_size_in_bytes < dense.nbytes / 3


# Up to 16 rows scale their sums, unless there are offsets. More rows scale the weights.
CASES = [
    ("q4_0", 1, 2560),
    ("awq", 1, 384),
    ("nvfp4", 1, 192),
    ("q4_k", 1, 64),
    ("awq", 8, 384),
    ("q6_k", 16, 128),
    ("q4_k", 8, 64),
    ("q6_k", 32, 64),
    ("fp8-block", 140, 64),
    pytest.param("int8-zeros", 8, 256, marks=SLOW),
]


@ways("interpreter", "gpu", "sm80-gpu")
@pytest.mark.parametrize(("kind", "rows", "inputs"), CASES)
def test_the_kernels_convert_each_format(backend, kind, rows, inputs):
    x, weight, dense = operands(kind, rows, inputs, 64)
    assert_rows_close(f32(run(matmul, backend, x, weight)).sum(0), f32(x) @ dense.T, 4e-3)


def test_sm80_ends_a_block_that_is_not_whole_with_zeros(interpreter):
    x, weight, dense = operands("nvfp4", 1, 320, 64)
    out = run(matmul, Backend.MOSAIC_SM80, x, weight)
    assert_rows_close(f32(out).sum(0), f32(x) @ dense.T, 4e-3)


@ON_HOPPER
def test_one_row_is_normed_in_the_kernel_and_its_scales_are_not_rounded(backend):
    x, weight, dense = operands("q4_0", 1, 256)

    def all_three(x, weight, backend):
        normed = partial(normed_matmul, Normed(Residual(x), x[0], EPS), weight, backend=backend)
        return normed()[2], normed(jax.nn.gelu)[2][0], float32_matmul(x, weight, backend=backend)

    terms, gated, logits = run(all_three, backend, x, weight)
    product = f32(rms(f32(x), x).astype(x.dtype)) @ dense.T
    assert_rows_close(f32(terms).sum(0), product, 4e-3)
    assert_rows_close(gated, glu(product), 8e-3)
    assert_rows_close(logits, f32(x) @ dense.T, 2e-5)


@ON_HOPPER
@pytest.mark.parametrize("rows", [1, 8])
def test_a_gate_and_an_up_give_the_same_apart_as_together(backend, rows):
    def down_of_both(x, weight, backend):
        halves = Gated.of_halves(matmul(x, weight, backend=backend), jax.nn.gelu, x.dtype)
        together = gated_matmul(x, weight, jax.nn.gelu, backend=backend)
        return together, matmul(halves, weight, backend=backend).sum(0)

    x, weight, dense = operands("q4_0", rows, 128, 256)
    together, out = run(down_of_both, backend, x, weight)
    assert_rows_close(together, glu(f32(x) @ dense.T), 8e-3)
    assert_rows_close(out, f32(together) @ dense.T, 8e-3)


@pytest.mark.parametrize("kind", GROUPED)
def test_every_plan_fits_shared_memory(kind):
    for inputs, outputs, rows, matrices in itertools.product(
        (256, 2560, 21504, 32768), (128, 4224, 43008), (1, 8, 32), (1, 2)
    ):
        weight = packed(kind, outputs, inputs)
        weights = jax.eval_shape(partial(GroupedWeights.of, matrices=matrices), weight)
        plan = tuning.plan(rows, weights, split_k=matrices == 1)
        stage = weights.stage_bytes(plan.size) + 2 * max(rows, 8) * plan.size
        assert min(plan) >= 1
        assert plan.warpgroups * plan.stages * stage + 2 * inputs * (rows == 1) <= 222 * 1024


def test_many_rows_convert_a_weight_once(monkeypatch):
    monkeypatch.setattr(api, "_CONVERT_ONCE_ROWS", 136)
    x, weight, dense = operands("q4_0", 136, 128)
    assert "@mosaic_gpu" not in lowered_for_cuda(matmul, x, weight)
    out = jax.jit(partial(matmul, backend=Backend.MOSAIC))(x, weight)
    assert_rows_close(out[0], f32(x) @ dense.T, 4e-3)


def rounded_to_fp8(x):
    scales = np.abs(f32(x)).max(1, keepdims=True) * np.float32(1 / 448)
    return f32((f32(x) / scales).astype(jnp.float8_e4m3fn)) * scales


@ways("xla", "interpreter", "gpu")
def test_w8a8_rounds_each_row_at_its_own_scale(backend):
    x, weight, dense = operands("fp8", 520, 256, 256)
    x *= np.linspace(0.5, 2, len(x)).astype(x.dtype)[:, None]

    def both(x, weight, backend):
        gated = gated_matmul(x, weight, jax.nn.gelu, backend=backend)
        return gated, matmul(x, weight, backend=backend)[0]

    gated, plain = run(both, backend, x, W8A8(weight, in_float32=False))
    assert_rows_close(plain, rounded_to_fp8(x) @ dense.T, 6e-3)
    assert_rows_close(gated, glu(rounded_to_fp8(x) @ dense.T), 1e-2)


@pytest.mark.parametrize(("kind", "rows", "inputs"), CASES)
def test_the_kernels_lower_for_cuda(kind, rows, inputs):
    x, weight, _ = operands(kind, rows, inputs)
    assert "@mosaic_gpu" in lowered_for_cuda(gated_matmul, x, weight, activation=jax.nn.gelu)


def test_w8a8_lowers_to_the_fp8_tensor_cores():
    x, weight, _ = operands("fp8", 512, 256, 256)
    weight = W8A8(weight, in_float32=False)
    assert "@mosaic_gpu" in lowered_for_cuda(gated_matmul, x, weight, activation=jax.nn.gelu)
    dots = [line for line in lowered_for_cuda(matmul, x, weight).split("\n") if "dot_gen" in line]
    assert [line.count("f8E4M3FN") for line in dots] == [2]
