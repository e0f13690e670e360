"""The contract once more, on the GPU or its stand-in.

Every source runs the tests of values and ownership. The other promises come from code that all
sources share, so a few of them stand for the rest. Tests that take ``on_device`` have run there.

Where there is a real GPU, a share that fits the time of ``benchmarks.gpu`` is marked ``gpu``.
"""

import inspect

import pytest
import torch

from dali_adapt.backends.dali import dali_is_installed

from . import test_dense, test_ragged
from .cases import RAGGED_SOURCES, SOURCES, make_source

FOR_EVERY_SOURCE = {
    test_dense.test_normalized_values_equal_numpys,
    test_dense.test_a_batch_is_the_callers,
    test_ragged.test_samplers_are_followed_exactly,
}
pytestmark = pytest.mark.usefixtures("on_gpu")


def repeated(module):
    tests = {name: test for name, test in vars(module).items() if name.startswith("test_")}
    new = {n: t for n, t in tests.items() if "on_device" not in inspect.signature(t).parameters}
    return type("Tests", (), {name: staticmethod(test) for name, test in new.items()})


TestDense, TestRagged = repeated(test_dense), repeated(test_ragged)


def pytest_generate_tests(metafunc):
    if metafunc.cls is TestDense:
        every, few = SOURCES, ["hdf5", "hdf5 gzip tiles", "subclass", "clips"]
    else:
        every, few = RAGGED_SOURCES, ["ragged hdf5", "ragged subclass"]
    names = every if metafunc.function in FOR_EVERY_SOURCE else few
    # CUDA opens descriptors of its own.
    counts_descriptors = metafunc.function is test_dense.test_threads_and_descriptors_are_returned
    marked = [] if counts_descriptors else every if names is every else few[:1]
    gpu = [pytest.mark.gpu] if torch.cuda.is_available() else []
    cases = [pytest.param(name, marks=gpu if name in marked else []) for name in names]
    metafunc.parametrize("source", cases, indirect=True)


@pytest.fixture
def source(request):
    return make_source(request.param, request)


@pytest.fixture
def backend():
    """The default there. Whatever it leaves to torch runs as on the torch backend."""
    return "dali" if dali_is_installed() else "torch"
