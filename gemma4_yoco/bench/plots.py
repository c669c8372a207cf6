"""Pictures of a benchmark's report."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from gemma4_yoco.errors import SettingError, writing

type Row = dict[str, Any]


def prepare(folder: Path) -> None:
    """Fails now, rather than after the timings, if there will be no way to draw."""
    try:
        import_module("matplotlib")
        folder.mkdir(parents=True, exist_ok=True)
    except ImportError:
        raise SettingError("plots need matplotlib: install the extra `plot`") from None
    except OSError as error:
        raise SettingError(f"cannot write plots to {folder}: {error.strerror}") from None


def draw(report: dict[str, Any], folder: Path) -> None:
    title = "{model}, {dtype}, {device}".format(**report)
    first = _lines(report["first_token"], "tokens", lambda row: row["seconds"] * 1e3)
    first.set(xlabel="prompt tokens", ylabel="time to first token (ms)")
    _save(first, title, folder / "first-token.png")
    decode = _lines(report["decode"], "batch", lambda row: row["batch"] / row["seconds"])
    decode.set(xlabel="batch size", ylabel="decode throughput (tokens/s)")
    _save(decode, title, folder / "throughput.png")


def draw_roofline(report: dict[str, Any], folder: Path) -> None:
    """Each kernel's rate against its arithmetic intensity, under the device's two ceilings."""
    axes, ceilings = _axes(), report["ceilings"]
    ridge, top = ceilings["flops"] / ceilings["bytes"], ceilings["flops"] / 1e12
    axes.loglog([1, ridge, 1e5], [top / ridge, top, top], color="grey")
    for row, marker in zip(
        report["kernels"], "osD^v<>PXph*" * len(report["kernels"]), strict=False
    ):
        rate = row["flops"] / min(row["seconds"][layout] for layout in report["layouts"]) / 1e12
        axes.plot(row["flops"] / row["bytes"], rate, marker, label=row["work"])
    axes.set(xlabel="FLOPs per byte", ylabel="TFLOP/s")
    _save(axes, f"Attention kernels, {report['device']}", folder / "roofline.png", font=7)


def draw_ratios(ratios: dict[str, Any], title: str, folder: Path) -> None:
    axes = _axes()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.2f", padding=2)
    axes.margins(x=0.4)  # for the labels and the legend
    axes.axvline(1, color="grey", label="the same speed")
    axes.invert_yaxis()
    _save(axes, title, folder / "ratios.png")


def _axes() -> Any:
    return import_module("matplotlib.figure").Figure((7, 4), layout="constrained").subplots()


def _lines(rows: list[Row], size: str, value: Callable[[Row], float]) -> Any:
    axes = _axes()
    settings = dict.fromkeys(row["setting"] for row in rows)
    # The two layouts all but coincide, so the second is dashed.
    for setting, style in zip(settings, ("o-", "x--", "s-", "^-", "v-"), strict=False):
        own = sorted((row for row in rows if row["setting"] == setting), key=lambda row: row[size])
        axes.plot([row[size] for row in own], [value(row) for row in own], style, label=setting)
    axes.set(xlim=(0, None), ylim=(0, None))
    return axes


def _save(axes: Any, title: str, file: Path, font: int = 10) -> None:
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=font)
    with writing(file):
        axes.figure.savefig(file, dpi=120)
