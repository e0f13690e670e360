"""Any interleaving of a loader's operations, over slow and failing reads, against a plain model."""

import json
import pickle
import random
import threading
import time
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from dali_adapt import ArraySource, DataError

from ..helpers import Numbers, load
from ..internals import reuse_every_buffer

pytestmark = pytest.mark.filterwarnings("ignore::dali_adapt.LoaderWarning")

ROWS = 22


@pytest.fixture(autouse=True)
def every_buffer_is_reused(monkeypatch):
    reuse_every_buffer(monkeypatch)


class Unreliable:
    """Delays reads, always fails on the bad row, and with ``hiccups`` now and then on any."""

    def __init__(self, bad_row, hiccups):
        self.bad_row, self.hiccups, self.chance = bad_row, hiccups, random.Random(0)

    def __call__(self, rows):
        time.sleep(self.chance.choice([0, 0, 0.001]))
        if self.bad_row in rows:
            raise DataError("bad")
        ahead = threading.current_thread() is not threading.main_thread()
        if self.hiccups and ahead and self.chance.random() < 0.1:
            raise OSError("a hiccup")


class Chunks:
    """Read a window at a time, so under a block shuffle."""

    shape, dtype, chunks = (ROWS,), np.dtype("i8"), (2,)

    def __init__(self, hook):
        self.hook = hook

    def __getitem__(self, rows):
        self.hook(())
        return np.arange(ROWS)[rows]


class Samples(Chunks):
    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        self.hook([row])
        return row


@dataclass
class Place:
    epoch: int
    step: int = 0


@dataclass
class Reader:
    iterator: object
    owner: object
    place: Place = None  # until its first next()
    lineage: int = None
    closed: bool = False


class Interleavings(RuleBasedStateMachine):
    loader = None

    @initialize(
        kind=st.sampled_from(["source", "blocks", "ordinary"]),
        size=st.sampled_from([3, 8, 22]),
        drop_last=st.booleans(),
        threads=st.integers(1, 3),
        bad_row=st.sampled_from([None, 5]),
        hiccups=st.booleans(),
    )
    def start(self, kind, size, drop_last, threads, bad_row, hiccups):
        def made(hook):
            options = {"drop_last": drop_last, "seed": 1}
            if kind == "ordinary":
                return load(Samples(hook), size, True, **options)
            source = Numbers(ROWS, hook) if kind == "source" else ArraySource(Chunks(hook))
            limit = 160 if kind == "blocks" else "1MB"
            return load(source, size, True, num_workers=threads, memory_limit=limit, **options)

        self.bad_row, self.hiccups = None if kind == "blocks" else bad_row, hiccups
        self.loader, self.undisturbed = made(Unreliable(bad_row, hiccups)), made(len)
        self.size, self.steps = size, ROWS // size if drop_last else -(-ROWS // size)
        self.coming, self.latest, self.lineage = Place(0), None, 0
        self.readers, self.saved, self.delivered = [], [], []

    def rows_at(self, place):
        self.undisturbed.set_epoch(place.epoch)
        order = list(self.undisturbed.sampler)
        assert sorted(order) == list(range(ROWS))
        return order[place.step * self.size :][: self.size]

    @rule()
    def iterate(self):
        self.readers.append(Reader(iter(self.loader), self.loader))

    @precondition(lambda self: self.readers)
    @rule(which=st.integers(0, 5), count=st.sampled_from([1, 1, 2, 9]))
    def take(self, which, count):
        reader = self.readers[which % len(self.readers)]
        for _ in range(count):
            if not self.step(reader):
                self.readers.remove(reader)
                return

    def step(self, reader):
        if reader.place is None:
            reader.place, reader.lineage, reader.closed = self.coming, self.lineage, False
            self.coming, self.latest = Place(reader.place.epoch + 1), reader.place
        place = reader.place
        try:
            got = next(reader.iterator)
        except StopIteration:
            assert place.step == self.steps
            return False
        except (DataError, OSError) as error:
            assert self.bad_row in self.rows_at(place) if type(error) is DataError else self.hiccups
        except RuntimeError as error:
            assert reader.closed and "closed" in str(error)
            return False
        else:
            assert place.step < self.steps and self.bad_row not in self.rows_at(place)
            assert got.tolist() == self.rows_at(place)
            self.delivered.append((got, got.tolist()))
        place.step += 1
        if reader.lineage == self.lineage:
            self.latest = place
        return True

    @precondition(lambda self: self.readers)
    @rule(which=st.integers(0, 5))
    def abandon(self, which):
        del self.readers[which % len(self.readers)]

    @rule(epoch=st.integers(0, 3))
    def set_epoch(self, epoch):
        if self.restored_at_an_end():
            return
        self.loader.set_epoch(epoch)
        self.coming, self.latest = self.coming if self.coming.epoch == epoch else Place(epoch), None

    def restored_at_an_end(self):
        """Then the finished epoch gives no batches, which tests/order/test_state.py covers."""
        return self.latest is None and self.loader.state_dict()["finished"]

    @rule()
    def save(self):
        place = self.latest or self.coming
        place = (
            Place(place.epoch + 1) if place.step == self.steps else Place(place.epoch, place.step)
        )
        self.saved.append((json.dumps(self.loader.state_dict()), place))

    @precondition(lambda self: self.saved)
    @rule(which=st.integers(0, 5))
    def load(self, which):
        state, place = self.saved[which % len(self.saved)]
        self.loader.load_state_dict(json.loads(state))
        self.coming, self.latest = Place(place.epoch, place.step), None
        self.lineage += 1

    @rule()
    def go_on_with_a_pickle(self):
        self.loader = pickle.loads(pickle.dumps(self.loader))
        self.readers = [reader for reader in self.readers if reader.place]
        self.latest = self.latest and Place(self.latest.epoch, self.latest.step)
        self.lineage += 1

    @rule()
    def close(self):
        self.loader.close()
        for reader in self.readers:
            reader.closed = reader.closed or reader.owner is self.loader

    def teardown(self):
        if self.loader is not None:
            assert all(batch.tolist() == rows for batch, rows in self.delivered)
            self.loader.close()


TestInterleavings = Interleavings.TestCase
TestInterleavings.settings = settings(max_examples=150, stateful_step_count=40)
