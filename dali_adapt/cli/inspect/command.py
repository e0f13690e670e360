"""Telling what kind of data something is. A file is judged by its content, not its name."""

from __future__ import annotations

import os
import re
from pathlib import Path

import h5py

from ...errors import missing_file
from ...sources.hdf5.find import absolute_patterns, find_files
from ...sources.sql.database import without_passwords
from .hdf5 import survey_hdf5
from .recipe import Choice, Survey
from .sql import survey_sql
from .table import survey_table

_OPTIONS = {"group": "an HDF5 file", "query": "a database", "key": "a database"}


def survey(data: str, choice: Choice, listing: bool) -> Survey:
    """Without ``listing``, only the recipe is wanted."""
    kind, first = _kind(data)
    for option, meant_for in _OPTIONS.items():
        if getattr(choice, option) and kind != meant_for:
            raise ValueError(f"--{option} is for {meant_for}, and this is {kind}.")
    if kind == "a database":
        return survey_sql(data, choice, listing)
    if kind == "an HDF5 file":
        return survey_hdf5(data, first, choice, listing)
    return survey_table(data, choice)


def _kind(data: str) -> tuple[str, str]:
    """With the first file, where ``data`` is a pattern."""
    looks_remote = re.match(r"\s*[\w+]+://|.*:.*@", data) or without_passwords(data) != data
    if looks_remote and not os.path.exists(data):
        return "a database", data
    first = next(find_files(absolute_patterns(data)))
    if not os.path.exists(first):
        raise missing_file(first)
    if os.path.isdir(first) and not any(Path(first).rglob("*.parquet")):
        pattern = os.path.join(first, "*.h5")
        raise ValueError(f"{first!r} is a folder. Name a file, or a pattern such as {pattern!r}.")
    if not (os.path.isfile(first) or os.path.isdir(first)):
        raise ValueError(f"{first!r} is a pipe or a device. Save its data as a file first.")
    if os.path.isfile(first):
        with open(first, "rb") as file:
            start = file.read(16)
        if start.startswith(b"SQLite format 3"):
            return "a database", first
        if start.startswith(b"\x89HDF") or h5py.is_hdf5(first):
            return "an HDF5 file", first
    return "a table", first
