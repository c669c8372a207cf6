import re

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from gemma4_yoco.sampling.params import SamplingParams
from gemma4_yoco.sampling.sampler import Sampling, _cutoffs, _ordered_bits, sample, top_k

VOCAB, DRAWS = 24, 20_000
jitted = jax.jit(sample)


def params(**settings):
    return SamplingParams(
        **{"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 7} | settings
    )


def distribution(logits, p):
    """The filters as transformers states them, by sorting, with ties at a boundary kept."""
    probs = np.exp((logits.astype(np.float64) - logits.max()) / p.temperature)
    if 0 < p.top_k < len(probs):
        probs[logits < np.sort(logits)[-p.top_k]] = 0
    probs /= probs.sum()
    if p.top_p < 1:
        order = np.argsort(-logits)
        before = np.cumsum(probs[order]) - probs[order]
        probs[logits < logits[order][before < p.top_p].min()] = 0
    probs[probs < p.min_p * probs.max()] = 0
    return probs / probs.sum()


def draw(logits, p):
    """A token for each of many positions."""
    sampling = jax.tree.map(lambda x: x.repeat(DRAWS, axis=0), Sampling.of([p], 1))
    return np.asarray(jitted(np.tile(logits, (DRAWS, 1)), sampling, np.arange(DRAWS)))


@pytest.fixture
def logits():
    return np.random.default_rng(0).normal(0, 1.5, VOCAB).astype(np.float32)


def test_the_cutoffs_keep_exactly_what_sorting_keeps():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (200, 1000)).astype(np.float32)
    logits[:40] = logits[:40].round()  # ties, and zeros of both signs
    logits[40:80] -= 50
    logits[80:120] = 1 + rng.integers(0, 2000, (40, 1000)) * 2.0**-23  # neighbouring floats
    logits[120:160, ::3] = -np.inf
    rows = [
        params(
            temperature=rng.choice([0.5, 1, 2]),
            top_k=rng.choice([-1, 0, 1, 2, 50, 64, 65, 450, 999, 1000, 5000]),
            top_p=rng.choice([1e-60, 0.1234, 0.6543, 0.9513, 1]),
            min_p=rng.choice([0, 0, 0.05, 0.5]),
        )
        for _ in logits
    ]
    sampling = Sampling.of(rows, len(rows))
    odds = np.exp((logits - logits.max(axis=1, keepdims=True)) / sampling.temperature[:, None])
    cutoffs = jax.jit(lambda x: _cutoffs(x, top_k(x, 64)[0], sampling, search=True))(logits)
    kept = _ordered_bits(logits) >= cutoffs[:, None]
    kept &= np.isfinite(logits) & (odds >= sampling.min_p[:, None])
    expected = [distribution(row, p) > 0 for row, p in zip(logits, rows, strict=True)]
    np.testing.assert_array_equal(kept, expected)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 2, "top_p": 0.6},
        {"top_k": 8, "top_p": 0.8},
        {"temperature": 1.5, "min_p": 0.2},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(logits, settings):
    probs = distribution(logits, params(**settings))
    counts = np.bincount(draw(logits, params(**settings)), minlength=VOCAB)
    deviation = np.sqrt(DRAWS * probs * (1 - probs))
    assert np.all(np.abs(counts - DRAWS * probs) <= 4 * deviation + (probs > 0))


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-40, 2e-38, 1e-6])
def test_zero_and_tiny_temperatures_take_the_likeliest_token(logits, temperature):
    assert set(draw(logits * 100, params(temperature=temperature))) == {logits.argmax()}


def test_a_greedy_tie_goes_to_the_lower_id(logits):
    logits[[5, 9]] = 10
    assert set(draw(logits, params(temperature=0))) == {5}


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("where", [3, slice(None)])
def test_a_row_that_is_not_finite_still_gives_an_id(logits, poison, where):
    logits[where] = poison
    assert set(draw(logits, params(top_k=5, top_p=0.9))) <= set(range(VOCAB))


def test_a_draw_does_not_depend_on_the_rest_of_the_batch():
    logits = np.random.default_rng(1).normal(size=(6, 500)).astype(np.float32)
    rows = [params(seed=i, top_k=30 * i, top_p=1 - i / 20) for i in range(6)]
    positions = np.arange(6) * 11
    together = jitted(logits, Sampling.of(rows, 6), positions)
    for i, row in enumerate(rows):
        assert jitted(logits[[i]], Sampling.of([row], 1), positions[[i]])[0] == together[i]


def test_ties_with_the_kth_are_drawn_from_beyond_the_shortlist():
    logits = np.zeros((6, 500), np.float32)
    few, every = (Sampling.of([params(top_k=k)] * 6, 6) for k in (5, 0))
    tokens = jitted(logits, few, np.arange(6))
    np.testing.assert_array_equal(tokens, jitted(logits, every, np.arange(6)))
    assert tokens.max() >= 64


def test_both_halves_of_a_seed_count_and_no_seed_is_fresh_each_time(logits):
    seeds = [1, 1, 2, 2**32 + 1, None, None]
    runs = [draw(logits, params(seed=seed)).tobytes() for seed in seeds]
    assert runs[0] == runs[1] and len(set(runs)) == 5


def test_padding_rows_are_greedy_and_unresolved_settings_are_refused():
    assert Sampling.of([params()], 3).temperature.tolist() == [1, 0, 0]
    with pytest.raises(ValueError, match="resolved"):
        Sampling.of([SamplingParams()], 1)


def test_a_gpus_program_has_no_loop_and_greedy_rows_skip_it(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    logits = jax.ShapeDtypeStruct((2, 262_144), np.float32)
    traced = jax.jit(lambda *args: sample(*args)).trace(logits, Sampling.of([], 2), np.arange(2))
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.reduce" in program
    assert "stablehlo.while" not in program
    assert not re.search(r"(stablehlo.sort|top_k)[^\n]*x262144x", program)  # only shortlists
    [branch] = [each for each in traced.jaxpr.eqns if each.primitive.name == "cond"]
    assert [each.primitive.name for each in branch.params["branches"][0].eqns] == ["argmax"]


@pytest.mark.parametrize(("vocab", "k"), [(30, 20), (300, 0), (5000, 1), (5000, 20)])
def test_top_logprobs_are_those_of_a_full_sort(vocab, k):
    values = np.random.default_rng(2).normal(-9, 1, (4, vocab)).astype(np.float32)
    values[1] = values[1].round()
    values[2, :-3] = -np.inf
    values[3, :25] += 5  # all of the best in one block
    top, ids = jax.jit(top_k, static_argnums=1)(values, k)
    expected = np.argsort(-values, kind="stable")[:, :k]
    np.testing.assert_array_equal(ids, expected)
    np.testing.assert_array_equal(top, np.take_along_axis(values, expected, axis=1))


def test_branches_nest_two_deep_at_most(logits):
    """With a third level, a decode step whose kernels run side by side never ends on a GPU."""

    def depth(jaxpr):
        inner = (
            (eqn.primitive.name == "cond") + depth(own)
            for eqn in jaxpr.eqns
            for own in jaxprs_in_params(eqn.params)
        )
        return max(inner, default=0)

    def processed(logits, sampling, wanted):
        return sample(logits, sampling, np.arange(1), (wanted, lambda x: x + 1))

    assert depth(jax.make_jaxpr(processed)(logits[None], Sampling.of([params()], 1), True)) == 2
