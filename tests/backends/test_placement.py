"""The executor that ``explain()`` names for a step is the one that runs it."""

import re

import numpy as np
import pytest
import torch

from dali_adapt import ArraySource
from dali_adapt import transforms as T
from dali_adapt.backends import cpu, cuda
from dali_adapt.transforms import decode, geometry

from ..helpers import load, require
from ..transforms.images.pictures import encoded

NORMALIZE, FLIP = T.Normalize(1, 2), T.RandomHorizontalFlip(1)
OPERATIONS = {"Crop": "CenterCrop", "Resample": "Resize", "Flip": "RandomHorizontalFlip"}


@pytest.fixture(params=["as on the CPU", "as on a GPU"])
def ran(request, monkeypatch):
    """The names of the steps that torch, NumPy or Pillow have run."""
    require("nvidia.dali")
    if "GPU" in request.param:
        request.getfixturevalue("on_gpu")
    names = set()

    def spy(owner, method, name):
        real = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *a: names.update(name(*a)) or real(*a))

    for backend in (cpu.CpuBackend, cuda.CudaBackend):
        spy(backend, "apply", lambda _, __, steps: [type(step).__name__ for step in steps])
    spy(decode, "_pixels", lambda *_: ["DecodeImage"])
    for operation, name in OPERATIONS.items():
        for method in ("of_one", "of_all"):
            spy(getattr(geometry, operation), method, lambda *_, name=name: [name])
    return names


def said_to_be_without_dali(values, steps, cache):
    with load(ArraySource([values]), 2, transform=steps, backend="dali", cache=cache) as loader:
        said = set(re.findall(r"\n  (\w+)\(.*\): (?:torch|Pillow)", loader.explain()))
        list(loader)
    return said


@pytest.mark.parametrize("cache", [None, "device"])
@pytest.mark.parametrize("side", [8, 128])
@pytest.mark.parametrize(
    "steps",
    [
        [NORMALIZE, T.Permute(1, 2, 0), T.Cast(torch.half)],
        [T.Cast(torch.int32), NORMALIZE],
        [T.CenterCrop(7), NORMALIZE],
        [FLIP, T.Resize(100), NORMALIZE],
        [T.Resize(100, masks=0), FLIP],
        [T.Cast(torch.int64), FLIP, NORMALIZE],
    ],
    ids=str,
)
def test_steps_on_pixels(steps, side, cache, ran):
    assert said_to_be_without_dali(np.ones((2, 3, side, side), "u1"), steps, cache) == ran


def test_a_needless_cast_is_run_by_nobody(ran):
    steps = [T.Cast(torch.float32), NORMALIZE]
    assert said_to_be_without_dali(np.ones((2, 9), "u1"), steps, None) == ran == set()


@pytest.mark.parametrize("cache", [None, "device"])
@pytest.mark.parametrize("mode", ["RGB", "RGB_ALPHA"])
@pytest.mark.parametrize("rest", [[], [T.CenterCrop(7), NORMALIZE], [T.Resize(9), FLIP]], ids=str)
def test_steps_on_files(mode, rest, cache, ran):
    require("PIL")
    files = [encoded(np.ones((3, 20, 20), "u1"))] * 2
    said = said_to_be_without_dali(files, [T.DecodeImage(mode), *rest], cache)
    assert said == ran and ("DecodeImage" in said) == (mode == "RGB_ALPHA")


@pytest.mark.parametrize("cache", [None, "device"])
def test_steps_on_encoded_text(cache, ran):
    said = said_to_be_without_dali(["a", "b"], [T.Labels(["a", "b"]), NORMALIZE], cache)
    assert said == ran | {"Labels"}


def test_the_fallback_is_named_and_takes_a_file_that_dali_would_misread(ran):
    require("PIL")
    files = [encoded(np.ones((3, 20, 20), "u1"), "JPEG", "CMYK")]
    with load(ArraySource([files]), transform=T.DecodeImage(), backend="dali") as loader:
        assert "DecodeImage('RGB'): DALI\n  Pillow and torch take" in loader.explain()
        list(loader)
    assert ran == {"DecodeImage"}
