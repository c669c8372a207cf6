"""What the benchmark scripts share: a figure against its target, and a run of several sections.

Each section has a process of its own, so it starts with an empty device and cannot take the others
down. A target is a ratio within one section.
"""

import argparse
import json
import multiprocessing
import re
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

FORMAT_VERSION = 2


class Target(NamedTuple):
    name: str
    value: float | None  # None if its peer could not run
    least: float | None = None
    most: float | None = None

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "not measured"
        high_enough = self.least is None or self.value >= self.least
        return "met" if high_enough and (self.most is None or self.value <= self.most) else "missed"

    def __str__(self) -> str:
        bounds = (f"{word} {n:g}" for word, n in (("≥", self.least), ("≤", self.most)) if n)
        value = "-" if self.value is None else f"{self.value:.3f}"
        return f"{value:>8}  {', '.join(bounds):<15} {self.name}"


type Results = tuple[dict[str, Any], list[Target]]  # the figures, and the targets made of them
type Section = Callable[[argparse.Namespace], Results]


def same_speed(name: str, seconds: dict[str, float]) -> Target:
    ratio = seconds["page-major"] / seconds["layer-major"]
    return Target(f"{name}: page-major ÷ layer-major", ratio, 0.98, 1.02)


def parser_for(about: str | None, sections: dict[str, Section]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--only", default="", help=f"a pattern for some of: {', '.join(sections)}")
    parser.add_argument("--json", type=Path, help="rewritten after each section")
    parser.add_argument(
        "--tiny", action="store_true", help="check the script on any device; no figure counts"
    )
    return parser


def isolated[T](function: Callable[..., T], *args: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def run(sections: dict[str, Section], args: argparse.Namespace) -> None:
    """Exits with 1 if a section failed. A missed target is a result, not a failure."""
    if not (chosen := [name for name in sections if re.search(args.only, name)]):
        sys.exit(f"--only {args.only} matches none of: {', '.join(sections)}")
    report = {"version": FORMAT_VERSION, "tiny": args.tiny, **isolated(_device), "sections": {}}
    if report["platform"] != "gpu" and not args.tiny:
        sys.exit("this needs a GPU; --tiny checks the script without one")

    def save() -> None:
        if args.json:
            args.json.write_text(json.dumps(report, indent=1) + "\n")

    save()  # a path that cannot be written fails now
    for name in chosen:
        print(f"\n{name}", flush=True)
        try:
            figures, targets = isolated(sections[name], args)
        except Exception as error:
            traceback.print_exc()
            report["sections"][name] = {"error": repr(error)}
        else:
            rows = [t._asdict() | {"verdict": "tiny" if args.tiny else t.verdict} for t in targets]
            for row, target in zip(rows, targets, strict=True):
                print(f"{row['verdict']:<12} {target}", flush=True)
            report["sections"][name] = {"figures": figures, "targets": rows}
        save()
    sys.exit(any("error" in section for section in report["sections"].values()))


def _device() -> dict[str, str]:
    import jax

    device = jax.devices()[0]
    return {"platform": device.platform, "device": device.device_kind, "jax": jax.__version__}
