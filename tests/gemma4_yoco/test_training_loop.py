"""An engine on a caller's weights, which change."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from gemma4_yoco import LLM, InputError, load
from tests.gemma4_yoco.goldens import GOLDENS, GREEDY, assert_close, goldens_of

E4B = "gemma4-e4b-like"
SIZES = {"max_model_len": 128, "max_num_seqs": 2}


def test_the_example_in_the_docs_lowers_the_trained_models_loss():
    page = (GOLDENS.parents[1] / "docs" / "fine-tuning.md").read_text()
    [example] = [code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "optax" in code]
    names = {}
    exec(example.replace('"google/gemma-4-E2B-it"', repr(str(GOLDENS / "small-gemma4"))), names)
    llm, tokens, start = names["llm"], names["tokens"], len(names["best"].prompt_token_ids)
    after = -np.mean(llm.score(tokens, start))
    llm.update_weights(names["model"])
    assert after < -np.mean(llm.score(tokens, start)) - 0.05


def test_new_weights_compile_nothing_and_leave_no_old_page(compilations, tmp_path):
    model, golden = load(GOLDENS / E4B), goldens_of(E4B)[3]
    llm = LLM(jax.tree.map(lambda weight: np.asarray(weight) * 0.9, model), **SIZES)
    assert llm.generate(golden.prompt, GREEDY)[0].token_ids != golden.greedy.tolist()
    llm.save_prefix(golden.prompt, tmp_path / "prefix")
    replicated = jax.device_put(model, NamedSharding(jax.make_mesh((2,), ("data",)), P()))

    compilations.clear()
    llm.update_weights(replicated)
    [completion] = llm.generate(golden.prompt, GREEDY)
    assert not compilations and completion.cached_tokens == 0
    assert_close(completion.logprobs, golden.greedy_logprobs)
    with pytest.raises(InputError, match="another model"):
        llm.load_prefix(tmp_path / "prefix")


def test_loaded_weights_are_shared_and_others_must_fit():
    llm = LLM(model := load(GOLDENS / E4B), **SIZES)
    ours, theirs = (each.weights[0].unsafe_buffer_pointer() for each in (llm.model, model))
    assert ours == theirs
    llm.update_weights(load(GOLDENS / E4B, "bfloat16"))
    assert {weight.dtype.name for weight in llm.model.weights} == {"float32"}
    with pytest.raises(InputError, match="this one's shape"):
        llm.update_weights(load(GOLDENS / "llama"))
    with pytest.raises(InputError, match="not an array of the shape"):
        llm.update_weights(jax.tree.map(np.sum, model))
    with pytest.raises(InputError, match="are float32, not bfloat16"):
        LLM(model, dtype="bfloat16")
