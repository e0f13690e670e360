"""Surveying some data, and printing that. A file is judged by its content, not its name."""

from __future__ import annotations

import glob
import os
import re
from dataclasses import replace
from pathlib import Path

import h5py
from rich.text import Text

from ...errors import DataError, missing_file, without_passwords
from ...sources.paths import locate, pattern_of
from ...sources.sql.url import is_libpq_string
from ...storage.base import format_of
from ...storage.remote import RemoteFile
from ...storage.urls import is_url, public_name
from ..terminal import console, one_line, print_table
from .hdf5 import survey_hdf5
from .recipe import Choice, Survey
from .sql import survey_sql
from .table import survey_table
from .video import START_BYTES, is_video, survey_video

_MOST_ROWS, _MOST_NOTES = 100, 10
# Any other URL is a database's.
_FILE_URL = re.compile(
    r"(?:s3a?|gs|gcs|az|abfss?|https?|hf|file)://"
    r"|(?!sqlite|duckdb)[\w:]+://[^?]*\.(?:[ct]sv|parquet|feather|arrow|h5|hdf5|h5ad|nc)(?:$|\?|::)",
    re.I,
)
_FIRST_USER_BLOCK_BYTES = 512
# The kinds of data, as messages name them.
_HDF5, _DATABASE, _VIDEO, _TABLE = "an HDF5 file", "a database", "a video", "a table"
_OPTIONS = {"group": _HDF5, "query": _DATABASE, "key": _DATABASE}


def survey(data: str, choice: Choice, listing: bool) -> Survey:
    """Without ``listing``, only the recipe is wanted."""
    kind, first = _kind(data)
    for option, meant_for in _OPTIONS.items():
        if getattr(choice, option) and kind != meant_for:
            raise ValueError(f"--{option} is for {meant_for}, and this is {kind}.")
    if kind == _DATABASE:
        return survey_sql(data, choice, listing)
    if kind == _VIDEO:
        return survey_video(data, choice)
    if kind == _HDF5:
        found = survey_hdf5(data, first, choice, listing)
    else:
        found = survey_table(data, choice)
    if is_url(data) and (name := public_name(data)) != data:
        found.title = found.title.replace(data, name)
        found.remarks.append("The URL is shown without its query and password. Put those back.")
        if found.recipe is not None:
            found.recipe = replace(found.recipe, shown_place=name)
    return found


def _kind(data: str) -> tuple[str, str]:
    """With the first file, where ``data`` is a pattern."""
    if _is_database(data):
        return _DATABASE, data
    try:
        first = locate([pattern_of(data)], None)[0]
    except FileNotFoundError:
        if is_url(data):  # it may be a folder of Parquet files
            return _TABLE, data
        raise
    if isinstance(first, RemoteFile):
        return _remote_kind(first), first.name
    return _local_kind(first), first


def _is_database(data: str) -> bool:
    if _FILE_URL.match(data) or os.path.exists(data):
        return False
    looks_remote = re.match(r"\s*[\w+]+://|.*:.*@", data) or without_passwords(data) != data
    return bool(looks_remote or is_libpq_string(data))


def _remote_kind(file: RemoteFile) -> str:
    if format_of(file.head) == "a SQLite database":
        raise ValueError(f"{file.name!r} is a SQLite database. Download it, and give its path.")
    if is_video(file.head):
        return _VIDEO
    # HDF5's signature follows the user block, whose size is a power of two.
    starts = [0, *(_FIRST_USER_BLOCK_BYTES << n for n in range(12))]
    kinds = (format_of(bytes(file.read(start, start + 8))) for start in starts)
    is_parquet = file.head.startswith(b"PAR1")
    return _HDF5 if not is_parquet and "an HDF5 file" in kinds else _TABLE


def _local_kind(first: str) -> str:
    if not os.path.exists(first):
        raise missing_file(first)
    if os.path.isdir(first) and (example := _data_file_in(first)):
        pattern = os.path.join(glob.escape(first), f"*{example.suffix}")
        raise ValueError(f"{first!r} is a folder. Name a file, or a pattern such as {pattern!r}.")
    if not (os.path.isfile(first) or os.path.isdir(first)):
        raise ValueError(f"{first!r} is a pipe or a device. Save its data as a file first.")
    if os.path.isfile(first):
        with open(first, "rb") as file:
            start = file.read(START_BYTES)
        if is_video(start):
            return _VIDEO
        if format_of(start) == "a SQLite database":
            return _DATABASE
        if format_of(start) == "an HDF5 file" or h5py.is_hdf5(first):
            return _HDF5
    return _TABLE


def _is_hdf5_or_video(path: Path) -> bool:
    with open(path, "rb") as file:
        return is_video(file.read(START_BYTES)) or bool(h5py.is_hdf5(path))


def _data_file_in(folder: str) -> Path | None:
    """Unless it is a folder of Parquet files."""
    files = (one for one in Path(folder).iterdir() if one.is_file() and _is_hdf5_or_video(one))
    return None if any(Path(folder).rglob("*.parquet")) else next(files, None)


def show(survey: Survey) -> None:
    out = console()
    out.print(Text(one_line(survey.title), "bold"), soft_wrap=True)
    out.print()
    print_table(out, survey.header, survey.rows[:_MOST_ROWS])
    if len(survey.rows) > _MOST_ROWS:
        out.print(f"and {len(survey.rows) - _MOST_ROWS:,} more")
    slow = survey.slow or ["Nothing was found."]
    for title, notes in (("What will be slow", slow), ("Remarks", survey.remarks)):
        notes = list(dict.fromkeys(notes))
        if len(notes) > _MOST_NOTES:
            notes[_MOST_NOTES:] = [f"and {len(notes) - _MOST_NOTES:,} more"]
        if notes:
            out.print(Text(f"\n{title}", "bold"))
        for note in notes:
            out.print(Text(f"- {one_line(note)}"))
    if survey.recipe is None:
        if survey.remarks:
            raise DataError(f"Nothing in it can be loaded. {survey.remarks[0]}")
        out.print("\nNothing in it can be loaded as rows.")
        return
    out.print(Text("\nTo load it (the fields are a guess unless you named them)\n", "bold"))
    out.print(Text(survey.recipe.code()), soft_wrap=True)
