import pytest

from ...helpers import require


@pytest.fixture(autouse=True)
def pillow():
    require("PIL")
