"""Results go to standard output, all else to standard error. No text is read as markup."""

import io
import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import typer

from gemma4_yoco.errors import writing

if TYPE_CHECKING:
    from gemma4_yoco.engine.output import Completion
    from gemma4_yoco.text import Delta


@contextmanager
def terminal() -> Iterator[None]:
    """Write UTF-8 whatever the locale, check each write, and log the choice of kernels."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    logger, handler = logging.getLogger("pallas_kernels"), logging.StreamHandler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with _checked_stdout():
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class _CheckedStream:
    """Standard output, on which a failed write raises an `InputError`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with writing("standard output"):
            return self._stream.write(text)

    def flush(self) -> None:
        with writing("standard output"):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _checked_stdout() -> Iterator[None]:
    if (stream := sys.stdout) is None:  # the process was started without one
        yield
        return
    try:
        with redirect_stdout(_CheckedStream(stream)) as checked:
            yield
            checked.flush()
    finally:
        try:
            stream.flush()
        except OSError:  # Python would flush again as it exits, and change the status to 120
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def report(problem: object) -> None:
    typer.secho(f"error: {' '.join(str(problem).splitlines())}", fg="red", err=True)


def note(text: str, *, newline: bool = True) -> None:
    typer.secho(text, dim=True, err=True, nl=newline)


def print_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=False), flush=True)


def print_completion(completion: "Completion", **label: Any) -> None:
    fields = asdict(completion, dict_factory=lambda each: {k: v for k, v in each if k != "prompt"})
    print_json(label | fields)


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
