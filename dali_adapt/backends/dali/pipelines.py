"""DALI pipelines: built once, lent to one reader thread at a time, and left alone after a fork.

Every use of a private name of DALI is here.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from nvidia.dali import Pipeline, backend, tensors, types

from ...rows.dtypes import as_tensor, torch_type
from ...runtime.machine import ranks_on_this_machine, usable_cores
from ...runtime.process import on_fork
from ...runtime.streams import wait_for_stream
from ...transforms.geometry import Samples

_MOST_SPECS = 16  # a source whose shapes keep changing is left to torch
_RUNS_AT_ONCE_ON_A_GPU = 2
_MOST_DECODER_THREADS = 8

_pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()
_graph_lock = threading.Lock()  # DALI numbers its operators with unguarded counters


class HasPipeline(Protocol):
    @property
    def pipeline(self) -> Pipeline: ...


Graph = TypeVar("Graph", bound=HasPipeline)


def new_pipeline(
    most_samples: int, device_id: int | None, threads: int = 1, seed: int = 0, **options: Any
) -> Any:
    return Pipeline(
        batch_size=most_samples,
        num_threads=threads,  # each reader thread drives a pipeline of its own
        device_id=device_id,
        seed=seed,
        prefetch_queue_depth=1,
        exec_dynamic=True,  # or outputs that the caller keeps would be overwritten
        **options,
    )


def decoder_threads() -> int:
    """For a GPU pipeline with work on the CPU. The machine's ranks share its cores."""
    cores = usable_cores() // ranks_on_this_machine(1)
    return min(_MOST_DECODER_THREADS, max(1, cores // _RUNS_AT_ONCE_ON_A_GPU))


class Driver:
    """The calls into DALI that may need a GPU driver. The tests' stand-in takes its place."""

    def build(self, define: Callable[[int | None], Graph], device_id: int | None) -> Graph:
        graph = define(device_id)
        _pipelines.add(graph.pipeline)
        graph.pipeline.build()
        return graph

    def host_input(self, samples: np.ndarray, layout: str, pinned: bool) -> Any:
        return tensors.TensorListCPU(samples, layout, is_pinned=pinned)

    def release_memory(self) -> None:
        backend.ReleaseUnusedMemory()


driver = Driver()


class Pipelines:
    """A graph is defined by a function of the GPU's number, or of None."""

    def __init__(self, device: torch.device) -> None:
        self.gpu = device if device.type == "cuda" else None
        self.on_gpu = self.gpu is not None
        self.notes: dict[Hashable, Any] = {}  # what has been found out about a graph
        self.turn: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if self.on_gpu:
            self.turn = threading.Semaphore(_RUNS_AT_ONCE_ON_A_GPU)
        self._idle: dict[Hashable, list[Any]] = {}
        self._has_built = False

    def has_room_for(self, spec: Hashable) -> bool:
        return spec in self._idle or len(self._idle) < _MOST_SPECS

    def defined(self, define: Callable[[int | None], Graph]) -> Graph:
        """To be looked at, and never run."""
        with _graph_lock:
            return define(None)

    def built(self, define: Callable[[int | None], Graph]) -> Graph:
        with _graph_lock:
            self._has_built = True
            return driver.build(define, None if self.gpu is None else self.gpu.index)

    @contextlib.contextmanager
    def lent(self, spec: Hashable, define: Callable[[int | None], Graph]) -> Iterator[Graph]:
        with self.turn:
            idle = self._idle.setdefault(spec, [])
            try:
                graph = idle.pop()
            except IndexError:
                graph = self.built(define)
            yield graph
            idle.append(graph)  # not after an error, which leaves a pipeline invalid

    def fed(self, samples: np.ndarray, layout: str = "") -> Any:
        """A contiguous array as DALI's input. From pinned memory it makes no copy on the host."""
        return driver.host_input(samples, layout, self.on_gpu and as_tensor(samples).is_pinned())

    def close(self) -> None:
        self._idle = {}
        if self._has_built and self.on_gpu:
            driver.release_memory()  # DALI's pool outlives its pipelines


def run(pipeline: Pipeline, inputs: dict[str, Any], gpu: torch.device | None = None) -> Samples:
    """Returns once the output is complete, and the inputs may be reused."""
    if gpu is not None:
        # Without a stream, DALI binds its output to the host. A copy of that waits for all the
        # work on the stream, whatever ``non_blocking`` says, and holds the GIL meanwhile.
        stream = torch.cuda.current_stream(gpu).cuda_stream
        (output,) = pipeline.run(stream, **inputs)
        try:
            return _in_torchs_memory(output, gpu, stream)
        finally:
            wait_for_stream()
    (output,) = pipeline.run(**inputs)
    if output.is_dense_tensor():
        return torch.from_dlpack(output.as_tensor())  # type: ignore[attr-defined]
    return list(map(torch.from_dlpack, output))  # type: ignore[attr-defined]


def _in_torchs_memory(output: Any, gpu: torch.device, stream: int) -> Samples:
    """A copy. DALI waits for the whole device before it frees a tensor that it has exported by
    DLPack, and that would break the capture of a CUDA graph."""
    shapes = [tuple(shape) for shape in output.shape()]
    sizes = list(map(math.prod, shapes))
    dtype = torch_type(np.dtype(types.to_numpy_type(output.dtype)))
    flat = torch.empty(sum(sizes), dtype=dtype, device=gpu)
    if len(flat):
        address = ctypes.c_void_p(flat.data_ptr())
        output.copy_to_external(address, ctypes.c_void_p(stream), non_blocking=True)
    if len(set(shapes)) == 1:
        return flat.view(len(shapes), *shapes[0])
    return [one.view(shape) for one, shape in zip(flat.split(sizes), shapes, strict=True)]  # type: ignore[no-untyped-call]


def operators_of(output: Any) -> list[Any]:
    """Those that a node depends on, in an order that the graph alone decides."""
    found, waiting = {}, [output]
    while waiting:
        if (op := waiting.pop().source) is not None and id(op) not in found:
            found[id(op)] = op
            for given in op.inputs:
                waiting += given if isinstance(given, list) else [given]
    return list(found.values())


def names_and_seeds(pipeline: Pipeline) -> tuple[list[str], list[int | None]]:
    """The names of the operators in use, and the seed that each random one was given."""
    pipeline._build_graph()
    random = [op._op for op in pipeline._ops if op._op.schema.HasRandomSeedArg()]
    return [op.name for op in pipeline._ops], [op._init_args.get("seed") for op in random]


def operators_that_take_a_state(output: Any) -> list[Any]:
    """The random operators whose generator can be set for each run. An old DALI has none."""
    schemas = ((op, op._op.schema) for op in operators_of(output) if hasattr(op._op, "schema"))
    return [op for op, schema in schemas if getattr(schema, "HasRandomStateArg", bool)()]


def feed_state(operator: Any, state: Any) -> None:
    """Make the node ``state`` set a random operator's generator."""
    operator.spec.AddArgumentInput("_random_state", state.name)
    operator._inputs = [*operator._inputs, state]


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
