"""``dali-adapt doctor``: the facts of an installation, and a proof that it gives right batches."""

from __future__ import annotations

import ctypes
import platform
import re
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import h5py
import torch
from rich.text import Text

from .. import __version__
from ..backends.dali import dali_is_installed
from ..errors import LoaderWarning
from ..kernels.library import loading_problem, wait_for_kernels
from ..runtime.machine import usable_cores
from .doctor_checks import CHECKS, Setting
from .terminal import console, one_line, print_table

_PACKAGES = (
    "torch",
    "numpy",
    "numba",
    "h5py",
    "pillow",
    "hdf5plugin",
    "imagecodecs",
    "psycopg",
    "pyarrow",
)
_DALI_BUILDS = {12: "nvidia-dali-cuda120", 13: "nvidia-dali-cuda130"}
_EXTRAS = {12: "dali", 13: "dali-cu13"}


def examine() -> int:
    """Prints the report, and returns how many checks failed."""
    out = console()
    print_table(out, ["", ""], facts())
    failed = 0
    for setting in settings():
        out.print(Text(f"\n{setting}", "bold"))
        for name, check in CHECKS.items():
            if reason := setting.why_not(name):
                out.print(Text(f"  not run  {name}: {reason}", "dim"))
                continue
            try:
                with warnings.catch_warnings():  # a fallback to Pillow or torch is no pass
                    warnings.simplefilter("error", LoaderWarning)
                    check(setting)
            except Exception as error:
                failed += 1
                problem = one_line(f"{type(error).__name__}: {error}")
                out.print(Text.assemble(("  FAILED   ", "bold red"), f"{name}: {problem}"))
            else:
                out.print(Text.assemble(("  ok       ", "green"), name))
    if not failed:
        gpus = "" if torch.cuda.is_available() else " torch sees no GPU, so none was checked."
        out.print(f"\nEvery check that was run passed.{gpus}")
    return failed


def settings() -> Iterator[Setting]:
    backends = ["torch", "dali"] if dali_is_installed() else ["torch"]
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    yield from (Setting(backend, "cpu") for backend in backends)
    for gpu in gpus:
        for backend in backends:
            yield from (Setting(backend, f"cuda:{gpu}", busy) for busy in (False, True))


def facts() -> Iterator[tuple[str, str]]:
    yield "dali-adapt", __version__
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    yield "cores", str(usable_cores())
    yield from ((name, _version(name) or "not installed") for name in _PACKAGES)
    yield "kernels", "loaded" if wait_for_kernels() else f"NOT LOADED: {loading_problem()}"
    yield "HDF5", h5py.version.hdf5_version
    yield "torch's CUDA", torch.version.cuda or "none: this is a CPU build"
    cuda = _driver_cuda()
    yield "driver", f"{_driver_version()}, for CUDA up to {cuda[0]}.{cuda[1]}" if cuda else "none"
    for gpu in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        about = torch.cuda.get_device_properties(gpu)
        memory = f"{about.total_memory / 2**30:.0f} GiB"
        yield (
            f"GPU {gpu}",
            f"{about.name}, {memory}, compute capability {about.major}.{about.minor}",
        )
    builds = {major: v for major, name in _DALI_BUILDS.items() if (v := _version(name))}
    listed = ", ".join(f"{_DALI_BUILDS[major]} {version}" for major, version in builds.items())
    yield "DALI", listed or ("an unknown build" if dali_is_installed() else "not installed")
    yield "DALI build", dali_advice(cuda[0] if cuda else None, list(builds))


def dali_advice(driver: int | None, builds: list[int]) -> str:
    """From the driver's highest CUDA and the CUDA of each installed build, as major versions."""
    if len(builds) > 1:
        return "two builds overwrite each other: uninstall both, then install one"
    if driver is None:
        return "with no driver, any build runs in CPU mode" if builds else "none is needed"
    if driver < min(_EXTRAS):
        return f"the driver is too old for DALI, which needs CUDA {min(_EXTRAS)}"
    if builds and builds[0] <= driver:
        return "matches the driver"
    extra = f"install dali-adapt[{_EXTRAS[min(driver, max(_EXTRAS))]}]"
    return f"too new for the driver: uninstall it, and {extra}" if builds else extra


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _driver_cuda() -> tuple[int, int] | None:
    number = ctypes.c_int()
    try:
        library = ctypes.CDLL("nvcuda.dll" if platform.system() == "Windows" else "libcuda.so.1")
    except OSError:
        return None
    if library.cuDriverGetVersion(ctypes.byref(number)) or not number.value:
        return None
    return number.value // 1000, number.value % 1000 // 10


def _driver_version() -> str:
    try:
        found = re.search(r"\d+\.\d+[.\d]*", Path("/proc/driver/nvidia/version").read_text())
    except OSError:
        found = None
    return found[0] if found else "of unknown version"
