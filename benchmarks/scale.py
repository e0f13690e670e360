"""A calculation of many ranks over much data in S3: python -m benchmarks.scale

The costs of a request, a byte, a file and a block are measured on this machine. The network's delay
and the sizes are assumptions, which the options change. Nothing of this size is run.
"""

from __future__ import annotations

import argparse
import math
import tempfile
import time
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from dali_adapt import HDF5Source
from dali_adapt.engines.budget import FEWEST_BLOCKS_TO_MIX
from dali_adapt.errors import describe_bytes
from dali_adapt.order.shuffle import Blocks, EpochOrder, EpochSeed, Order
from dali_adapt.runtime.meter import REQUESTS, Meter, report_to
from dali_adapt.storage import pacing

from . import clients
from .s3_server import S3Server, throwaway_s3

_LIMITS = (2 << 30, 16 << 30)
_FILES_OPENED, _BLOCKS_ORDERED = 64, 1 << 20
_OPENED_AT_ONCE = 32


class Costs(NamedTuple):
    transfer: clients.Cost
    file_seconds: float
    further_requests: float  # for a file's metadata, after its first. They come one by one
    block_seconds: float  # of an epoch's order, with _BLOCKS_ORDERED blocks
    block_bytes: float


def _file_costs(s3: S3Server) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(path := Path(folder, "a.h5"), "w") as file:
            file["x"], file["y"] = np.ones((8, 6144), np.float32), np.arange(8)
        urls = [s3.put(f"{number}.h5", path) for number in range(_FILES_OPENED)]
    first = HDF5Source(urls[0], "x", storage_options=s3.options)  # it makes the client
    before, started = report_to(meter := Meter()), time.process_time()
    source = HDF5Source(urls, ["x", "y"], storage_options=s3.options)
    seconds = time.process_time() - started
    report_to(before)
    assert len(source) == len(first) * len(urls)
    return seconds / len(urls), meter.totals()[REQUESTS] / len(urls) - 1


def _block_costs(ranks: int) -> tuple[float, float]:
    tracemalloc.start()
    started, blocks = time.process_time(), Blocks(np.arange(_BLOCKS_ORDERED + 1) * 32)
    EpochOrder(
        Order(_BLOCKS_ORDERED * 32, True, blocks, _BLOCKS_ORDERED // 1024), EpochSeed(), ranks
    )
    seconds, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds / _BLOCKS_ORDERED, peak / _BLOCKS_ORDERED


def measured(ranks: int, rounds: int) -> Costs:
    data = np.random.default_rng(0).integers(0, 256, clients.FILE_BYTES, np.uint8)
    with throwaway_s3() as s3:
        read = clients.ours(s3.put(clients.NAME, data.tobytes()), s3.options)
        return Costs(clients.cost_of(read, data, rounds), *_file_costs(s3), *_block_costs(ranks))


def calculated(costs: Costs, given: argparse.Namespace, limit: int) -> dict[str, str]:
    total, rate, delay = given.terabytes * 1e12, given.rank_mb_s * 1e6, given.delay_ms / 1e3
    files, window = math.ceil(total / (given.file_gb * 1e9)), limit // 3
    block = window / pacing.blocks_in_a_window(window, FEWEST_BLOCKS_TO_MIX)
    blocks = total / block
    # One for the block and one for its labels, and one more wherever a thread's share ends.
    requests = 2 * blocks + total / pacing.FETCHED_AT_ONCE_BYTES
    cores = rate * (costs.transfer.byte_seconds + costs.transfer.request_seconds * requests / total)
    waits = 1 / _OPENED_AT_ONCE + costs.further_requests
    opening = files * (costs.file_seconds + waits * delay)
    first_requests = files * (1 + costs.further_requests) * given.ranks
    ordering = blocks * costs.block_seconds * math.log2(blocks) / math.log2(_BLOCKS_ORDERED)
    in_flight = pacing.fetching_threads(limit, 0) * pacing.FETCHED_AT_ONCE_BYTES
    return {
        "A block": describe_bytes(block),
        "An epoch": f"{total / rate / given.ranks:,.0f} s",
        "Requests in an epoch": f"{requests / 1e6:,.0f} million",
        "Requests per second, of all ranks": f"{requests / total * rate * given.ranks:,.0f}",
        "Bandwidth of all ranks": f"{rate * given.ranks / 1e9:,.0f} GB/s",
        "Cores that a rank needs for fetching": f"{cores:.2f}",
        "The most that the delay lets a rank fetch": f"{in_flight / delay / 1e6:,.0f} MB/s",
        "Start-up: requests of all ranks": f"{first_requests / 1e6:,.1f} million",
        "Start-up: opening the files": f"{opening:,.0f} s",
        "Start-up, and each epoch: ordering the blocks": f"{ordering:,.0f} s",
        "Memory of a rank while it orders them": describe_bytes(blocks * costs.block_bytes),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--terabytes", type=float, default=100)
    parser.add_argument("--file-gb", type=float, default=10)
    parser.add_argument("--rank-mb-s", type=float, default=100, help="what one rank's model takes")
    parser.add_argument("--delay-ms", type=float, default=50, help="of a request")
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    costs = measured(given.ranks, given.rounds)
    request, byte = costs.transfer
    print(
        f"Measured, in processor time and without TLS: {request * 1e3:.2f} ms per request, "
        f"{byte * 2**20 * 1e3:.2f} ms per MiB, "
        f"{costs.file_seconds * 1e3:.1f} ms to open a file and {costs.block_seconds * 1e6:.2f} µs "
        f"to order a block.\nAssumed: {given.ranks:,} ranks that take {given.rank_mb_s:g} MB/s "
        f"each, {given.terabytes:g} TB of contiguous rows and labels in files of "
        f"{given.file_gb:g} GB, and {given.delay_ms:g} ms for a request.\n"
    )
    columns = [calculated(costs, given, limit) for limit in _LIMITS]
    limits = (f"`memory_limit` {describe_bytes(limit)}" for limit in _LIMITS)
    print(f"| Calculated | {' | '.join(limits)} |\n|---|{'--:|' * len(_LIMITS)}")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(column[name] for column in columns)} |")


if __name__ == "__main__":
    main()
