import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks.cluster import server_folder, throwaway_cluster
from dali_adapt.cache import filling
from dali_adapt.cache.media import Device
from dali_adapt.loader import build as engines

from .helpers import CORPUS, require, unavailable

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_collection_modifyitems(config, items):
    """Without the corpus its tests do not exist, so that only GPU tests ever skip."""
    if not CORPUS.exists():
        items[:] = [item for item in items if not item.get_closest_marker("corpus")]


def pytest_collection_finish():
    gc.freeze()  # so that the many tests which collect garbage need not walk through torch


@pytest.fixture(params=["torch", "dali"])
def backend(request):
    if request.param == "dali":
        require("nvidia.dali")
    return request.param


@pytest.fixture
def on_device(monkeypatch):
    """Makes cache="device" run the code that serves a GPU, with the CPU as its device."""

    def place_for(settings, device):
        return Device(device) if settings.cache == "device" else filling.place_for(settings, device)

    monkeypatch.setattr(engines, "place_for", place_for)


@pytest.fixture(scope="session")
def cluster():
    require("psycopg")
    if server_folder() is None:
        unavailable("PostgreSQL is not installed; make test installs it")
    with throwaway_cluster() as started:
        yield started
