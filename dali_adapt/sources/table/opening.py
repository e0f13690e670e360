"""Telling what kind of table something is. A file is judged by its content, not its name."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import sys
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ...errors import DataError, describe_bytes, missing_file
from ...storage.base import format_of
from .arrow import ArrowTable, FrameTable
from .base import CsvOptions, Table
from .csv.records import decoded_text
from .csv.table import CsvTable
from .parquet import parquet_table

MOST_TEXT_BYTES = 2_000_000_000
_PIECE_BYTES = 1 << 20
_INSTEAD = {
    "an HDF5 file": "Use HDF5Source",
    "a NumPy file": 'Use ArraySource(np.load(path, mmap_mode="r"))',
    "a SQLite database": "Use SQLSource",
    "an Excel workbook": "Save it as CSV, or pass pandas.read_excel(path)",
}
_DAMAGE = (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, pa.ArrowException)


def open_table(table: Any, fields: list[str], series: list[str], options: CsvOptions) -> Table:
    asked = [(name, "segment_by") for name in series] + [(name, "fields") for name in fields]
    if isinstance(table, (str, os.PathLike)):
        opened = _open_file(os.path.abspath(os.path.expanduser(table)), asked, options)
    elif isinstance(table, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        opened = FrameTable(table)
    elif hasattr(table, "__arrow_c_stream__"):
        whole = pa.table(table)
        opened = ArrowTable("the table", whole.column_names, whole.column)
    else:
        raise TypeError(
            "table must be the path of a CSV or Parquet file, a DataFrame or an Arrow table, not "
            f"a {type(table).__name__}"
        )
    if options != CsvOptions() and not isinstance(opened, CsvTable):
        raise ValueError(f"header, delimiter, decimal and encoding are for CSV, not {opened.label}")
    return opened


def _open_file(path: str, asked: Sequence[tuple[str, str]], options: CsvOptions) -> Table:
    if not os.path.exists(path):
        raise missing_file(path)
    try:
        if os.path.isdir(path):
            return parquet_table(path, asked)
        with open(path, "rb") as file:
            start = file.peek(32)
            if start.startswith(b"PAR1") and b"\0" in start[:64]:
                return parquet_table(path, asked)
            text = _unpacked(file, start, path)
            size = os.fstat(file.fileno()).st_size if text is file else 0
            data = _up_to_the_limit(text) if size <= MOST_TEXT_BYTES else b""
    except PermissionError:
        raise
    except _DAMAGE as error:
        raise DataError(
            f"Cannot read {path!r} ({error}). It is damaged or cut short, or its parts differ in "
            "their types. Try a fresh copy."
        ) from error
    if max(size, len(data)) > MOST_TEXT_BYTES:
        raise DataError(
            f"{path!r} holds more than {describe_bytes(MOST_TEXT_BYTES)} of text. Split it and "
            "join the parts with ConcatDataset, or pass a table that pyarrow has read."
        )
    return CsvTable(
        repr(path), decoded_text(data, options.encoding, repr(path)), dict(asked), options
    )


def _up_to_the_limit(text: Any) -> bytes:
    """In pieces, since one read would reserve the whole limit."""
    whole = io.BytesIO()
    while whole.tell() <= MOST_TEXT_BYTES and (piece := text.read(_PIECE_BYTES)):
        whole.write(piece)
    return whole.getvalue()


def _unpacked(file: io.BufferedReader, start: bytes, path: str) -> Any:
    if other := format_of(start):
        raise DataError(f"{path!r} is {other}. {_INSTEAD[other]}.")
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    if start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
        return bz2.open(file)
    if start.startswith(b"\xfd7zXZ"):
        return lzma.open(file)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        return io.BufferedReader(pa.CompressedInputStream(file, "zstd"))
    if not start.startswith(b"PK\x03\x04"):
        return file
    archive = zipfile.ZipFile(file)
    members = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
    if members and members[0].endswith(".npy"):
        raise DataError(f"{path!r} is a NumPy archive. Use ArraySource(dict(np.load(path))).")
    if len(members) != 1:
        raise DataError(
            f"{path!r} is a workbook or an archive of {len(members)} files. Save or unpack the "
            "table as one CSV file, or pass a DataFrame."
        )
    return archive.open(members[0])
