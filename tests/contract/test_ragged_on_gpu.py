"""Every test of ``test_ragged.py`` once more, on the GPU or its stand-in."""

import pytest

from ..helpers import require
from .test_ragged import *  # noqa: F403

pytestmark = pytest.mark.usefixtures("on_gpu")


@pytest.fixture
def backend():
    """The default there. Whatever it leaves to torch runs as on the torch backend."""
    require("nvidia.dali")
    return "dali"
