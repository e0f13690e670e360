"""``dali-adapt doctor``: the facts of an installation, and a proof that it gives right batches."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import h5py
import torch
from rich.text import Text

from .. import __version__
from ..backends.dali import dali_is_installed
from ..errors import LoaderWarning
from ..kernels.library import loading_problem, wait_for_kernels
from ..runtime.machine import usable_cores
from . import doctor_gpu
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
_LIBRARY_WHEELS = {
    12: {"cuFFT": "nvidia-cufft-cu12", "NPP": "nvidia-npp-cu12"},
    13: {"cuFFT": "nvidia-cufft", "NPP": "nvidia-npp"},
}
_MARKS = {
    "passed": ("ok", "green"),
    "failed": ("FAILED", "bold red"),
    "skipped": ("not run", "dim"),
}


class Outcome(NamedTuple):
    section: str
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""


def examine(device: str | None = None) -> int:
    """Prints the report, and returns how many checks failed."""
    out = console()
    print_table(out, ["", ""], facts())
    failed, section = 0, None
    for outcome in outcomes(device):
        if outcome.section != section:
            section = outcome.section
            out.print(Text(f"\n{section}", "bold"))
        word, style = _MARKS[outcome.status]
        said = ": ".join(filter(None, (outcome.name, outcome.detail)))
        out.print(Text.assemble((f"  {word:<9}", style), said))
        if outcome.status == "failed":
            failed += 1
    if not failed:
        on_gpu = any(setting.device != "cpu" for setting in settings(device))
        out.print(f"\nEvery check that was run passed.{'' if on_gpu else ' No GPU was checked.'}")
    return failed


def outcomes(device: str | None = None) -> Iterator[Outcome]:
    """Of the checks on "cpu", on "cuda", or by default on both."""
    if device == "cuda" or (device is None and _driver_cuda()):
        problem = cuda_problem()
        yield Outcome("CUDA", "torch can use it", "failed" if problem else "passed", problem or "")
    for setting in settings(device):
        for name, check in CHECKS.items():
            yield _outcome(setting, name, check, setting.why_not(name))
    # These come last, and only on one GPU, since each starts a process.
    on_gpus = [one for one in settings(device) if one.device == "cuda:0" and not one.busy]
    for setting in on_gpus:
        for name, check in doctor_gpu.GPU_CHECKS.items():
            apart = partial(doctor_gpu.in_own_process, check)
            outcome = _outcome(setting, name, apart, doctor_gpu.why_not(name))
            yield outcome._replace(section=f"{setting}, in fresh processes")


def _outcome(
    setting: Setting, name: str, check: Callable[[Setting], None], why_not: str | None
) -> Outcome:
    if why_not:
        return Outcome(str(setting), name, "skipped", why_not)
    try:
        with warnings.catch_warnings():  # a fallback to Pillow or torch is no pass
            warnings.simplefilter("error", LoaderWarning)
            check(setting)
    except Exception as error:
        return Outcome(str(setting), name, "failed", one_line(f"{type(error).__name__}: {error}"))
    return Outcome(str(setting), name, "passed")


def settings(device: str | None = None) -> Iterator[Setting]:
    backends = ["torch", "dali"] if dali_is_installed() else ["torch"]
    if device != "cuda":
        yield from (Setting(backend, "cpu") for backend in backends)
    if device == "cpu":
        return
    for gpu in range(_gpu_count()):
        for backend in backends:
            yield from (Setting(backend, f"cuda:{gpu}", busy) for busy in (False, True))


def cuda_problem() -> str | None:
    """Why torch cannot compute on a GPU, with the cure."""
    try:
        torch.ones(1, device="cuda").add(1).item()  # a build may lack the kernels for this GPU
    except Exception as error:
        said = one_line(str(error))
    else:
        return None
    driver, visible = _driver_cuda(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if driver is None:
        cure = "No NVIDIA driver is loaded. Install one, or start the container with its GPUs."
    elif torch.version.cuda is None:
        cure = f"This torch is a CPU build. Install one for CUDA {driver[0]}."
    elif int(torch.version.cuda.split(".")[0]) > driver[0]:
        cure = (
            f"This torch is built for CUDA {torch.version.cuda}, which is too new for the driver. "
            f"Update the driver, or install a torch for CUDA {driver[0]}."
        )
    elif visible is not None and not torch.cuda.device_count():
        cure = f"CUDA_VISIBLE_DEVICES={visible!r} names no GPU. Correct it, or unset it."
    else:
        cure = "See whether nvidia-smi lists the GPU, and whether this torch supports it."
    return f"{cure} To check the CPU alone, pass --device cpu. torch says: {said}"


def _gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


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
    for gpu in range(_gpu_count()):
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
    if cuda and len(builds) == 1:
        yield "DALI's libraries", _library_advice(*builds)


def _library_advice(build: int) -> str:
    try:
        from ..backends.dali.probes import missing_libraries
    except ImportError as error:
        return f"unknown, since DALI cannot be imported: {one_line(str(error))}"
    if not (missing := missing_libraries()):
        return "cuFFT and NPP load"
    wheels = " ".join(_LIBRARY_WHEELS[build][name] for name in missing)
    return (
        f"{' and '.join(missing)} NOT FOUND, which some GPU operators in T.Dali need, such as "
        f"spectrograms and colour conversions: pip install {wheels}"
    )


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
