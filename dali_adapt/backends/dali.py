"""The DALI backend: DALI uploads, shuffles and normalizes, and torch takes its output as it is."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, backend, tensors

from ..buffers import Allocate
from ..rows import Picked
from ..transforms.base import Sample, Transform
from ..values import as_tensor, torch_type
from .dali_graph import Graph, GraphSpec, build_graph, leading_steps, takes_type
from .staging import ROW_BYTES_SHUFFLED_ON_DEVICE

_ROW_BYTES_FED_IN_PLACE = 96 << 10
_MOST_ROWS_FED_IN_PLACE = 512
_MOST_SPECS = 16  # a source whose shapes keep changing is left to torch
_RUNS_AT_ONCE_ON_A_GPU = 2

_pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()
_graph_lock = threading.Lock()  # DALI numbers its operators with unguarded counters


class DaliFront:
    """Runs slabs through pipelines that are built once and lent to one reader thread at a time."""

    def __init__(self, device: torch.device, allocate: Allocate) -> None:
        self._device_id: int | None = device.index if device.type == "cuda" else None
        self._on_gpu = self._device_id is not None
        self._allocate = allocate
        self._idle: dict[GraphSpec, list[Graph]] = {}
        self._most_rows = 1
        self._turn: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if self._on_gpu:
            self._turn = threading.Semaphore(_RUNS_AT_ONCE_ON_A_GPU)

    def run(
        self, picked: Picked, steps: Sequence[Transform]
    ) -> tuple[torch.Tensor, Sequence[Transform]] | None:
        sample = Sample(torch_type(picked.dtype), picked.row_shape)
        own_steps = leading_steps(steps)
        # On the CPU, gathering borrowed rows puts them in order at no cost.
        shuffles = picked.rows is not None and not picked.borrowed
        large = picked.row_bytes >= ROW_BYTES_SHUFFLED_ON_DEVICE
        if not takes_type(sample.dtype) or not (
            own_steps or (large and (shuffles or self._on_gpu))
        ):
            return None
        if shuffles and not large:  # DALI copies row by row, which tiny rows do not repay
            picked, shuffles = Picked(picked.gather(self._allocate)), False
        in_place = self._can_feed_in_place(picked)
        if in_place:
            self._most_rows = max(self._most_rows, _MOST_ROWS_FED_IN_PLACE)
        spec = GraphSpec(
            sample, own_steps, shuffles, self._on_gpu, self._most_rows if in_place else 1
        )
        if spec not in self._idle and len(self._idle) >= _MOST_SPECS:
            return None
        with self._turn, self._graph(spec) as graph:
            inputs = self._inputs(picked, graph, shuffles, in_place)
            (output,) = graph.pipeline.run(**inputs)  # returns once the output is complete
        slab = torch.from_dlpack(output.as_tensor())  # type: ignore[attr-defined]
        return slab.view(picked.length, *graph.result.shape), steps[len(own_steps) :]

    def close(self) -> None:
        used, self._idle = self._idle, {}
        if used and self._on_gpu:
            used.clear()
            backend.ReleaseUnusedMemory()  # DALI's pool outlives its pipelines

    def _can_feed_in_place(self, picked: Picked) -> bool:
        """Large borrowed rows are worth a sample each, since that saves gathering them."""
        if picked.rows is None or not picked.borrowed or picked.length > _MOST_ROWS_FED_IN_PLACE:
            return False
        base = picked.base
        usable = base.dtype.isnative and base.flags.aligned and base[:1].flags.c_contiguous
        return usable and picked.row_bytes >= _ROW_BYTES_FED_IN_PLACE

    def _inputs(
        self, picked: Picked, graph: Graph, shuffles: bool, in_place: bool
    ) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        if in_place and picked.rows is not None:
            by_row = picked.base.reshape(len(picked.base), -1, *graph.input_view)
            inputs["rows"] = [by_row[row] for row in picked.rows.tolist()]
        else:
            slab = picked.base if shuffles else picked.gather(self._allocate)
            pinned = self._on_gpu and as_tensor(slab).is_pinned()  # then DALI makes no host copy
            slab = slab.reshape(1, -1, *graph.input_view)
            inputs["rows"] = tensors.TensorListCPU(slab, "", is_pinned=pinned)
        if shuffles and picked.rows is not None:
            inputs["order"] = picked.rows.astype(np.int32)[None]
        for name, value in graph.constants.items():
            inputs[name] = [value] * len(inputs["rows"])
        return inputs

    @contextlib.contextmanager
    def _graph(self, spec: GraphSpec) -> Iterator[Graph]:
        idle = self._idle.setdefault(spec, [])
        try:
            graph = idle.pop()
        except IndexError:
            with _graph_lock:
                graph = build_graph(spec, self._device_id)
                _pipelines.add(graph.pipeline)
                graph.pipeline.build()
        yield graph
        idle.append(graph)  # not after an error, which leaves a pipeline invalid


def check_serves(device: torch.device) -> None:
    """Raises unless a slab really gets through DALI to the device."""
    if device.type == "cuda":
        probe = np.zeros((1, ROW_BYTES_SHUFFLED_ON_DEVICE), np.uint8)
        with torch.cuda.device(device):
            DaliFront(device, np.empty).run(Picked(probe), [])


def _abandon_inherited_pipelines() -> None:
    """A forked child has their objects but not their threads, and would hang on stopping them."""
    global _graph_lock
    _graph_lock = threading.Lock()
    for pipeline in list(_pipelines):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline))
        pipeline._shutdown = partial(Pipeline._pipes.discard, weakref.ref(pipeline))
    _pipelines.clear()


os.register_at_fork(after_in_child=_abandon_inherited_pipelines)
