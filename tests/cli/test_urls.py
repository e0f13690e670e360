"""The commands on remote files."""

import numpy as np
import pytest

from dali_adapt.storage.urls import without_queries

from ..helpers import write
from .command import inspected, run


@pytest.fixture
def signed(http, tmp_path):
    http.query = "sig=hunter2"
    write(tmp_path / "data", x=np.ones((200, 9)), file_options={"userblock_size": 1024})
    return f"{http.url}/data?{http.query}"


def test_inspect_finds_the_format_and_hides_the_signature(signed, capsys):
    printed = inspected(capsys, signed)
    assert "(200, 9)" in printed and "hunter2" not in printed and "Put those back" in printed


def test_bench_takes_a_url(signed):
    done = run("bench", signed, "--seconds", 0.1, "--json")
    assert done.returncode == 0, done.stderr
    assert '"rows": 200' in done.stdout and "hunter2" not in done.stdout + done.stderr


def test_a_remote_database_file_is_told_to_be_downloaded(http, tmp_path, capsys):
    (tmp_path / "a.db").write_bytes(b"SQLite format 3\0")
    with pytest.raises(ValueError, match="Download it"):
        inspected(capsys, f"{http.url}/a.db")


def test_a_url_in_the_wrong_place_is_repeated_without_its_query():
    said = "Got an extra argument 'https://host/a.h5?sig=hunter2&b=c'. Why?"
    assert without_queries(said) == "Got an extra argument 'https://host/a.h5'. Why?"
