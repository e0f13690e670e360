"""What a request and a byte cost in processor time: python -m benchmarks.clients

It compares the package's reading with the plain clients of fsspec and obstore, on loopback and
without TLS. The servers run in processes of their own, whose time does not count.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dali_adapt.sources.paths import locate, pattern_of

from .range_server import served_apart
from .s3_server import BUCKET, KEY, SECRET, throwaway_s3
from .workload import is_installed

NAME, FILE_BYTES = "data", 64 << 20
_SMALL, _LARGE = (4 << 10, 256), (1 << 20, 32)  # the bytes of a request, and how many are made
_IN_FLIGHT = 32

Read = Callable[[np.ndarray, int, np.ndarray], None]  # from starts and a size, into the array


class Cost(NamedTuple):
    request_seconds: float
    byte_seconds: float


def cost_of(read: Read, data: np.ndarray, rounds: int) -> Cost:
    """From small and large requests. The first round makes the connections."""
    seconds = []
    for size, count in (_SMALL, _LARGE):
        starts, out = np.arange(count) * (FILE_BYTES // count), np.empty(count * size, np.uint8)
        taken = []
        for _ in range(rounds + 1):
            before = time.process_time()
            read(starts, size, out)
            taken.append((time.process_time() - before) / count)
        np.testing.assert_array_equal(out.reshape(count, -1), data.reshape(count, -1)[:, :size])
        seconds.append(statistics.median(taken[1:]))
    a_byte = (seconds[1] - seconds[0]) / (_LARGE[0] - _SMALL[0])
    return Cost(seconds[0] - _SMALL[0] * a_byte, a_byte)


def ours(url: str, options: dict[str, Any] | None) -> Read:
    (file,) = locate([pattern_of(url)], options)
    return lambda starts, size, out: file.read_into(starts, starts + size, out, NAME)


def _in_flight(loop: asyncio.AbstractEventLoop, get: Callable[[int, int], Awaitable[Any]]) -> Read:
    async def read(starts: np.ndarray, size: int, out: np.ndarray) -> None:
        waiting = zip(starts.tolist(), out.reshape(-1, size), strict=True)

        async def work() -> None:
            for start, target in waiting:
                target[:] = np.frombuffer(await get(start, start + size), np.uint8)

        await asyncio.gather(*(work() for _ in range(_IN_FLIGHT)))

    return lambda *given: asyncio.run_coroutine_threadsafe(read(*given), loop).result()


def with_fsspec(url: str, options: dict[str, Any] | None) -> Read:
    from fsspec.core import url_to_fs

    pool = {"config_kwargs": {"max_pool_connections": _IN_FLIGHT}}
    files, path = url_to_fs(url, **({**options, **pool} if options else {}))
    return _in_flight(files.loop, lambda start, end: files._cat_file(path, start=start, end=end))


def with_obstore(url: str, options: dict[str, Any] | None) -> Read:
    from fsspec.asyn import get_loop
    from obstore.store import HTTPStore, S3Store

    plain = {"client_options": {"allow_http": True}}
    if options is None:
        store = HTTPStore.from_url(url.removesuffix(NAME), **plain)
    else:
        keys = {"access_key_id": KEY, "secret_access_key": SECRET}
        store = S3Store(
            BUCKET, endpoint=options["endpoint_url"], region="us-east-1", **keys, **plain
        )
    return _in_flight(
        get_loop(), lambda start, end: store.get_range_async(NAME, start=start, end=end)
    )


@contextlib.contextmanager
def served() -> Iterator[tuple[np.ndarray, dict[str, tuple[str, Any]]]]:
    """Some bytes, and for each protocol their URL and its options."""
    data = np.random.default_rng(0).integers(0, 256, FILE_BYTES, np.uint8)
    with tempfile.TemporaryDirectory() as folder, served_apart(folder) as url, throwaway_s3() as s3:
        data.tofile(path := Path(folder, NAME))
        yield data, {"HTTP": (f"{url}/{NAME}", None), "S3": (s3.put(NAME, path), s3.options)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    clients = {"dali_adapt": ours, "fsspec": with_fsspec}
    if is_installed("obstore"):
        clients["obstore"] = with_obstore
    print("| Protocol | Client | Per request | Per MiB | MB/s per core, in requests of 512 KiB |")
    print("|---|---|--:|--:|--:|")
    with served() as (data, places):
        for protocol, place in places.items():
            for name, client in clients.items():
                request, byte = cost_of(client(*place), data, rounds)
                rate = (512 << 10) / (request + (512 << 10) * byte) / 1e6
                costs = f"{request * 1e3:.2f} ms | {byte * 2**20 * 1e3:.2f} ms"
                print(f"| {protocol} | {name} | {costs} | {rate:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
