"""Draw the README's chart from the results of a whole run."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

_ROOT = Path(__file__).parent.parent
_SHOWN = {
    "scans": "HDF5, 176 kB scans",
    "features": "HDF5, 6,144 floats a row",
    "thumbnails": "HDF5, 32 x 32 images",
    "tabular": "HDF5, 28 floats a row",
    "scans-gzip": "HDF5, gzip, a row a chunk",
    "scans-auto": "HDF5, gzip, h5py's own chunks",
    "small-chunks": "HDF5, gzip, 3 kB chunks",
    "tokens": "HDF5, variable-length tokens",
    "augment": "32 x 32 images, augmented",
    "jpeg": "JPEG photos, augmented",
    "genomics": "a PostgreSQL join",
    "sqlite": "a SQLite table",
    "reber": "a small CSV file, cached",
}
_BACKENDS = {
    "auto": ("the default backend", "#0072b2", -0.2),
    "dali": ('backend="dali", in CPU mode', "#e69f00", 0.2),
}


def draw(results: Path, out: Path) -> None:
    lines = json.loads(results.read_text())["results"]
    ratios = {(line["workload"], line["contender"]): line["ratio"] for line in lines}
    figure = Figure(figsize=(8, 5.2), layout="constrained")
    axes = figure.subplots()
    for backend, (label, colour, offset) in _BACKENDS.items():
        own = [ratios[workload, f"DaliLoader, {backend}"] for workload in _SHOWN]
        places = [place + offset for place in range(len(own))]
        bars = axes.barh(places, [r - 1 for r in own], 0.38, left=1, color=colour, label=label)
        texts = [f"{ratio:.{1 if ratio < 10 else 0}f}x" for ratio in own]
        axes.bar_label(bars, texts, padding=3, fontsize=8)
    axes.set(xscale="log", xlim=(1, 700), yticks=range(len(_SHOWN)), yticklabels=_SHOWN.values())
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50, 100, 200], [f"{tick}x" for tick in ticks])
    axes.set_xlabel("rows a second, over the best DataLoader (two CPU cores, no GPU; log scale)")
    axes.set_ylim(len(_SHOWN) - 0.4, -0.6)
    axes.minorticks_off()
    axes.legend(frameon=False, loc="upper right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    given = Path(sys.argv[1]) if sys.argv[1:] else _ROOT / "benchmarks/results/results.json"
    draw(given, _ROOT / "docs/speed.png")
