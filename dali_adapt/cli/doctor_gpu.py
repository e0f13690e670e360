"""The checks that need a real GPU: graph capture beside a running loader, and device memory.

Each runs in a process of its own. A capture that fails leaves CUDA unusable or aborts the process,
and memory is counted for a whole process.
"""

from __future__ import annotations

import gc
import importlib.util
import itertools
import multiprocessing
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from .. import transforms as T
from ..errors import LoaderWarning
from ..loader.loader import DaliLoader
from ..sources.arrays import ArraySource
from ..sources.base import Source
from .doctor_checks import Setting

_MOST_SECONDS = 180  # torch.compile is slow to start
_CAPTURES, _CAPTURE_SECONDS, _MOST_READ_DELAY = 6, 0.05, 0.4
_MIB = 1 << 20
_LIMIT, _BATCH_SIZE, _BATCHES, _IMAGE = 256 * _MIB, 64, 16, (3, 224, 224)
_SLOW_STEP_SECONDS = 0.02
_ROOM_FOR_CONSTANTS = _MIB
_ROOM_FOR_DALIS_POOL = 128 * _MIB  # it grows in large blocks; no GPU has confirmed this figure


def why_not(check: str) -> str | None:
    if "torch.compile" in check and importlib.util.find_spec("triton") is None:
        return "torch.compile needs Triton on a GPU"
    return None


def in_own_process(check: Callable[[Setting], None], setting: Setting) -> None:
    """Raises what the check raised as a RuntimeError, and also if it crashes or hangs."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(check, setting, sender))
    process.start()
    sender.close()
    try:
        if not receiver.poll(_MOST_SECONDS):
            raise TimeoutError(f"the check did not end within {_MOST_SECONDS} s")
        problem = receiver.recv()
        process.join(10)
    except EOFError:
        process.join(10)
        problem = f"the check's process died, with exit code {process.exitcode}"
    finally:
        process.kill()
        process.join()
        receiver.close()
    if problem:
        raise RuntimeError(problem)


def _report(check: Callable[[Setting], None], setting: Setting, sender: Connection) -> None:
    warnings.simplefilter("error", LoaderWarning)
    try:
        if setting.device != "cpu":
            torch.cuda.set_device(setting.device)
        check(setting)
    except Exception as error:
        sender.send(f"{type(error).__name__}: {error}")
    else:
        sender.send(None)


class _ReadDuringCaptures(Source):
    """Row i is full of i. Reads wait for a capture, so that the two overlap by more than luck."""

    shape = (3, 64, 64)

    def __init__(self) -> None:
        super().__init__(["x", "row"])
        self.captures = self.overlaps = 0
        self._capturing = threading.Event()

    def __len__(self) -> int:
        return 256

    def read(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        if self._capturing.wait(_MOST_READ_DELAY):
            self.overlaps += 1
        return {"x": np.multiply.outer(rows, np.ones(self.shape)).astype(np.uint8), "row": rows}

    def doubled(self, x: torch.Tensor) -> torch.Tensor:
        """The model. It keeps a capture open while the reader threads work."""
        if torch.cuda.is_current_stream_capturing():
            self.captures += 1
            self._capturing.set()
            time.sleep(_CAPTURE_SECONDS)
            self._capturing.clear()
        return x * 2

    def batches(self, setting: Setting, count: int) -> Iterator[list[torch.Tensor]]:
        options: dict[str, Any] = {"device": setting.device, "backend": setting.backend}
        # So little is read ahead that each batch which the loop takes sets a thread to work.
        options.update(memory_limit="1MiB", transform=T.Normalize(0, 2))
        with DaliLoader(self, 8, True, **options) as loader:
            yield from itertools.islice(loader, count)
        if not self.overlaps:
            raise AssertionError(f"the loader read nothing during {self.captures} captures")


def _require_rows(result: torch.Tensor, rows: torch.Tensor) -> None:
    if not torch.allclose(result, rows.view(-1, 1, 1, 1).float(), atol=1e-3):
        raise AssertionError("a replayed graph gave wrong values")


def _cuda_graph(setting: Setting) -> None:
    """The default mode forbids other threads to allocate, so that capture comes first."""
    source = _ReadDuringCaptures()
    static = torch.zeros(8, *source.shape, device=setting.device)
    source.doubled(static)  # loads the kernel
    graphs = []
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graphs.append((graph, source.doubled(static)))
    for x, rows in source.batches(setting, _CAPTURES):
        static.copy_(x)
        del x  # freeing a batch must not disturb the capture either
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            graphs.append((graph, source.doubled(static)))
        for graph, result in graphs:
            graph.replay()
            _require_rows(result, rows)


def _compiled(setting: Setting) -> None:
    """For each new shape, torch.compile warms up, then captures, and then replays."""
    source = _ReadDuringCaptures()
    # As an operator, the model's Python runs at each capture, and is not traced away.
    operator = torch.library.custom_op(
        "dali_adapt::doubled", source.doubled, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    operator.register_fake(lambda x: torch.empty_like(x))
    model = torch.compile(lambda x: operator(x), mode="reduce-overhead", dynamic=True)
    with torch.no_grad():
        for step, (x, rows) in enumerate(source.batches(setting, 3 * _CAPTURES)):
            size = 8 - step // 3
            torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
            _require_rows(model(x[:size].clone()), rows[:size])


def bytes_outside_torch(device: str) -> int:
    """What the GPU holds beside this process's torch: DALI's pool, CUDA, and other processes."""
    free, total = torch.cuda.mem_get_info(device)
    return total - free - torch.cuda.memory_reserved(device)


def _device_memory(setting: Setting) -> None:
    shape = (_BATCHES * _BATCH_SIZE, *_IMAGE)
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    for step, cache in ((T.Normalize(120, 50), None), (T.Resize((64, 64)), "device")):
        options: dict[str, Any] = {"device": setting.device, "backend": setting.backend}
        options.update(transform=step, cache=cache, device_memory_limit=_LIMIT)
        with DaliLoader(ArraySource(images[:2]), 2, True, **options) as loader:
            list(loader)  # CUDA loads kernels when they are first used, and keeps them
        loader = DaliLoader(ArraySource(images), _BATCH_SIZE, True, **options)
        _require_bounded(loader, setting, images.nbytes if cache else 0, f"with {step!r}")


def _require_bounded(loader: DaliLoader, setting: Setting, cached: int, case: str) -> None:
    device = setting.device
    gc.collect()
    before, outside = torch.cuda.memory_allocated(device), bytes_outside_torch(device)

    def in_dalis_pool() -> int:
        grown = bytes_outside_torch(device) - outside if setting.backend == "dali" else 0
        return max(0, grown - _ROOM_FOR_DALIS_POOL)

    def require(in_torch: int, in_pool: int, most: int, when: str) -> None:
        if in_torch + in_pool > most:
            beside = f", and {in_pool / _MIB:.0f} MiB outside torch (DALI, or another process)"
            raise AssertionError(
                f"{case} the loader holds {in_torch / _MIB:.0f} MiB {when}"
                f"{beside if in_pool else ''}, and may hold {most / _MIB:.0f} MiB"
            )

    with loader:
        batch_bytes = max(batch.nbytes for batch in loader)  # which fills a cache
        torch.cuda.reset_peak_memory_stats(device)
        for _batch in itertools.chain(loader, loader):
            time.sleep(_SLOW_STEP_SECONDS)  # so that the loader works as far ahead as it will
        del _batch
        peak = torch.cuda.max_memory_allocated(device) - before - cached
        # The loop still has one batch when it is given the next.
        require(peak, in_dalis_pool(), _LIMIT + 2 * batch_bytes, "at its peak")
    torch.cuda.synchronize(device)
    left = torch.cuda.memory_allocated(device) - before
    require(left, in_dalis_pool(), _ROOM_FOR_CONSTANTS, "after close()")


GPU_CHECKS: dict[str, Callable[[Setting], None]] = {
    "device_memory_limit, and memory after close()": _device_memory,
    "torch.cuda.graph beside a running loader": _cuda_graph,
    'torch.compile(mode="reduce-overhead") beside a running loader': _compiled,
}
