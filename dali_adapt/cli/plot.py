"""The picture that ``dali-adapt bench --plot`` saves."""

from __future__ import annotations

import os
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..comparison.compare import Comparison
from ..errors import MissingExtraError
from ..runtime.formatting import duration, factor, printable, three_figures

Moments = Sequence[tuple[float, float, float]]

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_THEIRS, _OURS, _WAITING, _TRAINING = "#9a9a9a", "#0072b2", "#d55e00", "#009e73"


class Timelines(NamedTuple):
    names: tuple[str, str]
    moments: tuple[Moments, Moments]
    step_seconds: float


def check(path: Path) -> None:
    """Before anything is timed."""
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise MissingExtraError("--plot needs matplotlib. Install dali-adapt[plot].") from error
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(
            f"--plot takes a name that ends in {', '.join(_FORMATS)}, not {str(path)!r}."
        )
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ValueError(f"--plot cannot write {str(path)!r}. Name a file in a writable folder.")


def save(path: Path, title: str, result: Comparison, timelines: Timelines) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(
        {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}
    ):
        figure = Figure(figsize=(9, 5.5), layout="constrained")
        figure.suptitle(
            "\n".join(textwrap.wrap(printable(title), 90, max_lines=3)), fontweight="bold"
        )
        speeds, timeline = figure.subplots(2)
        _draw_speeds(speeds, result)
        _draw_timeline(timeline, timelines)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")
            figure.savefig(path, dpi=130)


def _draw_speeds(axes: Any, result: Comparison) -> None:
    rates = [result.baseline_rows_per_second, result.rows_per_second]
    names = [textwrap.fill(name, 26) for name in (result.baseline_name, result.name)]
    bars = axes.barh(names, rates, 0.6, color=[_THEIRS, _OURS])
    labels = [three_figures(rates[0]), f"{three_figures(rates[1])} ({factor(result.speedup)}x)"]
    axes.bar_label(bars, labels, padding=4)
    what = "loading alone" if result.step_rows_per_second is None else "with the step"
    axes.set(title=f"Throughput, {what}", xlabel="rows a second", xlim=(0, 1.25 * max(rates)))
    if result.caveat:
        axes.set_xlabel(f"rows a second\n{result.caveat.split('. ')[0].rstrip('.')}.")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def _draw_timeline(axes: Any, timelines: Timelines) -> None:
    end = min(moments[-1][2] for moments in timelines.moments)
    names = []
    for line, (name, moments) in enumerate(zip(timelines.names, timelines.moments, strict=True)):
        waits = [(asked * 1e3, (got - asked) * 1e3) for asked, got, _ in moments]
        steps = [(got * 1e3, (done - got) * 1e3) for _, got, done in moments]
        band = (line - 0.3, 0.6)
        axes.broken_barh(waits, band, color=_WAITING, lw=0, label=None if line else "waiting")
        axes.broken_barh(
            steps,
            band,
            facecolor=_TRAINING,
            edgecolor="white",
            lw=0.5,
            label=None if line else "training",
        )
        share = sum(wait for _, wait in waits) / 1e3 / moments[-1][2]
        names.append(textwrap.fill(f"{name} waits {share:.0%}", 26))
    title = f"A loop with a made-up step of {duration(timelines.step_seconds)}"
    axes.set(
        title=title, xlabel="milliseconds", xlim=(0, end * 1e3), yticks=[0, 1], yticklabels=names
    )
    axes.set_ylim(1.5, -0.85)
    axes.legend(ncols=2, loc="upper right", frameon=False, borderaxespad=0)
    axes.spines[["top", "right"]].set_visible(False)
