"""What an HDF5 file holds, what in it will be slow, and which of it is likely the training data."""

from __future__ import annotations

import contextlib
import fnmatch
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np

from ...errors import describe_bytes
from ...runtime.formatting import counted
from ...sources.hdf5.dataset import Route
from ...sources.hdf5.file import OpenFiles
from ...sources.hdf5.find import ITSELF, absolute_patterns
from ...sources.hdf5.layout import describe, describe_layout, stored_rows
from ...sources.hdf5.links import holder_of
from ...sources.paths import natural_key
from .cells import recipe_for_cells
from .hdf5_conventions import (
    axis_names,
    first_dimension,
    is_anndata,
    packed_by,
    role_of,
    role_of_group,
)
from .hdf5_guess import guesses
from .hdf5_probe import UNREADABLE, Probe
from .hdf5_samples import with_datasets_as_samples
from .hdf5_summary import SPLIT, DatasetSummary, numbered_pattern
from .recipe import Choice, Survey

_MOST_DATASETS, _MOST_DEPTH = 5000, 32
_MANY_GROUPS = 8  # fewer may be training, validation and test, which must not be joined
_SEVERAL_GROUPS = 5  # fewer may be inputs, targets and the like
_MOST_JUDGED = 8
_GOOD_CHUNK_BYTES, _DEFAULT_MEMORY_LIMIT = 1 << 20, 2 << 30


def survey_hdf5(data: str, first: str, choice: Choice, listing: bool) -> Survey:
    files = OpenFiles()
    paths = files.find(absolute_patterns(data))
    title = f"HDF5 file {first!r}" + (f", the first of {len(paths):,}" if len(paths) > 1 else "")
    survey = Survey(title, ["dataset", "shape", "type", "size", "layout"])
    with files:
        root = files[first].handle()
        walk = _Walk(set(), survey.remarks, is_anndata(root))
        found = list(_limited(walk.datasets(root, "/", "/", 1, ""), survey.remarks))
        listed = with_datasets_as_samples(found)
        survey.rows = list(map(_row, listed))
        is_free = not choice.fields and choice.group is None
        cells = recipe_for_cells(data, root, found, survey.remarks) if is_free else None
    if not (cells and survey.settle(cells, given=False)):
        if not choice.fields or any(name.startswith(ITSELF) for name in choice.fields):
            found = listed
        for recipe in guesses(data, found, choice, survey.remarks, Probe(files, paths)):
            if survey.settle(recipe, given=bool(choice.fields)):
                break
    taken = survey.recipe
    by_rows = taken is None or (taken.wrapper is None and "axis" not in taken.options)
    largest = sorted(listed, key=lambda one: -one.weight)[:_MOST_JUDGED] if listing else []
    with files:
        survey.slow[:0] = [note for one in largest for note in _slow(one, files, first, by_rows)]
    return survey


def _limited(found: Iterator[DatasetSummary], remarks: list[str]) -> Iterator[DatasetSummary]:
    for count, one in enumerate(found):
        if count == _MOST_DATASETS:
            remarks.append(f"Only the first {count:,} datasets were looked at.")
            return
        yield one


class _Walk(NamedTuple):
    seen: set[Any]
    remarks: list[str]
    in_anndata: bool

    def datasets(
        self, group: h5py.Group, path: str, pattern: str, copies: int, role: str
    ) -> Iterator[DatasetSummary]:
        """``role`` is that of the group which it lies in."""
        if group.id in self.seen or path.count("/") > _MOST_DEPTH:
            return
        self.seen.add(group.id)
        with contextlib.suppress(*UNREADABLE):
            role = role or role_of_group(group, path, self.remarks)
        subgroups = []
        for name in sorted((name for name in group if isinstance(name, str)), key=natural_key):
            way = posixpath.join(path, name)
            try:
                kind = group.get(name, getclass=True)
                if kind is h5py.Group:
                    subgroups.append(name)
                elif kind is not h5py.Datatype:
                    dataset = group[name]
                    layout = describe_layout(dataset.id.get_create_plist())
                    one = DatasetSummary(
                        pattern, copies, path, name, dataset.shape, dataset.dtype, layout, role
                    )
                    with contextlib.suppress(*UNREADABLE):  # odd attributes leave it plain data
                        one = one._replace(
                            role=role or role_of(dataset, group, way, self.in_anndata)
                        )
                        one = one._replace(packed_by=packed_by(dataset))
                        one = one._replace(dimension=first_dimension(dataset))
                        one = one._replace(axis_names=axis_names(dataset))
                    yield one
            except UNREADABLE as error:
                self.remarks.append(f"{way!r} cannot be opened ({error}).")
        for level, names in _families(group, subgroups).items():
            places = posixpath.join(path, names[0]), posixpath.join(pattern, level)
            yield from self.datasets(group[names[0]], *places, copies * len(names), role)


def _families(parent: h5py.Group, names: list[str]) -> dict[str, list[str]]:
    """Groups that are numbered, or many, and hold the same names go by one pattern."""

    def are_alike(some: list[str]) -> bool:
        return len({frozenset(parent[name]) for name in (*some[:2], some[-1])}) == 1

    few = _MANY_GROUPS if any(map(SPLIT.search, names)) else _SEVERAL_GROUPS
    if len(names) > few and are_alike(names):
        return {"*": names}
    numbered = defaultdict(list)
    for name in names:
        numbered[numbered_pattern(name)].append(name)
    families = {}
    for level, some in numbered.items():
        joins = len(some) > 1 and fnmatch.filter(names, level) == some and are_alike(some)
        families.update({level: some} if joins else {name: [name] for name in some})
    return families


def _row(one: DatasetSummary) -> list[str]:
    name = one.shown + (f" (the first of {one.copies:,})" if one.copies > 1 else "")
    name += f" ({one.role})" if one.role else ""
    size = "varies" if one.dtype.hasobject else describe_bytes(one.size)
    shape = "none" if one.shape is None else str(one.shape)
    return [name, shape, _type(one.dtype), size, one.layout]


def _type(dtype: np.dtype[Any]) -> str:
    if dtype.names:
        return f"compound of {counted(len(dtype.names), 'member')}"
    if h5py.check_string_dtype(dtype) is not None:
        return "text"
    if dtype.hasobject:
        element = h5py.check_vlen_dtype(dtype)
        return "references" if element is None else f"variable-length {_type(np.dtype(element))}"
    return str(dtype if dtype.shape else dtype.name)


def _slow(one: DatasetSummary, files: OpenFiles, path: str, by_rows: bool) -> Iterator[str]:
    """``by_rows``: whether samples lie along the first axis, so that tall chunks are a waste."""
    if not one.shape or not one.size or one.role or one.name == ITSELF:
        return
    with contextlib.suppress(*UNREADABLE):  # whatever cannot be read is reported when it is tried
        dataset = files[path].handle()[one.group][one.name]
        holder = holder_of(dataset, files[path], files)
        rows = stored_rows(dataset, describe(dataset, holder, 0, files), files)
        name, row_bytes = repr(one.shown), rows.info.row_bytes
        size = one.size * one.copies
        keeping = "It fits in the default memory_limit, so only the first epoch pays. Otherwise"
        if size > _DEFAULT_MEMORY_LIMIT:
            keeping = f'Cure: a memory_limit above {describe_bytes(size)}, or cache="disk"; or'
        if by_rows and rows.rows_per_chunk * row_bytes > max(row_bytes, _GOOD_CHUNK_BYTES):
            better = (max(1, _GOOD_CHUNK_BYTES // 4 // row_bytes), *one.shape[1:])
            yield (
                f"{name}: reading one row means {'decoding' if rows.compressed else 'reading'} "
                f"{rows.rows_per_chunk:,}, as its chunks are that tall, so past memory_limit it is "
                f"shuffled by blocks. {keeping} write it with chunks={better}."
            )
        if "gzip" in one.layout and size > _GOOD_CHUNK_BYTES:
            yield f"{name}: gzip is slow to decode. {keeping} write it with LZ4, or uncompressed."
        if rows.route is Route.H5PY and one.weight > _GOOD_CHUNK_BYTES:
            yield (
                f"{name} is read through {rows.path}, one thread at a time. Cure: a memory_limit "
                'that it fits in, or cache="disk", so that it is read only once.'
            )
        if one.dtype.name == "float64" and size > 64 * _GOOD_CHUNK_BYTES:
            yield f"{name}: float64 is twice as much to read and upload. Cure: store float32."
