"""A new format is a column with chunks. These differ in height, as Parquet's row groups do."""

from collections import Counter

import numpy as np
import pytest
from torch.utils.data import Subset

from dali_adapt import transforms as T
from dali_adapt.rows.dtypes import OBJECT, RowType
from dali_adapt.rows.ragged import RaggedRows
from dali_adapt.sources.base import BuiltInSource
from dali_adapt.sources.chunks import Chunking
from dali_adapt.sources.column import Column
from dali_adapt.sources.readers.columns import whole_columns

from ..helpers import ids, load

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle mixes only")

EDGES = np.cumsum([0, *np.random.default_rng(0).integers(1, 40, 100)])
ROWS = int(EDGES[-1])


class Groups(Column):
    """Row i is i. It counts how often each group is decoded."""

    worth_caching = True

    def __init__(self, edges, row_type):
        super().__init__("the groups", row_type, ROWS)
        self.chunking, self.decoded = Chunking(edges, np.diff(edges)), []

    def read(self, rows, out):
        self.decoded += np.unique(np.searchsorted(self.chunking.edges, rows, "right")).tolist()
        out[...] = rows

    def described(self):
        return ["in groups of differing height"]


class RaggedGroups(Groups):
    """Row i holds i, 1 + i % 3 times."""

    def read_ragged(self, rows):
        self.read(rows, np.empty(len(rows)))
        return RaggedRows.end_to_end(rows.repeat(1 + rows % 3), 1 + rows[:, None] % 3)


class Grouped(BuiltInSource):
    def __init__(self, **columns):
        super().__init__(list(columns))
        self.columns = columns

    def _new_reader(self):
        reader = whole_columns(self._fields(), self.columns)
        reader.reads_ahead = False  # so that one epoch can be counted
        return reader


def dense(edges=EDGES):
    return Groups(edges, RowType(np.dtype(int), ()))


@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: Subset(s, range(ROWS - 1, -1, -1))])
@pytest.mark.parametrize("ragged", [False, True])
def test_the_block_shuffle_decodes_each_group_once_an_epoch(wrap, ragged):
    column = RaggedGroups(EDGES, RowType(OBJECT, (), True)) if ragged else dense()
    options = {"memory_limit": ROWS * column.row_bytes // 2, "transform": [T.Pad(3)] * ragged}
    loader = load(wrap(Grouped(x=column)), 16, True, **options)
    assert "100 blocks of up to 39 rows" in loader.explain()
    column.decoded.clear()
    got = ids(x for (x,) in loader)
    rows = [row[0] for row in got] if ragged else got
    assert sorted(rows) == list(range(ROWS)) != rows
    assert not ragged or got == [[row] * (1 + row % 3) + [0] * (2 - row % 3) for row in rows]
    assert Counter(column.decoded) == Counter(range(1, 101))


def test_columns_whose_chunks_do_not_line_up_stay_aligned_and_resume():
    source = Grouped(x=dense(), y=dense(np.array([*range(0, ROWS, 7), ROWS])))
    loader, resumed = (load(source, 16, True, memory_limit=ROWS * 8) for _ in range(2))
    batches = iter(loader)
    first = next(batches)
    resumed.load_state_dict(loader.state_dict())
    rest = list(resumed)
    assert "100 blocks" in loader.explain() and all(x.equal(y) for x, y in rest)
    assert ids(x for x, _ in rest) == ids(x for x, _ in batches)
    assert sorted(ids(x for x, _ in [first, *rest])) == list(range(ROWS))
