import pytest

from dali_adapt.transforms import geometry

from ..helpers import require


@pytest.fixture(params=["torch", "torch as on a device", "dali", "dali as on a GPU"])
def way(request, monkeypatch):
    """The backend's name. Two of the ways run on the CPU the code that serves a GPU."""
    if request.param == "torch as on a device":
        monkeypatch.setattr(geometry, "_on_host", lambda tensor: False)
    if "dali" in request.param:
        require("nvidia.dali")
    if request.param == "dali as on a GPU":
        monkeypatch.setattr("dali_adapt.backends.placement.runs_as_on_a_gpu", lambda _: True)
    return request.param.split()[0]


@pytest.fixture(autouse=True)
def pillow():
    require("PIL")
