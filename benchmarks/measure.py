"""One contender, in a process of its own: checked, warmed up and timed."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import re
import resource
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from dali_adapt import DaliLoader, LoaderWarning
from dali_adapt.kernels.library import loading_problem, wait_for_kernels

from .workload import Contender, Workload

_FEWEST_BATCHES = 4
_MEMORY_INTERVAL = 0.05
_MATRIX_SIDE, _TRIAL_PRODUCTS = 2048, 10


class Measurement(NamedTuple):
    rows_per_second: float
    cpu_seconds_per_row: float
    peak_bytes: float
    first_batch_seconds: float
    epoch_start_wait: float | None  # the mean wait for an epoch's first batch
    other_wait: float | None
    transformed_by: str  # as a DaliLoader's explain() says


def compile_kernels() -> None:
    if wait_for_kernels() is None:
        raise RuntimeError(f"The kernels cannot be loaded: {loading_problem()}")


def behave_as_a_script() -> None:
    multiprocessing.set_start_method("fork", force=True)  # DataLoader's quickest way to start
    warnings.simplefilter("ignore", LoaderWarning)  # scans-auto is badly chunked on purpose


def measure(workload: Workload, contender: Contender, device: str, seconds: float) -> Measurement:
    step = pretended_step(workload.step_seconds, device) if workload.step_seconds else None
    before = private_bytes()
    started = time.perf_counter()
    loader = contender.build(device)
    batches = endless(loader)
    batch, _ = next(batches)
    first_batch_seconds = time.perf_counter() - started
    workload.check(contender, batch)
    del batch
    executors: list[str] = []
    if isinstance(loader, DaliLoader):
        compile_kernels()
        executors = re.findall(r"^  [A-Z]\w+\(.*\): (.*)", loader.explain(), re.M)
    peak = _warm_up(batches, workload, step, seconds / 3) - before
    if workload.cold:
        del loader, batches
        gc.collect()  # pages that are still mapped would stay in the cache
        workload.drop_page_cache()
        loader = contender.build(device)
        batches, seconds = ((batch, False) for batch in loader), float("inf")
    rows, elapsed, cpu, waits = _time(batches, workload, step, device, seconds)
    getattr(loader, "close", lambda: None)()
    means = [sum(kind) / len(kind) if kind else None for kind in (waits[True], waits[False])]
    who = "; ".join(dict.fromkeys(executors))
    return Measurement(rows / elapsed, cpu / rows, peak, first_batch_seconds, *means, who)


def pretended_step(seconds: float, device: str) -> Callable[[], None]:
    """On the CPU it sleeps, as a loop does that waits for a GPU. On a GPU it multiplies matrices
    for so long, unless a loader gets in its way."""
    if device == "cpu":
        return partial(time.sleep, seconds)
    matrix = torch.rand(_MATRIX_SIDE, _MATRIX_SIDE, device=device)

    def multiply(times: int) -> None:
        for _ in range(times):
            product = matrix @ matrix
        product[0, 0].item()  # waits for this stream alone

    multiply(_TRIAL_PRODUCTS)
    started = time.perf_counter()
    multiply(_TRIAL_PRODUCTS)
    each = (time.perf_counter() - started) / _TRIAL_PRODUCTS
    return partial(multiply, max(1, round(seconds / each)))


def endless(loader: Iterable[Any]) -> Iterator[tuple[Any, bool]]:
    """Batches, each with whether it is the first of an epoch."""
    while True:
        for number, batch in enumerate(loader):
            yield batch, number == 0


def _warm_up(
    batches: Iterator[tuple[Any, bool]], workload: Workload, step: Any, seconds: float
) -> int:
    """Stops at an epoch's start if one comes soon. Memory is sampled here, as that takes time."""
    started = sampled = time.perf_counter()
    peak = private_bytes()
    for _, starts_epoch in batches:
        now = time.perf_counter()
        if now - sampled > _MEMORY_INTERVAL:
            peak, sampled = max(peak, private_bytes()), time.perf_counter()
        if step:
            step()
        if _is_over(now - started, seconds, 2, starts_epoch, workload):
            break
    return peak


def _time(
    batches: Iterator[tuple[Any, bool]], workload: Workload, step: Any, device: str, seconds: float
) -> tuple[int, float, float, dict[bool, list[float]]]:
    """Whole epochs where they are short, so that work done ahead neither helps nor hurts."""
    waits: dict[bool, list[float]] = {True: [], False: []}
    rows, cpu = 0, _cpu_seconds()
    started = asked = time.perf_counter()
    for count, (batch, starts_epoch) in enumerate(batches, 1):
        now = time.perf_counter()
        waits[starts_epoch].append(now - asked)
        rows += len(batch[-1])
        if step:
            step()
        overtime = _is_over(now - started, seconds, 1.5, starts_epoch, workload)
        if overtime and count >= _FEWEST_BATCHES and (starts_epoch or count % 2 == 0):
            break  # two workers deliver in pairs
        asked = time.perf_counter()
    if device != "cpu":
        torch.cuda.synchronize(device)
    return rows, time.perf_counter() - started, _cpu_seconds() - cpu, waits


def _is_over(
    elapsed: float, seconds: float, grace: float, starts_epoch: bool, workload: Workload
) -> bool:
    return (
        elapsed > seconds
        if starts_epoch
        else elapsed > seconds * grace and not workload.whole_epochs
    )


def _family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def _cpu_seconds() -> float:
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    total = ended.ru_utime + ended.ru_stime
    for process in _family():
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def private_bytes() -> int:
    """Anonymous and shared memory of this process and its workers. The page cache is left out."""
    kibibytes = 0
    for process in _family():
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines():
                if line.startswith(("Pss_Anon:", "Pss_Shmem:")):
                    kibibytes += int(line.split()[1])
    return kibibytes * 1024
