import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kv_layout import Layout
from pallas_kernels import Backend
from pallas_kernels.attention.sm90 import gather
from pallas_kernels.matmul.sm90 import mxfp4
from pallas_kernels.mosaic import internals


@pytest.fixture(params=list(Layout))
def layout(request):
    return request.param


def gather_row_by_row(source, source_row, target):
    @pl.loop(0, target.shape[0])
    def _(row):
        target[row] = source[divmod(source_row(row), source.shape[1])]


def convert_whole_arrays(stored, exponents, strip):
    def halves(words):
        return words[..., None].view(jnp.bfloat16).astype(jnp.float32)

    exponents = jax.lax.dynamic_slice_in_dim(exponents[...].reshape(64, -1), 2 * strip, 2, axis=1)
    words = stored[...].view(jnp.int32).reshape(64, 2, 4)
    # A CPU flushes subnormals, so the codes are read from their bits.
    bits = jnp.stack(mxfp4.pairs(words), axis=2)[..., None].view(jnp.uint16).astype(jnp.int32)
    exponent, mantissa = bits >> 7 & 0xFF, bits & 0x7F
    codes = jnp.ldexp((mantissa + 128 * (exponent > 0)) / 128, exponent.clip(1) - 1)
    scales = halves(mxfp4.scale_pair(mxfp4.raised(exponents))) * 2.0**-126
    values = jnp.where(bits >> 15, -codes, codes) * scales[:, :, None, None]
    return values.reshape(64, 64).astype(jnp.bfloat16)


@pytest.fixture
def interpreter(monkeypatch):
    """Runs Mosaic kernels on the CPU, and fails the test on a race."""
    if jax.__version_info__ < (0, 12):
        pytest.skip("the Mosaic GPU interpreter needs JAX 0.12 for wgmma from registers")
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    # It runs no inline code. Only the GPU's tests cover the addresses and the registers there.
    monkeypatch.setattr(mxfp4, "convert", convert_whole_arrays)
    monkeypatch.setattr(gather, "gather", gather_row_by_row)
    monkeypatch.setattr(internals, "hint_last_copy", lambda: None)
    monkeypatch.setattr(internals, "cp_async_wait", lambda pending: None)
    params = plgpu.InterpretGPUParams(detect_races=True)
    with jax.default_device(jax.devices("cpu")[0]), plgpu.force_gpu_interpret_mode(params):
        yield
    assert not gpu_callbacks.get_races().races_found


@pytest.fixture(params=["xla", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    """Each way that a fused operation can run."""
    if request.param == "interpreter":
        request.getfixturevalue("interpreter")
    return Backend.XLA if request.param == "xla" else Backend.MOSAIC
