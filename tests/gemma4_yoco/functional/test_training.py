"""`logprobs` and its gradients, against torch's (scripts/tools/make_tuning_goldens.py)."""

import math
import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file

from gemma4_yoco import InputError, load, logprobs, state_dict
from gemma4_yoco.checkpoint.presets import PRESETS
from pallas_kernels.attention import contiguous
from tests.gemma4_yoco.goldens import GOLDENS, assert_close, goldens_of

E4B, EXPERTS = "gemma4-e4b-like", "gemma4-26b-like"
slow = pytest.mark.slow


@cache
def model_of(name):
    return load(GOLDENS / name)


def recorded(name):
    return load_file(GOLDENS / "tuning" / f"gradients-{name}.safetensors")


def summed(model, tokens, lengths, start):
    scores = logprobs(model, tokens, lengths, start)
    return scores.sum(), scores


gradient = jax.jit(jax.grad(summed, has_aux=True), static_argnames="start")


def assert_as_in_torch(name, start, gradients, scores):
    golden = recorded(name)
    assert_close(scores, golden.pop(f"{start}/logprobs"))
    theirs = {key.partition("/")[2]: x for key, x in golden.items() if key.startswith(f"{start}/")}
    ours = state_dict(jax.device_get(gradients))
    # transformers holds `layer_scalar` as a buffer, which gets no gradient.
    assert {key for key in ours if "layer_scalar" not in key} == theirs.keys()
    for key, expected in theirs.items():
        actual = np.asarray(ours[key])
        if actual.ndim > expected.ndim:
            actual = actual @ np.cos(np.arange(actual.shape[-1]))
        scale = np.abs(expected).max()  # a gradient has no natural unit
        assert_close(actual / scale, expected / scale, key)


@pytest.mark.parametrize(
    ("name", "start"), [(E4B, 1), (E4B, 33), pytest.param(EXPERTS, 33, marks=slow)]
)
def test_every_weights_gradient_is_torchs(name, start):
    golden = recorded(name)
    results = gradient(model_of(name), golden["tokens"], golden["lengths"], start)
    assert_as_in_torch(name, start, *results)


@pytest.mark.parametrize(
    "how", ["explicit", pytest.param("auto", marks=slow), pytest.param("shard_map", marks=slow)]
)
def test_a_batch_can_be_sharded_over_a_data_axis(how):
    golden, run = recorded(E4B), partial(gradient, start=33)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto if how == "auto" else AxisType.Explicit,))
    rows = jax.device_put((golden["tokens"], golden["lengths"]), NamedSharding(mesh, P("data")))
    if how == "shard_map":
        specs = {"in_specs": (P(), P("data"), P("data")), "out_specs": (P(), P("data"))}
        run = jax.jit(jax.shard_map(run, mesh=mesh, **specs))
    with jax.set_mesh(mesh):
        gradients, scores = run(model_of(E4B), *rows)
    assert scores.sharding.shard_shape(scores.shape) == (1, 12)
    assert_as_in_torch(E4B, 33, gradients, scores)


@pytest.mark.parametrize(
    "name", ["gemma4-e2b-like", "llama3", pytest.param("gemma4-12b-like", marks=slow)]
)
def test_lists_of_several_lengths_are_scored_as_in_transformers(name):
    goldens = goldens_of(name)
    scores = logprobs(model_of(name), [golden.prompt.tolist() for golden in goldens])
    for row, golden in zip(scores, goldens, strict=True):
        assert_close(row, np.pad(golden.prompt_logprobs, (0, 101 - len(golden.prompt))))


@pytest.mark.parametrize(("queries", "window"), [(300, None), (70, None), (300, 50), (70, 100)])
def test_attention_by_blocks_is_plain_attention(queries, window):
    rng = np.random.default_rng(0)
    q, k, v, sinks = (rng.normal(size=s) for s in [(queries, 4, 8), (300, 2, 8), (300, 2, 8), 4])
    age = np.arange(300 - queries, 300)[:, None] - np.arange(300)
    weights = np.exp(np.einsum("thd,khd->htk", q, k.repeat(2, 1)) / 3)
    weights *= (age >= 0) & (age < (window or 300))
    weights /= weights.sum(-1, keepdims=True) + np.exp(sinks)[:, None, None]
    attend = jax.jit(partial(contiguous.attend, window=window, scale=1 / 3, block=64))
    assert_close(attend(q, k, v, sinks=sinks), np.einsum("htk,khd->thd", weights, v.repeat(2, 1)))


def test_memory_is_linear_and_start_saves_flops_in_the_backward_pass_too(monkeypatch):
    sizes = {"vocab_size": 5000, "vocab_size_per_layer_input": 5000}
    monkeypatch.setitem(PRESETS, "tiny", PRESETS["tiny"] | sizes)
    model, width = load("random:tiny"), 4096
    tokens = jax.ShapeDtypeStruct((1, width), jnp.int32)
    whole, ours = (gradient.lower(model, tokens, None, start) for start in (1, width - 256))
    shapes = re.findall(r"tensor<((?:\d+x)+)", whole.as_text())
    largest = max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)
    assert largest < width * width  # less than one head's scores, or all rows' logits
    assert ours.cost_analysis()["flops"] < whole.cost_analysis()["flops"] / 1.4


def test_under_jit_a_bad_sequence_alone_gets_nan():
    golden = recorded(E4B)
    _, scores = gradient(model_of(E4B), golden["tokens"], np.array([45, 46], np.int32), 33)
    assert_close(scores[0], golden["33/logprobs"][0])
    assert np.isnan(scores[1]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: logprobs(model, [[1, 2]], start=2), "leaves none"),
        (lambda model: logprobs(model, [[1, 2]], start=0), "at least 1"),
        (lambda model: logprobs(model, [[1, 999]]), "outside the vocabulary"),
        (lambda model: logprobs(model, [1, 2]), "list of prompts"),
        (lambda model: jax.jit(partial(logprobs, model, [[1, 2]]))(start=1), "must be static"),
        (lambda _: logprobs("a/b", [[1, 2]]), "must come from load"),
        (lambda _: logprobs(model_of("qwen3.5"), [[1, 2]]), "recurrent"),
        (lambda _: logprobs(model_of("gpt-oss"), [[1, 2]]), "quantised"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(model_of(E4B))
