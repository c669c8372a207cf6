"""Results go to standard output, all else to standard error. No text is read as markup."""

import io
import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from gemma4_yoco.engine.output import Completion
    from gemma4_yoco.text import Delta


@contextmanager
def terminal() -> Iterator[None]:
    """Write UTF-8 whatever the locale, and show which attention backend was chosen."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    logger, handler = logging.getLogger("pallas_kernels"), logging.StreamHandler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def report(problem: object) -> None:
    typer.secho(f"error: {' '.join(str(problem).splitlines())}", fg="red", err=True)


def note(text: str, *, newline: bool = True) -> None:
    typer.secho(text, dim=True, err=True, nl=newline)


def print_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=False), flush=True)


def print_completion(completion: "Completion", **label: Any) -> None:
    print_json(label | asdict(completion))


class Printer:
    """An `on_text` callback that streams one answer, with the reasoning on standard error."""

    def __init__(self) -> None:
        self._mid_thought = False

    def __call__(self, index: int, delta: "Delta") -> None:
        if delta.reasoning:
            note(delta.reasoning, newline=False)
            self._mid_thought = True
        if delta.text:
            self._end_thought()
            print(delta.text, end="", flush=True)

    def finish(self) -> None:
        self._end_thought()
        print(flush=True)

    def _end_thought(self) -> None:
        if self._mid_thought:
            note("")
        self._mid_thought = False
