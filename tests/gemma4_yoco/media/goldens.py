"""What transformers computed from `samples.CASES` (scripts/tools/make_media_goldens.py)."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

from safetensors.numpy import load_file

from gemma4_yoco import LLM, SamplingParams
from tests.gemma4_yoco.goldens import GOLDENS, assert_close, poisoned
from tests.gemma4_yoco.media.samples import CASES

MEDIA = GOLDENS / "media"
E4B, B12, B31 = KINDS = "e4b-like", "12b-like", "31b-like"
GREEDY = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0)
# Steps with media have one size, in which two images don't fit. So few programs compile.
SIZES = {"max_model_len": 320, "max_num_seqs": 1, "max_batch_tokens": 100}


@cache
def engine(kind, **settings):
    return poisoned(LLM(MEDIA / kind, **SIZES | settings))


def fresh(kind, **settings):
    """With an empty prefix cache."""
    (llm := engine(kind, **settings)).engine.scheduler.reset()
    return llm


@cache
def goldens_of(kind):
    tensors, found = load_file(MEDIA / kind / "golden.safetensors"), {}
    for name, tensor in tensors.items():
        key, case = name.split(".")
        setattr(found.setdefault(case, SimpleNamespace()), key, tensor)
    return found


def turn(case):
    return [{"role": "user", "content": CASES[case]}]


def check_answer(llm, kind, case, steps=4):
    [answer], golden = (
        llm.chat(turn(case), replace(GREEDY, max_tokens=steps)),
        goldens_of(kind)[case],
    )
    assert answer.prompt_token_ids == golden.prompt.tolist(), case
    assert_close(answer.logprobs, golden.logprobs[:steps], case)
    assert answer.token_ids == golden.greedy[:steps].tolist(), case
    return answer
