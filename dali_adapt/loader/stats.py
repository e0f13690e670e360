"""The result of ``loader.stats()``: who waited for whom."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..engines.settings import Settings
from ..errors import describe_bytes
from ..runtime.formatting import Report, counted, duration, three_figures
from ..runtime.meter import (
    AHEAD,
    BYTES_FETCHED,
    BYTES_READ,
    BYTES_USED,
    IN_THE_LOOP,
    NETWORK,
    REQUESTS,
    RETRIES,
    Meter,
)
from .advice import advice_for


@dataclass(frozen=True, repr=False)
class Stats(Report):
    """Where a loader's time has gone. `DaliLoader.stats` returns it.

    The counts start when the loader is made, and leave out the time between epochs. Printing the
    object shows a table with advice, in a notebook too. All times are measured on the host. With a
    GPU, your loop may wait while earlier kernels still run, so its share of waiting is an upper
    bound on the GPU's idle time.

    Attributes:
        batches: The number of batches that were delivered.
        rows: The number of rows in those batches.
        wait_seconds: The time that your loop spent within `next()`.
        elapsed_seconds: The time of the whole loop, with the waiting.
        stage_seconds: The seconds per stage, summed over all threads. The stages `"reading"`,
            `"decoding"`, `"gathering"`, `"upload"` and `"transforms"` run ahead of your loop, as
            does `"network"`, which is listed only for remote files. The stages `"planning"`,
            `"dataset"` and `"callables"` run on your loop's thread.
        bytes_read: For a source, the bytes that had to be read, counted after decompression. Work
            done ahead of your loop is included.
        bytes_used: The part of `bytes_read` that belongs to the wanted rows.
        startup_seconds: The wait for the very first batch.
        epoch_start_seconds: The mean wait for the first batch of a later epoch.
        advice: Sentences that name the main cause of the waiting, and what to change.
        requests: The number of requests for remote files, with the retries.
        retries: The number of those requests that repeated a failed one.
        bytes_fetched: The bytes that came from remote files, counted before decompression.

    Examples:
        >>> import numpy as np
        >>> from dali_adapt import ArraySource, DaliLoader
        >>> loader = DaliLoader(ArraySource(np.arange(10)), 4)
        >>> for batch in loader:
        ...     pass
        >>> print(loader.stats())  # doctest: +ELLIPSIS, +NORMALIZE_WHITESPACE
        seconds ...
        your step ...
        waiting for the loader ...
        10 rows in 3 batches, ...
    """

    batches: int
    rows: int
    wait_seconds: float
    elapsed_seconds: float
    stage_seconds: Mapping[str, float]
    bytes_read: int
    bytes_used: int
    startup_seconds: float
    epoch_start_seconds: float
    advice: str
    requests: int = 0
    retries: int = 0
    bytes_fetched: int = 0

    def _table(self) -> list[tuple[str, ...]]:
        def line(name: str, seconds: float, share: bool = True) -> tuple[str, ...]:
            of_loop = f"{seconds / self.elapsed_seconds:.0%}" if share and self.batches else ""
            return name, f"{seconds:.3f}", duration(seconds / max(1, self.batches)), of_loop

        stages = self.stage_seconds
        ahead = [name for name in (NETWORK, *AHEAD) if name in stages]
        return [
            ("", "seconds", "per batch", "of the loop"),
            line("your step", max(0, self.elapsed_seconds - self.wait_seconds)),
            line("waiting for the loader", self.wait_seconds),
            *(line(f"  of that, {name}", stages[name]) for name in IN_THE_LOOP if stages[name]),
            *(line(f"{name}, in all threads", stages[name], share=False) for name in ahead),
        ]

    def _sentences(self) -> list[str]:
        if not self.batches:
            return [self.advice]
        rate = three_figures(self.rows / self.elapsed_seconds)
        batches = counted(self.batches, "batch", "batches")
        facts = f"{counted(self.rows, 'row')} in {batches}, {rate} rows/s."
        if self.bytes_used:
            read, used = map(describe_bytes, (self.bytes_read, self.bytes_used))
            facts += f" {read} read and {used} used, with the work done ahead."
        if self.requests:
            again = f", {self.retries:,} of them made again" if self.retries else ""
            fetched = describe_bytes(self.bytes_fetched)
            facts += f" {fetched} fetched in {counted(self.requests, 'request')}{again}."
        facts += f" The first batch took {duration(self.startup_seconds)}"
        if self.epoch_start_seconds:
            facts += f", and the first of a later epoch {duration(self.epoch_start_seconds)}"
        return [f"{facts}.", self.advice]


def stats_of(meter: Meter, settings: Settings, dataset: object) -> Stats:
    """Return what a loader's meter has counted so far, with advice."""
    totals = meter.totals()
    stages = [*AHEAD, *IN_THE_LOOP]
    if totals[REQUESTS]:
        stages.insert(0, NETWORK)
    return Stats(
        batches=meter.batches,
        rows=meter.rows,
        wait_seconds=meter.wait_seconds + meter.callable_seconds,
        elapsed_seconds=meter.last_seen - meter.origin,
        stage_seconds={name: float(totals[name]) for name in stages},
        bytes_read=int(totals[BYTES_READ]),
        bytes_used=int(totals[BYTES_USED]),
        startup_seconds=meter.startup_seconds,
        epoch_start_seconds=meter.stall_seconds / max(1, meter.epochs - 1),
        advice=advice_for(meter, totals, settings, dataset),
        requests=int(totals[REQUESTS]),
        retries=int(totals[RETRIES]),
        bytes_fetched=int(totals[BYTES_FETCHED]),
    )
