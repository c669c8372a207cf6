"""`chat`: a conversation, one line for each turn."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import typer

from gemma4_yoco.cli.options import EngineOptions, JsonFlag, SamplingOptions, TemplateOptions
from gemma4_yoco.cli.output import Printer, note, print_completion, report
from gemma4_yoco.errors import InputError
from gemma4_yoco.text.records import STDIN, read_lines

_CLEAR = "/clear"
_ATTACH = re.compile(r"/(image|audio)(\s.+)?")


def chat(
    engine: EngineOptions,
    sampling: SamplingOptions,
    template: TemplateOptions,
    as_json: JsonFlag = False,
) -> None:
    """Talk to a model, on a terminal or through a pipe."""
    from gemma4_yoco.cli.encoder import Encoder

    params = sampling.params(as_json=as_json)
    encoder = Encoder(engine, template)
    # A model that cannot chat, or a system message that leaves no room, fails before loading.
    encoder.chat([{"role": "user", "content": "Hi"}])
    params = encoder.checked(params, streamed=not as_json)
    llm = engine.load()

    interactive, failed = sys.stdin.isatty(), False
    history: list[dict[str, Any]] = []
    attached: list[tuple[str, Any]] = []  # for the next turn
    for line in _typed_lines() if interactive else read_lines(STDIN):
        if not (turn := line.strip()):
            continue
        if turn == _CLEAR:
            history, attached = [], []
            continue
        if command := _ATTACH.fullmatch(turn):
            try:
                attached.append(encoder.read(command[1], _path_in(command[2] or "")))
            except InputError as error:
                report(str(error))
                failed = True
            continue
        messages, attached = [*history, encoder.turn(turn, attached)], []
        printer = None if as_json else Printer()
        try:
            [answer] = llm.generate([encoder.chat(messages)], params, on_text=printer)
        except InputError as error:
            report(f"{error} (this turn is dropped; {_CLEAR} forgets the earlier ones)")
            failed = True
            continue
        if printer:
            printer.finish()
        else:
            print_completion(answer)
        history = [*messages, {"role": "assistant", "content": answer.text}]
    if attached:
        report("the last image or audio was not sent: a line of text must follow it")
    if (failed or attached) and not interactive:
        raise typer.Exit(1)


def _path_in(text: str) -> str:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    with suppress(ValueError):  # a lone apostrophe
        if len(words := shlex.split(text)) == 1 and not os.path.exists(text.strip()):  # noqa: PTH110
            return words[0]
    return text.strip()


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing, history and lines of any length)

    note(f"/image FILE and /audio FILE attach one, {_CLEAR} starts again, and Ctrl-D ends.")
    with suppress(EOFError):
        while True:
            if sys.stdout.isatty():
                yield input("> ")
            else:  # `input` would write its prompt among the answers
                note("> ", newline=False)
                yield input()
    note("")
