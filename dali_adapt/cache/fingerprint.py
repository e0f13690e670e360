"""What tells the data of a lasting cache from other data. It is digests, and holds no secret.

Entries that a release wrote are compared with it, so whatever goes into it is part of their format.
"""

from __future__ import annotations

import mmap
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from ..errors import describe_bytes, warn
from ..order.state import digest
from ..rows.dtypes import as_array, numpy_type
from ..rows.ragged import RaggedRows
from ..rows.slab import Rows
from ..rows.sparse import SparseRows
from ..runtime.buffers import flat_bytes
from ..sources.column import Column, MemoryColumn
from ..sources.hdf5.file import HDF5File
from ..sources.readers.base import Reader
from ..sources.readers.stacks import Layer
from ..sources.sparse import SparseColumn
from ..storage.files import Stamp
from ..storage.remote import RemoteFile
from ..transforms import Labels
from ..transforms.chain import TransformChain

Fingerprint = dict[str, str]

# Each part's meaning, as it goes on from "it was filled". The first that differs is reported.
DIFFERENCES = {
    "rows": "from another number of rows",
    "fields": "with other fields, or fields of other types",
    "form": "for another CodePoints, Labels or Pad, or with another way of collating",
    "origin": "from other files, another part of them or another query, or these have changed",
    "values": "from rows with other values, or from another choice of rows",
    "samples": "from other samples, or the Dataset draws random numbers for them",
}
_SAMPLED_ROWS, _PIECE_BYTES = 32, 16 << 20
_MOST_BYTES_READ_QUIETLY = 1 << 30


def sampled_rows(length: int) -> np.ndarray:
    return np.unique(np.arange(_SAMPLED_ROWS) * (length - 1) // (_SAMPLED_ROWS - 1))


def of_reader(reader: Reader) -> Fingerprint:
    leaves = list(dict.fromkeys(_leaves(reader)))
    kinds = [kind and (kind.dtype.str, kind.shape, kind.ragged) for kind in reader.types]
    places = {leaf: place for place, leaf in enumerate(leaves)}
    joins = [_joins(reader, places)] if len(leaves) > 1 else []
    return {
        "rows": str(reader.length),
        "fields": _digest_of([[leaf.fields.entries for leaf in leaves], kinds, *joins]),
        "origin": digest(piece for leaf in leaves for piece in _origin(leaf)),
        "values": digest(_values(reader, leaves)),
    }


def of_dataset(dataset: Any, samples: Iterable[Any]) -> Fingerprint:
    """Of an ordinary Dataset, whose code cannot be looked into, and its ``sampled_rows``."""
    return {
        "rows": str(len(dataset)),
        "values": digest(_chosen_rows(dataset)),
        "samples": digest(piece for sample in samples for piece in _spelt(sample)),
    }


def _chosen_rows(dataset: Any) -> Iterator[bytes]:
    if isinstance(dataset, Subset):
        yield from _spelt(np.asarray(dataset.indices))
        yield from _chosen_rows(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        yield from _spelt(dataset.cumulative_sizes)
        for part in dataset.datasets:
            yield from _chosen_rows(part)


def of_form(chains: Sequence[TransformChain], has_clips: bool) -> Fingerprint:
    """Only these steps change what is stored."""

    def form(chain: TransformChain) -> list[Any]:
        encoder = chain.encoder
        classes = [encoder.classes, encoder.unknown] if isinstance(encoder, Labels) else None
        return [bool(encoder), classes, bool(chain.pad), bool(chain.pad) and has_clips]

    return {"form": _digest_of(list(map(form, chains)))}


def _leaves(reader: Reader) -> Iterator[Reader]:
    parts = getattr(reader, "parts", None)
    return iter([reader]) if parts is None else (leaf for part in parts for leaf in _leaves(part))


def _joins(reader: Reader, places: Mapping[Reader, int]) -> list[Any]:
    """Where each leaf comes, and the keys by which its fields are matched to the others'."""
    parts = [_joins(part, places) for part in getattr(reader, "parts", ())]
    return [places.get(reader), reader.fields.keys, parts]


def _origin(leaf: Reader) -> Iterator[bytes | memoryview]:
    """A file's folder and inode are left out, so that it may be moved."""
    yield ascii(leaf.asked).encode()
    yield from leaf.origin()
    files = {file: column.label for column in leaf.columns for file in column.files()}
    for file, label in files.items():
        file.check(label)
    for stamp in (file.stamp for file in files):
        if isinstance(stamp, Stamp) and stamp.live:  # it passes its check though it is written to
            stamp = Stamp.of(stamp.path)
        version = stamp.written_at if isinstance(stamp, Stamp) else stamp.version
        yield ascii((os.path.basename(stamp.path), stamp.size, version)).encode()
    stores = (file.bytes if isinstance(file, HDF5File) else file for file in files)
    yield from _contents([s for s in stores if isinstance(s, RemoteFile) and not s.stamp.version])


def _contents(unversioned: Sequence[RemoteFile]) -> Iterator[memoryview]:
    if unversioned:
        cause = f"{unversioned[0].name!r} tells no version"
        cure = "Pass its path, or its URL on a server that sends an ETag."
        _warn_if_much(sum(file.stamp.size for file in unversioned), cause, cure)
    for file in unversioned:
        for start in range(0, file.stamp.size, _PIECE_BYTES):
            yield file.read(start, start + _PIECE_BYTES, "the cache's fingerprint")


def _warn_if_much(size: int, cause: str, cure: str) -> None:
    if size > _MOST_BYTES_READ_QUIETLY:
        warn(
            f"With a cache_key, each run reads {describe_bytes(size)} to see whether the data has "
            f"changed, since {cause}. {cure}"
        )


def _values(reader: Reader, leaves: list[Reader]) -> Iterator[bytes]:
    yield from reader.identity()  # which samples each column
    for leaf in leaves:
        if not leaf.columns and leaf.length:
            for rows in leaf.read(sampled_rows(leaf.length), leaf.all_fields):
                yield from _spelt(rows.gather())
        for column in leaf.columns:
            if isinstance(column, (MemoryColumn, Layer, SparseColumn)) and not column.files():
                yield from _whole(column)  # no file vouches for it, and it is quick to read
            elif isinstance(column, MemoryColumn):
                yield from _mapped(column)
            elif any(isinstance(file, HDF5File) and file.written_here for file in column.files()):
                cause = f"the file of {column.label} is open for writing"
                _warn_if_much(column.length * column.row_bytes, cause, "Close it first.")
                yield from _whole(column)  # the disk may not have seen a change yet


def _mapped(column: MemoryColumn) -> Iterator[bytes]:
    """Which part of its file it is. Writing to a mapping need not change the file's time."""
    part = whole = column.array
    while isinstance(whole, np.ndarray) and not isinstance(whole.base, mmap.mmap):
        whole = whole.base
    if isinstance(whole, np.memmap) and whole.mode == "r":
        start = whole.offset + part.ctypes.data - whole.ctypes.data
        yield ascii((start, part.strides, part.dtype.descr)).encode()
    else:
        cause = f"{column.label} is a memmap that can be written to"
        _warn_if_much(column.length * column.row_bytes, cause, 'Open it with the mode "r".')
        yield from _whole(column)


def _whole(column: Column) -> Iterator[bytes]:
    step = max(1, _PIECE_BYTES // max(8, column.row_bytes))
    for start in range(0, column.length, step):
        rows: Rows = column.pick(np.arange(start, min(start + step, column.length)), np.empty)
        if isinstance(rows, SparseRows):
            entries = rows.entries.compacted()
            yield from _spelt([entries.values["column"], entries.values["value"], entries.shapes])
        elif isinstance(rows, RaggedRows):
            rows = rows.compacted()
            yield from _spelt([rows.values, rows.shapes])
        elif rows.row_type.is_text:
            yield ascii(rows.gather().tolist()).encode()
        else:
            yield from _spelt(rows.gather())


def _digest_of(value: Any) -> str:
    return digest(_spelt(value))


def _spelt(value: Any, within: tuple[Any, ...] = ()) -> Iterator[Any]:
    """Bytes that are the same in every process, as those of a pickle are not."""
    if isinstance(value, torch.Tensor):
        value = as_array(value.to_dense() if numpy_type(value.dtype) else value.float())
    if isinstance(value, (np.ndarray, np.generic)):
        yield f"{value.dtype.str} {value.shape}".encode()
        if value.dtype.hasobject:
            yield from _spelt(value.ravel().tolist(), within)
        elif value.size:
            yield flat_bytes(value).data
    elif value is None or isinstance(value, (str, bytes, int, float)):
        yield ascii(value).encode()
    elif not any(value is outer for outer in within):
        yield b"%d parts" % len(parts := _parts_of(value))
        for part in parts:
            yield from _spelt(part, (*within, value))


def _parts_of(value: Any) -> Sequence[Any]:
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, (set, frozenset)):
        return sorted(map(_digest_of, value))
    try:
        _, *state = value.__reduce_ex__(2)
    except TypeError:  # a class or a function, which pickles by its name
        return [pickle.dumps(value, 2)]
    return [list(part) if isinstance(part, Iterator) else part for part in state]
