"""A small trained Gemma 4: its predictions are sharp, and its assistant's drafts get accepted."""

import json
import subprocess
import sys
import urllib.request
from functools import cache

import numpy as np
import pytest

from gemma4_yoco import LLM, SamplingParams
from gemma4_yoco.cli import main
from tests.gemma4_yoco.goldens import GOLDENS

MODEL, ASSISTANT = GOLDENS / "small-gemma4", GOLDENS / "small-gemma4-assistant"
GOLDEN = json.loads((MODEL / "golden.json").read_text())  # from transformers, in float32
RUNS = GOLDEN["continuations"]
GREEDY = SamplingParams(max_tokens=len(RUNS[0]["ids"]), temperature=0, ignore_eos=True)
LAYOUTS = ("page-major", "layer-major")
SIZES = {"max_model_len": 512, "max_num_seqs": 4, "max_batch_tokens": 256}
# Nats between two tokens, within which bfloat16 may choose the other. Rounding moves that gap by
# 0.02, and the first continuation has one of 0.004.
NEAR_TIE = 0.1


def perplexity(llm):
    return np.exp(-np.mean(llm.score(GOLDEN["windows"])))


def continue_prompts(llm):
    return llm.generate([run["prompt"] for run in RUNS], GREEDY)


@cache
def in_float32():
    return LLM(MODEL, dtype="float32", attention="xla", **SIZES)


def assert_greedy_but_for_near_ties(run, tokens):
    """Float32 would have chosen each token too, or one that is barely likelier."""
    [rows] = in_float32().next_logprobs(run["prompt_ids"] + tokens[:-1], last=len(tokens))
    assert (rows.max(axis=1) - rows[np.arange(len(tokens)), tokens]).max() < NEAR_TIE


def test_held_out_perplexity_is_transformers():
    assert perplexity(in_float32()) == pytest.approx(GOLDEN["perplexity"], rel=1e-4)


def test_the_assistants_drafts_are_accepted_as_in_transformers_and_change_no_text():
    llm = LLM(in_float32(), **SIZES, draft=ASSISTANT, num_draft_tokens=GOLDEN["draft_tokens"])
    for completion, run in zip(continue_prompts(llm), RUNS, strict=True):
        assert completion.text == run["text"]
        assert completion.accepted_length == pytest.approx(1 + run["accepted"] / run["rounds"])


def flags(layout, **changes):
    given = SIZES | {"model": MODEL, "kv_layout": layout, "attention": "mosaic"} | changes
    return [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_on_the_mosaic_kernels_perplexity_holds_and_drafts_change_only_near_ties(layout):
    llm = LLM(MODEL, attention="mosaic", kv_layout=layout, **SIZES)
    drafting = LLM(llm, attention="mosaic", kv_layout=layout, **SIZES, draft=ASSISTANT)
    ours, plain, drafted = perplexity(llm), continue_prompts(llm), continue_prompts(drafting)
    accepted = np.mean([completion.accepted_length for completion in drafted])
    same = [one.text == other.text for one, other in zip(plain, drafted, strict=True)]
    print(f"perplexity {ours:.4f}, accepted length {accepted:.2f}, the same text: {same}")
    print(*(run["prompt"] + c.text for run, c in zip(RUNS, drafted, strict=True)), sep="\n\n")
    assert ours == pytest.approx(GOLDEN["perplexity"], rel=0.01)
    assert accepted > 1.5
    # Drafts are verified by other kernels than decode's, which round in another order.
    for completion, run in zip(plain + drafted, RUNS + RUNS, strict=True):
        assert_greedy_but_for_near_ties(run, completion.token_ids)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layout", "kernels"), [*((one, "mosaic") for one in LAYOUTS), (LAYOUTS[0], "mosaic-sm80")]
)
def test_the_commands_generate_and_pass_parity_on_the_mosaic_kernels(layout, kernels, capsys):
    pytest.importorskip("transformers")
    greedy = ["--temperature=0", "--ignore-eos", "--max-tokens=48", "--json"]
    assert main(["generate", *flags(layout, attention=kernels), *greedy, RUNS[3]["prompt"]]) == 0
    assert_greedy_but_for_near_ties(RUNS[3], json.loads(capsys.readouterr().out)["token_ids"])

    assert (
        main(["parity", *flags(layout, attention=kernels), "--against=transformers", "--json"]) == 0
    )
    report = json.loads(capsys.readouterr().out)
    print(*report["results"], sep="\n")
    assert report["results"] and not report["inconclusive"]


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_server_continues_a_prompt_on_the_mosaic_kernels(layout):
    for package in ("fastapi", "uvicorn", "llguidance"):
        pytest.importorskip(package)
    run, own = RUNS[3], flags(layout, max_num_seqs=2, max_batch_tokens=32)
    command = [sys.executable, "-m", "gemma4_yoco", "serve", "--port=0", *own]
    with subprocess.Popen(
        command, cwd=GOLDENS.parents[1], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(line.split()[-1] for line in server.stderr if line.startswith("Listening"))
            body = {"prompt": run["prompt"], "max_tokens": 16, "temperature": 0}
            with urllib.request.urlopen(
                f"{url}/v1/completions", json.dumps(body).encode()
            ) as reply:
                [choice] = json.load(reply)["choices"]
        finally:
            server.kill()
    assert choice["text"] == in_float32().inputs.tokenizer.decode(run["ids"][:16])
