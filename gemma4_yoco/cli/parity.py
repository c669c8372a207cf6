"""`parity`: check on the user's own checkpoint that no setting changes an answer."""

import math
import os
from itertools import groupby, product
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console
from rich.table import Table

from gemma4_yoco.cli.options import EngineOptions, JsonFlag
from gemma4_yoco.cli.output import note, print_json
from gemma4_yoco.errors import SettingError

_FAULT = 3  # the exit status; 1 and 2 mean bad input


def parity(
    engine: EngineOptions,
    file: Annotated[
        Path | None,
        typer.Option(
            "--prompts",
            "--input",
            help="JSON Lines of prompts, or a .txt file with one on each line.",
            show_default="a built-in set",
        ),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="Steps to compare for each prompt.")] = 16,
    against: Annotated[
        Literal["transformers"] | None,
        typer.Option(help="The baseline.", show_default="this engine at its plainest"),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="The largest log-probability difference that is no fault.",
            show_default="0.002 in float32, measured in bfloat16",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check that fast prefill, the layout and the backend change nothing but rounding."""
    if against:  # JAX would otherwise take most of a GPU before torch gets any
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from gemma4_yoco.evals.engines import Engines, Setting
    from gemma4_yoco.evals.parity.prompts import builtin_prompts, read_prompts
    from gemma4_yoco.evals.parity.run import run

    if tolerance is not None and not math.isfinite(tolerance):
        raise SettingError(f"--tolerance must be a finite number, not {tolerance}")
    # A cached prefix would let one check read what another wrote.
    engines = Engines(engine.arguments() | {"prefix_cache": False})
    chosen = engines.chosen
    # Naming a setting narrows the check to it.
    one_layout = engine.kv_layout or engine.page_major
    layouts = [chosen.kv_layout] if one_layout else ["page-major", "layer-major"]
    prefills = [True, False] if engine.fast_prefill else [False]
    backends = [chosen.attention, *(["xla"] if engine.attention == "auto" else [])]
    settings = [Setting(*each) for each in product(layouts, prefills, dict.fromkeys(backends))]

    report = run(
        engines,
        settings,
        read_prompts(file, engines, max_tokens) if file else builtin_prompts(engines, max_tokens),
        steps=max_tokens,
        against_transformers=against is not None,
        tolerance=tolerance,
        say=note,
    )
    if as_json:
        print_json(report)
    else:
        _print(report)
    if report["faults"]:
        raise typer.Exit(_FAULT)


def _print(report: dict[str, Any]) -> None:
    print("{model}, {engine[dtype]}, {hardware[device]}; baseline: {baseline}".format(**report))
    console = Console(markup=False, highlight=False, emoji=False, width=200)
    for setting, results in groupby(report["results"], lambda result: result["setting"]):
        columns = "tokens", "first difference", "max |Δ log p|", "tolerance", "KL", "verdict"
        table = Table(setting, *columns, box=None)
        for column in table.columns[1:]:
            column.justify = "right"
        for result in results:
            step = result["first_difference"]
            table.add_row(
                result["prompt"],
                str(result["tokens"]),
                "none" if step is None else f"step {step}, margin {_number(result['margin'])}",
                *(_number(result[key]) for key in ("max_logprob_difference", "tolerance", "kl")),
                result["verdict"],
            )
        console.print("", table)
    tally = "faults: {faults}, near-ties: {near_ties}".format(**report)
    print(f"\n{len(report['results'])} checks; {tally}")
    if report["inconclusive"]:
        print(f"{report['inconclusive']} are inconclusive: rounding hides too much; use float32")


def _number(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.2g}"
