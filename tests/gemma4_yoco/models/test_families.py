"""What each family asks of the loader and the shared layers, beyond test_parity.py's cases."""

import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from gemma4_yoco import LLM, load
from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.checkpoint.hf_config import parse_config
from gemma4_yoco.checkpoint.inventory import match_tensors
from gemma4_yoco.checkpoint.presets import PRESETS
from gemma4_yoco.checkpoint.safetensors_files import Tensor
from gemma4_yoco.models.layers.attention import rotation_at
from gemma4_yoco.models.registry import abstract_model, weight_bytes
from tests.gemma4_yoco.goldens import GOLDENS, assert_close, goldens_of, rewritten, unpack_experts

RECORDED = json.loads((GOLDENS / "tensors.json").read_text())  # by scripts/tools/record_tensors.py


@pytest.mark.parametrize("published", RECORDED)
def test_every_tensor_that_transformers_gives_a_published_config_is_read_whole(published):
    def dtype(name):
        return "I64" if name.endswith("token_ordering") else "BF16"

    tensors = [
        Tensor(Path(), name.replace("*", layer), dtype(name), tuple(map(int, shape.split())))
        for layers, group in RECORDED[published].items()
        for name, shape in group.items()
        for layer in layers.split() or [""]
    ]
    preset = published.replace("-it", "").removesuffix("-chat")
    if preset.endswith("assistant"):
        config = open_checkpoint(f"random:{preset}", assistant=True).config
    else:
        config = parse_config(Fields(PRESETS[preset] | {"quantization_config": None}, published))
    leaves = jax.tree.leaves(abstract_model(config))
    found = match_tensors(published, config, leaves, tensors)
    used = {found[part.name] for leaf in leaves for part in leaf.parts}

    def is_text(name):
        if name == "lm_head.weight":
            return not config.tied_head
        return not any(tower in name for tower in ("vision", "visual", "audio"))

    assert used == {tensor for tensor in tensors if is_text(tensor.name)}
    parts = {part for leaf in leaves for part in leaf.parts}
    assert sum(math.prod(x.shape) for x in parts) == sum(math.prod(x.shape) for x in used)


@pytest.mark.parametrize(
    ("config", "frequencies", "magnitude"), json.loads((GOLDENS / "rope.json").read_text())
)
def test_scaled_rope_turns_as_in_transformers(config, frequencies, magnitude):
    attention = parse_config(Fields(config, "config.json")).layers[0].attention
    cos, sin = rotation_at(jnp.array([1]), attention)
    np.testing.assert_allclose(np.arctan2(sin, cos)[0], frequencies, rtol=1e-5)
    np.testing.assert_allclose(np.hypot(sin, cos), magnitude, rtol=1e-6)

    # Qwen turns a quarter of its head in just that way, and leaves the rest alone.
    qwen = config | {"model_type": "qwen3_5_text", "head_dim": 128}
    attention = parse_config(Fields(qwen, "config.json")).layers[-1].attention
    for ours, turned, still in zip(
        rotation_at(jnp.array([1]), attention), (cos, sin), (1, 0), strict=True
    ):
        np.testing.assert_allclose(ours[0], np.pad(turned[0], (0, 48), constant_values=still), 1e-6)


def test_gpt_oss_experts_have_the_published_packing_and_keep_it_on_the_device():
    config = open_checkpoint("random:gpt-oss-20b").config
    blocks, scales = abstract_model(config).layers[0].experts.gate_up.get_value()
    assert (blocks.shape, scales.shape) == ((32, 5760, 90, 16), (32, 5760, 90))
    assert weight_bytes(config, "bfloat16") / 1e9 == pytest.approx(13.76, abs=0.01)

    model = load(GOLDENS / "gpt-oss", "bfloat16")
    stored = load_file(GOLDENS / "gpt-oss" / "model.safetensors")
    packed = sum(weight.nbytes for weight in model.weights if weight.dtype == np.uint8)
    assert packed == sum(stored[name].nbytes for name in stored if stored[name].dtype == np.uint8)


def test_gpt_oss_with_unquantised_experts_scores_as_transformers_does(tmp_path):
    folder = rewritten(tmp_path, "gpt-oss", unpack_experts)
    llm = LLM(folder, dtype="float32", kv_layout="layer-major")
    golden = goldens_of("gpt-oss")[2]
    assert_close(llm.score([golden.prompt])[0], golden.prompt_logprobs)


def test_qwen_as_published_loads_equal_to_its_text_model_alone(tmp_path):
    def publish(config, tensors):
        tensors = {
            "model.language_model." + name.removeprefix("model.").removeprefix("language_model."): (
                tensor.astype(np.float32) if name.endswith(("A_log", ".norm.weight")) else tensor
            )
            for name, tensor in tensors.items()
        }
        tensors |= dict.fromkeys(["mtp.fc.weight", "model.visual.pos_embed.weight"], np.ones(2))
        return {
            "model_type": "qwen3_5",
            "text_config": config,
            "tie_word_embeddings": True,
        }, tensors

    published, alone = load(rewritten(tmp_path, "qwen3.5", publish)), load(GOLDENS / "qwen3.5")
    jax.tree.map(np.testing.assert_array_equal, published.weights, alone.weights)


def test_qwens_norms_lose_nothing_to_their_offset_in_bfloat16():
    narrow, wide = (load(GOLDENS / "qwen3.5", dtype) for dtype in ("bfloat16", "float32"))
    for ours, exact in zip(narrow.weights, wide.weights, strict=True):
        np.testing.assert_array_equal(np.asarray(ours, np.float32), exact)


def test_a_model_that_ends_in_a_recurrent_layer_runs_it_whole(tmp_path):
    def drop_last_layer(config, tensors):
        config |= {"num_hidden_layers": 3, "layer_types": config["layer_types"][:3]}
        return config, {name: tensors[name] for name in tensors if "layers.3." not in name}

    folder, golden = rewritten(tmp_path, "qwen3.5", drop_last_layer), goldens_of("qwen3.5")[2]
    llm = LLM(folder, dtype="float32", max_batch_tokens=16)
    [states] = llm.hidden_states([golden.prompt], [2], start=40)
    assert_close(states[0], golden.hidden[2, 40:])
