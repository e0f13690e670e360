"""The few ways in which tests of behaviour reach inside the package.

A test of one folder may use that folder's own names. Everything else goes through here.
"""

import contextlib
import time

import numpy as np

from dali_adapt.kernels import library
from dali_adapt.runtime import buffers
from dali_adapt.sources.hdf5 import codecs, dataset

Route = dataset.Route


def settle(loader):
    """Returns once the threads of a source's loader have done all that they may do ahead."""
    engine = loader._running[1]
    while True:
        with engine.paused():
            if not any(pool._jobs for pool in engine._pools):
                return
        time.sleep(0.001)


def reuse_every_buffer(monkeypatch):
    monkeypatch.setattr(buffers, "_SMALLEST_POOLED_BYTES", 1)
    pool = buffers.BufferPool(1 << 20)
    address = pool.allocate((8,), np.dtype("u1")).ctypes.data
    assert pool._blocks and pool._blocks[0].memory.ctypes.data == address


def watch_decoding(monkeypatch, watch):
    """Calls ``watch(decoder, stored bytes)`` before each chunk that is decoded directly."""
    decode = codecs.Decoder.decode

    def watched(decoder, data, skipped):
        watch(decoder, data)
        return decode(decoder, data, skipped)

    monkeypatch.setattr(codecs.Decoder, "decode", watched)
    monkeypatch.setattr(codecs.Decoder, "for_kernel", property(lambda _: None))


@contextlib.contextmanager
def without_kernels():
    """As while they are still loading."""
    loaded, library._Loading.library = library.wait_for_kernels(), None
    try:
        yield
    finally:
        library._Loading.library = loaded


@contextlib.contextmanager
def kernel_calls():
    """Gives a list, which gets the name of each kernel that runs."""
    loaded, names = library.wait_for_kernels(), []
    attempt = loaded.attempt
    loaded.attempt = lambda name, *given: names.append(name) or attempt(name, *given)
    try:
        yield names
    finally:
        del loaded.attempt


def routes(source):
    """How an HDF5 source reads, so that a test can tell the direct path from the fallback."""
    each = (dict.fromkeys(part.route for part in one._parts) for one in source._reader().columns)
    return [route for routes in each for route in routes]


def gpu_operators(pipeline):
    """The names of a GPU graph's operators, all checked as far as that needs no driver."""
    from nvidia.dali import backend

    assert pipeline.serialize()
    assert [output.device for output in pipeline._graph_outputs] == ["gpu"]
    operators = [(op._op.schema.Name(), op._op.device) for op in pipeline._ops]
    working = [op for op in operators if "ExternalSource" not in op[0] and op[0] != "Constant"]
    for name, device in working:  # inputs and arguments stay on the CPU
        assert device in ("gpu", "mixed")
        assert device in backend.GetSchema(name).GetSupportedBackends()
    return [name for name, _ in working]
