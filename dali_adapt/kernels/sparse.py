"""The entries of a sparse matrix: collecting those of some rows, and making dense rows of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .library import as_words, compiled
from .loops.codes import DONE
from .one_pass import is_worth_streaming
from .runs import join_runs

_WIDEST_ROW_STREAMED = 1 << 20  # it has to stay in the cache
_INDEX_TYPES = frozenset(map(np.dtype, ("int32", "uint32", "int64", "uint64")))


class Layout:
    """How an array of one axis lies in memory. From item ``starts[r]`` on, it is at byte
    ``offsets[r]``."""

    def __init__(self, dtype: np.dtype[Any], starts: Any = (0,), offsets: Any = (0,)) -> None:
        self.dtype = dtype
        self._runs = as_words(starts), as_words(offsets)
        self._words = (len(self._runs[0]), *(part.ctypes.data for part in self._runs))

    def line(self, memory: np.ndarray) -> tuple[int, ...]:
        return (self.dtype.itemsize, memory.ctypes.data, memory.nbytes, *self._words)


Placed = tuple[Layout, np.ndarray]  # with the memory


def entry_type(values: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype([("column", np.int32), ("value", values)])


def joined_entries(parts: Sequence[np.ndarray]) -> np.ndarray:
    """As bytes, since NumPy would copy records member by member."""
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)


def collect_compiled(
    indices: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    width: int,
    places: np.ndarray | None,
    out: np.ndarray,
) -> np.ndarray | None:
    """Write the entries of these runs to ``out``, and return how many each has.

    ``places`` has each column's new number, or -1 to leave it out. The result is None where there
    is no kernel yet, and where a run has an index twice or out of range.
    """
    usable = all(one.flags.c_contiguous and one.dtype.isnative for one in (indices, values))
    if (library := compiled()) is None or not usable or indices.itemsize < 4:
        return None
    kept = np.empty(len(starts), np.int64)
    refused = library.attempt(
        "collect_entries",
        out.nbytes,
        *(indices, indices.itemsize, values, values.itemsize, min(len(indices), len(values))),
        *(as_words(starts), as_words(sizes), len(starts), width, 0 if places is None else places),
        *(np.zeros(width, np.int64), out, len(out), kept),
    )
    return kept if refused == DONE else None


def spread(entries: np.ndarray, starts: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
    """Make each run of entries a line of ``out``, which is contiguous and of their values' type."""
    if (library := compiled()) is None:
        own = join_runs(entries, starts, sizes)
        out[...] = 0
        out[np.arange(len(out)).repeat(sizes), own["column"]] = own["value"]
        return
    runs = as_words(starts), as_words(sizes)
    output = len(out), int(out.shape[1]), _scratch_for(out), out
    library.run("spread_entries", out.nbytes, entries, len(entries), out.itemsize, *runs, *output)


def spread_stored(
    matrices: Sequence[tuple[Placed, Placed, Placed]],
    owners: np.ndarray,
    rows: np.ndarray,
    width: int,
    places: np.ndarray | None,
    out: np.ndarray,
) -> int | None:
    """As ``collect_compiled`` and then ``spread``, in one pass over each matrix's indptr, indices
    and values. Returns the number of entries, or None where those two have to do the work."""
    lines = []
    for matrix in matrices:
        indptr, indices, values = (layout.dtype for layout, _ in matrix)
        if indptr not in _INDEX_TYPES or indices not in _INDEX_TYPES or values != out.dtype:
            return None
        if not all(memory.flags.c_contiguous for _, memory in matrix):
            return None
        lines += [layout.line(memory) for layout, memory in matrix]
    if (library := compiled()) is None:
        return None
    total = np.zeros(1, np.int64)
    refused = library.attempt(
        "spread_stored",
        len(out) * max(out[0].nbytes, width),
        *(as_words(lines), len(matrices), as_words(owners), as_words(rows), len(out), width),
        *(0 if places is None else places, out.shape[1], out.itemsize, _scratch_for(out), out),
        total,
    )
    return int(total[0]) if refused == DONE else None


def _scratch_for(out: np.ndarray) -> np.ndarray | int:
    streams = is_worth_streaming(out) and out[0].nbytes <= _WIDEST_ROW_STREAMED
    return np.zeros_like(out[0]) if streams else 0
