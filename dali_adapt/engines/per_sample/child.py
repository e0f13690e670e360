"""What a process of ``T.PerSample`` does."""

from __future__ import annotations

import contextlib
import mmap
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle
from typing import Any, NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from ...transforms.per_sample import Fault, PerSample, seed_global_generators
from ..exceptions import rebuilt_exception
from .channel import PROGRESS_BYTES, Channel

_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("OPENCV_FOR_THREADS_NUM", "RAYON_NUM_THREADS"),
)


def serve(pipe: Connection, given: PerSample | bytes) -> None:
    """Answers each piece of work with its results or a Fault, until it is killed or orphaned."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the loop
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # not a handler of the trainer's
    parent = multiprocessing.parent_process()
    assert parent is not None
    with (
        contextlib.suppress(EOFError, ConnectionError),
        open(recv_handle(pipe), "r+b", 0) as memory,
    ):
        channel = Channel(pipe, memory)
        progress = np.frombuffer(mmap.mmap(memory.fileno(), PROGRESS_BYTES), np.int64)
        step = _loaded(given)
        _use_one_thread()
        while parent.sentinel not in wait([pipe, parent.sentinel]):
            channel.send(_answer(step, channel.receive(), progress))


def _loaded(given: PerSample | bytes) -> PerSample | Exception:
    try:
        return given if isinstance(given, PerSample) else pickle.loads(given)
    except Exception as error:
        return RuntimeError(
            f"A new process cannot find the function of T.PerSample ({error!r}). Define it at the "
            "top level of a module that can be imported, not in a notebook or under "
            'if __name__ == "__main__", or leave processes out.'
        )


def _use_one_thread() -> None:
    """The processes fill the cores, and a forked one has none of its parent's pools of threads."""
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))  # for libraries that load later
    torch.set_num_threads(1)
    threadpool_limits(1)
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(0)  # with 1 it would wait for those threads to end


def _answer(step: PerSample | Exception, work: Any, progress: np.ndarray) -> Any:
    fields, seeds = work

    def before_each(place: int) -> None:
        progress[0] = place
        seed_global_generators(seeds[place])

    if isinstance(step, Exception):
        return RemoteFault.of(Fault(0, step))
    made = step._call_each(fields, seeds, before_each)
    progress[0] = -1
    for stream in (sys.stdout, sys.stderr):  # the process ends by being killed
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    return RemoteFault.of(made) if isinstance(made, Fault) else made


class RemoteTraceback(Exception):
    """Shown as the cause of an exception that was raised in another process."""


class RemoteFault(NamedTuple):
    """A Fault on its way. Many exceptions do not survive pickling, so it holds several forms."""

    place: int
    is_of_result: bool
    forms: list[bytes]  # the best first
    text: str
    traceback: str

    @classmethod
    def of(cls, fault: Fault) -> RemoteFault:
        error, forms = fault.error, []
        text = str(error)
        bare: list[Any] = [(kind, (text,), {}) for kind in type(error).__mro__[:-1]]
        for form in (error, (type(error), error.args, vars(error)), *bare):
            with contextlib.suppress(Exception):
                forms.append(pickle.dumps(form))
        shown = "".join(traceback.format_exception(error))
        return cls(fault.place, fault.is_of_result, forms, text, shown)

    def arrived(self) -> Fault:
        error: BaseException = RuntimeError(self.text)
        for form in self.forms:
            with contextlib.suppress(Exception):
                if str(made := _exception_from(pickle.loads(form))) in (self.text, repr(self.text)):
                    error = made
                    break
        error.__cause__ = RemoteTraceback(f"in the function's process:\n{self.traceback}")
        return Fault(self.place, error, self.is_of_result)


def _exception_from(form: Any) -> BaseException:
    if isinstance(form, BaseException):
        return form
    kind, args, attributes = form
    error: BaseException = rebuilt_exception(kind, args)
    vars(error).update(attributes)
    return error
