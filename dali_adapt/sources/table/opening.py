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
from collections.abc import Collection, Sequence
from typing import Any

import pyarrow as pa

from ...errors import DataError, describe_bytes
from ...storage.base import format_of
from ..paths import CLASSIC_NETCDF, CLASSIC_NETCDF_CURE
from .arrow import ArrowTable, FrameTable
from .base import CsvOptions, Table
from .csv.file import CsvFile
from .csv.records import decoded_text
from .csv.table import CsvTable
from .files import TEXT, find_parts, format_of_table
from .joining import Piece
from .parts import PartsTable

MOST_TEXT_BYTES = 2_000_000_000
_PIECE_BYTES = 1 << 20
_TABLES = "table must be a path, a pattern, a list of those, a DataFrame or an Arrow table"
_LFS_POINTER = b"version https://git-lfs"
_INSTEAD = {
    "an HDF5 file": "Use HDF5Source",
    "a NumPy file": 'Use ArraySource(np.load(path, mmap_mode="r"))',
    "a SQLite database": "Use SQLSource",
    "an Excel workbook": "Save it as CSV, or pass pandas.read_excel(path)",
}
_DAMAGE = (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, pa.ArrowException)


def open_table(
    table: Any,
    fields: list[str],
    series: list[str],
    options: CsvOptions,
    texts: Collection[str] = (),
) -> Table:
    """``texts`` are the columns that the user has called text."""
    asked = [(name, "segment_by") for name in series] + [(name, "fields") for name in fields]
    if isinstance(table, (str, os.PathLike, list, tuple)):
        label, parts = find_parts(_checked_paths(table), fields + series)
        if parts[0].format == TEXT:
            files = [
                CsvFile(repr(part.path), _text(part.path, options), dict(asked), options)
                for part in parts
            ]
            return CsvTable(label, files, list(dict(asked)), options, texts)
        opened: Table = PartsTable(label, parts, asked)
    elif isinstance(table, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        opened = FrameTable(table)
    elif hasattr(table, "__arrow_c_stream__"):
        opened = _arrow_table(table)
    elif hasattr(table, "read"):
        raise TypeError(
            "table is an open file, but TableSource opens files itself. Give its path, or read it "
            "with pandas and pass the DataFrame."
        )
    else:
        raise TypeError(f"{_TABLES}, not a {type(table).__name__}")
    if options != CsvOptions():
        raise ValueError(f"header, delimiter, decimal and encoding are for CSV, not {opened.label}")
    return opened


def _checked_paths(table: Any) -> Sequence[Any]:
    paths = table if isinstance(table, (list, tuple)) else [table]
    if not paths:
        raise ValueError("table is an empty list: name at least one file")
    for path in paths:
        if not isinstance(path, (str, os.PathLike)):
            raise TypeError(f"{_TABLES}, not a list that holds a {type(path).__name__}")
    return paths


def _arrow_table(table: Any) -> Table:
    try:
        whole = pa.table(table)
    except pa.ArrowException as error:
        raise DataError(
            f"pyarrow cannot take this {type(table).__name__} as a table ({error}). Select the "
            "columns that you need, and cast any whose type Arrow lacks, such as Int128."
        ) from error
    return ArrowTable("the table", whole.column_names, lambda place: [Piece(whole.column(place))])


def _text(path: str, options: CsvOptions) -> str:
    try:
        with open(path, "rb") as file:
            text = _unpacked(file, file.peek(32), path)
            size = os.fstat(file.fileno()).st_size if text is file else 0
            data = _up_to_the_limit(text) if size <= MOST_TEXT_BYTES else b""
    except PermissionError:
        raise
    except _DAMAGE as error:
        raise DataError(
            f"Cannot read {path!r} ({error}). It is damaged or cut short. Try a fresh copy."
        ) from error
    if max(size, len(data)) > MOST_TEXT_BYTES:
        raise DataError(
            f"{path!r} holds more than {describe_bytes(MOST_TEXT_BYTES)} of text. Split it and "
            "pass a list of the parts, or pass a table that pyarrow has read."
        )
    if (packed := format_of_table(data[:64])) != TEXT:
        raise DataError(
            f"{path!r} holds {packed} data within an archive or a pipe. Unpack it into a file."
        )
    if data.startswith(_LFS_POINTER):
        raise DataError(f"{path!r} is only a pointer to its data. Fetch that with git lfs pull.")
    return decoded_text(data, options.encoding, repr(path))


def _up_to_the_limit(text: Any) -> bytes:
    """In pieces, since one read would reserve the whole limit."""
    whole = io.BytesIO()
    while whole.tell() <= MOST_TEXT_BYTES and (piece := text.read(_PIECE_BYTES)):
        whole.write(piece)
    return whole.getvalue()


def _unpacked(file: io.BufferedReader, start: bytes, path: str) -> Any:
    if other := format_of(start):
        raise DataError(f"{path!r} is {other}. {_INSTEAD[other]}.")
    if start.startswith(CLASSIC_NETCDF):
        raise DataError(f"{path!r} is a classic netCDF file. {CLASSIC_NETCDF_CURE}")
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
