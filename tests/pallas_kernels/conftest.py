import jax
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kv_layout import Layout
from pallas_kernels import Backend
from pallas_kernels.attention.mosaic import gather


@pytest.fixture(params=list(Layout))
def layout(request):
    return request.param


def gather_row_by_row(source, source_row, target):
    @pl.loop(0, target.shape[0])
    def _(row):
        target[row] = source[divmod(source_row(row), source.shape[1])]


@pytest.fixture
def interpreter(monkeypatch):
    """Runs Mosaic kernels on the CPU, and fails the test on a race."""
    if jax.__version_info__ < (0, 12):
        pytest.skip("the Mosaic GPU interpreter needs JAX 0.12 for wgmma from registers")
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    # It runs no inline code. Only the GPU's tests cover the addresses in `gather`.
    monkeypatch.setattr(gather, "gather", gather_row_by_row)
    monkeypatch.setattr(gather, "await_gathers", lambda pending: None)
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
