"""The choice of experts, against float32 NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.norm.types import Normed, Residual
from pallas_kernels.router.api import route
from pallas_kernels.router.xla import Routing
from tests.pallas_kernels.cases import assert_rows_close
from tests.pallas_kernels.conftest import ways
from tests.pallas_kernels.test_fused import EPS, f32, rms, run


@pytest.mark.parametrize(
    ("count", "k", "width", "like_gpt_oss"),
    [
        (6, 3, 192, True),
        (5, 2, 128, False),
        pytest.param(128, 8, 2816, False, marks=pytest.mark.gpu),
    ],
)
@ways("xla", "interpreter", "gpu")
def test_a_token_takes_its_best_experts_and_a_tie_goes_to_the_first(
    backend, count, k, width, like_gpt_oss, request
):
    if count > 8 and "interpreter" in request.node.name:
        pytest.skip("too large for the interpreter")
    rng = np.random.default_rng(0)
    hidden, norm, weight = (
        rng.standard_normal(shape).astype(jnp.bfloat16)
        for shape in ((1, width), (width,), (count, width))
    )
    extra, best = (
        rng.random(count).astype(jnp.bfloat16),
        np.argmax(weight @ rms(f32(hidden), norm)[0]),
    )
    weight[best - 1], extra[best - 1] = weight[best], extra[best]
    bias, gains = (extra, None) if like_gpt_oss else (None, extra)
    routing = Routing(weight, bias, gains, k, width**-0.5)

    own, normed, (chosen, weights) = run(
        route, backend, Normed(Residual(hidden), norm, EPS), routing
    )
    np.testing.assert_array_equal(own, hidden)
    assert_rows_close(normed, rms(f32(hidden), norm), 4e-3)
    logits = (f32(weight) * f32(normed)).sum(axis=1) * width**-0.5 + f32(extra) * like_gpt_oss
    expected = np.argsort(-logits, kind="stable")[:k]
    assert chosen.tolist() == [expected.tolist()]
    odds = np.exp(logits[expected]) / np.exp(logits[expected]).sum()
    np.testing.assert_allclose(
        weights[0], odds * (1 if like_gpt_oss else f32(extra)[expected]), 1e-4
    )
