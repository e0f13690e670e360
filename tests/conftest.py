import gc
import os
import re
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks.cluster import server_folder, throwaway_cluster
from dali_adapt.kernels.library import loading_problem, wait_for_kernels

from . import helpers, stand_in
from .helpers import CORPUS, require, unavailable
from .stand_in.loaders import LoaderOnGpu, iterated
from .storage.servers import counted, http, impatient, s3  # noqa: F401

# Tests that start new interpreters or servers, train models or need much data, and the contract's
# repeats on slow sources.
SLOW = re.compile(
    r"frameworks/|endurance/|cli/|comparison/|dataset/|docs/"
    r"|contract/.*(sqlite|csv|postgres|dali|on_gpu)"
    r"|test_(examples|field_reports|package|loading|truncation|long_rows|postgres|sizes)"
    r"|sql/test_(alchemy|differential|joins|names|order|sessions|values)"
    r"|test_s3|device_memory|stand_in|large_tables|spawned|descriptors_are_returned|ctrl_c"
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    # A shell's background job ignores SIGINT, and the children of the Ctrl-C tests would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["HF_HUB_OFFLINE"] = "1"
    # Or importing netCDF4 would point it at filters that were built for another HDF5 than h5py's.
    os.environ["HDF5_PLUGIN_PATH"] = os.path.dirname(__file__)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("corpus") and not CORPUS.exists():
        pytest.skip(f"needs the files that other software wrote, in {CORPUS}")


@pytest.hookimpl(tryfirst=True)  # before -m chooses among them
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW.search(item.nodeid) or item.get_closest_marker("corpus"):
            item.add_marker("slow")


def pytest_collection_finish():
    assert wait_for_kernels(), loading_problem()  # or tests would race with their loading
    gc.freeze()  # so that the many tests which collect garbage need not walk through torch


@pytest.fixture(params=["torch", "dali"])
def backend(request):
    if request.param == "dali":
        require("nvidia.dali")
    return request.param


@pytest.fixture
def card():
    """The stand-in for CUDA. A test fails if the package breaks a rule of streams on it."""
    if torch.cuda.is_available():
        pytest.skip("the stand-in needs a process without a GPU; set CUDA_VISIBLE_DEVICES=")
    with stand_in.installed() as card:
        yield card
    assert not card.faults


@pytest.fixture
def on_gpu(request, monkeypatch):
    """``load`` makes loaders for the GPU or the stand-in. Their batches look like the CPU's."""
    if not torch.cuda.is_available():
        request.getfixturevalue("card")
    monkeypatch.setattr(helpers, "DaliLoader", LoaderOnGpu)
    yield
    for loader in list(iterated):
        loader.close()


@pytest.fixture
def on_device(request):
    """``on_gpu``, unless the test's parameter ``cache`` names another place than the device."""
    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    if parameters.get("cache", "device") == "device":
        request.getfixturevalue("on_gpu")


@pytest.fixture(params=["torch", "torch as on a GPU", "dali", "dali as on a GPU"])
def way(request):
    """The backend's name. Two of the ways run ``on_gpu``."""
    if "GPU" in request.param:
        request.getfixturevalue("on_gpu")
    if "dali" in request.param:
        require("nvidia.dali")
    return request.param.split()[0]


@pytest.fixture
def as_rank(monkeypatch):
    """A function that makes this process pass for a rank of a group."""

    def pretend(rank, world_size):
        answers = {"is_initialized": True, "get_rank": rank, "get_world_size": world_size}
        for name, value in answers.items():
            monkeypatch.setattr(torch.distributed, name, lambda *_, value=value: value)

    return pretend


@pytest.fixture(scope="session")
def cluster():
    require("psycopg")
    if server_folder() is None:
        unavailable("PostgreSQL is not installed; make test installs it")
    with throwaway_cluster() as started:
        yield started
