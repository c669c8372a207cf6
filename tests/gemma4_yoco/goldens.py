"""What transformers computed (scripts/tools/make_goldens.py), and how close we must come."""

import json
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file, save_file

from gemma4_yoco import SamplingParams, init_cache, prefill

GOLDENS = Path(__file__).resolve().parents[1] / "goldens"
QUANTIZED = GOLDENS / "quantized"
FULL_PARITY = os.environ.get("FULL_PARITY") == "1"
TOLERANCE = 1e-3
GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, logprobs=0)


class Golden(NamedTuple):
    prompt: np.ndarray
    greedy: np.ndarray
    logprobs: np.ndarray  # [steps, vocab]
    prompt_logprobs: np.ndarray
    hidden: np.ndarray | None  # [layers, tokens, hidden]

    @property
    def greedy_logprobs(self):
        return self.logprobs[np.arange(len(self.greedy)), self.greedy]

    @property
    def whole(self):
        return np.concatenate([self.prompt, self.greedy])


@cache
def goldens_of(name):
    """For prompts of 1, 7, 45 and 101 tokens. The third has hidden states."""
    tensors = load_file(GOLDENS / name / "golden.safetensors")
    return [Golden(*(tensors.get(f"{key}.{i}") for key in Golden._fields)) for i in range(4)]


def quantized_golden(name):
    """The "prompt", or a quantised checkpoint's log-probabilities after each of its tokens."""
    return load_file(QUANTIZED / "golden.safetensors")[name]


def last_logprobs(model):
    logits = prefill(model, init_cache(model, 1, 16), [quantized_golden("prompt")])[0]
    return jax.nn.log_softmax(logits[0])


def rewritten(folder, name, change):
    """A copy of a golden checkpoint, with the config and tensors that `change` makes of its own."""
    config = json.loads((GOLDENS / name / "config.json").read_text())
    config, tensors = change(config, load_file(GOLDENS / name / "model.safetensors"))
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def unpack_experts(config, tensors):
    """A change for `rewritten`: any MXFP4 experts as transformers holds them."""
    values = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    for name in [name.removesuffix("_blocks") for name in tensors if "_blocks" in name]:
        blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        pairs = values[np.stack([blocks % 16, blocks // 16], axis=-1)]
        weight = (pairs * 2 ** (scales - 127.0)[..., None, None]).reshape(*blocks.shape[:2], -1)
        tensors[name] = weight.swapaxes(1, 2).astype(jnp.bfloat16, order="C")
    return config | {"quantization_config": None}, tensors


def poisoned(llm):
    """Fills its pools with NaN, as earlier owners may leave the pages."""

    def nan(pool):  # a state pool is raw words, which with every bit set are NaN in any float dtype
        return jnp.full_like(pool, np.uint32(2**32 - 1) if pool.dtype == np.uint32 else jnp.nan)

    runner = llm.engine.runner
    runner.cache = jax.tree.map(nan, runner.cache)
    return llm


def assert_same_weights(model, other):
    assert model.config == other.config
    for ours, theirs in zip(model.weights, other.weights, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


def assert_close(actual, expected, place=""):
    assert np.shape(actual) == np.shape(expected), place
    np.testing.assert_allclose(actual, expected, 0, TOLERANCE, equal_nan=False, err_msg=place)
