import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gemma4_yoco.checkpoint import open_checkpoint, opening, source, stream
from gemma4_yoco.checkpoint.inventory import match_tensors
from gemma4_yoco.checkpoint.presets import PRESETS
from gemma4_yoco.checkpoint.safetensors_files import INDEX, Tensor
from gemma4_yoco.errors import CheckpointError
from gemma4_yoco.models.registry import abstract_model

ROOT = Path(__file__).parents[3]
GOLDENS = ROOT / "tests" / "goldens"
GEMMA = GOLDENS / "gemma4-e2b-like"
UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"
FILLER = np.ones((2, 2), jnp.bfloat16)


@pytest.fixture
def folder(tmp_path):
    shutil.copy(GEMMA / "config.json", tmp_path)
    return tmp_path


@pytest.fixture
def tensors():
    return load_file(GEMMA / "model.safetensors")


def save_shards(folder, tensors):
    shards = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in shards if shards[name] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))


def assert_loads(folder, tensors, dtype="float32"):
    """The model holds `tensors`, which are named as transformers saves the text model."""

    def piece(part):
        tensor = tensors[part.name if part.name == "lm_head.weight" else f"model.{part.name}"]
        return tensor[part.index].astype(dtype)

    checkpoint = open_checkpoint(folder)
    leaves = jax.tree.leaves(abstract_model(checkpoint.config))
    for stored, array in zip(leaves, jax.tree.leaves(checkpoint.load(dtype)), strict=True):
        expected = np.concatenate([piece(part) for part in stored.parts])
        assert (array.dtype, array.shape) == (expected.dtype, expected.shape)
        assert np.asarray(array).tobytes() == expected.tobytes()


@pytest.fixture
def assert_refused(folder, monkeypatch):
    monkeypatch.setattr(source, "read_array", lambda *_: pytest.fail("read before checking"))

    def assert_refused(pattern):
        with pytest.raises(CheckpointError, match=pattern) as raised:
            open_checkpoint(folder).load("float32")
        assert "\n" not in str(raised.value)

    return assert_refused


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["gemma4-e2b-like", "gemma4-unshared", "llama"])
def test_a_folder_saved_by_transformers_loads(name, dtype):
    assert_loads(GOLDENS / name, load_file(GOLDENS / name / "model.safetensors"), dtype)


def test_the_published_form_loads_equal_to_the_plain_one(folder, tensors):
    text = json.loads((GEMMA / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": text}))
    published = {n.replace("model.", "model.language_model.", 1): t for n, t in tensors.items()}
    unused = [
        "model.vision_tower.encoder.layers.0.mlp.up_proj.weight",
        "model.embed_audio.embedding_projection.weight",
        "model.language_model.layers.5.self_attn.k_proj.weight",
        "model.language_model.layers.7.self_attn.k_norm.weight",
        "model.language_model.layers.0.self_attn.rotary_emb.inv_freq",
    ]
    published["lm_head.weight"] = tensors[EMBEDDING].astype(np.float32)
    save_shards(folder, published | dict.fromkeys(unused, FILLER))
    assert_loads(folder, tensors)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_bare_text_model_in_another_float_type_loads(folder, tensors, dtype):
    tensors = {name: tensor.astype(dtype) for name, tensor in tensors.items()}
    bare = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    save_file(bare, folder / "model.safetensors")
    assert_loads(folder, tensors, "bfloat16")


def test_a_tied_matrix_that_was_saved_as_the_head_alone_loads(folder, tensors):
    renamed = {name.replace(EMBEDDING, "lm_head.weight"): x for name, x in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    assert_loads(folder, tensors)


def test_a_tied_head_that_was_trained_apart_is_refused(
    folder, tensors, assert_refused, monkeypatch
):
    monkeypatch.setattr(stream, "_BLOCK_ELEMENTS", 3000)
    head = tensors[EMBEDDING].copy()
    head[-1] *= -1
    save_file(tensors | {"lm_head.weight": head}, folder / "model.safetensors")
    assert_refused("'lm_head.weight' differs.*tie_word_embeddings")


def test_blocks_may_cut_across_joined_and_sliced_tensors(tensors, monkeypatch):
    monkeypatch.setattr(stream, "_BLOCK_ELEMENTS", 3000)
    assert_loads(GEMMA, tensors)


def test_every_tensor_of_the_published_e2b_is_accounted_for(shared_data):
    folder = shared_data / "checkpoints" / "gemma-4-E2B-it"
    rows = [line.split() for line in (folder / "tensors.txt").read_text().splitlines()]
    tensors = [Tensor(folder, name, dtype, tuple(json.loads(shape))) for name, dtype, shape in rows]
    config = open_checkpoint(folder).config
    leaves = jax.tree.leaves(abstract_model(config))
    used = set(match_tensors("E2B", config, leaves, tensors).values())

    text = {tensor for tensor in tensors if ".language_model." in tensor.name}
    assert used <= text
    assert {tensor.name for tensor in text - used} == {
        f"model.language_model.layers.{layer}.self_attn.{name}.weight"
        for layer in range(15, 35)
        for name in ("k_proj", "v_proj", "k_norm")
    }
    parts = {part for leaf in leaves for part in leaf.parts}
    assert sum(math.prod(x.shape) for x in parts) == sum(math.prod(x.shape) for x in used)


@pytest.mark.parametrize(
    ("name", "tensor", "fault"),
    [
        (UP, FILLER, r"has shape \[2, 2\], but config.json implies \[56, 40\]"),
        (UP, np.ones((56, 40), np.int8), "is I8.*quantised"),
        (UP.replace("weight", "qweight"), np.ones((56, 5), np.int32), "is I32.*quantised"),
        (UP.replace("weight", "bias"), FILLER, "has no place"),
        ("model.layers.8.self_attn.k_proj.weight", FILLER, "has no place"),
        ("norm.weight", np.ones(40, jnp.bfloat16), "is stored twice"),
    ],
)
def test_a_bad_tensor_is_named(folder, tensors, assert_refused, name, tensor, fault):
    save_file(tensors | {name: tensor}, folder / "model.safetensors")
    assert_refused(f"model.safetensors: tensor '{name}' {fault}")


def test_a_missing_tensor_is_named(folder, tensors, assert_refused):
    del tensors["model.layers.4.self_attn.k_proj.weight"]  # of the last layer that must have one
    save_file(tensors, folder / "model.safetensors")
    assert_refused("tensor 'layers.4.self_attn.k_proj.weight' is missing")


@pytest.mark.parametrize("length", [0, 5, 200, -1])
def test_a_truncated_shard_is_named(folder, tensors, assert_refused, length):
    save_shards(folder, tensors)
    shard = folder / "model-2.safetensors"
    shard.write_bytes(shard.read_bytes()[:length])
    assert_refused("model-2.safetensors is truncated")


def test_a_clone_without_git_lfs_is_named(folder, assert_refused):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused("git lfs pull")


def test_a_missing_shard_is_named(folder, tensors, assert_refused):
    save_shards(folder, tensors)
    (folder / "model-1.safetensors").unlink()
    assert_refused("model-1.safetensors is missing")


def test_a_config_opens_without_weights_but_does_not_load(folder, assert_refused):
    assert open_checkpoint(folder / "config.json").config == open_checkpoint(GEMMA).config
    assert_refused("model.safetensors is missing")


@pytest.mark.parametrize("shard", ["../model.safetensors", "{folder}/model.safetensors", "", 3])
def test_an_index_may_not_point_outside_the_folder(folder, assert_refused, shard):
    shard = shard.format(folder=folder.parent) if isinstance(shard, str) else shard
    (folder / INDEX).write_text(json.dumps({"weight_map": {UP: shard}}))
    assert_refused(f"index.json: weight_map.{UP}")


@pytest.mark.parametrize("content", ["{", "{}", '{"weight_map": ["a"]}'])
def test_a_broken_index_is_named(folder, assert_refused, content):
    (folder / INDEX).write_text(content)
    assert_refused(INDEX)


@pytest.mark.parametrize(
    "model", ["", "./absent", "../absent", "~/absent/x", "a/b/c", "a/config.json", Path("a/b")]
)
def test_a_path_that_does_not_exist_never_reaches_the_hub(model, monkeypatch):
    monkeypatch.setattr(opening.Snapshot, "fetch", pytest.fail)
    with pytest.raises(CheckpointError, match="does not exist"):
        open_checkpoint(model)


def test_an_adapters_weights_without_its_config_are_not_ignored(folder):
    (folder / "adapter_model.safetensors").touch()
    with pytest.raises(CheckpointError, match=r"but no adapter_config\.json"):
        open_checkpoint(folder)


def test_a_weights_file_or_an_empty_folder_is_not_a_checkpoint(tmp_path):
    with pytest.raises(CheckpointError, match="give the folder"):
        open_checkpoint(GEMMA / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"config\.json cannot be read"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("progress", [False, True])
def test_progress_goes_to_standard_error_when_asked_for(capfd, progress):
    open_checkpoint(GEMMA, progress=progress).load("bfloat16")
    out, err = capfd.readouterr()
    assert (out, bool(err)) == ("", progress)


MEASURE = """
import sys
from pathlib import Path
import jax
from gemma4_yoco.checkpoint import open_checkpoint, stream

def status(key):
    return int(Path("/proc/self/status").read_text().split(key)[1].split()[0]) * 1024

stream._BLOCK_ELEMENTS = 2**21
jax.numpy.zeros(1).block_until_ready()
before = status("VmRSS:")
model = open_checkpoint(sys.argv[1]).load("float32")
print(status("VmHWM:") - before - sum(leaf.nbytes for leaf in jax.tree.leaves(model)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_loading_never_holds_a_large_tensor_on_the_host(tmp_path):
    """The CPU is the device here, so the host's share is the peak less the loaded weights."""
    config = {**PRESETS["SmolLM2-135M"], "num_hidden_layers": 1, "vocab_size": 2**18}
    (tmp_path / "config.json").write_text(json.dumps(config))
    leaves = jax.tree.leaves(abstract_model(open_checkpoint(tmp_path).config))
    shapes = {part.name: part.tensor_shape for leaf in leaves for part in leaf.parts}
    tensors = {name: np.zeros(shape, jnp.bfloat16) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")

    command = [sys.executable, "-c", MEASURE, tmp_path]
    extra = subprocess.check_output(command, cwd=ROOT, env={**os.environ, "JAX_PLATFORMS": "cpu"})
    (tmp_path / "model.safetensors").unlink()
    assert int(extra) < tensors["embed_tokens.weight"].nbytes * 2 / 3
