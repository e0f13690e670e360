"""DALI on the stand-in. A GPU graph is checked as far as that needs no driver, and then the same
definition is built once more, with every operator on the CPU."""

import ctypes
import math
import threading
import weakref
from functools import partial

import numpy as np
import torch
from nvidia.dali import backend, fn, tensors, types
from nvidia.dali.data_node import DataNode

from dali_adapt.backends.dali import pipelines

from .card import Block
from .tensors import CudaTensor, host_view

_TAKE_A_DEVICE = [
    (fn, "external_source"),
    *((fn.decoders, name) for name in ("image", "image_slice", "image_crop", "image_random_crop")),
]


class _Defining(threading.local):
    twin = False


_defining = _Defining()
_outputs = weakref.WeakSet()


class TwinDriver(pipelines.Driver):
    def __init__(self, card):
        self._card = card

    def build(self, define, device_id):
        if device_id is None:
            return super().build(define, None)
        self._card.count("pipelines built")
        _check_gpu_graph(define(None).pipeline)
        _defining.twin = True
        try:
            graph = super().build(define, None)
        finally:
            _defining.twin = False
        return graph._replace(pipeline=TwinPipeline(self._card, graph.pipeline))

    def host_input(self, samples, layout, pinned):
        self._card.count(f"{'pinned' if pinned else 'pageable'} bytes fed", samples.nbytes)
        return super().host_input(samples, layout, False)

    def release_memory(self):
        self._card.count("releases of DALI's pool")
        self._card.count("DALI's outputs alive at the release of its pool", len(_outputs))


def _check_gpu_graph(pipeline):
    assert pipeline.serialize()
    assert [output.device for output in pipeline._graph_outputs] == ["gpu"]
    for operator in (op._op for op in pipeline._ops if op._op.device != "cpu"):
        if "ExternalSource" not in (name := operator.schema.Name()):
            assert operator.device in backend.GetSchema(name).GetSupportedBackends()


class TwinPipeline:
    def __init__(self, card, twin):
        self._card, self._twin, self.checkpoint = card, twin, twin.checkpoint

    def run(self, cuda_stream=None, /, **inputs):
        self._card.count("pipeline runs")
        inputs = {name: self._on_host(value) for name, value in inputs.items()}
        (output,) = self._twin.run(**inputs)
        _outputs.add(result := GpuOutput(self._card, output, types._raw_cuda_stream(cuda_stream)))
        # DALI has its own copy of what it is fed, and holds that while it makes the output.
        self._card.charge(result, _bytes_of(output))
        self._card.charge(np.empty(0), sum(map(_bytes_of, inputs.values())))
        return (result,)

    def _on_host(self, value):
        if isinstance(value, list):
            return list(map(self._on_host, value))
        return host_view(value).numpy() if isinstance(value, CudaTensor) else value


def _bytes_of(samples):
    if isinstance(samples, tensors.TensorListCPU):
        itemsize = np.dtype(types.to_numpy_type(samples.dtype)).itemsize
        return itemsize * sum(map(math.prod, samples.shape()))
    return sum(one.nbytes for one in samples) if isinstance(samples, list) else samples.nbytes


class GpuOutput:
    """The part of ``TensorListGPU`` that is safe to use. It cannot be exported by DLPack."""

    def __init__(self, card, output, bound_to):
        self._card, self._output, self.shape, self.dtype = card, output, output.shape, output.dtype
        self._bound_to, self._made = bound_to, Block(card.current_stream())

    def __del__(self):
        if self._bound_to is not None and self._made.written > self._made.stream.done_until:
            self._card.faults.append("DALI's run was not awaited, and may still read its inputs")

    def copy_to_external(self, ptr, cuda_stream=None, non_blocking=False, use_copy_kernel=False):
        assert isinstance(ptr, ctypes.c_void_p) and isinstance(cuda_stream, ctypes.c_void_p)
        if cuda_stream.value != torch.cuda.current_stream().cuda_stream:
            self._card.faults.append("DALI copies on another stream than torch allocated on")
        if cuda_stream.value != self._bound_to or not non_blocking:
            self._card.faults.append("DALI waits for its copy while it holds the GIL")
        self._output.copy_to_external(ptr)


def _on_the_cpu_in_a_twin(operator, *args, **kwargs):
    return operator(*args, **{**kwargs, "device": "cpu"} if _defining.twin else kwargs)


def install(card, patch):
    patch.setattr(pipelines, "driver", TwinDriver(card))
    to_gpu = DataNode.gpu
    patch.setattr(DataNode, "gpu", lambda node: node if _defining.twin else to_gpu(node))
    for module, name in _TAKE_A_DEVICE:
        patch.setattr(module, name, partial(_on_the_cpu_in_a_twin, getattr(module, name)))
