"""From the paths and patterns that a user typed to files."""

from __future__ import annotations

import glob
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..errors import missing_file
from ..storage.objects import RemoteObject, matching, open_objects
from ..storage.open_files import OpenFile, local_path_of
from ..storage.remote import RemoteFile, RemoteStamp
from ..storage.store import Store
from ..storage.urls import WILDCARD, is_url, public_name

# A local name or pattern with the folder that it is relative to, or else "" with a URL or an open
# file. A URL may hold a signature, so only ``pattern_name`` is for showing.
Pattern = tuple[str, Any]
StorageOptions = Mapping[str, Any] | None

# For a file that is given to the wrong source, by what ``format_of`` calls it.
HOW_TO_READ = {
    "an HDF5 file": "Use HDF5Source.",
    "a NumPy file": 'Use ArraySource(np.load(path, mmap_mode="r")).',
    "a SQLite database": "Use SQLSource.",
    "an Excel workbook": "Save it as CSV, or pass pandas.read_excel(path).",
    "a classic netCDF file": (
        "Convert it with nccopy -k nc4, or give the variables of a netCDF4.Dataset to ArraySource."
    ),
}


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts 2 before 10."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name


def find_files(patterns: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Each pattern comes with the folder that it is relative to, which is never a pattern."""
    for folder, pattern in patterns:
        literal = os.path.join(folder, pattern)
        if os.path.exists(literal) or not WILDCARD.search(pattern):
            yield literal
            continue
        matches = glob.glob(pattern, root_dir=folder, recursive=True)
        if not matches:
            raise missing_file(literal, "No file matches the pattern")
        yield from (os.path.join(folder, match) for match in sorted(matches, key=natural_key))


def is_remote(path: Any) -> bool:
    """Whether it is a URL or an open file."""
    return is_url(path) if isinstance(path, str) else hasattr(path, "read")


def pattern_of(path: Any) -> Pattern:
    """Of one name, pattern, URL or open binary file."""
    if hasattr(path, "read"):
        if isinstance(path, io.TextIOBase):
            raise TypeError("The file is open as text. Open it with mode 'rb'.")
        if (local := local_path_of(path)) is None:
            return "", path
        path = local
    if not isinstance(path, (str, os.PathLike)):
        kind = "bytes" if isinstance(path, bytes) else f"{path!r:.80}"
        raise TypeError(f"path must be a file's name, a list of them or a pattern, not {kind}")
    name = os.path.expanduser(path)
    if name.startswith("file://"):
        name = name.removeprefix("file://")
    return ("", name) if is_url(name) else (os.getcwd(), name)


def pattern_name(pattern: Pattern) -> str:
    folder, path = pattern
    return os.path.join(folder, path) if folder else public_name(path)


def checked_options(storage_options: StorageOptions) -> dict[str, Any]:
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    return dict(storage_options or {})


def locate(patterns: Iterable[Pattern], storage_options: StorageOptions) -> list[str | RemoteFile]:
    """The path of each local file, and each remote file as it is now, in the patterns' order.

    Remote files that differ have different names, even if only their hidden queries differ.
    """
    options = checked_options(storage_options)
    found: list[Pattern] = []
    for folder, path in patterns:
        if folder:
            found += [(folder, one) for one in find_files([(folder, path)])]
        elif isinstance(path, str):
            found += [("", url) for url in sorted(matching(path, options), key=natural_key)]
        else:
            found.append(("", path))
    remote: dict[Any, RemoteFile] = {}
    if urls := [path for folder, path in found if not folder and isinstance(path, str)]:
        remote.update(open_objects(urls, options))
    remote.update({id(path): OpenFile(path) for _, path in found if not isinstance(path, str)})
    namesakes = Counter({path for folder, path in found if folder})
    for file in remote.values():
        namesakes[name := file.name] += 1
        if namesakes[name] > 1:
            file.stamp = file.stamp._replace(path=f"{name} ({namesakes[name]})")
    return [
        path if folder else remote[path if isinstance(path, str) else id(path)]
        for folder, path in found
    ]


def reopened(saved: tuple[Any, ...], storage_options: StorageOptions) -> RemoteFile:
    """From a RemoteFile's ``saved()``. It makes no request, and reads only the same version."""
    origin, *stamp = saved
    if not isinstance(origin, str):
        return OpenFile(origin, RemoteStamp(*stamp))
    return RemoteObject(
        origin, Store.of(origin, checked_options(storage_options)), RemoteStamp(*stamp)
    )
