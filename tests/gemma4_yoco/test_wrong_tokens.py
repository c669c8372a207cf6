"""A checkpoint must never give a wrong token in silence."""

import json
import queue
from dataclasses import replace
from unittest.mock import patch

import jax
import numpy as np
import pytest

from gemma4_yoco import LLM, generate
from gemma4_yoco.cli import main
from gemma4_yoco.engine import memory
from gemma4_yoco.engine.async_engine import AsyncEngine, Request
from gemma4_yoco.errors import NonFiniteError
from tests.gemma4_yoco.engine.test_async_engine import Counting, collect
from tests.gemma4_yoco.goldens import GREEDY, goldens_of, rewritten

NAME = "llama"  # whose head is not its embedding, so that one token alone can be damaged
SETTINGS = {"dtype": "float32", "max_model_len": 128, "max_num_seqs": 2, "max_batch_tokens": 16}
SOUND, DAMAGED = goldens_of(NAME)[:2]
BAD_TOKEN = DAMAGED.greedy[4]  # the fifth of its answer, at position 11
CAUSE = "position 11 is not finite"


def damaged(folder, name, tensor, place, value):
    def change(config, tensors):
        [key] = (key for key in tensors if key.endswith(tensor))
        tensors[key] = tensors[key].copy()
        tensors[key][place] = value
        return config, tensors

    return rewritten(folder, name, change)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    assert BAD_TOKEN not in [*SOUND.whole, *DAMAGED.whole[:11]]
    folder = tmp_path_factory.mktemp("damaged")
    return damaged(folder, NAME, "embed_tokens.weight", (BAD_TOKEN, 0), np.nan)


@pytest.fixture(scope="module", params=[(1, None), (3, None), (3, "ngram")], ids=str)
def llm(request, folder):
    steps, draft = request.param
    with patch.object(memory, "default_decode_steps", lambda *_: steps):
        return LLM(folder, **SETTINGS, draft=draft, num_draft_tokens=2)


def test_one_answer_fails_with_the_cause_and_the_others_go_on(llm):
    with pytest.raises(NonFiniteError, match=f"prompt 0: .*{CAUSE}") as raised:
        llm.generate([DAMAGED.prompt, SOUND.prompt, SOUND.prompt], GREEDY)
    failed, *others = raised.value.completions
    assert failed is None and [c.token_ids for c in others] == [SOUND.greedy.tolist()] * 2


def test_a_prompts_own_rows_fail_too(llm):
    for call in (
        lambda prompt: llm.score(prompt),
        lambda prompt: llm.next_logprobs(prompt, last=12),
        lambda prompt: llm.hidden_states(prompt, [-1]),
        lambda prompt: llm.generate(prompt, replace(GREEDY, prompt_logprobs=0)),
    ):
        with pytest.raises(NonFiniteError):
            call(DAMAGED.whole)


def test_a_served_request_is_told_the_cause_and_not_blamed_for_its_grammar(llm):
    engine, events = AsyncEngine(llm.engine, llm.inputs), queue.Queue()
    engine.start()
    engine.submit(Request(DAMAGED.whole[:12], GREEDY, events.put, events.put, Counting()))
    with pytest.raises(NonFiniteError, match=CAUSE):
        collect(events)
    engine.stop()
    assert engine.failure is None


def test_the_jitted_generate_raises_or_when_traced_ends_that_sequence(folder):
    model, prompts = LLM(folder, **SETTINGS).model, [SOUND.prompt, DAMAGED.prompt]
    with pytest.raises(NonFiniteError, match=f"prompt 1: .*{CAUSE}"):
        generate(model, prompts, GREEDY)
    out = jax.jit(lambda model: generate(model, prompts, GREEDY))(model)
    assert out.lengths.tolist() == [12, 5] and np.isnan(out.logprobs[1, 5])


def test_the_command_prints_the_sound_answers_and_fails(folder, tmp_path, capsys):
    file = tmp_path / "prompts.jsonl"
    file.write_text("".join(f'{{"prompt": {g.prompt.tolist()}}}\n' for g in (DAMAGED, SOUND)))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    flags += ["--temperature=0", "--ignore-eos", "--max-tokens=12"]
    assert main(["generate", "--model", str(folder), "--input", str(file), *flags]) == 1
    out, err = capsys.readouterr()
    failed, sound = map(json.loads, out.splitlines())
    assert "error" in failed and sound["token_ids"] == SOUND.greedy.tolist() and CAUSE in err


@pytest.mark.parametrize("value", [np.inf, -np.inf])
def test_the_soft_cap_hides_no_infinite_logit(tmp_path, value):
    folder = damaged(tmp_path, "gemma4-unshared", "embed_tokens.weight", (9, 0), value)
    with pytest.raises(NonFiniteError):
        LLM(folder, **SETTINGS).generate([1, 2], GREEDY)


@pytest.mark.parametrize("steps", [1, 3])
def test_suppressed_tokens_are_never_drawn(tmp_path, steps):
    folder, banned = rewritten(tmp_path, NAME, lambda *files: files), SOUND.greedy[[0, 3]].tolist()
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": banned}))
    with patch.object(memory, "default_decode_steps", lambda *_: steps):
        llm = LLM(folder, **SETTINGS)
    [completion] = llm.generate(SOUND.prompt, GREEDY)
    [rows] = llm.next_logprobs([*SOUND.prompt, *completion.token_ids[:-1]], last=12)
    rows[:, banned] = -np.inf
    assert completion.token_ids == rows.argmax(axis=1).tolist()
    [biased] = llm.generate(
        SOUND.prompt, replace(GREEDY, temperature=1, logit_bias={banned[0]: 100})
    )
    assert banned[0] not in biased.token_ids
    if steps == 1:
        assert generate(llm.model, [SOUND.prompt], GREEDY).tokens.tolist() == [completion.token_ids]
