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
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from ...errors import DataError, describe_bytes
from ...storage.base import format_of
from ..paths import HOW_TO_READ, Pattern, StorageOptions, checked_options, pattern_of
from .arrow import FrameTable, MemoryTable
from .base import CsvOptions, Table, Wanted, is_for_text
from .byte_file import ByteFile
from .csv.file import CsvFile
from .csv.records import decoded_text
from .csv.table import CsvTable
from .files import PARQUET, TEXT, Part, find_parts, format_of_table
from .filter_scan import kept_groups
from .filtering import FilteredText, RowFilter
from .parts import PartsTable

MOST_TEXT_BYTES = 2_000_000_000
_PIECE_BYTES, _REMOTE_PIECE_BYTES = 1 << 20, 16 << 20
_TABLES = (
    "table must be a path, a pattern, a URL, an open binary file, a list of those, a DataFrame or "
    "an Arrow table"
)
_LFS_POINTER = b"version https://git-lfs"
_DAMAGE = (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, pa.ArrowException)


def open_table(
    table: Any,
    asked: Sequence[tuple[str, str]],
    options: CsvOptions,
    types: Mapping[str, Wanted] | None = None,
    row_filter: RowFilter | None = None,
    storage_options: StorageOptions = None,
    stream: bool = False,
) -> Table:
    """``asked`` has each column with the argument that names it. ``types`` is ``dtypes``.

    The columns of Parquet and Arrow files are not read yet.
    """
    types, settings = types or {}, checked_options(storage_options)
    opened: Table
    if isinstance(table, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        frame: Any = table
        opened, length = FrameTable(frame), len(frame)
    elif hasattr(table, "__arrow_c_stream__"):
        whole = _arrow_table(table)
        opened, length = MemoryTable("the table", whole.column_names, whole.column), len(whole)
    else:
        label, parts = find_parts(_patterns(table), list(dict(asked)), settings)
        if stream and (other := next((p for p in parts if p.format != PARQUET), None)):
            raise DataError(
                f"stream=True is for Parquet files, but {other.path!r} is not one. Leave stream "
                "out, or save the table as Parquet. If it is meant to be Parquet, it is damaged."
            )
        if parts[0].format == TEXT:
            files = [CsvFile(repr(p.path), _text(p, options), dict(asked), options) for p in parts]
            texts = [name for name, given in types.items() if is_for_text(given)]
            opened = CsvTable(label, files, list(dict(asked)), options, texts)
            return opened if row_filter is None else FilteredText(opened, row_filter, types)
        opened = PartsTable(label, parts)
    if stream and isinstance(opened, MemoryTable):
        raise ValueError(f"stream=True is for Parquet files, but {opened.label} is in memory")
    if options != CsvOptions():
        raise ValueError(f"header, delimiter, decimal and encoding are for CSV, not {opened.label}")
    for name, argument in asked:  # before the filter, which may take long
        opened.place(name, argument)
    if row_filter is not None and isinstance(opened, PartsTable):
        opened.choose(kept_groups(opened, row_filter, types))
    elif row_filter is not None and isinstance(opened, MemoryTable):
        opened.keep(row_filter, length)
    return opened


def _patterns(table: Any) -> list[Pattern]:
    is_list = isinstance(table, (list, tuple))
    if is_list and not table:
        raise ValueError("table is an empty list: name at least one file")
    for path in (paths := table if is_list else [table]):
        if isinstance(path, getattr(sys.modules.get("datasets"), "Dataset", ())):
            raise TypeError(
                f"{_TABLES}, not a Hugging Face Dataset. Pass its rows as an Arrow table: "
                'dataset.with_format("arrow")[:]'
            )
        if not (isinstance(path, (str, os.PathLike)) or hasattr(path, "read")):
            raise TypeError(
                f"{_TABLES}, not a {'list that holds a ' * is_list}{type(path).__name__}"
            )
    return list(map(pattern_of, paths))


def _arrow_table(table: Any) -> Any:
    try:
        return pa.table(table)
    except pa.ArrowException as error:
        raise DataError(
            f"pyarrow cannot take this {type(table).__name__} as a table ({error}). Select the "
            "columns that you need, and cast any whose type Arrow lacks, such as Int128."
        ) from error


def _text(part: Part, options: CsvOptions) -> str:
    path = part.path
    try:
        with _opened(part) as file:
            text = _unpacked(file, file.peek(32), path)
            size = part.file.stamp.size if text is file and part.file else 0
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


def _opened(part: Part) -> io.BufferedReader:
    if not part.is_remote:
        return open(part.path, "rb")
    return io.BufferedReader(ByteFile(part.file, repr(part.path)), _REMOTE_PIECE_BYTES)


def _up_to_the_limit(text: Any) -> bytes:
    """In pieces, since one read would reserve the whole limit."""
    whole = io.BytesIO()
    while whole.tell() <= MOST_TEXT_BYTES and (piece := text.read(_PIECE_BYTES)):
        whole.write(piece)
    return whole.getvalue()


def _unpacked(file: io.BufferedReader, start: bytes, path: str) -> Any:
    if other := format_of(start):
        raise DataError(f"{path!r} is {other}. {HOW_TO_READ[other]}")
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
