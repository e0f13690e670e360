import pytest

from ..helpers import require


@pytest.fixture
def accelerate():
    """Its state is global."""
    yield (module := require("accelerate"))
    module.state.AcceleratorState._reset_state(True)
    module.state.GradientState._reset_state()
