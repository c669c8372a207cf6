"""Models in GGUF, as the `gguf` package writes them."""

import gzip
import json
import shutil
import struct

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from gemma4_yoco import LLM, load
from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.checkpoint.gguf_types import TYPES
from gemma4_yoco.errors import CheckpointError
from gemma4_yoco.models.registry import format_names
from gemma4_yoco.models.weight_formats import common
from gemma4_yoco.speculative.drafter import check_draft
from gemma4_yoco.text.load import load_tokenizer
from pallas_kernels.quantized import dequantize
from scripts.tools.write_gguf import write
from tests.gemma4_yoco.goldens import (
    GOLDENS,
    GREEDY,
    QUANTIZED,
    assert_close,
    assert_same_weights,
    last_logprobs,
    quantized_golden,
)

Q4_0 = QUANTIZED / "tiny-q4_0.gguf"


def as_gguf(file, name, tokenizer=None, kind="F32", **options):
    config = json.loads((GOLDENS / name / "config.json").read_text())
    tensors = load_file(GOLDENS / name / "model.safetensors")
    tensors = {name: tensor for name, tensor in tensors.items() if "masked" not in name}
    write(file, config, tensors, lambda _: kind, tokenizer, **options)
    return file


@pytest.mark.parametrize(
    ("name", "held_as", "devices"),
    [("q4_0", "int4+int8", 2), pytest.param("q8_0", "int8", 1, marks=pytest.mark.slow)],
)
def test_log_probabilities_are_transformers_on_the_dequantised_weights(name, held_as, devices):
    model = load(QUANTIZED / f"tiny-{name}.gguf", "float32", tensor_parallel=devices)
    assert format_names(model.config) == held_as
    assert_close(last_logprobs(model), quantized_golden(name)[-1])


@pytest.mark.parametrize("name", ["gemma4-e2b-like", "gemma4-26b-like", "llama"])
def test_an_unquantised_file_is_the_same_model_as_its_source(tmp_path, name):
    assert_same_weights(load(as_gguf(tmp_path / "model.gguf", name)), load(GOLDENS / name))


def test_an_assistant_loads_packed_and_is_no_model_of_its_own(tmp_path):
    source, file = GOLDENS / "small-gemma4-assistant", tmp_path / "mtp-small-Q8_0.gguf"
    config, tensors = (
        json.loads((source / "config.json").read_text()),
        load_file(source / "model.safetensors"),
    )
    held = write(
        file, config, {k: v for k, v in tensors.items() if "masked" not in k}, lambda _: "Q8_0"
    )
    shutil.copy(Q4_0, tmp_path / "small-Q8_0.gguf")
    assert open_checkpoint(f"{tmp_path}:Q8_0").gguf.names == ("small-Q8_0.gguf",)
    ours, theirs = (open_checkpoint(x, assistant=True) for x in (f"{tmp_path}:Q8_0", source))
    assert check_draft(open_checkpoint(GOLDENS / "small-gemma4").config, ours.config, 4) == 4
    assert [x.attention.rope for x in ours.config.layers] == [
        x.attention.rope for x in theirs.config.layers
    ]
    weights, name = ours.weights(), "pre_projection.weight"
    packed = weights.fill(weights.tensors[name], np.dtype("f4"))
    np.testing.assert_array_equal(jax.jit(dequantize, static_argnums=1)(packed, "f4"), held[name])
    with pytest.raises(CheckpointError, match="cannot run alone"):
        open_checkpoint(file)


@pytest.mark.slow
def test_a_packed_assistant_drafts_for_a_packed_model_without_changing_its_tokens(tmp_path):
    files = [tmp_path / name for name in ("model.gguf", "mtp.gguf")]
    for file, name in zip(files, ("small-gemma4", "small-gemma4-assistant"), strict=True):
        as_gguf(file, name, kind="Q8_0")
    plain = LLM(files[0], max_model_len=32, max_num_seqs=1)
    drafting = LLM(plain, max_model_len=32, max_num_seqs=1, draft=files[1])
    (ours,), (expected,) = (llm.generate([[2, 300, 301]], GREEDY) for llm in (drafting, plain))
    assert ours.token_ids == expected.token_ids and ours.accepted_length > 1


def test_a_model_may_be_split_into_files(tmp_path):
    as_gguf(tmp_path / "model-F32.gguf", "llama", split_max_tensors=12)
    assert len(list(tmp_path.iterdir())) > 1
    assert_same_weights(load(tmp_path), load(GOLDENS / "llama"))


def random_blocks(name):
    """Any bytes make a block, so long as its float16 numbers are of a likely size."""
    kind, rng = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (4, 512 // elements, size), np.uint8)
    halves = {"Q2_K": np.s_[-2:], "Q3_K": np.s_[-1:], "Q6_K": np.s_[-1:]}
    own = blocks.view(np.float16)[..., halves.get(name, np.s_[:2])]
    own[...] = rng.uniform(1e-3, 2e-3, own.shape) * rng.choice([-1, 1], own.shape)
    return blocks.reshape(4, -1), gguf.dequantize(blocks.reshape(4, -1), kind)


def packed(names, columns=range(512)):
    rows, expected = zip(*map(random_blocks, names), strict=True)
    format = common([TYPES[name].format for name in names])

    def held(rows):
        levels = [TYPES[name](own) for name, own in zip(names, rows, strict=True)]
        return dequantize(format.pack(levels, columns), "float32")

    return jax.jit(held)(rows), np.concatenate(expected)[:, columns]


@pytest.mark.parametrize("name", TYPES)
def test_each_type_is_held_exactly_or_but_for_rounding_its_scales_to_float16(name):
    ours, expected = packed([name])
    exact = name in ("Q4_0", "Q5_0", "Q8_0", "IQ4_NL")
    assert np.linalg.norm(ours - expected) <= (0 if exact else 3e-4) * np.linalg.norm(expected)


def test_tensors_of_different_types_are_joined_in_a_format_that_holds_both():
    ours, expected = packed(["Q4_K", "Q6_K"], range(256, 512))
    errors = np.linalg.norm(ours - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 5e-4


@pytest.mark.slow
def test_gemmas_tokenizer_template_and_stops_come_from_the_file(shared_data, tmp_path):
    published = shared_data / "checkpoints" / "gemma-4-E2B-it"
    for name in ("chat_template.jinja", "tokenizer_config.json"):
        shutil.copy(published / name, tmp_path)
    spec = gzip.decompress((published / "tokenizer.json.gz").read_bytes())
    (tmp_path / "tokenizer.json").write_bytes(spec)
    checkpoint = open_checkpoint(as_gguf(tmp_path / "model.gguf", "gemma4-26b-like", tmp_path))
    assert checkpoint.generation.stop_ids == (1, 50, 106)

    ours, theirs = (load_tokenizer(f, 2, needs_bos=True) for f in (checkpoint.folder, tmp_path))
    text = '  Día 12,345\n\n\t日本語 🦙\U000e0041 <b>x</b> <|"|> <|channel>thought<channel|> '
    chat = [{"role": "user", "content": text}]
    assert ours.special_ids == theirs.special_ids
    assert (ids := ours.encode_chat(chat)) == theirs.encode_chat(chat)
    assert (ours.encode(text), ours.decode(ids)) == (theirs.encode(text), theirs.decode(ids))


def test_the_made_files_go_with_the_checkpoint():
    checkpoint = open_checkpoint(Q4_0)
    assert (folder := checkpoint.folder).exists()
    del checkpoint
    assert not folder.exists()


def test_a_folders_file_is_chosen_by_its_quantisation(tmp_path):
    for name in ("a_q4_0-it", "a-UD-Q4_K_XL", "a-Q4_K", "mmproj-a-Q4_0"):
        shutil.copy(Q4_0, tmp_path / f"{name}.gguf")
    for quant, name in {"Q4_0": "a_q4_0-it", "q4_k": "a-Q4_K", "Q4_K_XL": "a-UD-Q4_K_XL"}.items():
        assert open_checkpoint(f"{tmp_path}:{quant}").gguf.names == (f"{name}.gguf",)
    with pytest.raises(CheckpointError, match=r"has 3 GGUF models; after a colon.* a-Q4_K\.gguf"):
        open_checkpoint(tmp_path)
    with pytest.raises(CheckpointError, match="has no GGUF model for 'Q8_0'"):
        open_checkpoint(f"{tmp_path}:Q8_0")


def test_a_quantisation_may_have_a_folder_of_its_own(tmp_path):
    (tmp_path / "Q4_0").mkdir()
    shutil.copy(Q4_0, tmp_path / "Q4_0" / "a.gguf")
    assert open_checkpoint(f"{tmp_path}:q4_0").gguf.names == ("Q4_0/a.gguf",)


def with_keys(monkeypatch, file, keys):
    """The Llama golden, with these keys in its header too."""
    finish = gguf.GGUFWriter.write_header_to_file

    def with_them(writer):
        for key, value in keys.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        finish(writer)

    monkeypatch.setattr(gguf.GGUFWriter, "write_header_to_file", with_them)
    return as_gguf(file, "llama")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rope.scaling.type", "yarn"),
        ("rope.scaling.factor", 4.0),
        ("rope.scale_linear", 4.0),
        ("rope.scaling.attn_factor", 2.0),
        ("attention.scale", 0.5),
        ("attention.clamp_kqv", 8.0),
        ("attention.causal", False),
    ],
)
def test_a_key_that_changes_the_maths_is_refused(tmp_path, monkeypatch, key, value):
    with pytest.raises(CheckpointError, match=f"llama.{key} = .* is not supported"):
        open_checkpoint(with_keys(monkeypatch, tmp_path / "a.gguf", {f"llama.{key}": value}))


def test_sampling_defaults_come_from_the_file(tmp_path, monkeypatch):
    keys = {"general.sampling.top_k": -1, "general.sampling.top_p": 0.95}
    defaults = open_checkpoint(with_keys(monkeypatch, tmp_path / "a.gguf", keys)).generation
    assert (defaults.top_k, defaults.top_p) == (0, 0.95)


def test_a_missing_tensor_has_the_name_that_the_file_would_give_it(tmp_path):
    config = json.loads((GOLDENS / "llama" / "config.json").read_text())
    tensors = load_file(GOLDENS / "llama" / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    write(tmp_path / "a.gguf", config, tensors, lambda _: "F32")
    with pytest.raises(CheckpointError, match=r"tensor 'blk\.1\.ffn_up\.weight' is missing$"):
        open_checkpoint(tmp_path)


def retyped(data, name, kind):
    at = data.index(name.encode()) + len(name) + 4 + 2 * 8
    return data[:at] + struct.pack("<I", gguf.GGMLQuantizationType[kind]) + data[at + 4 :]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: retyped(x, "blk.0.ffn_up.weight", "NVFP4"), "ffn_up.weight' is NVFP4.*a Q4_0"),
        (lambda x: x.replace(b"gemma4", b"gemma3"), 'architecture = "gemma3" is not supported'),
        (lambda x: x.replace(b"blk.1.attn_norm", b"blk.1.attn_sink"), "attn_sink.weight' has no"),
        (lambda x: x.replace(b"blk.1.ffn_up", b"blk.1.ffn_in"), "no place .* the file's header"),
        (lambda x: x.replace(b"rope_freqs", b"rope_other"), "'rope_freqs.weight' is missing"),
        (lambda x: x.replace(b"block_count", b"block_other"), "gemma4.block_count = null must be"),
    ],
)
def test_a_file_that_is_not_understood_whole_is_refused(tmp_path, change, message):
    (file := tmp_path / "model.gguf").write_bytes(change(Q4_0.read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(file)
