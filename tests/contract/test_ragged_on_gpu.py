"""The tests of ``test_ragged.py`` once more, on the GPU or its stand-in."""

import pytest

from ..helpers import require
from . import test_ragged
from .cases import repeated_on_gpu

source = test_ragged.source
globals().update(repeated_on_gpu(test_ragged))
pytestmark = pytest.mark.usefixtures("on_gpu")


@pytest.fixture
def backend():
    """The default there. Whatever it leaves to torch runs as on the torch backend."""
    require("nvidia.dali")
    return "dali"
