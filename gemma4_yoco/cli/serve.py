"""`serve`: OpenAI's and Anthropic's APIs over HTTP."""

import json
from typing import Annotated, Any

import typer

from gemma4_yoco.cli.options import EngineOptions, Role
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
    data_parallel_size: Annotated[
        int,
        typer.Option(
            *("--data-parallel-size", "--dp-size", "--dp", "-dp"),
            min=1,
            max=64,
            help="Start so many replicas, and vllm-router in front of them.",
        ),
    ] = 1,
    role: Role = None,
    kv_peers: Annotated[
        str | None,
        typer.Option(
            help="Prefill workers that a decode worker may pull from, with commas.",
            metavar="HOST[:PORT]",
            show_default="loopback",
        ),
    ] = None,
    kv_hold_seconds: Annotated[
        float | None,
        typer.Option(
            help="How long a prefill worker holds pages that nobody pulls.",
            show_default=str(Settings.kv_hold_seconds),
        ),
    ] = None,
    kv_timeout_seconds: Annotated[
        float | None,
        typer.Option(
            help="How long up to 512 MiB of pages may take from worker to worker.",
            show_default=str(Settings.kv_timeout_seconds),
        ),
    ] = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs. vLLM's and SGLang's flags work too."""
    name, *other_names = served_model_name or [""]
    if taken := {name or engine.model, *other_names} & set(engine.lora_modules or ()):
        raise SettingError(f"{min(taken)} names both the model and an adapter")
    for flag, value, roles in (
        ("--kv-peers", kv_peers, ["decode"]),
        ("--kv-hold-seconds", kv_hold_seconds, ["prefill"]),
        ("--kv-timeout-seconds", kv_timeout_seconds, ["prefill", "decode"]),
    ):
        if value is not None and role not in roles:
            raise SettingError(f"{flag} needs --role {' or '.join(roles)}")
    if role and data_parallel_size > 1:
        raise SettingError("with --role, start each worker and vllm-router yourself")
    times: dict[str, Any] = dict(
        kv_hold_seconds=kv_hold_seconds, kv_timeout_seconds=kv_timeout_seconds
    )
    settings = Settings(
        served_model_name=name or None,
        other_model_names=tuple(other_names),
        api_key=api_key,
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        drain_seconds=drain_seconds,
        allowed_origins=_origins(allowed_origins),
        kv_peers=() if kv_peers is None else tuple(map(str.strip, kv_peers.split(","))),
        **{name: seconds for name, seconds in times.items() if seconds is not None},
    )
    try:
        from gemma4_yoco.server import run
    except ModuleNotFoundError as error:
        raise SettingError(f"serving needs the package {error.name}") from None

    with run.bind(host, port) as bound:
        if data_parallel_size == 1:
            run.serve(engine.load_for(role) if role else engine.load(), bound, settings, note)
        else:
            from gemma4_yoco.cli.replicas import run_replicas

            run_replicas(engine, settings, data_parallel_size, bound)


def _origins(text: str) -> tuple[str, ...]:
    if not text.lstrip().startswith("["):
        return tuple(origin.strip() for origin in text.split(",") if origin)
    try:
        return tuple(map(str, json.loads(text)))
    except (ValueError, RecursionError) as error:
        raise SettingError(f"--allowed-origins is not a JSON list: {error}") from None
