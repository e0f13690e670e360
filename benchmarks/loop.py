"""What the loader costs the loop's own thread, how soon it starts, and whether compare agrees."""

from __future__ import annotations

import argparse
import os
import statistics
import time
import timeit
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from dali_adapt import compare
from dali_adapt.kernels.library import wait_for_kernels
from dali_adapt.runtime import meter
from dali_adapt.runtime.formatting import three_figures

from . import baselines
from .__main__ import WORKLOADS, in_fresh_process
from .measure import compile_kernels

CONTIGUOUS = ("scans", "features", "thumbnails", "tabular")
_THREADED = (*CONTIGUOUS, "scans-gzip", "scans-auto", "small-chunks", "tokens")
_STEP_SECONDS = {"scans": 0.04}  # one core takes 10 ms for a batch of them; the others get 10 ms
_ROUNDS, _STEPS = 7, 20


def _python(turns: int) -> None:
    """A step that holds the GIL throughout, as launching kernels mostly does."""
    for _ in range(turns):
        pass


def _timed_steps(batches: Iterator[Any], step: Callable[[], None]) -> tuple[float, list[float]]:
    waits, started = [], time.perf_counter()
    for _ in range(_STEPS):
        asked = time.perf_counter()
        batch = next(batches)
        waits.append(time.perf_counter() - asked)
        step()
        del batch
    return time.perf_counter() - started, waits


def costs(workload: Any, backend: str, device: str) -> dict[str, float]:
    loader = workload.ours(backend, device)
    batches = chain.from_iterable(repeat(loader))
    started = time.perf_counter()
    kept = repeat(next(batches))
    first = time.perf_counter() - started
    compile_kernels()
    seconds = _STEP_SECONDS.get(workload.name, 0.01)
    turns = int(seconds / min(timeit.repeat(partial(_python, 10**5), number=1)) * 10**5)
    in_a_row, ready, step_cpu, fed, alone = [], [], [], [0.0, 0.0], [0.0, 0.0]

    def step() -> None:
        started = time.thread_time()
        _python(turns)
        step_cpu.append(time.thread_time() - started)

    def add_steps(batches: Iterator[Any], totals: list[float]) -> None:
        """The wall time, and the steps' own CPU time, which follows the machine's speed."""
        step_cpu.clear()
        totals[0] += sum(_timed_steps(batches, step)[0] for _ in range(2))
        totals[1] += sum(step_cpu)

    for _ in range(12):  # until slabs have their size
        _timed_steps(batches, lambda: None)
    for _ in range(_ROUNDS):
        time.sleep(0.1)
        in_a_row += _timed_steps(batches, lambda: None)[1][1:4]  # the first one is cold
        ready += _timed_steps(batches, partial(time.sleep, seconds))[1]
        add_steps(batches, fed)
        time.sleep(0.1)
        add_steps(kept, alone)
    return {
        "First batch, ms": first * 1e3,
        "next() in a row, µs": statistics.median(in_a_row) * 1e6,
        "next() after a step, µs": statistics.median(ready) * 1e6,
        "Its mean, µs": statistics.mean(ready) * 1e6,
        "A Python step slows by, %": (fed[0] / alone[0] - 1) * 100,
        "At equal processor speed, %": (fed[0] / fed[1] / (alone[0] / alone[1]) - 1) * 100,
        "stats() costs, %": _metering_share(loader) * 100,
    }


def _metering_share(loader: Any) -> float:
    """Far below the noise of a run with and without. So its calls are counted, and timed alone."""
    meter.report_to(own := meter.Meter())

    def stage() -> None:
        with meter.timed(meter.READ):
            meter.count(meter.BYTES_READ, 1)

    def batch() -> None:
        own.last_seen = time.perf_counter()
        own.batches += 1
        own.rows += 1

    each = [min(timeit.repeat(work, number=10_000)) / 10_000 for work in (stage, batch)]
    switch, switches, cpu = meter._switch, [], time.process_time()
    meter._switch = lambda name: switches.append(None) or switch(name)
    batches = sum(1 for _ in range(5) for _ in loader)
    return (len(switches) / 2 * each[0] + batches * each[1]) / (time.process_time() - cpu)


def threads(workload: Any, device: str) -> dict[str, float]:
    """The time under the GIL bounds what any number of cores can give."""
    compile_kernels()
    loaders = {count: workload.ours("auto", device, threads=count) for count in (2, 8)}
    rates: dict[int, list[float]] = {count: [] for count in loaders}
    for _ in range(_ROUNDS):
        for count, loader in loaders.items():
            _epochs(loader, 0.05)  # uses up what was read ahead
            started, rows = time.perf_counter(), _epochs(loader, 0.3)
            rates[count].append(rows / (time.perf_counter() - started))
            time.sleep(0.1)  # until it has stopped reading ahead
    two, eight = map(statistics.median, rates.values())
    return {
        "2 threads, rows/s": two,
        "8 threads, share of that": eight / two,
        "Under the GIL, ns a row": _gil_seconds_per_row(loaders[2]) * 1e9,
    }


def _epochs(loader: Any, seconds: float) -> int:
    rows, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        deque(loader, maxlen=0)
        rows += len(loader.dataset)
    return rows


def _gil_seconds_per_row(loader: Any) -> float:
    """At most: all CPU time, the loop's too, but that within kernels that release the GIL."""
    kernels, released = wait_for_kernels()._kernels, []

    def timed(kernel: Any, *words: int) -> int:
        started, result = time.thread_time(), kernel(*words)
        released.append(time.thread_time() - started)
        return result

    for pair in kernels.values():
        pair[True] = partial(timed, pair[True])
    cpu, rows = time.process_time(), _epochs(loader, 1)
    return (time.process_time() - cpu - sum(released)) / rows


def compared(workload: Any, device: str) -> dict[str, float]:
    theirs = baselines.by_batch(workload.path, workload.data, workload.batch_size, 0, True, device)
    result = compare(workload.ours("auto", device))
    return {
        "Baseline, rows/s": result.baseline_rows_per_second,
        "DaliLoader, rows/s": result.rows_per_second,
        "Speedup": result.speedup,
        "A DataLoader against itself": compare(theirs, theirs).speedup,
    }


def _print_line(names: dict[str, str], figures: dict[str, float], first: bool) -> None:
    if first:
        print(
            f"\n| {' | '.join([*names, *figures])} |\n|{'---|' * len(names)}{'--:|' * len(figures)}"
        )
    print(f"| {' | '.join([*names.values(), *map(three_figures, figures.values())])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loop", description=__doc__)
    parser.add_argument("parts", nargs="*", default=["costs", "threads", "compare"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data")
    arguments = parser.parse_args()
    os.makedirs(arguments.data, exist_ok=True)
    for name in _THREADED:
        WORKLOADS[name].make(arguments.data)
    runs = [(name, backend) for name in CONTIGUOUS for backend in ("auto", "dali")]
    for number, (name, backend) in enumerate(runs * ("costs" in arguments.parts)):
        figures = in_fresh_process(costs, WORKLOADS[name], backend, arguments.device)
        _print_line({"Workload": name, "Backend": backend}, figures, not number)
    for number, name in enumerate(_THREADED * ("threads" in arguments.parts)):
        figures = in_fresh_process(threads, WORKLOADS[name], arguments.device)
        _print_line({"Workload": name}, figures, not number)
    for number, name in enumerate(CONTIGUOUS * ("compare" in arguments.parts)):
        figures = in_fresh_process(compared, WORKLOADS[name], arguments.device)
        _print_line({"Workload": name}, figures, not number)


if __name__ == "__main__":
    main()
