"""The table of commands, and how a run ends."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from gemma4_yoco import __version__
from gemma4_yoco.cli.bench import bench
from gemma4_yoco.cli.chat import chat
from gemma4_yoco.cli.convert import convert
from gemma4_yoco.cli.doctor import doctor
from gemma4_yoco.cli.eval import gsm8k, mmlu
from gemma4_yoco.cli.generate import generate
from gemma4_yoco.cli.groups import with_groups
from gemma4_yoco.cli.output import report, terminal
from gemma4_yoco.cli.parity import parity
from gemma4_yoco.cli.plan import plan
from gemma4_yoco.cli.serve import serve
from gemma4_yoco.cli.spellings import EngineCommand, ServeCommand

_COMMANDS = (generate, chat, serve, plan, bench, parity, convert, doctor)
_PACKAGES = ("gemma4_yoco", "kv_layout", "pallas_kernels")


def main(args: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Typer ends Ctrl-C and a closed pipe quietly."""
    app = typer.Typer(
        help="Gemma 4 inference in JAX, with fast prefill and a switchable KV layout.",
        add_completion=False,
        rich_markup_mode=None,  # its tables cut long flags short
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_before_any_command)
    for command in _COMMANDS:
        kind = {serve: ServeCommand, convert: None, doctor: None}.get(command, EngineCommand)
        app.command(cls=kind)(with_groups(command))
    benchmarks = typer.Typer(help="Measure accuracy on a benchmark.", rich_markup_mode=None)
    for benchmark in (mmlu, gsm8k):
        benchmarks.command(cls=EngineCommand)(with_groups(benchmark))
    app.add_typer(benchmarks, name="eval")

    args = sys.argv[1:] if args is None else args
    try:
        with terminal():
            return app(args or ["--help"], prog_name="gemma4-yoco", standalone_mode=False) or 0
    except typer.TyperException as error:
        report(error.format_message())
        return error.exit_code
    except BrokenPipeError:  # in the last flush, after Typer has returned
        return 1
    except ValueError as error:
        # Our own error types mean bad input. Any other is a bug, and keeps its traceback.
        if type(error).__module__.partition(".")[0] not in _PACKAGES:
            raise
        report(error)
        return 1


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gemma4-yoco {__version__}")
        raise typer.Exit


def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass
