"""Starting, asking and ending the processes of ``T.PerSample``."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.reduction import send_handle
from typing import Any

import numpy as np

from ...errors import closed_error
from ...transforms.per_sample import Fault, PerSample
from .channel import PROGRESS_BYTES, Channel, shared_memory
from .child import RemoteFault, serve

_POLL_SECONDS = 0.2
_END_SECONDS = 5.0
_NO_SAMPLE = np.int64(-1).tobytes()


def check_startable(step: PerSample, context: Any) -> None:
    if sys.platform == "win32":
        raise ValueError(f"{step!r} cannot use processes on Windows. Leave processes out.")
    _as_given_to_a_process(step, _context(context))


def _context(given: Any) -> Any:
    """As DataLoader chooses it, but the program's default stays open to change."""
    if given is None:
        default = multiprocessing.get_all_start_methods()[0]
        given = multiprocessing.get_start_method(allow_none=True) or default
    if not isinstance(given, (str, multiprocessing.context.BaseContext)):
        raise TypeError(
            f'multiprocessing_context must be a context or a name such as "spawn", not {given!r}'
        )
    return multiprocessing.get_context(given) if isinstance(given, str) else given


def _as_given_to_a_process(step: PerSample, context: Any) -> PerSample | bytes:
    if (method := context.get_start_method()) == "fork":
        return step
    try:
        return pickle.dumps(step)
    except Exception as error:
        raise TypeError(
            f"{step!r} cannot be pickled ({error}), and processes that start by {method!r} get it "
            "that way. Define the function at the top level of a module, or leave processes out."
        ) from error


class SampleProcess:
    """Asked by one thread at a time. After a death, the next piece of work starts another."""

    def __init__(self, step: PerSample, context: Any, is_closed: Callable[[], bool]) -> None:
        self._step, self._context, self._is_closed = step, _context(context), is_closed
        self._process: Any = None
        self._channel: Channel | None = None
        self._in_use = threading.Lock()

    def start(self) -> Channel:
        given = _as_given_to_a_process(self._step, self._context)
        ours, theirs = self._context.Pipe()
        channel = Channel(ours, shared_memory())
        try:
            os.pwrite(channel.memory.fileno(), _NO_SAMPLE, 0)
            process = self._context.Process(
                target=serve, args=(theirs, given), name="dali_adapt-per-sample", daemon=True
            )
            process.start()
        except BaseException:
            channel.close()
            raise
        finally:
            theirs.close()
        self._process, self._channel = process, channel
        with contextlib.suppress(ConnectionError):  # its first piece of work reports its death
            send_handle(ours, channel.memory.fileno(), process.pid)
        return channel

    def call_each(self, fields: list[np.ndarray], seeds: np.ndarray) -> list[np.ndarray] | Fault:
        with self._in_use:
            try:
                return self._exchange(fields, seeds)
            except BaseException:  # an answer that came later would be taken for another's
                self._end()
                raise

    def kill(self) -> None:
        """From any thread."""
        if (process := self._process) is not None:
            process.kill()

    def close(self) -> None:
        """Where a thread is still asking it, that one finds the loader closed, and does this."""
        if self._in_use.acquire(blocking=False):
            try:
                self._end()
            finally:
                self._in_use.release()

    def _exchange(self, fields: list[np.ndarray], seeds: np.ndarray) -> list[np.ndarray] | Fault:
        if self._is_closed():
            raise closed_error()
        channel = self._channel or self.start()
        try:
            channel.send((fields, seeds))
            # A child of the function's may keep the pipe open, so its end does not always tell.
            while not channel.pipe.poll(_POLL_SECONDS):
                if self._is_closed() or not self._process.is_alive():
                    raise EOFError
            answer = channel.receive()
        except (EOFError, ConnectionError):
            if self._is_closed():
                raise closed_error() from None
            return self._death(channel)
        if self._is_closed():
            raise closed_error()
        return answer.arrived() if isinstance(answer, RemoteFault) else answer

    def _death(self, channel: Channel) -> Fault:
        self._process.join(_END_SECONDS)
        code = self._process.exitcode
        place = int(
            np.frombuffer(os.pread(channel.memory.fileno(), PROGRESS_BYTES, 0), np.int64)[0]
        )
        self._end()
        how = f"ended with exit code {code}"
        if code is not None and code < 0:
            how = f"was ended by signal {-code} ({signal.strsignal(-code)})"
        cure = "Leave processes out to debug the function in this process."
        if code == -signal.SIGKILL:
            cure = "That often means that memory ran out: use fewer processes."
        elif place < 0 and self._context.get_start_method() != "fork":
            cure = 'A script must make its loader under if __name__ == "__main__".'
        message = f"A process of {self._step!r} {how}. {cure} The next batch gets a new process."
        if place < 0:
            raise RuntimeError(message)
        return Fault(place, RuntimeError(message))

    def _end(self) -> None:
        process, channel, self._process, self._channel = self._process, self._channel, None, None
        if process is not None and channel is not None:
            process.kill()
            process.join(_END_SECONDS)
            channel.memory.truncate(0)  # processes that were forked since have it open too
            channel.close()
