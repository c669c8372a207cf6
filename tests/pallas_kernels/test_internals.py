"""What the kernels take from beneath Pallas, and how they do without it."""

import re
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.mosaic.gpu import core

from pallas_kernels import Backend
from pallas_kernels.matmul.sm90 import tiled_gemm
from pallas_kernels.matmul.sm90.weights import Weights
from pallas_kernels.mosaic import internals
from pallas_kernels.norm.api import add_norm
from pallas_kernels.norm.types import Residual
from tests.pallas_kernels.weights import random_weight


@pytest.fixture
def warnings_logged(caplog, monkeypatch):
    monkeypatch.setattr(internals, "_warn_once", cache(internals._warn_once.__wrapped__))
    return lambda: [record.message for record in caplog.records if record.name == "pallas_kernels"]


def kernel_hash(function, *shape):
    traced = jax.jit(function).trace(jax.ShapeDtypeStruct(shape, jnp.bfloat16))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    return re.search(r'kernel_hash = "(.*?)", ', text)[1]


def matmul_hash(rows, tiles=1):
    weight, _ = random_weight("fp8", (128, 256), np.random.default_rng(0))
    return kernel_hash(lambda x: tiled_gemm.matmul(x, Weights.of(weight)), tiles, rows, 256)


def test_a_kernel_has_one_hash_in_every_program_so_that_it_is_compiled_once():
    def norm_hash(rows):
        return kernel_hash(
            lambda x: add_norm(Residual(x), x[0], 0.1, backend=Backend.MOSAIC), rows, 128
        )

    assert norm_hash(2) == norm_hash(2) != norm_hash(3)


def test_a_jax_that_cannot_be_patched_to_share_kernels_gets_one_warning(
    monkeypatch, warnings_logged
):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    monkeypatch.delattr(core, "_run_serde_pass", raising=False)
    for _ in range(2):
        internals.share_compiled_kernels()
    [message] = warnings_logged()
    assert "cannot share" in message and not hasattr(core, "_run_serde_pass")


@pytest.mark.parametrize(("tiles", "hinted"), [(1, True), (2, False)])
def test_weights_that_are_read_once_are_the_first_to_leave_the_l2_cache(
    monkeypatch, warnings_logged, tiles, hinted
):
    usual = matmul_hash(128, tiles)
    monkeypatch.setattr(internals, "_EVICT_FIRST", 0)
    assert (matmul_hash(128, tiles) != usual) == hinted and not warnings_logged()


class Unrecognised:
    """A dialect in which no operation is of the class that is asked for."""

    def __getattr__(self, name):
        return Unrecognised


@pytest.mark.parametrize("dialect", [object(), Unrecognised()], ids=["renamed", "unrecognised"])
def test_a_jax_that_takes_no_l2_hint_gets_plain_copies_and_one_warning(
    monkeypatch, warnings_logged, dialect
):
    monkeypatch.setattr(internals, "await_inputs", lambda: None)  # which is inline code too
    hinted = matmul_hash(8)
    monkeypatch.setattr(internals, "nvvm", dialect)
    monkeypatch.setattr(internals, "llvm", dialect)
    plain = matmul_hash(8)
    monkeypatch.setattr(internals, "_EVICT_FIRST", 0)
    assert matmul_hash(8) == plain != hinted
    [message] = warnings_logged()
    assert "no L2 hint" in message
