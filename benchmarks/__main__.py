"""Time DaliLoader against its peers: interleaved runs, each in a fresh process."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from . import (
    cells,
    growth,
    hdf5,
    images,
    layouts,
    ordinary,
    own_code,
    parquet,
    patches,
    remote,
    report,
    sql,
    two_files,
    video_files,
)
from .measure import Measurement, behave_as_a_script, compile_kernels, measure
from .reber import Reber
from .videos import Videos
from .workload import Contender, Workload, is_installed

_ALL = [
    *hdf5.WORKLOADS,
    *layouts.WORKLOADS,
    *two_files.WORKLOADS,
    *cells.WORKLOADS,
    *remote.WORKLOADS,
    *parquet.WORKLOADS,
    *images.WORKLOADS,
    *patches.WORKLOADS,
    Videos(),
    *video_files.WORKLOADS,
    *sql.WORKLOADS,
    Reber(),
    *ordinary.WORKLOADS,
    *own_code.WORKLOADS,
    *growth.WORKLOADS,
]
WORKLOADS = {workload.name: workload for workload in _ALL}
_HERE = Path(__file__).parent


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=1.5, help="the length of one timed run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="contenders named with these words")
    parser.add_argument("--data", type=Path, default=_HERE / "data")
    parser.add_argument("--out", type=Path, default=_HERE / "results")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads).difference(WORKLOADS):
        parser.error(f"no workload {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    return arguments


def run(workload: Workload, arguments: argparse.Namespace) -> report.Runs:
    runs: report.Runs = [
        (contender, [])
        for contender in workload.contenders()
        if any(word in contender.name for word in arguments.only)
        and (is_installed("nvidia.dali") or not contender.name.lower().endswith("dali"))
    ]
    for _ in range(arguments.rounds):
        for contender, measured in runs:
            if _is_outrun(contender, measured, runs):
                continue
            given = (workload, contender, arguments.device, arguments.seconds)
            measured.append(in_fresh_process(measure, *given))
            rate = f"{measured[-1].rows_per_second:,.0f} rows/s"
            print(f"{workload.name}: {contender.name} {contender.variant}: {rate}", file=sys.stderr)
    return runs


def _is_outrun(contender: Contender, measured: list[Measurement], runs: report.Runs) -> bool:
    """One at under half the speed of its best variant, or of its baseline, runs only once."""
    if not measured or contender.name.startswith("DaliLoader"):
        return False
    rivals = (contender.name, contender.baseline)
    rates = [m.rows_per_second for c, ms in runs if c.name in rivals for m in ms]
    return 2 * max(m.rows_per_second for m in measured) < max(rates)


def in_fresh_process(work: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    # Imports are paid once, by a server that has run nothing else.
    context.set_forkserver_preload(["benchmarks.measure", "dali_adapt.loader", "nvidia.dali"])
    with ProcessPoolExecutor(1, context, initializer=behave_as_a_script) as process:
        return process.submit(work, *arguments).result()


def main() -> None:
    arguments = parse_arguments()
    for folder in (arguments.data, arguments.out):
        folder.mkdir(parents=True, exist_ok=True)
    lines = []
    in_fresh_process(compile_kernels)
    for name in arguments.workloads or WORKLOADS:
        with WORKLOADS[name].prepared(arguments.data):
            lines += report.results(name, run(WORKLOADS[name], arguments))
        document = {"machine": report.machine(arguments.device), "results": lines}
        (arguments.out / "results.json").write_text(json.dumps(document, indent=1))
        (arguments.out / "results.md").write_text(report.markdown(lines), encoding="utf-8")
    print(report.markdown(lines))


if __name__ == "__main__":
    main()
