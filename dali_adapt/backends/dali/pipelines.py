"""DALI pipelines: built once, lent to one reader thread at a time, and left alone after a fork.

Every use of a private name of DALI is here.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from nvidia.dali import Pipeline, backend, tensors

from ...rows.dtypes import as_tensor
from ...runtime.process import on_fork
from ...transforms.geometry import Samples

_MOST_SPECS = 16  # a source whose shapes keep changing is left to torch
_RUNS_AT_ONCE_ON_A_GPU = 2

_pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()
_graph_lock = threading.Lock()  # DALI numbers its operators with unguarded counters


class HasPipeline(Protocol):
    @property
    def pipeline(self) -> Pipeline: ...


Graph = TypeVar("Graph", bound=HasPipeline)


def new_pipeline(most_samples: int, device_id: int | None, threads: int = 1, seed: int = 0) -> Any:
    return Pipeline(
        batch_size=most_samples,
        num_threads=threads,  # each reader thread drives a pipeline of its own
        device_id=device_id,
        seed=seed,
        prefetch_queue_depth=1,
        exec_dynamic=True,  # or outputs that the caller keeps would be overwritten
    )


def built(define: Callable[[], Graph]) -> Graph:
    with _graph_lock:
        graph = define()
        _pipelines.add(graph.pipeline)
        graph.pipeline.build()
    return graph


class Pipelines:
    def __init__(self, device: torch.device) -> None:
        self.device_id: int | None = device.index if device.type == "cuda" else None
        self.on_gpu = self.device_id is not None
        self._idle: dict[Hashable, list[Any]] = {}
        self._turn: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if self.on_gpu:
            self._turn = threading.Semaphore(_RUNS_AT_ONCE_ON_A_GPU)

    def has_room_for(self, spec: Hashable) -> bool:
        return spec in self._idle or len(self._idle) < _MOST_SPECS

    @contextlib.contextmanager
    def lent(self, spec: Hashable, define: Callable[[], Graph]) -> Iterator[Graph]:
        with self._turn:
            idle = self._idle.setdefault(spec, [])
            try:
                graph = idle.pop()
            except IndexError:
                graph = built(define)
            yield graph
            idle.append(graph)  # not after an error, which leaves a pipeline invalid

    def fed(self, samples: np.ndarray, layout: str = "") -> Any:
        """A contiguous array as DALI's input. From pinned memory it makes no copy on the host."""
        pinned = self.on_gpu and as_tensor(samples).is_pinned()
        return tensors.TensorListCPU(samples, layout, is_pinned=pinned)

    def close(self) -> None:
        used, self._idle = self._idle, {}
        if used and self.on_gpu:
            used.clear()
            backend.ReleaseUnusedMemory()  # DALI's pool outlives its pipelines


def run(pipeline: Pipeline, inputs: dict[str, Any]) -> Samples:
    """With no stream given, DALI returns once the output is complete."""
    (output,) = pipeline.run(**inputs)
    if output.is_dense_tensor():
        return torch.from_dlpack(output.as_tensor())  # type: ignore[attr-defined]
    return list(map(torch.from_dlpack, output))  # type: ignore[attr-defined]


def names_and_seeds(pipeline: Pipeline) -> tuple[list[str], list[int | None]]:
    """The names of the operators in use, and the seed that each random one was given."""
    pipeline._build_graph()
    random = [op._op for op in pipeline._ops if op._op.schema.HasRandomSeedArg()]
    return [op.name for op in pipeline._ops], [op._init_args.get("seed") for op in random]


def cause_of(error: RuntimeError) -> str:
    """DALI's own words, without the tracebacks around them."""
    said = str(error).rpartition("encountered:")[2].partition("C++ context")[0]
    return " ".join(said.partition("Current pipeline object")[0].split())


def _abandon_inherited_pipelines() -> None:
    """A forked child has their objects but not their threads, and would hang on stopping them."""
    global _graph_lock
    _graph_lock = threading.Lock()
    for pipeline in list(_pipelines):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline))
        pipeline._shutdown = partial(Pipeline._pipes.discard, weakref.ref(pipeline))
    _pipelines.clear()


on_fork(after_in_child=_abandon_inherited_pipelines)
