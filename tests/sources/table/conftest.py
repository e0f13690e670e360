import pytest

from ...helpers import require


@pytest.fixture
def pyarrow():
    return require("pyarrow")
