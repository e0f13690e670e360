"""The books of the stand-in. Work is done at once, but counts as done only once it is awaited."""

import contextlib
import itertools
import sys
import threading
import weakref
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch

DEVICE = torch.device("cuda", 0)
_STREAMS_IN_A_POOL = 32
_clock = itertools.count(1)


class Wait(NamedTuple):
    """The host has waited for the GPU."""

    by_loop: bool  # else by one of the loader's threads
    stream: str  # "side", "loop" or "all"
    place: str


class Stream:
    def __init__(self, card):
        self.card, self.cuda_stream = card, id(self)
        self.done_until = 0
        self.copies = deque()  # under way, each with its time and a check of its source
        self.is_side = place_in_package().startswith("runtime/streams.py")
        card.streams.append(self)

    def synchronize(self, until=None):
        self.done_until = max(self.done_until, until or next(_clock))
        with self.card.lock:
            while self.copies and self.copies[0][0] < self.done_until:
                if not self.copies.popleft()[1]():
                    self.card.faults.append("pinned memory changed during its copy")
        self.card.note_wait("side" if self.is_side else "loop")

    def begin_copy(self, is_intact):
        with self.card.lock:
            self.copies.append((next(_clock), is_intact))


class Event:
    def __init__(self, card, **options):
        self._card = card

    def record(self, stream=None):
        self._stream, self._time = stream or self._card.current_stream(), next(_clock)

    def synchronize(self):
        self._stream.synchronize(self._time)


@dataclass
class Block:
    """One allocation."""

    stream: Stream
    written: int = field(default_factory=_clock.__next__)
    recorded: set = field(default_factory=set)


class Card:
    def __init__(self):
        self.capacity = 16 << 30
        self.live = self.peak = 0  # bytes
        self.waits, self.faults, self.streams = [], [], []
        self.counts = Counter()
        self.pinned = weakref.WeakValueDictionary()  # storages, by their address
        self._blocks = {}
        self.lock = threading.RLock()  # the collector may free a block at any point
        self._thread = threading.local()
        self._default_stream = Stream(self)
        self._pools = defaultdict(deque)  # of streams, by priority

    def install(self, patch):
        functions = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "device": contextlib.nullcontext,
            "Stream": self._pooled_stream,
            "Event": partial(Event, self),
            "stream": self._using,
            "current_stream": self.current_stream,
            "synchronize": self._wait_for_all,
            "get_rng_state": lambda device=None: torch.get_rng_state(),
            "mem_get_info": lambda device=None: (self.capacity - self.live, self.capacity),
            "memory_allocated": lambda device=None: self.live,
            "memory_reserved": lambda device=None: self.live,
            "max_memory_allocated": lambda device=None: self.peak,
            "reset_peak_memory_stats": lambda device=None: setattr(self, "peak", self.live),
            "empty_cache": lambda: None,
        }
        for name, function in functions.items():
            patch.setattr(torch.cuda, name, function)

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self._default_stream)

    def waits_that_stall_training(self):
        """The package's waits for a stream of the loop, or for the whole device."""
        return [wait for wait in self.waits if wait.stream != "side" and wait.place]

    def note_wait(self, stream):
        self.waits.append(Wait(_in_the_loop(), stream, place_in_package()))

    def count(self, what, amount=1):
        with self.lock:
            self.counts[what] += amount

    def charge(self, owner, size):
        """So many bytes are taken for as long as ``owner`` lives."""
        with self.lock:
            if self.live + size > self.capacity:
                raise torch.cuda.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size}")
            self.live += size
            self.peak = max(self.peak, self.live)
        weakref.finalize(owner, self._refund, size).atexit = False

    def block_of(self, storage):
        """A storage that is seen for the first time has just been allocated."""
        if id(storage) not in self._blocks:
            self.charge(storage, storage.nbytes())
            self._blocks[id(storage)] = Block(self.current_stream())
            weakref.finalize(storage, self._blocks.pop, id(storage), None).atexit = False
        return self._blocks[id(storage)]

    def check_use(self, storage):
        """The rules for memory that another stream has allocated and written."""
        block, stream = self.block_of(storage), self.current_stream()
        if block.stream is stream or not storage.nbytes():
            return
        if block.written > block.stream.done_until:
            self.faults.append(f"used before it was ready, at {place_in_package() or 'the loop'}")
        if block.stream.is_side and stream not in block.recorded:
            self.faults.append(f"used without record_stream, at {place_in_package() or 'the loop'}")

    def _pooled_stream(self, device=None, priority=0):
        """As torch does, it deals out the same few streams in turn."""
        with self.lock:
            pool = self._pools[priority]
            pool.append(pool.popleft() if len(pool) == _STREAMS_IN_A_POOL else Stream(self))
            return pool[-1]

    def _refund(self, size):
        with self.lock:
            self.live -= size

    def _wait_for_all(self, device=None):
        for stream in self.streams:
            stream.done_until = next(_clock)
        self.note_wait("all")

    @contextlib.contextmanager
    def _using(self, stream):
        before, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = before


def _in_the_loop():
    return not threading.current_thread().name.startswith("dali_adapt")


def place_in_package():
    """The innermost line of the package on this thread's stack. The command counts as a user."""
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("dali_adapt."):
        frame = frame.f_back
    if frame is None or frame.f_globals["__name__"].startswith("dali_adapt.cli"):
        return ""
    return f"{frame.f_code.co_filename.rpartition('dali_adapt/')[2]}:{frame.f_lineno}"
