"""What ``ceceec7`` saved over a StackDataset goes on with the rows that it gave then."""

import json
import pickle
import zipfile

import pytest

from dali_adapt import DataError, LoaderWarning

from . import cases, stacks
from .record import DATA, HERE, STORED_DATA, with_texts_replaced

pytestmark = pytest.mark.filterwarnings(
    "ignore:The shuffle mixes only|This loader goes on|transform.0. gives"
)


def stored(name):
    with zipfile.ZipFile(HERE / "ceceec7" / "stacks.zip") as archive:
        return archive.read(name)


EXPECTED = json.loads(stored("expected.json"))


def assert_goes_on(loader, name):
    assert json.loads(json.dumps(cases.rest(loader))) == EXPECTED[name]["rest"]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_state_goes_on_and_so_does_the_one_saved_after_it(name):
    first, second = (stacks.loaders()[name]() for _ in range(2))
    first.load_state_dict(EXPECTED[name]["state"])
    assert first.state_dict() == EXPECTED[name]["state"]
    second.load_state_dict(first.state_dict())
    for loader in (pickle.loads(pickle.dumps(first)), first, second):
        assert_goes_on(loader, name)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_pickled_loader_keeps_its_order(name):
    within, resumed = (
        pickle.loads(with_texts_replaced(stored(f"{name}, {when}.pickle"), {STORED_DATA: DATA}))
        for when in ("within an epoch", "resumed")
    )
    assert within.state_dict() == EXPECTED[name]["state"]
    assert_goes_on(resumed, name)


def test_the_old_order_is_read_by_the_batch_with_a_warning_and_a_new_state_ends_it():
    make, old = stacks.loaders()["in windows"], EXPECTED["in windows"]["state"]
    fresh, loader = make(), make()
    next(batches := iter(fresh))
    new = fresh.state_dict()
    assert " blocks " in new["order"] and old["order"] == "shuffled"
    with pytest.warns(LoaderWarning, match="uniform shuffle that an earlier release"):
        loader.load_state_dict(old)
    assert "read by the batch" in loader.explain() and "uniform shuffle" in loader.explain()
    loader.load_state_dict(new)
    assert cases.plain(list(loader)) == cases.plain(list(batches))


def test_a_refused_state_leaves_the_order_as_it_was():
    loader = stacks.loaders()["in windows"]()
    with pytest.raises(DataError, match="other data"):
        loader.load_state_dict(EXPECTED["nested"]["state"])
    assert "a block shuffle" in loader.explain()
    assert "a block shuffle" in pickle.loads(pickle.dumps(loader)).explain()
