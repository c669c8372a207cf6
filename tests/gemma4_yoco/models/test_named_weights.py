"""Weights by name, against the tensors that transformers saved."""

import json
import re
import shutil
from importlib import import_module

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from gemma4_yoco import LLM, InputError, load, save, state_dict, with_weights
from tests.gemma4_yoco.goldens import GOLDENS, assert_close, assert_same_weights, goldens_of

E4B = GOLDENS / "gemma4-e4b-like"
UP = "layers.1.mlp.up_proj.weight"


def stored(folder):
    tensors = load_file(folder / "model.safetensors")
    return {re.sub(r"^model\.(language_model\.)?", "", name): x for name, x in tensors.items()}


@pytest.mark.parametrize("name", ["gemma4-e4b-like", "gemma4-26b-like", "gpt-oss", "qwen3.5"])
def test_tensors_come_out_and_go_in_as_the_checkpoint_holds_them(name, tmp_path):
    model, tensors = load(GOLDENS / name), stored(GOLDENS / name)
    ours = state_dict(model)
    for key, tensor in ours.items():
        np.testing.assert_allclose(tensor, tensors[key].astype(tensor.dtype), 0, 1e-7, err_msg=key)
    blank = jax.tree.map(np.zeros_like, model)
    assert_same_weights(with_weights(blank, {key: tensors[key] for key in ours}), model)

    save(model, tmp_path / "saved")
    assert_same_weights(load(tmp_path / "saved"), model)


def test_one_tensor_of_a_joined_array_changes_alone():
    before = state_dict(model := load(E4B))
    after = state_dict(with_weights(model, {UP: before[UP] + 1}))
    assert [key for key in before if not np.array_equal(before[key], after[key])] == [UP]


@pytest.mark.parametrize("name", ["gemma4-e4b-like", "gemma4-26b-like", "llama3", "qwen3.5"])
def test_transformers_loads_a_saved_model(name, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    save(load(GOLDENS / name), tmp_path / "saved")
    theirs, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "saved", output_loading_info=True
    )
    assert not any(info.values())
    prompt = torch.tensor((golden := goldens_of(name)[2]).prompt[None]).long()
    assert_close(theirs(prompt).logits[0, -1].log_softmax(-1).detach(), golden.logprobs[0])


def test_a_model_keeps_its_own_tokenizer_through_jit_and_is_saved_in_shards(tmp_path, monkeypatch):
    small, tuned = GOLDENS / "small-gemma4", tmp_path / "tuned"
    shutil.copytree(small, tuned)
    (tuned / "chat_template.jinja").write_text("{{ messages[0].content }}")
    step = jax.jit(lambda model: model)
    step(load(small))
    monkeypatch.setattr(import_module("gemma4_yoco.checkpoint.save"), "_SHARD_BYTES", 2**23)
    save(model := step(load(tuned)), saved := tmp_path / "saved")
    index = json.loads((saved / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1
    llm = LLM(saved, max_model_len=32)
    assert_same_weights(llm.model, model)
    assert llm.inputs.chat([{"role": "user", "content": "Hello"}])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: with_weights(model, {"model.norm.weight": 0}), "has no tensor"),
        (lambda model: with_weights(model, {UP: np.zeros(3)}), "must be an array of shape"),
        (lambda model: with_weights(model, [UP]), "a mapping"),
        (lambda model: save(model, E4B), "give a new folder"),
        (lambda _: state_dict(load(E4B, tensor_parallel=2)), "tensor_parallel"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(load(E4B))
