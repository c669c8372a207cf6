"""One run of a benchmark. Settings take turns, so that a drifting clock treats them alike."""

import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gemma4_yoco.evals.benchmark import Answer, Benchmark
from gemma4_yoco.evals.engines import Engines, Setting
from gemma4_yoco.evals.journal import open_journal
from gemma4_yoco.evals.summary import summarize
from gemma4_yoco.llm import LLM
from kv_layout import Layout

FORMAT_VERSION = 1


def run(
    benchmark: Benchmark,
    engines: Engines,
    *,
    compare: bool = False,
    output: Path | None = None,
    save_every: int | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """With `compare`, the other layout and fast prefill switched answer the same questions."""
    questions, tokenizer = benchmark.questions, engines.tokenizer
    settings = _variations(engines.chosen) if compare else [engines.chosen]
    room = benchmark.room(tokenizer)
    prompts = [engines.encode(question.where, question.prompt, room) for question in questions]
    targets = [question.target for question in questions]
    header = {
        "format": "gemma4-yoco eval",
        "version": FORMAT_VERSION,
        "task": benchmark.name,
        **engines.provenance(),
        "settings": [str(setting) for setting in settings],
        "questions": len(questions),
        "answer_tokens": room,
        "prompt_tokens": sum(map(len, prompts)),
        "prompts_sha256": hashlib.sha256(json.dumps([prompts, targets]).encode()).hexdigest(),
    }

    with open_journal(output, header, [question.id for question in questions]) as journal:
        if resumed := len(journal.lines):
            say(f"Resuming after {resumed} of {len(questions)} questions")
        size = save_every or engines.config.max_num_seqs
        pending = resumed < len(questions)
        llms = engines.load(settings, max(map(len, prompts)) + room) if pending else {}
        while (done := len(journal.lines)) < len(questions):
            block = slice(done, done + size)
            ask = partial(
                benchmark.answer,
                tokenizer=tokenizer,
                prompts=prompts[block],
                targets=targets[block],
            )
            answers = {str(setting): _timed(ask, llm, compare) for setting, llm in llms.items()}
            journal.extend(
                [
                    {
                        "id": question.id,
                        "target": question.target,
                        "answers": {name: each[i] for name, each in answers.items()},
                    }
                    for i, question in enumerate(questions[block])
                ]
            )
            say(f"Answered {len(journal.lines)} of {len(questions)} questions")
    return header | {"resumed": resumed} | summarize(journal.lines)


def _variations(chosen: Setting) -> list[Setting]:
    [layout] = (layout.value for layout in Layout if layout != chosen.kv_layout)
    switched = replace(chosen, fast_prefill=not chosen.fast_prefill)
    return [chosen, replace(chosen, kv_layout=layout), switched]


def _timed(ask: Callable[[LLM], list[Answer]], llm: LLM, warm: bool) -> list[Answer]:
    """Answers with their share of the time. To be `warm`, a call that compiled is made again."""
    programs, start = len(llm.engine.runner.executables.ready), time.perf_counter()
    answers, warm_up = ask(llm), 0.0
    if warm and len(llm.engine.runner.executables.ready) > programs:
        warm_up = time.perf_counter() - start
        answers = ask(llm)
    seconds = time.perf_counter() - start - warm_up
    share = {"seconds": seconds / len(answers), "warm_up_seconds": warm_up / len(answers)}
    return [answer | share for answer in answers]
