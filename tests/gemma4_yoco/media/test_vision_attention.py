"""The vision tower's attention, which runs on the paged kernels, against float32 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from gemma4_yoco.models.towers import vision
from pallas_kernels import Backend
from tests.pallas_kernels.cases import assert_rows_close

PATCHES, LENGTHS = 630, (630, 9, 513)
ON_THE_GPU = [
    pytest.param(backend, dim, marks=pytest.mark.gpu)
    for backend in (Backend.MOSAIC, Backend.MOSAIC_SM80)
    for dim in (64, 72)  # E4B's and 31B's
]


def attend(backend, dim):
    shape = 3, len(LENGTHS), PATCHES, 2, dim
    q, k, v = np.random.default_rng(0).normal(0, 0.5, shape).astype(jnp.bfloat16)
    return jax.jit(vision._attend), (q, k, v, vision._Context(0, 0, np.array(LENGTHS), backend))


@pytest.mark.parametrize(("backend", "dim"), [(Backend.XLA, 72), *ON_THE_GPU])
def test_a_patch_sees_all_of_its_image_and_no_padding(backend, dim):
    function, arguments = attend(backend, dim)
    out = function(*arguments)
    assert jnp.isfinite(out).all()
    for image, length in enumerate(LENGTHS):
        q, k, v = (x[image, :length].astype(np.float32).swapaxes(0, 1) for x in arguments[:3])
        expected = softmax(q @ k.mT, axis=-1) @ v
        assert_rows_close(out[image, :length], expected.swapaxes(0, 1), 8e-3)


def test_a_head_of_72_lowers_for_cuda():
    function, arguments = attend(Backend.MOSAIC, 72)
    assert "mosaic_gpu" in function.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
