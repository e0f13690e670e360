"""A ConcatDataset whose parts differ in how their variable-length rows come."""

import pickle

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from dali_adapt import ArraySource, Clips, DataError, HDF5Source, Source
from dali_adapt import transforms as T

from ..helpers import load, require


class Lists(Source):
    def __init__(self, rows):
        super().__init__(["t"])
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def read(self, rows, names):
        return {"t": [self.rows[row] for row in rows]}


def part(kind, rows, dtype, folder=None):
    arrays = [np.array(row, dtype) for row in rows]
    if kind != "hdf5":
        return Lists(arrays) if kind == "subclass" else ArraySource([arrays])
    with h5py.File(path := folder / f"{len(list(folder.iterdir()))}.h5", "w") as file:
        stored = file.create_dataset("t", len(rows), h5py.vlen_dtype(dtype))
        for place, array in enumerate(arrays):
            stored[place] = array
    return HDF5Source(path, ["t"])


def rows_and_types(parts, batch_size, **options):
    pad, rows, types = T.Pad(return_lengths=True), [], set()
    with load(ConcatDataset(parts), batch_size, transform=pad, **options) as loader:
        for ((padded, lengths),) in loader:
            rows += [row[:length].tolist() for row, length in zip(padded, lengths, strict=True)]
            types.add(padded.dtype)
    return rows, types


UNEVEN, EVEN = [[1, 2], [3], [], [4, 5, 6]], [[7, 8], [9, 10]]


@pytest.mark.parametrize("options", [{}, {"cache": "host"}], ids=str)
@pytest.mark.parametrize("second", [UNEVEN, EVEN], ids=["uneven", "even"])
@pytest.mark.parametrize(
    "kinds", ["array array", "hdf5 array", "subclass subclass", "hdf5 subclass"]
)
@pytest.mark.parametrize(
    ("types", "common"),
    [
        ("i4 i4", torch.int32),
        ("i4 i8", torch.int64),
        ("f4 u1", torch.float32),
        ("u8 i1", torch.int64),
    ],
)
def test_every_batch_has_the_common_type(tmp_path, kinds, types, common, second, options):
    each = zip(kinds.split(), (UNEVEN, second), types.split(), strict=True)
    parts = [part(*one, tmp_path) for one in each]
    for batch_size in (1, 2, 6):
        assert rows_and_types(parts, batch_size, **options) == (UNEVEN + second, {common})
    assert rows_and_types(parts[::-1], 2, **options) == (second + UNEVEN, {common})


def test_subclasses_whose_rows_are_each_of_one_length():
    for count in (2, 20):
        rows = [[[n] * (n + 1)] * 2 for n in range(count)]
        parts = [part("subclass", some, "i2") for some in rows]
        expected = [row for some in rows for row in some]
        assert rows_and_types(parts, 3) == (expected, {torch.int16})


def test_empty_lists_have_no_say_in_the_type():
    parts = [Lists([[], []]), Lists([[1], [2, 3]])]
    assert rows_and_types(parts, 2) == ([[], [], [1], [2, 3]], {torch.int64})


def test_tables_of_lists():
    pa = require("pyarrow")
    from dali_adapt import TableSource

    columns = (pa.array(UNEVEN, pa.list_(pa.int32())), pa.array(EVEN, pa.list_(pa.int64())))
    parts = [TableSource(pa.table({"t": column}), ["t"]) for column in columns]
    assert rows_and_types(parts, 2) == (UNEVEN + EVEN, {torch.int64})


def test_clips_of_even_and_of_uneven_rows():
    parts = [Clips(part("array", UNEVEN[:2], "i4"), 2), Clips(part("array", EVEN, "i8"), 2)]
    ((batch,),) = load(ConcatDataset(parts), 2, transform=T.Pad())
    assert batch.tolist() == [[[1, 2], [3, 0]], EVEN] and batch.dtype == torch.int64


def test_cached_clips_of_parts_whose_types_differ():
    parts = [Clips(part("array", UNEVEN, dtype), 2) for dtype in ("f4", "i2")]
    plain, cached = (
        next(iter(load(ConcatDataset(parts), 6, transform=T.Pad(), cache=cache)))[0]
        for cache in (None, "host")
    )
    assert cached.equal(plain) and cached.dtype == torch.float32


def test_an_integer_that_the_common_type_would_round_is_refused():
    parts = [part("array", [[2**60 + 1], [1, 2]], "i8"), part("array", UNEVEN, "f4")]
    with pytest.raises(DataError, match=f"cannot hold the integer {2**60 + 1}"):
        rows_and_types(parts, 2)


@pytest.mark.parametrize("values", [[2**60 + 1, 0.5], [2**63 + 1, -1], [[2**60 + 1], [0.5, 1]]])
def test_a_list_is_not_rounded_either(values):
    with pytest.raises(DataError, match="cannot hold the integer"):
        ArraySource([values])
    assert ArraySource([[2**60, 0.5]])[:][0].tolist() == [2**60, 0.5]


@pytest.mark.parametrize("other", [["a", "b"], [1, 2]])
def test_text_and_single_numbers_do_not_join_rows(other):
    with pytest.raises(DataError, match="disagree"):
        list(load(ConcatDataset([Lists(UNEVEN), Lists(other)]), 6))


@pytest.mark.parametrize("form", ["csr_matrix", "csr_array", "coo_matrix"])
def test_a_sparse_matrix_is_called_one_and_both_cures_work(form):
    matrix = getattr(require("scipy.sparse"), form)(np.eye(3))

    class Dense(Lists):
        def read(self, rows, names):
            return {"t": self.rows[0](matrix.tocsr()[rows])}

    with pytest.raises(DataError, match=r"sparse matrix.*CSR matrix.*toarray\(\)"):
        Dense([lambda rows: rows] * 3)[:]
    assert ArraySource(matrix.tocsr())[:].equal(torch.eye(3).double())
    assert Dense([lambda rows: rows.toarray()] * 3)[:][0].equal(torch.eye(3).double())


@pytest.mark.parametrize("options", [{}, {"cache": "host"}], ids=str)
@pytest.mark.parametrize("kinds", ["table table", "table array", "array array"])
def test_lists_that_have_one_length_in_each_part(kinds, options):
    pa = require("pyarrow")
    from dali_adapt import TableSource

    longer = [[1, 2, 3]]
    parts = [
        TableSource(pa.table({"t": rows}), ["t"]) if kind == "table" else part(kind, rows, "i2")
        for kind, rows in zip(kinds.split(), (EVEN, longer), strict=True)
    ]
    common = {torch.int64 if "table" in kinds else torch.int16}
    nested = [ConcatDataset([Subset(parts[0], [0]), Subset(parts[0], [1])]), parts[1]]
    for joined in (parts, nested, pickle.loads(pickle.dumps(parts))):
        for batch_size in (1, 3):
            assert rows_and_types(joined, batch_size, **options) == (EVEN + longer, common)


def test_rows_whose_type_fixes_their_length_must_agree():
    pa = require("pyarrow")
    from dali_adapt import TableSource

    tables = [pa.table({"t": pa.array([[0] * n], pa.list_(pa.int64(), n))}) for n in (2, 3)]
    arrays = [ArraySource([np.zeros((1, n))]) for n in (2, 3)]
    for parts in ([TableSource(table, ["t"]) for table in tables], arrays):
        with pytest.raises(DataError, match="disagree"):
            rows_and_types(parts, 1)
