"""Quantising while loading, against a plain model whose weights were rounded beforehand."""

import re

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gemma4_yoco import LLM, init_cache, load, prefill
from gemma4_yoco.checkpoint import open_checkpoint, stream
from gemma4_yoco.engine.config import EngineArgs, resolve
from gemma4_yoco.errors import SettingError
from gemma4_yoco.models.registry import weight_bytes
from gemma4_yoco.models.rounding import to_int4
from gemma4_yoco.runtime import device
from pallas_kernels.quantized import dequantize
from tests.gemma4_yoco.goldens import (
    GOLDENS,
    QUANTIZED,
    TOLERANCE,
    assert_close,
    assert_same_weights,
    goldens_of,
    last_logprobs,
    quantized_golden,
    rewritten,
    unpack_experts,
)

BF16 = jnp.bfloat16
QUANTISED = re.compile(r"(?<!router)(?<!router\.proj)(?<!in_proj_[ab])(?<!conv1d)\.weight$|_proj$")


def rounded(config, tensors):
    config, tensors = unpack_experts(config, tensors)
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and QUANTISED.search(name) and not re.search("embed|lm_head", name):
            inputs = 1 if config["model_type"] == "gpt_oss" else -1
            weight = tensor.astype(np.float32)
            scale = np.abs(weight).max(inputs, keepdims=True) * np.float32(1 / 448)
            tensors[name] = (weight / scale).astype(jnp.float8_e4m3fn).astype(np.float32) * scale
    return config, tensors


@pytest.mark.parametrize(
    "name",
    [
        "gemma4-e2b-like",
        "gpt-oss",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemma4-26b-like", "qwen3.5")),
    ],
)
def test_each_output_channel_is_rounded_to_fp8_under_its_own_scale(tmp_path, name):
    def logits(model):
        return prefill(model, init_cache(model, 1, 16), [goldens_of(name)[1].prompt])[0]

    model = load(rewritten(tmp_path / "source", name, unpack_experts), quantization="fp8")
    assert model.nbytes == weight_bytes(model.config, model.dtype)
    ours, expected = logits(model), logits(load(rewritten(tmp_path / "rounded", name, rounded)))
    assert_close(ours, expected)
    unrounded = goldens_of(name)[1].logprobs[0]
    assert np.ptp(ours[0] - unrounded) > 10 * TOLERANCE


def test_weights_are_quantised_a_block_at_a_time(monkeypatch):
    whole, sizes, quantize = load(GOLDENS / "llama3", quantization="fp8"), [], stream._quantize
    monkeypatch.setattr(stream, "_BLOCK_ELEMENTS", 2000)
    monkeypatch.setattr(stream, "_quantize", lambda x, *a: sizes.append(x.size) or quantize(x, *a))
    assert_same_weights(load(GOLDENS / "llama3", quantization="fp8"), whole)
    assert max(sizes) == 2000


def test_a_model_that_fits_only_in_fp8_is_refused_with_that_advice(monkeypatch):
    size = weight_bytes(open_checkpoint(GOLDENS / "llama3").config, "float32")
    monkeypatch.setattr(device, "host_bytes", lambda: size)
    for opener in (load, LLM):
        with pytest.raises(SettingError, match=r'the weights take .* quantization="fp8"'):
            opener(GOLDENS / "llama3", dtype="float32")
    llm = LLM(GOLDENS / "llama3", dtype="float32", quantization="fp8")
    assert llm.model.nbytes < size


def test_other_quantisations_are_refused():
    with pytest.raises(SettingError, match="must be fp8, fp8-w8a8, int4 or unset, not 'int8'"):
        load("random:tiny", quantization="int8")
    with pytest.raises(SettingError, match="not quantised"):
        LLM(LLM(GOLDENS / "llama3"), quantization="fp8")


@jax.jit
def int4(weight):
    return dequantize(to_int4(weight, 32).pack(), "float32")


def test_int4_recovers_the_grid_of_a_qat_export_whatever_level_a_groups_peak_has():
    rng = np.random.default_rng(0)
    peaks = rng.integers(0, 9, (64, 16, 1))
    levels = np.round(rng.normal(0, 3, (64, 16, 32))).clip(-peaks, np.minimum(peaks, 7))
    steps = (rng.uniform(1e-3, 2e-2, peaks.shape) * rng.choice([-1, 1], peaks.shape)).astype(BF16)
    grid = (levels * steps.astype("f4")).reshape(64, -1).astype("f4")
    ours = int4(grid.astype(BF16).astype("f4"))
    assert np.linalg.norm(ours - grid) < 5e-4 * np.linalg.norm(grid)
    assert (ours == grid).mean() > 0.9


def test_int4_leaves_less_error_than_llama_cpps_q4_0():
    weight, kind = (
        np.random.default_rng(0).standard_normal((64, 512), "f4"),
        gguf.GGMLQuantizationType.Q4_0,
    )
    theirs = gguf.dequantize(gguf.quantize(weight, kind), kind)
    assert np.linalg.norm(int4(weight) - weight) < 0.97 * np.linalg.norm(theirs - weight)


def test_layers_and_tables_are_each_quantised_as_asked():
    checkpoint = open_checkpoint("random:tiny", quantization="int4", embedding_quantization="int8")
    weights, plain = checkpoint.weights(), open_checkpoint("random:tiny").weights()

    def both(name):
        packed, whole = (own.fill(own.tensors[name], jnp.dtype("f4")) for own in (weights, plain))
        return np.asarray(jax.jit(dequantize, static_argnums=1)(packed, "f4")), np.asarray(whole)

    ours, whole = both("layers.0.mlp.up_proj.weight")
    np.testing.assert_array_equal(ours, int4(whole))
    ours, whole = both("embed_tokens.weight")
    assert 0 < np.abs(ours - whole).max() < 0.57 * np.abs(whole).max() / 127
    assert weights.tensors["layers.0.per_layer_projection.weight"].format is None  # 16 inputs


@pytest.mark.slow
def test_w8a8_rounds_activations_unless_only_the_checkpoint_asks_and_they_are_float32():
    asked = load(QUANTIZED / "fp8-dynamic", "float32", quantization="fp8-w8a8")
    error = np.abs(last_logprobs(asked) - quantized_golden("fp8-dynamic")[-1]).max()
    assert 10 * TOLERANCE < error < 0.5


def test_a_setting_that_would_change_nothing_is_refused():
    with pytest.raises(SettingError, match="embedding_quantization='int8' would change nothing"):
        open_checkpoint("random:Qwen3.5-0.8B", embedding_quantization="int8")


@pytest.mark.parametrize(
    ("size", "gibibytes"),
    [("E4B", 7), pytest.param("26B-A4B", 22, marks=pytest.mark.slow), ("31B", 22)],
)
def test_four_bit_models_have_room_for_8k_tokens_on_small_cards(size, gibibytes):
    settings = {"quantization": "int4", "max_model_len": 8192}
    settings |= {"embedding_quantization": "int8"} if size != "26B-A4B" else {}
    args = EngineArgs(f"random:gemma-4-{size}", **settings)
    assert resolve(args, device=device.Device(False, gibibytes << 30)).limits.max_model_len == 8192
