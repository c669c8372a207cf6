"""`generate`: complete one prompt, or a file of them."""

import reprlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gemma4_yoco.cli.options import EngineOptions, JsonFlag, SamplingOptions, TemplateOptions
from gemma4_yoco.cli.output import Printer, print_completion, print_json
from gemma4_yoco.errors import InputError, NonFiniteError, PromptError, SettingError
from gemma4_yoco.sampling.params import SamplingParams
from gemma4_yoco.text.records import STDIN, read_lines, read_records

if TYPE_CHECKING:
    from gemma4_yoco.cli.encoder import Encoder
    from gemma4_yoco.engine.inputs import Prompt

_SETTINGS = tuple(field.name for field in fields(SamplingParams))
_KEYS = ("prompt", "messages", "multi_modal_data", "id", *_SETTINGS)


def generate(
    engine: EngineOptions,
    sampling: SamplingOptions,
    template: TemplateOptions,
    text: Annotated[
        str | None, typer.Argument(help="The prompt; standard input by default.", metavar="PROMPT")
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="The prompt, as an option.")] = None,
    file: Annotated[
        Path | None,
        typer.Option("--input", help="JSON Lines of prompts, or - for standard input."),
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send text as a user's turn, in the chat template.")
    ] = False,
    image: Annotated[
        list[str] | None, typer.Option(help="A file or URL to show. Repeatable; implies --chat.")
    ] = None,
    audio: Annotated[
        list[str] | None, typer.Option(help="A file or URL to play. Repeatable; implies --chat.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Complete a prompt, or a file of prompts."""
    from gemma4_yoco.cli.encoder import Encoder

    if sum(source is not None for source in (text, prompt, file)) > 1:
        raise SettingError("give only one of a prompt, --prompt and --input")
    if file is not None and (image or audio):
        raise SettingError("--image and --audio are for one prompt; in --input, use messages")
    params = sampling.params(as_json=as_json or file is not None)
    encoder = Encoder(engine, template)
    if file is not None:
        return _complete_file(file, engine, encoder, params, chat=chat)

    text = prompt if text is None else text
    request: dict[str, Any] = {"prompt": _piped_prompt() if text is None else text}
    sources = [("image", each) for each in image or ()] + [("audio", each) for each in audio or ()]
    if media := [encoder.read(*source) for source in sources]:
        request = {"messages": [encoder.turn(request["prompt"], media)]}
    encoded = _encode(request, encoder, chat=chat)
    params = encoder.checked(params, streamed=not as_json)
    llm = engine.load()
    if as_json:
        print_completion(*llm.generate([encoded], params))
    else:
        llm.generate([encoded], params, on_text=(printer := Printer()))
        printer.finish()


def _piped_prompt() -> str:
    if sys.stdin.isatty():
        raise PromptError("there is no prompt: give it as an argument, in a pipe or with --input")
    return "".join(read_lines(STDIN)).removesuffix("\n")  # the one that `echo` and editors add


def _complete_file(
    file: Path, engine: EngineOptions, encoder: "Encoder", defaults: SamplingParams, *, chat: bool
) -> None:
    prompts, params, labels = [], [], []
    for where, value in read_records(file):
        with _located(where):
            request = _request(value)
            prompts.append(_encode(request, encoder, chat=chat))
            settings = {name: request[name] for name in _SETTINGS if name in request}
            params.append(encoder.checked(replace(defaults, **settings), streamed=False))
            labels.append({"id": request["id"]} if "id" in request else {})
    failure = None
    try:
        completions: Sequence[Any] = engine.load().generate(prompts, params)
    except NonFiniteError as error:  # the other prompts' answers are not lost
        completions, failure = error.completions, error
    for label, completion in zip(labels, completions, strict=True):
        if completion:
            print_completion(completion, **label)
        else:
            print_json(label | {"error": "the model's output is not finite"})
    if failure:
        raise failure


def _request(value: Any) -> dict[str, Any]:
    """A record's fields, without the nulls that tables leave for empty cells."""
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, dict):
        shapes = '{"prompt": ...}, {"messages": [...]} or a string'
        raise PromptError(f"expected {shapes}, not {reprlib.repr(value)}")
    if unknown := [key for key in value if key not in _KEYS]:
        raise PromptError(f"unknown key {reprlib.repr(unknown[0])}; use {', '.join(_KEYS)}")
    request = {key: field for key, field in value.items() if field is not None}
    if ("prompt" in request) == ("messages" in request):
        raise PromptError('give exactly one of "prompt" and "messages"')
    return request


def _encode(request: dict[str, Any], encoder: "Encoder", *, chat: bool) -> "Prompt":
    if "multi_modal_data" in request:
        if chat or "messages" in request:
            raise PromptError("multi_modal_data is for a raw prompt; a conversation has parts")
        return encoder.raw(request["prompt"], request["multi_modal_data"])
    if "messages" in request:
        return encoder.chat(request["messages"])
    prompt = request["prompt"]
    if chat and isinstance(prompt, str) and prompt:
        return encoder.chat([{"role": "user", "content": prompt}])
    return encoder.raw(prompt)


@contextmanager
def _located(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{where}: {error}") from error
