"""FP8 weights, against an unquantised model whose weights were rounded to FP8 beforehand."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

from gemma4_yoco import LLM, init_cache, load, prefill
from gemma4_yoco.checkpoint import open_checkpoint, stream
from gemma4_yoco.errors import SettingError
from gemma4_yoco.models.registry import weight_bytes
from gemma4_yoco.runtime import device
from tests.gemma4_yoco.goldens import (
    GOLDENS,
    TOLERANCE,
    assert_close,
    assert_same_weights,
    goldens_of,
    rewritten,
    unpack_experts,
)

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
    with pytest.raises(SettingError, match="must be fp8 or unset, not 'int8'"):
        load("random:tiny", quantization="int8")
    with pytest.raises(SettingError, match="not quantised"):
        LLM(LLM(GOLDENS / "llama3"), quantization="fp8")
