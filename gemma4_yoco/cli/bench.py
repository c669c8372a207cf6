"""`gemma4-yoco bench`."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from gemma4_yoco.cli.options import EngineOptions, JsonFlag
from gemma4_yoco.cli.output import report as report_error
from gemma4_yoco.cli.serve import API_KEY_VARIABLE
from gemma4_yoco.errors import SettingError


class Peer(StrEnum):
    EAGER = "transformers"
    COMPILED = "transformers-compiled"


@dataclass(frozen=True)
class LocalOptions:
    """For timing an engine in this process."""

    batch_size: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Time decode at this batch size. Repeatable.", show_default="1"),
    ] = None
    context: Annotated[
        int | None,
        typer.Option(
            min=1, help="Prompt length for decode.", show_default="1024 on a GPU, 64 on a CPU"
        ),
    ] = None
    decode_steps: Annotated[int, typer.Option(min=1, help="Steps in one timing of decode.")] = 32
    repeats: Annotated[int, typer.Option(min=1, help="Timings that each median is of.")] = 5
    compare: Annotated[
        bool, typer.Option(help="Also time the other layout, and fast prefill switched.")
    ] = True
    against: Annotated[list[Peer] | None, typer.Option(help="Also time this. Repeatable.")] = None
    plot: Annotated[
        Path | None, typer.Option(file_okay=False, help="Draw the results into this folder.")
    ] = None


@dataclass(frozen=True)
class ServerOptions:
    """For driving a running server."""

    url: Annotated[str | None, typer.Option(help="Drive the server there, which has --model.")] = (
        None
    )
    request_rate: Annotated[
        float | None, typer.Option(help="Requests a second.", show_default="all at once")
    ] = None
    requests: Annotated[int, typer.Option(min=1, max=10_000, help="How many to send.")] = 64
    output_len: Annotated[int, typer.Option(min=1, help="Tokens in each reply.")] = 128
    clients: Annotated[
        int | None, typer.Option(min=1, help="Keep so many requests open, in place of a rate.")
    ] = None
    extra_body: Annotated[
        Any, typer.Option(help="Fields to add to requests.", parser=json.loads, metavar="JSON")
    ] = None
    extra_every: Annotated[
        int, typer.Option(min=1, help="Add them for one client, or else request, in so many.")
    ] = 1


def bench(
    engine: EngineOptions,
    local: LocalOptions,
    server: ServerOptions,
    prompt_len: Annotated[
        list[int] | None,
        typer.Option(
            min=1,
            help="Time the first token after so many. Repeatable, but not with --url.",
            show_default="8192 on a GPU, 256 on a CPU or with --url",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Time the first token and decode on random prompts, here or on a running server."""
    if server.url is None:
        _refuse_changes(server, "needs --url")
        _bench_here(engine, local, prompt_len, as_json)
        return
    for options in (engine, local):
        _refuse_changes(options, "has no effect on a server that is already running")
    if len(prompt_len := prompt_len or [256]) > 1:
        raise SettingError("--url takes one --prompt-len")
    from gemma4_yoco.bench.client import Client
    from gemma4_yoco.bench.traffic import Traffic, drive

    traffic = Traffic(
        server.requests,
        server.request_rate,
        prompt_len[0],
        server.output_len,
        server.clients,
        server.extra_body,
        server.extra_every,
    )
    report = drive(Client(server.url, os.environ.get(API_KEY_VARIABLE)), engine.model, traffic)
    print(json.dumps(report) if as_json else _describe_traffic(report))
    for cause, count in report["failures"].items():
        report_error(f"{count} of {traffic.requests} requests failed: {cause}")
    if report["failures"]:
        raise typer.Exit(1)


def _refuse_changes(options: Any, cause: str) -> None:
    for field in fields(options):
        if field.name != "model" and getattr(options, field.name) != field.default:
            raise SettingError(f"--{field.name.replace('_', '-')} {cause}")


def _bench_here(
    engine: EngineOptions, options: LocalOptions, prompt_lens: list[int] | None, as_json: bool
) -> None:
    if options.against:  # JAX would otherwise take most of a GPU before torch gets any
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from gemma4_yoco.bench import plots
    from gemma4_yoco.bench.run import Workload, run

    if options.plot:
        plots.prepare(options.plot)
    on_cpu = engine.config.device.is_cpu
    workload = Workload(
        prompt_lens or [256 if on_cpu else 8192],
        options.batch_size or [1],
        options.context or (64 if on_cpu else 1024),
        options.decode_steps,
        options.repeats,
    )
    report = run(
        engine.arguments(),
        workload,
        compare=options.compare,
        against_eager=Peer.EAGER in (options.against or ()),
        against_compiled=Peer.COMPILED in (options.against or ()),
        say=Console(stderr=True, highlight=False).print,
    )
    if as_json:
        print(json.dumps(report))
    else:
        _print(report)
    if options.plot:
        plots.draw(report, options.plot)


def _describe_traffic(report: dict[str, Any]) -> str:
    lines = [
        "{model}: {completed} requests of {prompt_len} tokens in and {output_len} out, "
        "in {seconds:.1f} s".format(**report),
        "{requests_per_second:.2f} requests/s, {tokens_per_second:.1f} output tokens/s, "
        "{cached_tokens} cached prompt tokens".format(**report),
    ]
    lines += _describe_times(report)
    for name, title in (("plain", "without"), ("extra", "with")):
        if group := report.get(name):
            lines += [f"{group['completed']} {title} the extra fields", *_describe_times(group)]
    return "\n".join(lines)


def _describe_times(summary: dict[str, Any]) -> Iterator[str]:
    for name in ("first token", "per token"):
        if times := summary[f"{name.replace(' ', '_')}_seconds"]:
            ranks = "".join(f"  {rank} {seconds * 1e3:9.2f} ms" for rank, seconds in times.items())
            yield f"{name:<11}{ranks}"


def _print(report: dict[str, Any]) -> None:
    console, ceilings = Console(markup=False, highlight=False, emoji=False), report["ceilings"]
    console.print("{model}, {dtype}, {attention} attention, {device}, JAX {jax}".format(**report))
    for title, kind, size, unit in (
        ("first token", "first_token", "tokens", "flops"),
        ("decode step", "decode", "batch", "bytes"),
    ):
        table = Table(title, size, "ms", "time / first", "of ceiling", box=None)
        for column in table.columns[1:]:
            column.justify = "right"
        first: dict[int, float] = {}
        for row in report[kind]:
            seconds = row["seconds"]
            table.add_row(
                row["setting"],
                str(row[size]),
                f"{seconds * 1e3:.2f}",
                f"{seconds / first.setdefault(row[size], seconds):.3f}",
                f"{row[unit] / seconds / ceilings[unit]:.0%}" if ceilings else "",
            )
        console.print("", table)
    if ceilings:
        rates = f"{ceilings['flops'] / 1e12:.0f} TFLOP/s, {ceilings['bytes'] / 1e12:.2f} TB/s"
        console.print(f"\nceilings: {rates}")
    sizes = {name: report[f"{name}_bytes"] for name in ("weight", "pool", "peak")}
    console.print("GiB:", ", ".join(f"{k} {size / 2**30:.2f}" for k, size in sizes.items() if size))
