"""The mixture of experts, against float32 NumPy on one (token, choice) pair at a time."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Backend
from pallas_kernels.grouped_matmul.api import experts
from tests.pallas_kernels.cases import assert_rows_close
from tests.pallas_kernels.conftest import EVERY_WAY
from tests.pallas_kernels.weights import random_weight

TOLERANCE = {jnp.bfloat16: 8e-3, jnp.float32: 2e-5}


def glu(gate, up):
    return gate * jax.nn.sigmoid(gate) * (up + 1)


@dataclass(frozen=True)
class Mixture:
    kind: str
    tokens: int
    like_gpt_oss: bool = False  # biases, and interleaved rows
    experts: int = 5
    k: int = 2
    hidden: int = 128
    size: int = 64

    def __str__(self):
        return "-".join(map(str, vars(self).values()))

    def build(self, dtype):
        """Expert 1 is never chosen and holds NaN, expert 0 is crowded, and token 2 is padding."""
        rng = np.random.default_rng(0)
        x = rng.standard_normal((self.tokens, self.hidden)).astype(dtype)
        scores = rng.random((self.tokens, self.experts))
        scores[:, :2] += [0.7, -1]
        chosen = np.argsort(-scores)[:, : self.k].astype(np.int32)
        chosen[2:3], x[2:3], chosen[3:4, 0] = -1, np.nan, self.experts
        weights = rng.random(chosen.shape, "f4")
        shapes = (self.experts, 2 * self.size, self.hidden), (self.experts, self.hidden, self.size)
        stored, dense = zip(*(random_weight(self.kind, s, rng, dtype) for s in shapes), strict=True)
        for weight in stored:
            jax.tree.leaves(weight)[-1][1] = 255 if self.kind == "mxfp4" else np.nan
        biases = [(rng.standard_normal(s[:2]) * self.like_gpt_oss).astype(dtype) for s in shapes]

        expected = np.zeros(x.shape, "f4")
        for (token, choice), e in np.ndenumerate(chosen):
            if 0 <= e < self.experts:
                both = dense[0][e] @ x[token].astype("f4") + biases[0][e]
                gate, up = both.reshape(-1, 2).T if self.like_gpt_oss else both.reshape(2, -1)
                inner = gate / (1 + np.exp(-gate)) * (up + 1)
                expected[token] += weights[token, choice] * (dense[1][e] @ inner + biases[1][e])
        named = dict(zip(("gate_up_bias", "down_bias"), biases, strict=True))
        return (x, chosen, weights, *stored), named if self.like_gpt_oss else {}, expected

    def function(self, backend):
        return jax.jit(partial(experts, glu=glu, interleaved=self.like_gpt_oss, backend=backend))


CORE = [
    Mixture("plain", 1),
    Mixture("mxfp4", 1, like_gpt_oss=True, hidden=192, size=192),
    Mixture("mxfp4", 1, hidden=256, size=64),
    Mixture("plain", 150, like_gpt_oss=True, experts=4),
    Mixture("mxfp4", 8, like_gpt_oss=True, hidden=192, size=192),
    Mixture("fp8", 21, hidden=256),
    Mixture("nvfp4", 4, experts=3, hidden=64),
]
WIDE = [
    *(Mixture(kind, 1, False, 16, 8, 2816, 704) for kind in ("plain", "fp8", "q4_0")),
    Mixture("q4_0", 8, False, 16, 8, 2816, 704),
    Mixture("mxfp4", 1, True, 6, 4, 2880, 2880),
    *(Mixture(kind, n, False, 16, 8, 2816, 704) for kind in ("plain", "fp8") for n in (8, 64, 300)),
    *(
        Mixture(kind, n, True, 6, 4, 2880, 2880)
        for kind in ("plain", "mxfp4", "fp8")
        for n in (8, 200)
    ),
]


def check(case, backend, dtype=jnp.bfloat16):
    args, biases, expected = case.build(dtype)
    out = case.function(backend)(*args, **biases)
    assert out.dtype == dtype
    assert_rows_close(out, expected, TOLERANCE[dtype])


@pytest.mark.parametrize("backend", [Backend.XLA, Backend.REFERENCE])
@pytest.mark.parametrize("case", CORE, ids=str)
def test_portable_backends_match_numpy(case, backend):
    check(case, backend, jnp.float32)


@pytest.mark.parametrize("case", CORE, ids=str)
def test_mosaic_matches_numpy_in_the_interpreter(case, interpreter):
    check(case, Backend.MOSAIC)


@EVERY_WAY
def test_a_lone_token_skips_choices_outside_the_experts(backend):
    case = Mixture("plain", 4, k=3)
    (*per_token, gate_up, down), _, expected = case.build(jnp.bfloat16)
    for token in (np.s_[2:3], np.s_[3:4]):
        out = case.function(backend)(*(x[token] for x in per_token), gate_up, down)
        assert_rows_close(out, expected[token], TOLERANCE[jnp.bfloat16])


@pytest.mark.gpu
@pytest.mark.parametrize("case", CORE + WIDE, ids=str)
def test_mosaic_matches_numpy_on_the_gpu(case):
    check(case, Backend.MOSAIC)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [case for case in CORE + WIDE if not case.like_gpt_oss], ids=str)
def test_sm80_matches_numpy_on_the_gpu(case, as_for_ampere):
    check(case, Backend.MOSAIC_SM80)


@pytest.mark.parametrize("case", CORE, ids=str)
def test_mosaic_lowers_for_cuda(case):
    args, biases, _ = case.build(jnp.bfloat16)
    lowered = (
        case.function(Backend.MOSAIC).trace(*args, **biases).lower(lowering_platforms=("cuda",))
    )
    assert lowered.as_text().count("@mosaic_gpu") == 2


@pytest.mark.parametrize("kind", ["plain", "mxfp4", "fp8"])
def test_xla_converts_one_expert_at_a_time(kind):
    case = Mixture(kind, 4, experts=64, hidden=256, size=128)
    args, _, expected = case.build(jnp.bfloat16)
    compiled = case.function(Backend.XLA).lower(*args).compile()
    assert_rows_close(compiled(*args), expected, TOLERANCE[jnp.bfloat16])
    one_expert = 3 * case.hidden * case.size * 4
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * one_expert


def test_operands_of_the_wrong_shape_are_refused():
    (x, chosen, weights, gate_up, down), _, _ = Mixture("mxfp4", 4).build(jnp.float32)
    for message, args in {
        "x must be": (x[:, :64], chosen, weights, gate_up, down),
        "weights must be": (x, chosen, weights[:, :1], gate_up, down),
        "gate_up must be": (x, chosen, weights, down, down),
    }.items():
        with pytest.raises(ValueError, match=message):
            experts(*args, glu, backend=Backend.XLA)
