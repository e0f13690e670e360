"""Loading the compiled kernels, in the background. Until they are there, NumPy does their work.

Numba runs in a process of its own, once for each processor and version, and leaves an object file
in the user's cache folder. So the training process never imports Numba, and no compiler takes its
GIL, its memory, or a lock that a fork would inherit.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import warn
from ..runtime.process import first_at_exit, on_fork
from .loops.codes import DONE

_FOLDER = Path(__file__).parent
_MOST_DELAY_SECONDS = 1.0  # importing LLVM takes the GIL, which a first batch needs more
_BYTES_WORTH_THE_GIL = 64 << 10  # getting it back can take a reader 5 ms, and disturbs the loop
_MOST_WAIT_SECONDS = 2.0  # of a fork or the exit, for a step of the loading
_DIGEST_BYTES = 32


class Library:
    """The kernels of ``loops``, by name."""

    def __init__(self, body: bytes) -> None:
        from llvmlite import binding as llvm

        listing, code = body.split(b"\n", 1)
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        self._kernels: dict[str, list[Any]] = {}
        for name, count in json.loads(listing).items():
            words, address = [ctypes.c_int64] * (1 + count), engine.get_function_address(name)
            kinds = (ctypes.PYFUNCTYPE, ctypes.CFUNCTYPE)  # only the second releases the GIL
            self._kernels[name] = [kind(*words)(address) for kind in kinds]
        engine.detach()  # never freed, since a reader thread may still be in a kernel at exit

    def attempt(self, name: str, work_bytes: int, *arguments: int | np.ndarray) -> int:
        """Arrays go by their address. Returns DONE, or the first row that the kernel refused."""
        words = [one.ctypes.data if isinstance(one, np.ndarray) else one for one in arguments]
        return self._kernels[name][work_bytes >= _BYTES_WORTH_THE_GIL](*words)  # type: ignore[no-any-return]

    def run(self, name: str, work_bytes: int, *arguments: int | np.ndarray) -> None:
        if (refused := self.attempt(name, work_bytes, *arguments)) != DONE:
            raise IndexError(f"The kernel {name} refused item {refused}, which is out of bounds")


def as_words(numbers: Any) -> np.ndarray:
    """In the form in which a kernel takes a list of integers."""
    return np.ascontiguousarray(numbers, np.int64)


class _Loading:
    library: Library | None = None
    problem: str | None = None
    thread: threading.Thread | None = None
    is_reported = is_ending = False
    is_awaited = threading.Event()
    # Held during whatever a fork or the exit must not cut in two.
    lock = threading.Lock()


def compiled() -> Library | None:
    """The kernels, if they are ready. The first call starts to load them."""
    if _Loading.library is None and _Loading.thread is None:
        _Loading.thread = threading.Thread(target=_load, name="dali_adapt-kernels", daemon=True)
        first_at_exit(_end)
        with contextlib.suppress(RuntimeError):  # no thread starts once Python is shutting down
            _Loading.thread.start()
    return _Loading.library


def end_the_delay() -> None:
    """For when a first batch has been made."""
    if not _Loading.is_awaited.is_set():
        _Loading.is_awaited.set()


def wait_for_kernels() -> Library | None:
    end_the_delay()
    compiled()
    if (thread := _Loading.thread) is not None and thread.is_alive():
        thread.join()
    return compiled()


def loading_problem() -> str | None:
    """Why there will be no kernels, once that is known."""
    return _Loading.problem


def warn_of_loading_problem() -> None:
    """Once in a process. For the loop's thread, where the user's filters expect it."""
    if _Loading.problem is not None and not _Loading.is_reported:
        _Loading.is_reported = True
        warn(
            f"The compiled kernels cannot be loaded ({_Loading.problem}), so NumPy does their "
            "work. The batches are the same, but come more slowly. Reinstalling numba may help, "
            "and dali-adapt doctor tries again."
        )


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dali_adapt").absolute()


def _load() -> None:
    _Loading.is_awaited.wait(_MOST_DELAY_SECONDS)
    try:
        with _Loading.lock:
            if _Loading.is_ending:
                return
            name = _file_name()
        body = _cached_or_compiled(name)
        with _Loading.lock:
            if not _Loading.is_ending:
                _Loading.library = _Loading.library or Library(body)
    except Exception as error:
        _Loading.problem = f"{type(error).__name__}: {error}"


def _file_name() -> str:
    """From all that the code depends on, since machines of a cluster share a home folder."""
    import llvmlite
    from llvmlite import binding as llvm

    if sys.byteorder != "little" or sys.maxsize < 2**32 or getattr(sys, "frozen", False):
        raise OSError("they need an ordinary Python on a little-endian 64-bit processor")
    processor = (llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    sources = [path.read_bytes() for path in sorted(_FOLDER.glob("loops/*.py"))]
    facts = (llvmlite.__version__, llvm.get_process_triple(), processor, sources)
    return f"kernels-{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}.bin"


def _cached_or_compiled(name: str) -> bytes:
    try:
        return _body_of(cache_folder() / name)
    except (OSError, RuntimeError):  # such as a home folder that is read-only, full or unknown
        with tempfile.TemporaryDirectory(prefix="dali_adapt-") as temporary:
            return _body_of(Path(temporary, name))


def _body_of(path: Path) -> bytes:
    if (body := _read(path)) is None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _compile(path)
    if (body := body or _read(path)) is None:
        raise OSError(f"the compiler left no whole file at {path}")
    return body


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(FileNotFoundError):
        stored = path.read_bytes()
        if hashlib.sha256(body := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return body
        path.unlink()
    return None


def _compile(path: Path) -> None:
    """The compiler finishes even if this process ends first, so that short runs fill the cache."""
    environment = {name: value for name, value in os.environ.items() if "NUMBA_" not in name}
    # All kernels are optimized together afterwards.
    environment["NUMBA_OPT"] = "0"
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, [str(_FOLDER), *sys.path]))
    with tempfile.TemporaryFile() as said:  # a forked child would hold a pipe open
        with _Loading.lock:
            compiler = subprocess.Popen(
                [sys.executable, "-B", "-m", "loops", str(path)],
                cwd=_FOLDER,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=said,
                stderr=said,
                start_new_session=True,
            )
        if compiler.wait():
            said.seek(0)
            lines = said.read().decode(errors="replace").strip().splitlines()
            raise OSError(lines[-1] if lines else f"the compiler ended with {compiler.returncode}")


def _end() -> None:
    _Loading.is_ending = True
    if _Loading.lock.acquire(timeout=_MOST_WAIT_SECONDS):
        _Loading.lock.release()


def _before_fork() -> None:
    """The wait is bounded, since the collector may make the loading thread wait for h5py's lock,
    which the forking thread holds."""
    _forking.has_lock = _Loading.lock.acquire(timeout=_MOST_WAIT_SECONDS)


def _after_fork_in_parent() -> None:
    if _forking.has_lock:
        _Loading.lock.release()


def _after_fork_in_child() -> None:
    _Loading.lock, _Loading.is_awaited = threading.Lock(), threading.Event()
    if not _forking.has_lock and _Loading.library is None:  # an import may be half done
        _Loading.problem, _Loading.is_reported = "the process was forked while they loaded", True
    elif _Loading.problem is None:
        _Loading.thread = None


_forking = threading.local()
on_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
