"""Each kind of Gemma 4 against transformers, from the same pixels and samples."""

import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gemma4_yoco import LLM, InputError, SamplingParams, embed, generate
from gemma4_yoco.checkpoint import open_checkpoint, presets
from gemma4_yoco.checkpoint.convert import convert
from gemma4_yoco.checkpoint.inventory import is_tower, match_tensors
from gemma4_yoco.checkpoint.safetensors_files import Tensor
from gemma4_yoco.checkpoint.towers import Towers, match_tower, open_towers
from gemma4_yoco.engine import step_fns
from gemma4_yoco.media.item import Item
from gemma4_yoco.models.registry import weight_specs
from gemma4_yoco.models.towers import tower
from gemma4_yoco.models.weight_spec import WeightSpec
from tests.gemma4_yoco.goldens import assert_close
from tests.gemma4_yoco.media.goldens import (
    B12,
    B31,
    E4B,
    GREEDY,
    KINDS,
    MEDIA,
    SIZES,
    check_answer,
    engine,
    fresh,
    goldens_of,
    turn,
)
from tests.gemma4_yoco.media.samples import CASES, image

slow = pytest.mark.slow
OTHER_WAY = {"fast_prefill": False, "kv_layout": "layer-major"}


@pytest.mark.parametrize("kind", KINDS)
def test_answers_are_those_of_transformers(kind):
    for case in goldens_of(kind):
        check_answer(fresh(kind), kind, case, 1 if kind == B31 else 4)  # 31B decodes as 12B does


@pytest.mark.parametrize("kind", [E4B, *(pytest.param(k, marks=slow) for k in (B12, B31))])
def test_a_prompt_scores_as_in_transformers_at_its_soft_tokens_too(kind):
    llm = fresh(kind)
    for case, golden in goldens_of(kind).items():
        assert_close(llm.score(llm.inputs.chat(turn(case)))[0], golden.prompt_logprobs, case)


@pytest.mark.parametrize(
    ("kind", "settings", "steps"),
    [
        (E4B, OTHER_WAY | {"max_batch_tokens": 16}, 1),  # which cuts every item
        pytest.param(B31, OTHER_WAY, 4, marks=slow),
        (B12, {"tensor_parallel": 2}, 1),
        pytest.param(E4B, {"tensor_parallel": 2, "draft": "ngram", "page_size": 1}, 4, marks=slow),
    ],
)
def test_other_settings_give_the_same_answers(kind, settings, steps):
    for case in ("images", "video", "again"):
        check_answer(engine(kind, **settings), kind, case, steps)


@pytest.mark.parametrize("kind", [B12, pytest.param(E4B, marks=slow)])
def test_an_assistants_drafts_change_no_answer(kind, monkeypatch):
    own = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2}
    own |= {"layer_types": ["sliding_attention", "full_attention"]}
    target = json.loads((MEDIA / kind / "config.json").read_text())["text_config"]
    [wide, *_] = target["per_layer_config"].values()
    own |= {"per_layer_config": {"1": wide}, "num_kv_shared_layers": 2}
    own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    own |= {"final_logit_softcapping": None, "use_bidirectional_attention": None}
    config = {"model_type": "gemma4_assistant", "backbone_hidden_size": target["hidden_size"]}
    monkeypatch.setitem(presets.ASSISTANTS, "drafter", config | {"text_config": target | own})
    assert check_answer(engine(kind, draft="random:drafter"), kind, "image").accepted_length >= 1


def test_images_in_one_step_share_a_launch_of_their_tower(monkeypatch):
    narrow = [image(seed, 180, 10) for seed in (0, 1)]  # of 35 tokens each
    messages, params = [{"role": "user", "content": narrow}], replace(GREEDY, max_tokens=1)
    [apart] = fresh(B31).chat(messages, params)
    monkeypatch.setattr(tower, "_BATCH_ITEMS", 2)
    [together] = fresh(B31).chat(messages, params)
    assert_close(together.logprobs, apart.logprobs)
    programs = engine(B31).engine.runner.executables.ready
    assert sum(key[0] is step_fns.encode for key in programs) == 2  # for one image, and for two


@slow
def test_prompts_with_images_share_steps_with_decoding_ones(monkeypatch):
    monkeypatch.setattr(tower, "_BATCH_ITEMS", 2)
    llm, cases = engine(B31, max_num_seqs=2, max_batch_tokens=200), goldens_of(B31)
    prompts = [llm.inputs.chat(turn(case)) for case in cases]
    for answer, golden in zip(
        llm.generate(prompts * 2, GREEDY), [*cases.values()] * 2, strict=True
    ):
        assert_close(answer.logprobs, golden.logprobs)


@pytest.mark.parametrize("kind", [E4B, B12])
def test_a_second_question_resumes_at_the_images_end_and_another_image_does_not(kind):
    llm = fresh(kind)
    [span], encoder = llm.inputs.chat(turn("image")).media, llm.engine.runner.encoder
    assert span.stop % 16, "the image must end within a page"
    check_answer(llm, kind, "image")
    before = encoder.items_encoded
    assert check_answer(llm, kind, "again").cached_tokens == span.stop
    assert encoder.items_encoded == before
    assert check_answer(llm, kind, "other").cached_tokens == 0


@pytest.mark.parametrize("kind", [B12, pytest.param(E4B, marks=slow)])
def test_a_saved_prefix_serves_its_own_image_alone(kind, tmp_path):
    llm = fresh(kind)
    count = llm.save_prefix(llm.inputs.chat(turn("image")), tmp_path / "prefix")
    assert fresh(kind).load_prefix(tmp_path / "prefix") == count == 80
    assert check_answer(llm, kind, "other").cached_tokens == 0
    assert check_answer(llm, kind, "image").cached_tokens == count


@slow
def test_quantised_weights_see_an_image_alike_with_fast_prefill_and_without():
    fast, full = (engine(E4B, quantization="fp8", **way) for way in ({}, OTHER_WAY))
    [ours], [theirs] = (llm.score(llm.inputs.chat(turn("both"))) for llm in (fast, full))
    assert_close(ours, theirs)
    assert np.abs(ours - goldens_of(E4B)["both"].prompt_logprobs).mean() < 0.5


def test_a_causal_mask_over_an_image_is_noticed(monkeypatch):
    llm = fresh(B12)
    causal = replace(llm.inputs.media, config=replace(llm.inputs.media.config, two_way=False))
    monkeypatch.setattr(llm, "inputs", replace(llm.inputs, media=causal))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_answer(llm, B12, "image")


def test_a_key_that_ignores_the_pixels_is_noticed(monkeypatch):
    monkeypatch.setattr(Item, "digest", bytes(32))
    check_answer(llm := fresh(E4B), E4B, "image")
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_answer(llm, E4B, "other")


@pytest.mark.parametrize("kind", [B12, pytest.param(E4B, marks=slow)])
def test_the_functional_generate_takes_embeddings(kind):
    llm, prompts = engine(kind), []
    for case in ("image", "audio"):
        text = f"<bos>user:<|{case}|>{CASES[case][1]['text']};model:"
        ids = llm.inputs.tokenizer.encode(text)
        prompts.append(embed(llm.model, ids, {case: CASES[case][0][case]}))
    tokens, embeddings = zip(*prompts, strict=True)
    options = {"max_batch_tokens": 64, "embeddings": embeddings}
    out = generate(llm.model, tokens, replace(GREEDY, logprobs=None), **options)
    assert_close(out.logprobs, [goldens_of(kind)[case].logprobs for case in ("image", "audio")])
    with pytest.raises(InputError, match="a row for each"):
        generate(llm.model, tokens, embeddings=[each[:-1] for each in embeddings])


def test_text_alone_loads_no_tower(monkeypatch):
    monkeypatch.setattr(Towers, "load", lambda *_, **__: pytest.fail("a tower was loaded"))
    llm = LLM(engine(E4B).model, **SIZES)
    llm.generate("Hello", SamplingParams(max_tokens=1))
    assert "soft_tokens" not in vars(llm.engine.runner.encoder)


def test_every_published_tensor_of_e2b_is_accounted_for(shared_data):
    folder, tensors = shared_data / "checkpoints" / "gemma-4-E2B-it", []
    for line in (folder / "tensors.txt").read_text().splitlines():
        name, dtype, shape = line.split()
        tensors.append(Tensor(folder, name, dtype, tuple(json.loads(shape))))
    checkpoint = open_checkpoint(folder)
    config, media = checkpoint.config, open_towers(checkpoint).config
    used = {*match_tensors("E2B", config, weight_specs(config), tensors).values()}
    used |= {
        t for c in (media.vision, media.audio) for t in match_tower("E2B", c, tensors).values()
    }
    shared = [f"model.language_model.layers.{layer}.self_attn" for layer in range(15, 35)]
    unused = {f"{name}.{part}.weight" for name in shared for part in ("k_proj", "v_proj", "k_norm")}
    assert {tensor.name for tensor in tensors if tensor not in used} == unused


@pytest.mark.parametrize("size", ["E2B", "E4B", "12B", "26B-A4B", "31B"])
def test_a_preset_has_the_published_towers(shared_data, size):
    ours = open_towers(open_checkpoint(f"random:gemma-4-{size}")).config
    theirs = open_towers(open_checkpoint(shared_data / "checkpoints" / f"gemma-4-{size}-it")).config
    assert replace(ours, markers=list(ours.markers)) == replace(
        theirs, markers=list(theirs.markers)
    )
    assert theirs.markers["image"] == (255_999, 258_880, 258_882)
    assert theirs.two_way == (size[0] != "E")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors, name: tensors.pop(name), "embedding_projection.weight' is missing"),
        (lambda tensors, name: tensors.update({name: tensors[name][1:]}), "has shape"),
        (lambda tensors, name: tensors.update({f"{name}s": tensors[name]}), "has no place"),
    ],
)
def test_a_tower_that_differs_from_its_config_is_refused(tmp_path, change, cause):
    folder = shutil.copytree(MEDIA / E4B, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    change(tensors, "model.embed_vision.embedding_projection.weight")
    save_file(tensors, folder / "model.safetensors")
    towers = open_towers(open_checkpoint(folder))
    with pytest.raises(InputError, match=cause):
        towers.load(towers.config.vision, np.dtype("float32"))


@pytest.mark.parametrize("kind", [B12, pytest.param(E4B, marks=slow)])
def test_a_converted_folder_keeps_its_towers(kind, tmp_path):
    convert(source := open_checkpoint(MEDIA / kind), tmp_path)
    convert(source, tmp_path, overwrite=True)
    ours, theirs = open_towers(open_checkpoint(tmp_path)), open_towers(source)
    assert ours.config == theirs.config
    for config in (ours.config.vision, ours.config.audio):
        loaded = (towers.load(config, np.dtype("float32")) for towers in (ours, theirs))
        jax.tree.map(np.testing.assert_array_equal, *loaded)

    manifest = json.loads((file := tmp_path / "gemma4-yoco.json").read_text())
    manifest["tensors"] = {name: t for name, t in manifest["tensors"].items() if not is_tower(name)}
    file.write_text(json.dumps(manifest))
    assert "convert its source again" in open_towers(open_checkpoint(tmp_path)).why_not


def test_an_adapter_is_merged_into_the_towers_or_refuses_media(tmp_path):
    config = {
        "peft_type": "LORA",
        "r": 1,
        "lora_alpha": 3,
        "base_model_name_or_path": str(MEDIA / E4B),
    }
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    shapes = {
        "embed_vision.embedding_projection": (40, 24),
        "language_model.layers.0.mlp.up_proj": (56, 40),
    }
    factors = {
        f"base_model.model.model.{name}.lora_{side}.weight": np.full(shape, 0.5, np.float32)
        for name, (outputs, inputs) in shapes.items()
        for side, shape in {"A": (1, inputs), "B": (outputs, 1)}.items()
    }
    save_file(factors, tmp_path / "adapter_model.safetensors")
    base, tuned = (
        towers.load(towers.config.vision, np.dtype("float32"))
        for towers in (open_towers(open_checkpoint(model)) for model in (MEDIA / E4B, tmp_path))
    )
    tensors, read = open_towers(open_checkpoint(tmp_path)).to_convert()
    name = "embed_vision.embedding_projection.weight"
    written = read(WeightSpec.tensor(name, *tensors[name].shape, std=0.0), np.dtype("float32"))
    assert any(np.array_equal(written, weight) for weight in tuned.weights)
    [change] = (x for x in jax.tree.map(np.subtract, tuned, base).weights if x.any())
    assert_close(change, np.full((40, 24), 0.75))
    with pytest.raises(InputError, match="'a' changes the towers"):
        LLM(engine(E4B), **SIZES, lora_modules={"a": tmp_path}).chat(turn("image"), lora="a")
