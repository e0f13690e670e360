"""On two processes, each framework's run with a DataLoader is the oracle for that with ours."""

import json
from pathlib import Path

import pytest

from ..helpers import require
from .launch import torchrun

EVERY_ROW = list(range(37))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    for name in ("accelerate", "lightning", "transformers"):
        require(name)
    folder = tmp_path_factory.mktemp("beside")
    torchrun(Path(__file__).with_name("beside_data_loader.py"), folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize(
    "name", ["shuffled", "sampled", "by batches", "in order", "streamed", "workers"]
)
def test_accelerate(ranks, name):
    for rank in ranks:
        theirs, ours = (found[name] for found in rank["accelerate"])
        assert ours["steps"] == theirs["steps"] == 3
        assert ours["loss"] == pytest.approx(theirs["loss"])
        assert sorted(ours["rows"]) == EVERY_ROW
        assert name == "workers" or (ours["rows"] == EVERY_ROW) == (theirs["rows"] == EVERY_ROW)


def test_a_stream_that_differs_between_the_processes_is_called_out(ranks):
    for rank in ranks:
        (said,) = rank["accelerate"][1]["said"]
        assert "other samples on each process" in said


def test_accelerate_with_drop_last(ranks):
    theirs, ours = (found["dropping"] for found in ranks[0]["accelerate"])
    assert ours["steps"] == theirs["steps"] == 2
    assert len(set(ours["rows"])) == len(ours["rows"]) == len(theirs["rows"]) == 24


def test_the_trainer(ranks):
    for rank in ranks:
        theirs, ours = rank["trainer"]
        assert ours["steps"] == theirs["steps"] == 6
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-6)
        assert ours["rows"] == ours["streamed"][1] == theirs["rows"] == EVERY_ROW
        assert ours["streamed"][0] == pytest.approx(theirs["streamed"][0], rel=1e-6)
    seen = [rank["trainer"][1]["seen"] for rank in ranks]
    for epoch in (slice(19), slice(19, None)):
        rows = seen[0][epoch] + seen[1][epoch]
        assert len(rows) == 38 and sorted(set(rows)) == EVERY_ROW
    assert seen[0][:19] != seen[0][19:]


def test_lightning(ranks):
    for rank in ranks:
        theirs, ours = rank["lightning"]
        assert ours["steps"] == theirs["steps"] == 6
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-6)
    assert sorted(row for rank in ranks for row in rank["lightning"][1]["rows"]) == EVERY_ROW


def test_ranks_that_lightning_seeds_differently_still_share_the_rows(ranks):
    assert sorted(row for rank in ranks for row in rank["seeds"]["rows"]) == EVERY_ROW
    (said,) = (text for rank in ranks for text in rank["seeds"]["said"])
    assert "seed_everything" in said and "seed=" in said
