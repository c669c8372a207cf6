"""Towers in an mmproj file, written with the `gguf` package's names as llama.cpp converts them."""

import json
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from gemma4_yoco import LLM
from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.checkpoint.mmproj import _choose
from gemma4_yoco.checkpoint.towers import open_towers
from scripts.tools import write_gguf
from tests.gemma4_yoco.media.goldens import B12, E4B, KINDS, MEDIA, SIZES, check_answer

NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
SUFFIXES = ".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"
UNIFIED = {  # which the package does not have yet
    "patch_ln1": "v.patch_norm.1",
    "patch_dense": "v.patch_embd",
    "patch_ln2": "v.patch_norm.2",
    "pos_norm": "v.patch_norm.3",
}


def converted(name, x):
    x = np.atleast_1d(x)
    if name.endswith("pos_embedding"):
        return "v.position_embd.weight", x.transpose(1, 0, 2)
    if "vision_embedder" in name:
        *_, module, kind = name.split(".")
        if x.shape[-1] == 12 * 12 * 3:
            channel, pixel = np.divmod(np.arange(x.shape[-1]), 12 * 12)
            x = x[..., 3 * pixel + channel]
        return f"{UNIFIED[module]}.{kind}", x
    if name.endswith("per_dim_scale"):
        x = np.logaddexp(x, 0)
    elif "depthwise" in name:
        x = x[:, 0]
    elif name.endswith("patch_embedder.input_proj.weight"):
        x = x.reshape(len(x), 4, 4, 3).transpose(0, 3, 1, 2)
    name += ".weight" * name.endswith(("per_dim_scale", "position_embedding_table"))
    name = name.replace("model.audio_tower.", "conformer.").replace(".linear.", ".")
    name = name.replace("model.vision_tower.encoder.", "vision_model.model.")
    return NAMES.get_name(name, SUFFIXES), x


def write(kind, folder):
    """Returns the text model's file."""
    config = json.loads((MEDIA / kind / "config.json").read_text())
    tensors = load_file(MEDIA / kind / "model.safetensors")
    writer, infix = gguf.GGUFWriter(folder / "mmproj-F32.gguf", "clip"), "u" * (kind == B12)
    writer.add_clip_vision_projector_type(f"gemma4{infix}v")
    writer.add_vision_block_count(2)
    if config["audio_config"]:
        writer.add_clip_audio_projector_type(f"gemma4{infix}a")
        writer.add_audio_block_count(2)
    for name in [name for name in tensors if "language_model" not in name]:
        name, x = converted(name, tensors.pop(name).astype(np.float32))
        writer.add_tensor(name, np.ascontiguousarray(x))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    text = {name.replace("language_model.", ""): x for name, x in tensors.items()}
    fields = {"enable_moe_block": False} | config["text_config"]
    write_gguf.write(folder / "model.gguf", fields, text, lambda _: "F32", MEDIA / kind)
    return folder / "model.gguf"


@pytest.mark.parametrize("kind", KINDS)
def test_the_towers_are_those_that_were_converted(kind, tmp_path):
    ours, theirs = (open_towers(open_checkpoint(m)) for m in (write(kind, tmp_path), MEDIA / kind))
    assert ours.config, ours.why_not
    assert (ours.config.markers, ours.config.two_way) == (theirs.config.markers, kind != E4B)
    for side in ("vision", "audio"):
        own, other = getattr(ours.config, side), getattr(theirs.config, side)
        assert own == (replace(other, logit_cap=50) if hasattr(other, "logit_cap") else other)
        if own is not None:
            loaded = (t.load(c, np.dtype("float32")) for t, c in ((ours, own), (theirs, other)))
            for a, b in zip(*(tower.weights for tower in loaded), strict=True):
                np.testing.assert_allclose(a, b, atol=1e-6)


@pytest.mark.slow
def test_a_gguf_model_answers_as_transformers_does(tmp_path):
    llm = LLM(write(B12, tmp_path), **SIZES, mm_processor_kwargs={"max_soft_tokens": 70})
    check_answer(llm, B12, "both")


def test_without_its_own_mmproj_a_model_is_text_only(tmp_path):
    model, towers = write(E4B, tmp_path), tmp_path / "mmproj-F32.gguf"
    towers.write_bytes(towers.read_bytes()[:-99])
    assert "is truncated" in open_towers(open_checkpoint(model)).why_not
    shutil.move(towers, tmp_path / "elsewhere")
    assert "no mmproj file" in open_towers(open_checkpoint(model)).why_not


@pytest.mark.parametrize(
    "names",
    [
        ["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"],
        ["mmproj-gemma-4-E4B-it-f16.gguf", "mmproj-gemma-4-E2B-it-bf16.gguf", "mmproj-F32.gguf"],
        ["gemma-4-E4B-it-mmproj.gguf", "gemma-4-31B-it-mmproj.gguf"],
    ],
)
def test_the_file_with_the_models_name_and_the_best_precision_is_chosen(names):
    assert _choose("gemma-4-E4B-it-Q4_0.gguf", names[::-1]) == names[0]
