import pytest

from ...helpers import require


@pytest.fixture
def pyarrow():
    return require("pyarrow")


@pytest.fixture
def duck():
    options = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with require("duckdb").connect(config=options) as connection:
        yield connection
