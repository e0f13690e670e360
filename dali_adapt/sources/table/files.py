"""From a path, a folder, a pattern or a list to the files of one table, and none beside them."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import re
import urllib.parse
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import PurePath
from typing import Any, NamedTuple

from ...errors import DataError, missing_file, warn
from ...storage.files import LocalFile
from ...storage.objects import open_objects
from ...storage.remote import RemoteFile
from ...storage.urls import WILDCARD
from ..column_parts import and_more
from ..paths import Pattern, find_files, locate, natural_key, pattern_name
from ..tabular import plain_name
from .remote_files import listed, may_be_folder

PARQUET, ARROW, TEXT = "Parquet", "Arrow", "CSV"

_TYPED_SUFFIXES = (".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather", ".ipc")
_TEXT_TABLE = re.compile(r"\.[ct]sv(\.\w+)?$", re.I)
_NO_DATA = re.compile(r"[._].*|cache-\w+\.arrow", re.S)  # the latter is what Hugging Face derives
_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}
_SPLIT = re.compile(
    r"(?<![a-z])(train|test|valid|val|dev|eval|holdout)(?:ing|u?ation|_?set|s)?(?![a-z])", re.I
)


class Part(NamedTuple):
    """One file of a table."""

    path: str  # or a URL without its secrets
    format: str
    below: str = ""  # the end of the path, which a folder or a wildcard led to
    file: Any = None  # its ByteSource, unless it is a pipe

    @property
    def is_remote(self) -> bool:
        return isinstance(self.file, RemoteFile)

    @property
    def partitions(self) -> dict[str, str | None]:
        """The columns that folders such as ``year=2020`` name."""
        found: dict[str, str | None] = {}
        for folder in self.below.split(os.sep)[:-1]:
            name, is_pair, value = map(urllib.parse.unquote, folder.partition("="))
            if is_pair:
                found.setdefault(name, None if value == "__HIVE_DEFAULT_PARTITION__" else value)
        return found


def find_parts(
    patterns: Sequence[Pattern], columns: Collection[str], options: Mapping[str, Any]
) -> tuple[str, list[Part]]:
    """A label for the table, and its files. ``columns`` are those that the user asked for."""
    remote = iter(_remote_parts([place for folder, place in patterns if not folder], options))
    names, parts = [], list[Part]()
    for folder, path in patterns:
        root, own = _expanded(path) if folder else (None, next(remote))
        names.append(os.path.abspath(path) if folder else pattern_name((folder, path)))
        _warn_of_splits(names[-1], root, own, set(map(plain_name, columns)))
        parts += own
    one_of_each = {part.format == TEXT: part for part in reversed(parts)}
    if len(one_of_each) > 1:
        text, other = one_of_each[True], one_of_each[False]
        raise DataError(
            f"{other.path!r} is {other.format}, but {text.path!r} is not. Name files of one "
            "format, or make a source of each and join them with ConcatDataset."
        )
    return and_more(repr(names[0]), len(names)), parts


def format_of_table(start: bytes) -> str:
    if start.startswith(b"PAR1") and b"\0" in start[:64]:
        return PARQUET
    return ARROW if start.startswith((b"ARROW1\0", b"FEA1\0", b"\xff\xff\xff\xff")) else TEXT


def _part(path: str, root: str | None = None) -> Part:
    below = "" if root is None else os.path.relpath(path, root)
    if not os.path.exists(path):
        raise missing_file(path)
    if not os.path.isfile(path):
        return Part(path, TEXT, below)  # a pipe can be read only once
    with open(path, "rb") as file:
        return Part(
            path, format_of_table(file.read(64)), below, LocalFile(path, os.fstat(file.fileno()))
        )


def _remote_part(file: Any, below: str = "") -> Part:
    start = file.open().read(64)
    return Part(file.name, format_of_table(start), below.replace("/", os.sep), file)


def _remote_parts(places: list[Any], options: Mapping[str, Any]) -> list[list[Part]]:
    """For each URL or open file. Single objects are opened together."""
    listings = [
        listed(p, options, _ends_as_folder(p)) if isinstance(p, str) else None for p in places
    ]
    single = [("", place) for place, own in zip(places, listings, strict=True) if own is None]
    try:
        files = iter(locate(single, options))
    except FileNotFoundError as error:
        # A store has no folders, so only a listing tells one from a missing object.
        for at, place in enumerate(places):
            if may_be_folder(place) and pattern_name(("", place)) == error.filename:
                with contextlib.suppress(FileNotFoundError):
                    listed(place, options, True)
                    return _remote_parts([*places[:at], place + "/", *places[at + 1 :]], options)
        raise error
    return [
        [_remote_part(next(files))] if own is None else _listed_parts(place, own, options)
        for place, own in zip(places, listings, strict=True)
    ]


def _ends_as_folder(url: str) -> bool:
    return may_be_folder(url) and url.endswith("/") and not WILDCARD.search(url)


def _listed_parts(url: str, found: dict[str, str], options: Mapping[str, Any]) -> list[Part]:
    """Side files are left unopened where their names tell, since markers are often empty."""
    name, is_folder = pattern_name(("", url)), _ends_as_folder(url)
    shown = [u for u, below in found.items() if not any(map(_NO_DATA.fullmatch, below.split("/")))]
    shown = [one for one in shown if not one.endswith("/")]
    opened = open_objects(shown if is_folder else shown or found, options)
    parts = [_remote_part(file, found[one]) for one, file in opened.items()]
    if not is_folder:
        return _matches_that_count(parts)
    for log, kind in _LOGS.items():
        if any(fnmatch(below, log) or below.startswith(f"{log}/") for below in found.values()):
            _warn_of_log(name, kind)
    return _tables_in(name, parts)


def _expanded(path: str) -> tuple[str, list[Part]]:
    """The folder that all its files lie below, and those files."""
    whole = os.path.abspath(path)
    if os.path.isdir(whole):
        return whole, _folder(whole)
    if os.path.exists(whole) or not WILDCARD.search(path):
        return os.path.dirname(whole), [_part(whole)]
    root, levels = os.getcwd(), list(PurePath(path).parts)
    while len(levels) > 1 and os.path.isdir(os.path.join(root, levels[0])):
        root = os.path.abspath(os.path.join(root, levels.pop(0)))
    matches = map(os.path.abspath, find_files([(root, os.path.join(*levels))]))
    # Each once, though "**" matches a folder and its files too.
    files = {file for one in matches for file in (_walk(one) if os.path.isdir(one) else [one])}
    parts = _matches_that_count([_part(file, root) for file in sorted(files, key=natural_key)])
    if not parts:
        raise missing_file(whole, "No file matches the pattern")
    return root, parts


def _matches_that_count(parts: list[Part]) -> list[Part]:
    if all(part.format == TEXT for part in parts):
        return parts
    shown = [p for p in parts if not any(map(_NO_DATA.fullmatch, p.below.split(os.sep)))]
    tables = set(_without_side_files(shown or parts))
    return [p for p in shown or parts if p in tables or _TEXT_TABLE.search(p.path)]


def _walk(folder: str) -> list[str]:
    """In the order of their paths' bytes, as pyarrow lists them. Saved states rest on that."""

    def files(folder: str, above: tuple[str, ...]) -> Iterator[str]:
        if (real := os.path.realpath(folder)) in above:
            return
        for name in itertools.filterfalse(_NO_DATA.fullmatch, os.listdir(folder)):
            if os.path.isdir(path := os.path.join(folder, name)):
                yield from files(path, (*above, real))
            elif os.path.isfile(path) or name.endswith(_TYPED_SUFFIXES):  # a broken link is news
                yield path

    return sorted(files(folder, ()), key=os.fsencode)


def _folder(folder: str) -> list[Part]:
    parts = _tables_in(folder, [_part(path, folder) for path in _walk(folder)])
    for log, kind in _LOGS.items():
        if glob.glob(log, root_dir=folder):
            _warn_of_log(folder, kind)
    return parts


def _warn_of_log(folder: str, kind: str) -> None:
    warn(
        f"{folder!r} is a table of {kind}, whose log is not read. Rows that were deleted or "
        "rewritten are read too. Load it with that format's library, and pass the Arrow table."
    )


def _tables_in(folder: str, found: list[Part]) -> list[Part]:
    parts = _without_side_files(found)
    if not parts:
        texts = filter(None, (_TEXT_TABLE.search(part.below) for part in found))
        text = next(texts, None)
        levels = ["**"] * (os.sep in text.string) + [f"*{text[0]}"] if text else ["*.csv"]
        raise DataError(
            f"{folder!r} is a folder with no Parquet or Arrow files. Name a file, or a pattern "
            f"such as {os.path.join(glob.escape(folder), *levels)!r}."
        )
    if other := next((part for part in parts if part.format != parts[0].format), None):
        pattern = os.path.join(glob.escape(folder), "**", "*" + os.path.splitext(other.path)[1])
        raise DataError(
            f"{folder!r} holds both {parts[0].below!r} and {other.below!r}, which may be the same "
            f"rows in two formats. Choose one, with a pattern such as {pattern!r}."
        )
    return parts


def _stem(part: Part) -> str:
    return os.path.splitext(part.path)[0]


def _without_side_files(found: list[Part]) -> list[Part]:
    """A README goes. A file that is named like a part, and is none, would take rows with it."""

    def numbered(part: Part) -> str:
        return re.sub("[0-9]+", "0", os.path.basename(_stem(part)))

    parts = [part for part in found if part.format != TEXT]
    stems, patterns = set(map(_stem, parts)), set(map(numbered, parts))
    paths = {part.path for part in parts}
    if copy := next((p for p in parts if {_stem(p), p.path.rstrip("~")} & paths - {p.path}), None):
        warn(
            f"{copy.path!r} is named like a copy of a file beside it, and both are read. If it is "
            "one, move it out of the folder. If not, pass a list of the files."
        )
    for other in (part for part in found if part.format == TEXT):
        suffix = os.path.splitext(other.path)[1].lower()
        may_hold_rows = not suffix or _TEXT_TABLE.search(other.path)
        in_series = numbered(other) in patterns and _stem(other) not in stems
        if suffix in _TYPED_SUFFIXES or (may_hold_rows and in_series):
            raise DataError(
                f"{other.path!r} is named like a part of the table, but is neither Parquet nor "
                "Arrow. It may be empty, damaged or not yet downloaded. Replace it, or move it "
                "out of the folder."
            )
    return parts


def _warn_of_splits(given: str, root: str | None, parts: list[Part], columns: set[str]) -> None:
    def splits(part: Part) -> tuple[str, ...]:
        """Whoever asks for the column of ``split=test`` knows of it."""
        levels = (level.rpartition("=") for level in part.below.split(os.sep))
        names = [value for name, _, value in levels if plain_name(name) not in columns or not name]
        return tuple(word.lower() for word in _SPLIT.findall(os.sep.join(names)))

    groups: dict[tuple[str, ...], list[Part]] = {}
    for part in parts:
        groups.setdefault(splits(part), []).append(part)
    if len(groups) < 2 or (len(set(groups) - {()}) < 2 and not any("test" in g for g in groups)):
        return
    chosen, other, *_ = sorted(groups, key=lambda words: ("train" not in words, not words))
    pattern = root and _pattern_for(root, groups[chosen])
    example = f"pass {pattern!r}" if pattern else "pass a list of its files"
    warn(
        f"{given!r} holds several splits, such as {groups[chosen][0].below!r} and "
        f"{groups[other][0].below!r}, and all are read as one table. To read one of them, "
        f"{example}. To read them all without this warning, pass a list that names each."
    )


def _pattern_for(root: str, parts: list[Part]) -> str | None:
    """One that finds just these files."""
    *folders, name = levels = parts[0].below.split(os.sep)
    suffix = glob.escape(os.path.splitext(name)[1])
    candidates = []
    for depth, level in enumerate(levels):
        for word in _SPLIT.finditer(level):
            start = re.sub("[0-9]+", "*", glob.escape(level[: word.end()]))
            own = glob.escape(level)
            ends = [own, f"{own}/**/*{suffix}"] if depth < len(folders) else [f"{start}*{suffix}"]
            above = glob.escape(root), *["*"] * depth
            candidates += [os.path.join(*above, end) for end in ends]
    for pattern in candidates:
        try:
            if {part.path for part in _expanded(pattern)[1]} == {part.path for part in parts}:
                return pattern
        except (DataError, FileNotFoundError):
            continue
    return None
