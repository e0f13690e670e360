"""Draw the README's chart from results: python -m benchmarks.chart [FILE...]"""

from __future__ import annotations

import sys
from pathlib import Path

from matplotlib.figure import Figure

from .summary import TITLES, Results, read

_ROOT = Path(__file__).parent.parent
_BACKENDS = {
    "auto": ("the default backend", "#0072b2", -0.2),
    "dali": ('backend="dali", in CPU mode', "#e69f00", 0.2),
}


def draw(results: Results, out: Path) -> None:
    figure = Figure(figsize=(8, 6.4), layout="constrained")
    axes = figure.subplots()
    for backend, (label, colour, offset) in _BACKENDS.items():
        own = [results[workload][f"DaliLoader, {backend}"]["ratio"] for workload in TITLES]
        places = [place + offset for place in range(len(own))]
        bars = axes.barh(places, [r - 1 for r in own], 0.38, left=1, color=colour, label=label)
        texts = [f"{ratio:.{1 if ratio < 10 else 0}f}x" for ratio in own]
        axes.bar_label(bars, texts, padding=3, fontsize=8)
    axes.set(xscale="log", xlim=(0.8, 700), yticks=range(len(TITLES)), yticklabels=TITLES.values())
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50, 100, 200], [f"{tick}x" for tick in ticks])
    axes.set_xlabel("rows per second, over the best DataLoader (two CPU cores, no GPU; log scale)")
    axes.set_ylim(len(TITLES) - 0.4, -0.6)
    axes.minorticks_off()
    axes.legend(frameon=False, loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    draw(read(sys.argv[1:]), _ROOT / "docs/speed.png")
