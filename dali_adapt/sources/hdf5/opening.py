"""Looking through the files once, to make a reader that needs none of their metadata again."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import h5py
import numpy as np

from ...errors import DataError, warn
from ...rows.fields import Fields
from ...rows.ranges import edges_of
from ..column import MemoryColumn
from ..paths import Pattern
from ..readers.columns import ColumnReader, Located, require_equal_lengths
from ..readers.numbers import NUMBER_FIELDS, ComputedNames, no_rows_error
from ..regions import RegionSpec, resolve, value_under
from .alike import MappedModel
from .attributes import attribute_of, segment_column
from .columns import HDF5Column
from .dataset import DatasetInfo, StoredRows
from .default_fill import warn_of_default_fill
from .file import HDF5File, OpenFiles
from .find import Member, find_dataset, find_segments, is_bare_dimension
from .group_fields import GroupFields
from .layout import describe, stored_rows
from .links import holder_of
from .packing import misleading_attributes, packing_attributes, packing_of
from .progress import OpeningProgress
from .region import under_region
from .time_units import warn_of_time_units

MOST_SEGMENTS = 2_000_000
ONLY_CONSTANTS = (
    "Every field is a constant, so none says how many rows there are. Add a field that has rows, "
    "or pass axis=None for one sample from each group."
)
_MOST_VALUE_BYTES = 256  # of a dataset that is kept in memory, as an attribute is


class HDF5Arguments(NamedTuple):
    """The arguments of an HDF5Source."""

    patterns: list[Pattern]
    group: str | tuple[str, ...]
    axis: int | None
    constants: frozenset[str]
    fields: Fields
    decode: bool | None
    regions: Mapping[str, RegionSpec]


class Segment(NamedTuple):
    path: str
    group: str
    length: int | None = None

    @property
    def place(self) -> str:
        return f"group {self.group!r} of {self.path!r}"


def open_segments(
    arguments: HDF5Arguments, known: Sequence[Segment] | None, files: OpenFiles
) -> tuple[ColumnReader, list[Segment]]:
    """With ``known`` segments, read exactly those, whatever has been added since."""
    opener = _Opener(arguments, files, warns=known is None)
    progress = OpeningProgress(" files" if arguments.group in ("", "/") else " groups")
    with files, contextlib.closing(progress):
        segments = []
        coming = (
            _found(arguments, opener.files) if known is None else zip(known, repeat(len(known)))
        )
        for segment, total in coming:
            segments.append(opener.add(segment))
            progress.show(len(segments), total)
        return opener.finish(segments)


def _found(arguments: HDF5Arguments, files: OpenFiles) -> Iterator[tuple[Segment, int]]:
    """Each segment, and how many there will be if the files to come are like those so far."""
    paths, count = files.find(arguments.patterns), 0
    names = arguments.fields.names()
    for seen, path in enumerate(paths, 1):
        groups = find_segments(files[path].handle(), arguments.group, names, path)
        if (count := count + len(groups)) > MOST_SEGMENTS:
            raise DataError(
                f"With {path!r}, group={arguments.group!r:.80} has {count:,} matches, and a source "
                f"takes {MOST_SEGMENTS:,}. Narrow path= or group=, or write the samples into one "
                "dataset."
            )
        for group in groups:
            yield Segment(path, group), count * len(paths) // seen


class _Opener:
    def __init__(self, arguments: HDF5Arguments, files: OpenFiles, warns: bool) -> None:
        """It ``warns`` of doubtful fields, unless that was done when the source was made."""
        self.files = files
        self._arguments = arguments
        self._names = arguments.fields.names()
        self._computed = ComputedNames(arguments.constants)
        self._parts: dict[str, list[StoredRows]] = defaultdict(list)
        self._members: dict[str, Member] = {}
        self._models: dict[str, MappedModel | None] = {}
        self._attributes: dict[str, list[np.ndarray]] = defaultdict(list)
        # A cycle would keep the files open until the garbage collector runs.
        opens = partial(_Opener._open, weakref.proxy(self))
        self._groups = GroupFields(
            arguments.axis, arguments.constants, arguments.decode, opens, warns
        )
        self._segment_count = 0
        self._warns = warns
        self._ambiguous: set[str] = set()
        self._left_packed = ""  # the first such dataset, in words

    def add(self, segment: Segment) -> Segment:
        file = self.files[segment.path]
        place = segment.place
        try:
            lengths = self._add_fields(file, segment)
        except (OSError, KeyError, RuntimeError) as error:
            raise DataError(
                f"Cannot read {place}: the file may be damaged ({error}). Try a fresh copy."
            ) from error
        self._segment_count += 1
        if not lengths and self._arguments.axis is not None:
            computes = any(name in NUMBER_FIELDS for name in self._names)
            raise no_rows_error(self._names) if computes else ValueError(ONLY_CONSTANTS)
        length = min(lengths.values(), default=1)
        if segment.length is not None:
            if length < segment.length:
                raise DataError(
                    f"The {place} had {segment.length:,} rows when the source was made and has "
                    f"{length:,} now. Make the source again."
                )
            return segment
        if file.swmr and length < max(lengths.values(), default=1):
            warn(
                f"The fields of {place} differ in length ({lengths}), as they do while a writer is "
                f"appending. The first {length:,} rows are used; refresh() takes in the rest later."
            )
        elif lengths:
            require_equal_lengths(lengths, place)
        return segment._replace(length=length)

    def _add_fields(self, file: HDF5File, segment: Segment) -> dict[str, int]:
        arguments = self._arguments
        group = file.handle()[segment.group]
        lengths = {}
        met: dict[Any, Any] = {}
        opened: dict[tuple[object, bool], StoredRows] = {}
        for name in self._names:
            if self._computed.has(
                name, group if isinstance(group, h5py.Group) else (), segment.place
            ):
                resolve(arguments.regions.get(name, ()), (), f"field {name!r}")
                continue
            if "@" in name and (value := attribute_of(group, name, segment.place)) is not None:
                if name in arguments.regions:
                    label = f"attribute {name!r} of {segment.place}"
                    value = value_under(arguments.regions[name], value, label)
                self._attributes[name].append(value)
                continue
            constant, model = name in arguments.constants, self._models.get(name)
            if (part := model.like_it(group, file, self._with_packing) if model else None) is None:
                if (rows := self._groups.add(name, group, file, self._segment_count)) is not None:
                    lengths[name] = rows
                    continue
                dataset, member = self._find(group, file, name, segment, met)
                if self._warns and name not in self._members and is_bare_dimension(dataset):
                    warn(
                        f"Field {name!r} in {segment.place} is a netCDF dimension with no values, "
                        "and reads as zeros. Leave it out. A variable of that name is stored with "
                        "'_nc4_non_coord_' before its name."
                    )
                self._note_member(name, member, segment)
                if (part := opened.get(key := (dataset.id, constant))) is None:
                    axis = None if constant else arguments.axis
                    part = opened[key] = self._open(dataset, file, axis)
                self._models[name] = MappedModel.of(name, dataset, part)
            self._parts[name].append(part)
            self._groups.note_genes(name, group, file, self._segment_count)
            if not constant:
                lengths[name] = part.info.length
        return lengths

    def _find(
        self, group: h5py.Group, file: HDF5File, name: str, segment: Segment, met: dict[Any, Any]
    ) -> tuple[h5py.Dataset, Member]:
        """As in h5py, a leading slash means the root of the file that holds the group."""
        if not name.startswith("/") or (holder := holder_of(group, file, self.files)) is file:
            return find_dataset(group, segment.group, name, segment.path, met)
        linking = None
        with contextlib.suppress(DataError):
            linking = find_dataset(file.handle(), "/", name, segment.path, {})
        try:
            found = find_dataset(holder.handle(), "/", name, holder.path, met)
        except DataError:
            if linking is None:
                raise
            return linking
        if (
            self._warns
            and linking is not None
            and linking[0] != found[0]
            and name not in self._ambiguous
        ):
            self._ambiguous.add(name)
            warn(
                f"Two files have a field {name!r}: {segment.path!r}, and {holder.path!r}, to which "
                f"its group {segment.group!r} links. The latter is read, as in h5py. If you mean "
                "that, open the latter file itself. For the former, give it a second name there."
            )
        return found

    def _note_member(self, name: str, member: Member, segment: Segment) -> None:
        if self._members.setdefault(name, member) != member:
            raise DataError(
                f"Field {name!r} is a dataset in some segments and a member of one in others, "
                f"such as {segment.group!r} of {segment.path!r}. Narrow path= or group=."
            )

    def _open(self, dataset: h5py.Dataset, linking: HDF5File, axis: int | None) -> StoredRows:
        file = holder_of(dataset, linking, self.files)
        if file.swmr and not file.written_here:
            dataset.refresh()
        info = self._with_packing(dataset.id, describe(dataset, file, axis, self.files))
        part = stored_rows(dataset, info, self.files)
        if file is not linking:
            part.files = (*part.files, linking)
        return part

    def _with_packing(self, dataset: h5py.h5d.DatasetID, info: DatasetInfo) -> DatasetInfo:
        if self._arguments.decode:
            attributes = packing_attributes(dataset, info.dtype)
            return replace(info, packing=packing_of(attributes, info.dtype, info.label))
        if self._arguments.decode is None and self._warns and not self._left_packed:
            attributes = packing_attributes(dataset, info.dtype)
            if attributes and (names := misleading_attributes(attributes, info.dtype)):
                self._left_packed = f"The {info.label} has {' and '.join(names)}"
        return info

    def finish(self, segments: list[Segment]) -> tuple[ColumnReader, list[Segment]]:
        if self._left_packed:
            warn(
                f"{self._left_packed}, so its stored numbers are not all its real values. Pass "
                "decode=True for floats with NaN where a value is missing, or decode=False if you "
                "want the stored numbers."
            )
        arguments = self._arguments
        lengths = [segment.length or 0 for segment in segments]
        located = {}
        for name, values in self._attributes.items():
            column = segment_column(values, [f"attribute {name!r} of {s.place}" for s in segments])
            located[name] = Located(column, column.row_type, column.label, per_segment=True)
        for name, grouped in self._groups.columns(self._parts, lengths, arguments.regions):
            located[name] = Located(grouped, grouped.row_type, f"field {name!r} ({grouped.label})")
        sharing: dict[object, list[str]] = defaultdict(list)
        for name, parts in self._parts.items():
            if self._warns and arguments.decode is not False:
                warn_of_default_fill(infos := [part.info for part in parts])
                warn_of_time_units(infos)
            if name in arguments.regions:
                parts[:] = under_region(parts, arguments.regions[name], self._members[name])
                self._members[name] = ()
            if _differ_in_number_type(parts):
                column, constant = _values_of(parts), name in arguments.constants
                label = f"field {name!r} ({column.label})"
                located[name] = Located(column, column.row_type, label, per_segment=constant)
                continue
            by_row = self._members[name] and parts[0].info.axis is not None
            by_row = by_row and _rows_are_alike(parts, self._members[name])
            sharing[tuple(map(id, parts)) if by_row else name].append(name)
        for names in sharing.values():
            constant = names[0] in arguments.constants
            members = [self._members[name] for name in names]
            own_lengths = [1] * len(lengths) if constant else lengths
            joined = HDF5Column(self._parts[names[0]], own_lengths, members)
            for number, name in enumerate(names):
                member = str(number) if len(names) > 1 else None
                label = f"field {name!r} ({joined.label})"
                located[name] = Located(
                    joined, joined.member_types[number], label, member, constant
                )
        reader = ColumnReader(arguments.fields, located, edges_of(lengths))
        reader.with_segment_names([(segment.path, segment.group) for segment in segments])
        return reader.with_constants(arguments.constants), segments


def _rows_are_alike(parts: list[StoredRows], member: Member) -> bool:
    """Whether the member has one shape, so that it can be read in records with others."""
    filled = [part.info for part in parts if part.info.length]
    return len({info.member_type(member)[1] for info in filled}) < 2


def _differ_in_number_type(parts: list[StoredRows]) -> bool:
    """Whether they are a small value for each segment, written as 1 here and as 1.5 there."""
    infos = [part.info for part in parts]
    small = (
        info.axis is None and info.dtype.kind in "biufc" and info.row_bytes <= _MOST_VALUE_BYTES
        for info in infos
    )
    return all(small) and len({info.dtype.name for info in infos}) > 1


def _values_of(parts: list[StoredRows]) -> MemoryColumn:
    row = np.zeros(1, np.int64)
    each = (HDF5Column([part], [1], [()]).read_checked(row, np.empty) for part in parts)
    return segment_column([one.gather()[0, ...] for one in each], [p.info.label for p in parts])
