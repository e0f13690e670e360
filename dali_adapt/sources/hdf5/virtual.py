"""Datasets whose bytes are in other files. HDF5 reads a missing one as fill, without a word."""

from __future__ import annotations

import os
from collections.abc import Iterator

import h5py

from ...errors import DataError
from ...storage.files import LocalFile, RelativeFile
from .file import HDF5File, OpenFiles


def virtual_sources(
    dataset: h5py.Dataset, file: HDF5File, files: OpenFiles, label: str
) -> Iterator[tuple[str, h5py.Dataset]]:
    """The paths and datasets that a virtual one is made of, checked to hold what is taken."""
    creation = dataset.id.get_create_plist()
    for mapping in range(creation.get_virtual_count()):
        names = (creation.get_virtual_filename(mapping), creation.get_virtual_dsetname(mapping))
        taken = creation.get_virtual_vspace(mapping)
        if taken.get_select_type() == h5py.h5s.SEL_NONE:
            continue
        for file_name, name in _numbered(names, file):
            path = _locate(file_name, file)
            source = files[path].handle().get(name) if path else None
            if path is None or not isinstance(source, h5py.Dataset):
                raise DataError(
                    f"The virtual {label} takes rows from {name!r} in {file_name!r}, which is "
                    "missing, so they would read as fill values. Put that file back beside it."
                )
            if not _is_unlimited(taken) and not _covers(source, creation, mapping):
                raise DataError(
                    f"The virtual {label} takes more from {name!r} in {path!r} than its shape "
                    f"{source.shape} holds. Restore that file, or make the virtual dataset again."
                )
            yield path, source


def _numbered(names: tuple[str, str], file: HDF5File) -> Iterator[tuple[str, str]]:
    """A name with %b stands for a series, which ends at the first member that is missing."""
    series = any("%b" in name.replace("%%", "") for name in names)
    for number in range(2**63 if series else 1):
        file_name, name = (
            "%".join(piece.replace("%b", str(number)) for piece in pattern.split("%%"))
            for pattern in names
        )
        if series:
            path = _locate(file_name, file)
            if path is None or name not in HDF5File(path).handle():
                return
        yield file_name, name


def _locate(name: str, beside: HDF5File) -> str | None:
    """Search as HDF5 does."""
    if name == ".":
        return beside.path
    candidates = []
    if os.path.isabs(name):
        candidates.append(name)
        name = os.path.basename(name)
    origin = os.path.dirname(beside.path)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", origin).split(os.pathsep)
    folders = [*filter(None, prefixes), origin, ""]
    folders.append(os.path.dirname(os.path.realpath(beside.path)))
    candidates += [os.path.join(folder, name) for folder in folders]
    return next(filter(os.path.exists, candidates), None)


def _is_unlimited(space: h5py.h5s.SpaceID) -> bool:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    _, _, counts, blocks = space.get_regular_hyperslab()
    return h5py.h5s.UNLIMITED in (*counts, *blocks)


def _covers(source: h5py.Dataset, creation: h5py.h5p.PropDCID, mapping: int) -> bool:
    wanted = creation.get_virtual_srcspace(mapping)
    if wanted.get_select_type() == h5py.h5s.SEL_ALL:
        return bool(source.size >= creation.get_virtual_vspace(mapping).get_select_npoints())
    _, last = wanted.get_select_bounds()
    return len(last) == source.ndim and all(map(int.__lt__, last, source.shape))


def external_files(dataset: h5py.Dataset, label: str) -> Iterator[LocalFile]:
    """The raw files of a dataset with external storage, each checked to be long enough."""
    folder = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
    left = dataset.size * dataset.id.get_type().get_size()
    for name, offset, size in dataset.external:
        used = min(size, left)
        left -= used
        given = os.path.join(folder, name)
        path = os.path.abspath(given)
        if used and (not os.path.exists(path) or os.path.getsize(path) < offset + used):
            raise DataError(
                f"The {label} keeps its data in {path!r}, which is missing or cut short. Restore "
                "that file; a relative name is looked up in the working folder."
            )
        if used:
            yield from (LocalFile(path), *if_relative(given))


def if_relative(path: str) -> list[LocalFile]:
    return [] if os.path.isabs(path) else [RelativeFile(path)]
