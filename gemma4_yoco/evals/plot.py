"""A picture of a run: each setting's accuracy with its interval, beside its time."""

from importlib import import_module
from pathlib import Path
from typing import Any

from gemma4_yoco.errors import writing


def draw(report: dict[str, Any], folder: Path) -> None:
    results = report["results"]
    names = [result["setting"] for result in results]
    size = (9, 1.4 + 0.5 * len(results))
    figure = import_module("matplotlib.figure").Figure(size, layout="constrained")
    accuracy, time = figure.subplots(1, 2, sharey=True)
    for name, result in zip(names, results, strict=True):
        accuracy.plot(result["interval"], [name, name], "|-", color="C0")
        accuracy.plot(result["accuracy"], name, "o", color="C0", clip_on=False)
    accuracy.set(xlabel="accuracy, with 95% interval", xlim=(0, 1), ylim=(len(names) - 0.5, -0.5))
    bars = time.barh(names, [result["seconds"] for result in results], height=0.5)
    time.bar_label(bars, fmt="%.2f", padding=3)
    time.set_xlabel("seconds")
    time.margins(x=0.15)
    title = "{task}, {questions} questions: {model}, {engine[dtype]}, {hardware[device]}"
    figure.suptitle(title.format(**report), parse_math=False)
    with writing(file := folder / f"{report['task']}.png"):
        figure.savefig(file, dpi=120)
