"""From measurements to results, and results to a table."""

from __future__ import annotations

import os
import platform
import statistics
from importlib import metadata
from typing import Any

import torch

from dali_adapt.runtime.formatting import three_figures

from .measure import Measurement
from .workload import Contender

Runs = list[tuple[Contender, list[Measurement]]]


def median(measurements: list[Measurement], figure: str) -> Any:
    values = [value for one in measurements if (value := getattr(one, figure)) is not None]
    return statistics.median(values) if values else None


def results(workload: str, runs: Runs) -> list[dict[str, Any]]:
    """A line for each name, from its fastest variant."""
    best: dict[str, tuple[Contender, list[Measurement]]] = {}
    for contender, measured in sorted(runs, key=lambda run: median(run[1], "rows_per_second")):
        for name in filter(None, (contender.name, contender.also_counts_as)):
            best[name] = contender, measured
    lines = []
    for name in dict.fromkeys(contender.name for contender, _ in runs):
        contender, measured = best[name]
        figures = {figure: median(measured, figure) for figure in Measurement._fields[:-1]}
        baseline = best.get(contender.baseline)
        rate = figures["rows_per_second"]
        lines.append(
            {
                "workload": workload,
                "contender": name,
                "variant": contender.variant,
                **figures,
                "transformed_by": measured[0].transformed_by,
                "baseline": contender.baseline,
                "ratio": baseline and rate / median(baseline[1], "rows_per_second"),
                "target": contender.target,
                "runs": [one.rows_per_second for one in measured],
            }
        )
    return lines


def machine(device: str) -> dict[str, Any]:
    wanted = (
        "torch",
        "numpy",
        "numba",
        "h5py",
        "nvidia-dali",
        "psycopg",
        "pyarrow",
        "spdl",
        "torchdata",
        "connectorx",
        "anndata",
        "av",
        "datasets",
        "fsspec",
        "scdataset",
        "scDataset",
    )
    return {
        "device": device if device == "cpu" else torch.cuda.get_device_name(device),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        **{d.name: d.version for d in metadata.distributions() if d.name.startswith(wanted)},
    }


def markdown(lines: list[dict[str, Any]]) -> str:
    table = [
        "| Workload | Contender | Rows/s | Ratio | Target "
        "| CPU µs/row | Peak MB | First batch, ms | Transforms run by |",
        "|---|---|--:|--:|--:|--:|--:|--:|---|",
    ]
    for line in lines:
        ratio, target = line["ratio"], line["target"]
        missed = target and ratio and ratio < target
        cells = (
            line["workload"],
            line["contender"] + (f" ({line['variant']})" if line["variant"] else ""),
            three_figures(line["rows_per_second"]),
            three_figures(ratio) if ratio else "",
            f"{target:g}{', missed' if missed else ''}" if target else "",
            three_figures(line["cpu_seconds_per_row"] * 1e6),
            f"{line['peak_bytes'] / 1e6:,.0f}",
            f"{line['first_batch_seconds'] * 1e3:,.0f}",
            line["transformed_by"],
        )
        table.append(f"| {' | '.join(cells)} |")
    return "\n".join(table) + "\n"
