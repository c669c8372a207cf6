"""`serve`: OpenAI's and Anthropic's APIs over HTTP."""

import json
from typing import Annotated

import typer

from gemma4_yoco.cli.options import EngineOptions
from gemma4_yoco.cli.output import note
from gemma4_yoco.cli.sizes import parse_size
from gemma4_yoco.errors import SettingError
from gemma4_yoco.server.settings import Settings

API_KEY_VARIABLE = "GEMMA4_YOCO_API_KEY"


def serve(
    engine: EngineOptions,
    host: Annotated[str, typer.Option(help="0.0.0.0 admits other machines.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(envvar=[API_KEY_VARIABLE, "VLLM_API_KEY"], help="Require this bearer token."),
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(help="The model's name in the API, then any others.", show_default="--model"),
    ] = None,
    max_queue: Annotated[
        int, typer.Option(help="Most sequences, running or waiting. More get a 429.")
    ] = Settings.max_queue,
    max_body_bytes: Annotated[
        int, typer.Option(parser=parse_size, metavar="SIZE", help="A larger request gets a 413.")
    ] = Settings.max_body_bytes,
    drain_seconds: Annotated[
        float, typer.Option(help="How long requests may go on after SIGTERM.")
    ] = Settings.drain_seconds,
    allowed_origins: Annotated[
        str,
        typer.Option(
            help="Web pages that may call the server (CORS): a JSON list, or with commas.",
            metavar="ORIGINS",
        ),
    ] = "",
) -> None:
    """Serve OpenAI's and Anthropic's APIs. vLLM's and SGLang's flags work too."""
    name, *other_names = served_model_name or [""]
    if taken := {name or engine.model, *other_names} & set(engine.lora_modules or ()):
        raise SettingError(f"{min(taken)} names both the model and an adapter")
    settings = Settings(
        served_model_name=name or None,
        other_model_names=tuple(other_names),
        api_key=api_key,
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        drain_seconds=drain_seconds,
        allowed_origins=_origins(allowed_origins),
    )
    from gemma4_yoco.engine.async_engine import AsyncEngine

    try:
        from gemma4_yoco.server import run
    except ModuleNotFoundError as error:
        raise SettingError(f"serving needs the package {error.name}") from None

    with run.bind(host, port) as bound:
        llm = engine.load()
        run.serve(
            AsyncEngine(llm.engine, llm.inputs, llm.config.checkpoint.name), bound, settings, note
        )


def _origins(text: str) -> tuple[str, ...]:
    if not text.lstrip().startswith("["):
        return tuple(origin.strip() for origin in text.split(",") if origin)
    try:
        return tuple(map(str, json.loads(text)))
    except (ValueError, RecursionError) as error:
        raise SettingError(f"--allowed-origins is not a JSON list: {error}") from None
