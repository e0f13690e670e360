"""The tests of ``test_dense.py`` once more, on the GPU or its stand-in."""

import pytest

from ..helpers import require
from . import test_dense
from .cases import repeated_on_gpu

source = test_dense.source
globals().update(repeated_on_gpu(test_dense))
pytestmark = pytest.mark.usefixtures("on_gpu")


@pytest.fixture
def backend():
    """The default there. Whatever it leaves to torch runs as on the torch backend."""
    require("nvidia.dali")
    return "dali"
