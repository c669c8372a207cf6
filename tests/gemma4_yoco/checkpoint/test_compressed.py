"""Checkpoints that compressed-tensors wrote (scripts/tools/make_quantized_goldens.py)."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from gemma4_yoco import LLM, load, state_dict, with_weights
from gemma4_yoco.checkpoint import open_checkpoint, stream
from gemma4_yoco.checkpoint.convert import convert
from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.checkpoint.safetensors_files import Tensor, read_box, read_headers
from gemma4_yoco.checkpoint.safetensors_source import SafetensorsSource, plain_towers
from gemma4_yoco.checkpoint.schemes import parse_schemes
from gemma4_yoco.checkpoint.towers import open_towers
from gemma4_yoco.errors import CheckpointError, SettingError
from gemma4_yoco.models.registry import format_names, packed_specs, weight_bytes
from tests.gemma4_yoco.goldens import (
    GOLDENS,
    QUANTIZED,
    assert_close,
    assert_same_weights,
    last_logprobs,
    quantized_golden,
)


def edited(folder, name, quantization=None, tensors=lambda own: own):
    """A copy of a golden checkpoint with other tensors, or another quantization_config."""
    config = json.loads((QUANTIZED / name / "config.json").read_text())
    if quantization:
        config["quantization_config"] = quantization(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))
    listed = read_headers(QUANTIZED / name, ["model.safetensors"])
    save_file(tensors({x.name: read_box(x) for x in listed}), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("name", "held_as"),
    [
        pytest.param("int4", "int4", marks=pytest.mark.slow),
        ("int4-asymmetric", "int4"),
        pytest.param("int8-channel", "int8", marks=pytest.mark.slow),
        ("fp8-dynamic", "fp8-w8a8"),
        pytest.param("fp8-block", "fp8-block", marks=pytest.mark.slow),
        ("nvfp4", "nvfp4"),
    ],
)
def test_log_probabilities_are_transformers_on_the_dequantised_weights(name, held_as):
    model = load(QUANTIZED / name, "float32")
    assert format_names(model.config) == held_as
    assert model.nbytes == weight_bytes(model.config, model.dtype)
    assert_close(last_logprobs(model), quantized_golden(name)[-1])


def test_modelopt_has_other_names_for_the_same_nvfp4(tmp_path):
    def renamed(tensors):
        for name in [name for name in tensors if name.endswith("_packed")]:
            module = name.removesuffix(".weight_packed")
            tensors[f"{module}.weight"] = tensors.pop(name)
            whole = tensors.pop(f"{module}.weight_global_scale")
            tensors[f"{module}.weight_scale_2"] = (1 / whole).reshape(())
            tensors[f"{module}.input_scale"] = np.ones((), "f4")
        return tensors

    described = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["*self_attn*"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(described))
    folder = edited(tmp_path, "nvfp4", lambda _: None, renamed)
    assert_same_weights(load(folder), load(QUANTIZED / "nvfp4"))


@pytest.mark.parametrize("name", ["int4", "int4-asymmetric", "fp8-dynamic", "nvfp4"])
def test_the_config_alone_gives_the_formats_that_the_files_have(tmp_path, name):
    shutil.copy(QUANTIZED / name / "config.json", tmp_path)
    assert open_checkpoint(tmp_path).config == open_checkpoint(QUANTIZED / name).config


@pytest.mark.parametrize("name", ["int4-asymmetric", pytest.param("nvfp4", marks=pytest.mark.slow)])
def test_a_conversion_stays_packed_and_loads_bit_for_bit(tmp_path, monkeypatch, name):
    whole = load(QUANTIZED / name, embedding_quantization="int8")
    monkeypatch.setattr(stream, "_BLOCK_ELEMENTS", 2048)
    convert(open_checkpoint(QUANTIZED / name, embedding_quantization="int8"), tmp_path)
    assert_same_weights(load(tmp_path), whole)


@pytest.mark.slow
def test_a_model_split_over_devices_gives_the_same_in_the_other_layout():
    settings = {"max_model_len": 32, "max_num_seqs": 1, "kv_layout": "layer-major"}
    llm = LLM(QUANTIZED / "int4", dtype="float32", tensor_parallel=2, **settings)
    prompt = quantized_golden("prompt")
    expected = quantized_golden("int4")[np.arange(len(prompt) - 1), prompt[1:]]
    assert_close(llm.score([prompt.tolist()])[0], expected)


def test_a_split_within_a_group_is_refused():
    with pytest.raises(SettingError, match=r"groups of 64 in .*down_proj.weight; use 1$"):
        load(QUANTIZED / "fp8-block", tensor_parallel=2)


def test_packed_arrays_have_names():
    model = load(QUANTIZED / "int4")
    tensors = state_dict(model)
    stored = {x.name: x for x in read_headers(QUANTIZED / "int4", ["model.safetensors"])}
    name = "layers.0.mlp.up_proj.weight_scale"
    np.testing.assert_array_equal(tensors[name], read_box(stored[f"model.{name}"]))
    assert_same_weights(with_weights(model, {name: tensors[name]}), model)


def in_group(section=None, **changes):
    def change(quantization):
        group = quantization["config_groups"]["group_0"]
        (group[section] if section else group).update(changes)
        return quantization

    return change


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda _: {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (lambda _: {"quant_method": "gptq", "bits": 4}, "gptq"),
        (lambda _: {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (lambda own: own | {"transform_config": {"config_groups": {"u": {}}}}, "rotated"),
        (lambda own: own | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (in_group("weights", actorder="group"), "activation reordering"),
        (in_group("weights", num_bits=3), "int3"),
        (in_group("weights", group_size=24), "group_size = 24"),
        (in_group(format="marlin-24"), "marlin-24"),
        (in_group(input_activations={"type": "int", "num_bits": 8}), "quantised activations"),
    ],
)
def test_other_schemes_are_refused_by_the_config_alone_with_one_that_works(tmp_path, change, named):
    (edited(tmp_path, "int4", change) / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=f"{named}.*NVFP4 and GGUF load as published"):
        open_checkpoint(tmp_path)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("quantization", "tensors", "message"),
    [
        (None, lambda x: x | {f"{UP}.weight_g_idx": np.zeros(64, "i4")}, "up_proj.weight_g_idx"),
        (None, lambda x: {k: x[k] for k in x if k != f"{UP}.weight_scale"}, "scale' is missing"),
        (in_group("weights", group_size=64), lambda x: x, "weight_scale' has shape"),
        (in_group("weights", num_bits=8), lambda x: x, "weight_packed' has shape"),
        (in_group("weights", symmetric=False), lambda x: x, "weight_zero_point' is missing"),
        (lambda _: None, lambda x: x, "must be as the quantization_config"),
    ],
)
def test_tensors_that_the_config_does_not_describe_are_named(
    tmp_path, quantization, tensors, message
):
    with pytest.raises(CheckpointError, match=message):
        load(edited(tmp_path, "int4", quantization, tensors))


@pytest.mark.parametrize(
    ("int8", "int4"),
    [("re:.*proj", "re:.*"), ("re:.*", "model.layers.0.mlp.up_proj"), ("Linear", "Linear")],
)
def test_a_module_of_two_groups_has_the_scheme_that_compressed_tensors_gives_it(int8, int4):
    config = Fields.read(QUANTIZED / "int4" / "config.json")
    groups = config.get("quantization_config")["config_groups"]
    own = groups.pop("group_0")
    groups["first"] = own | {"targets": [int8], "weights": own["weights"] | {"num_bits": 8}}
    groups["second"] = own | {"targets": [int4]}
    assert parse_schemes(config).of(UP).element == "int4"


@pytest.mark.parametrize("name", ["quantized/int4", "llama"])
def test_scales_for_attention_alone_change_no_weight(tmp_path, name):
    source, fp8 = GOLDENS / name, {"type": "float", "num_bits": 8, "strategy": "tensor"}
    config = json.loads((source / "config.json").read_text())
    own = config.setdefault("quantization_config", {"quant_method": "compressed-tensors"})
    attention = {"targets": ["re:.*self_attn$"], "input_activations": fp8, "format": "dense"}
    own |= {
        "kv_cache_scheme": fp8,
        "config_groups": own.get("config_groups", {}) | {"a": attention},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = {x.name: read_box(x) for x in read_headers(source, ["model.safetensors"])}
    for number in ("q_scale", "k_scale", "v_zero_point"):
        tensors[f"model.layers.0.self_attn.{number}"] = np.ones(1, "f4")
    save_file(tensors, tmp_path / "model.safetensors")
    assert_same_weights(load(tmp_path), load(source))


@pytest.mark.parametrize("packed", ["lm_head", "model.embed_tokens"])
def test_a_tied_head_that_is_quantised_apart_is_refused_with_a_remedy_that_works(tmp_path, packed):
    def apart(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
        del tensors[f"{packed}.weight"]
        suffixes = ("weight_packed", "weight_scale")
        return tensors | {f"{packed}.{own}": tensors[f"{UP}.{own}"] for own in suffixes}

    file = edited(tmp_path, "int4", in_group(targets=["re:.*"]), apart) / "config.json"
    with pytest.raises(CheckpointError, match=r"lm_head.*set tie_word_embeddings to false"):
        load(tmp_path)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tie_word_embeddings": False}))
    assert f"{packed.removeprefix('model.')}.weight" in open_checkpoint(tmp_path).weights().packed


def test_a_quantised_tower_is_dequantised_to_load_and_to_convert(tmp_path):
    source, name = GOLDENS / "media" / "12b-like", "embed_audio.embedding_projection.weight"
    config = json.loads((source / "config.json").read_text())
    fp8 = Fields.read(QUANTIZED / "fp8-dynamic" / "config.json").get("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": fp8}))
    tensors = {x.name: read_box(x) for x in read_headers(source, ["model.safetensors"])}
    codes = tensors[f"model.{name}"] = (tensors[f"model.{name}"] * 64).astype("float8_e4m3fn")
    scales = tensors[f"model.{name}_scale"] = np.arange(len(codes), dtype="f4")[:, None]
    save_file(tensors, tmp_path / "model.safetensors")
    towers = open_towers(open_checkpoint(tmp_path))
    (weight,) = towers.load(towers.config.audio, np.dtype("f4")).weights
    np.testing.assert_array_equal(weight, codes.astype("f4") * scales)
    assert (
        towers.to_convert()[0].keys() == open_towers(open_checkpoint(source)).to_convert()[0].keys()
    )


@pytest.mark.parametrize("name", ["int4-asymmetric", pytest.param("nvfp4", marks=pytest.mark.slow)])
def test_a_towers_packed_matrix_has_the_values_that_a_layers_would(name):
    checkpoint = open_checkpoint(QUANTIZED / name)
    listed = [
        replace(x, name=x.name.replace(UP, "model.vision_tower.up_proj"))
        for x in read_headers(QUANTIZED / name, ["model.safetensors"])
    ]
    schemes = parse_schemes(Fields(checkpoint.config_json, name))
    (tensor,), read = plain_towers(name, checkpoint.config, schemes, listed)
    weights = checkpoint.weights()
    plain = replace(weights.tensors["layers.0.mlp.up_proj.weight"], format=None)
    np.testing.assert_array_equal(read(tensor), weights.fill(plain, np.dtype("f4")))


def test_mlxs_older_config_is_refused_by_name(tmp_path):
    config = json.loads((GOLDENS / "llama" / "config.json").read_text())
    config["quantization"] = {"group_size": 64, "bits": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=r"MLX.*load as published"):
        open_checkpoint(tmp_path)


def test_a_cut_file_names_the_tensor(tmp_path):
    file = edited(tmp_path, "int4") / "model.safetensors"
    last = read_headers(tmp_path, [file.name])[-1]
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=f"truncated or damaged: tensor '{last.name}' ends"):
        load(tmp_path)


def test_packed_weights_are_not_quantised_again():
    with pytest.raises(SettingError, match="in int4 already, and cannot be quantised again to fp8"):
        open_checkpoint(QUANTIZED / "int4", quantization="fp8")
    assert (
        format_names(open_checkpoint(QUANTIZED / "fp8-dynamic", quantization="fp8").config) == "fp8"
    )
    assert (
        format_names(open_checkpoint(QUANTIZED / "nvfp4", quantization="int4").config)
        == "int4+nvfp4"
    )


@pytest.mark.parametrize(("name", "packed"), [("w4a16-ct", 343), ("q4_0-unquantized", 0)])
def test_every_tensor_of_googles_qat_exports_is_accounted_for(shared_data, name, packed):
    folder = shared_data / "quantised" / f"gemma-4-E4B-it-qat-{name}"
    header = json.loads((folder / "safetensors_header.json").read_text())
    header.pop("__metadata__", None)
    listed = [Tensor(Path(name), n, x["dtype"], tuple(x["shape"])) for n, x in header.items()]
    config, schemes = (
        open_checkpoint(folder).config,
        parse_schemes(Fields.read(folder / "config.json")),
    )
    source = SafetensorsSource.match(name, config, schemes, listed)
    left = header.keys() - {tensor.name for tensor in source.tensors.values()}
    assert all(re.search("vision|audio|weight_shape$", name) for name in left)
    assert source.formats == config.stored_formats and len(source.formats) == packed


@pytest.mark.parametrize(
    ("folder", "base", "held_as", "modules", "gibibytes"),
    [
        ("nvidia-Gemma-4-26B-A4B-NVFP4", None, "nvfp4", "experts", 17),
        ("nvidia-Gemma-4-31B-IT-NVFP4", None, "nvfp4", "mlp", 30),
        ("cyankiwi-gemma-4-31B-it-AWQ-4bit", "31B", "int4", "mlp|self_attn", 19),
        (
            "RedHatAI-gemma-4-26B-A4B-it-FP8-dynamic",
            "26B-A4B",
            "fp8-w8a8",
            "mlp|self_attn|experts",
            25,
        ),
    ],
)
def test_published_configs_give_the_formats(
    shared_data, tmp_path, folder, base, held_as, modules, gibibytes
):
    folder = shared_data / "quantised" / folder
    if base:
        fields = Fields.read(shared_data / "checkpoints" / f"gemma-4-{base}-it" / "config.json")
        own = {"quantization_config": Fields.read(next(folder.iterdir())).values}
        ((folder := tmp_path) / "config.json").write_text(json.dumps({**fields.values, **own}))
    config = open_checkpoint(folder).config
    packed = {spec.parts[0].name.split(".")[2] for spec in packed_specs(config)}
    assert (format_names(config), packed) == (held_as, set(modules.split("|")))
    assert gibibytes - 1 < weight_bytes(config, jax.numpy.bfloat16) / 2**30 < gibibytes
