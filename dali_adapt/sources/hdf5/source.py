"""The public face of HDF5 reading."""

from __future__ import annotations

import platform
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...errors import DataError, nearest_first, whole_number
from ...rows.fields import FieldsArgument
from ...storage.files import Stamp
from ..base import BuiltInSource
from ..paths import StorageOptions, checked_options, pattern_name
from ..readers.base import Reader
from ..readers.columns import ColumnReader
from ..regions import RegionSpec, parse_regions
from .file import OpenFiles
from .find import PathArgument, absolute_patterns, group_patterns
from .opening import ONLY_CONSTANTS, HDF5Arguments, Segment, open_segments


class HDF5Source(BuiltInSource):
    """Rows of datasets in HDF5 files, which are opened read-only.

    Args:
        path: A file, a list of files or a glob pattern. A file may also be a URL, such as
            ``"s3://bucket/data.h5"``, or an open binary file. Those are read in place.
        fields: A dataset's name, or a list or dict of names. ``"table/energy"`` is a member of a
            compound dataset, ``"@name"`` an attribute of the group and ``"image/@name"`` one of a
            dataset. A list within the list or dict is stacked along a new last axis. A sparse
            matrix of AnnData or 10x comes as dense rows, and a categorical column as its values.
        group: Where the fields are: a name that may hold wildcards, or a list of them. Each match
            in each file is a segment. If a field is ``"."``, the matches are datasets, ``"."`` is
            each of them and ``"@name"`` its attribute.
        axis: The sample axis. With None, each segment is one sample.
        constants: Fields that have one value for each segment, which every row of it gets.
        decode: With True, a dataset that has netCDF's ``scale_factor``, ``add_offset``,
            ``_Unsigned``, ``_FillValue`` or ``missing_value`` comes as floats, with NaN where a
            value is missing. False gives the stored numbers. So does None, with a LoaderWarning if
            a field is packed or an integer field has a fill value. It chooses in the same way
            between the categories and the codes of a column that anndata 0.7 or earlier wrote.
        region: A dict from a field to the part of each row that is wanted, as in
            ``{"t2m": np.s_[40:104, 100:164]}``. One axis may take a list of indices, and an integer
            drops its axis. Only what lies under it is read.
        storage_options: Settings for the store that a URL names, as pandas and fsspec take them.

    Raises:
        FileNotFoundError: If a path or pattern matches no file.
        DataError: If a group or field is missing, cannot be read, or disagrees with the others.

    Example:
        >>> import h5py, tempfile
        >>> folder = tempfile.TemporaryDirectory()
        >>> with h5py.File(f"{folder.name}/runs.h5", "w") as file:
        ...     file["run1/signal"], file["run2/signal"] = [1, 2], [3]
        >>> HDF5Source(f"{folder.name}/runs.h5", "signal", group="run*")[:]
        tensor([1, 2, 3])
        >>> folder.cleanup()
    """

    # For pickles that have none of these.
    _decode: bool | None = None
    _regions: Mapping[str, RegionSpec] = {}
    _storage_options: StorageOptions = None
    _remote: Sequence[tuple[Any, ...]] = ()

    def __init__(
        self,
        path: PathArgument,
        fields: FieldsArgument,
        *,
        group: str | Iterable[str | bytes] = "/",
        axis: int | None = 0,
        constants: Iterable[str] = (),
        decode: bool | None = None,
        region: Mapping[Any, Any] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__(fields)
        names = self._fields().names()
        group = group_patterns(group)
        if decode is not None and not isinstance(decode, bool):
            raise TypeError(f"decode must be True, False or None, not {decode!r}")
        constants = frozenset([constants] if isinstance(constants, str) else constants)
        for name in constants.difference(names):
            listed = nearest_first(str(name), names)
            raise ValueError(f"constants names {name!r}, which is not among the fields: {listed}")
        if axis is not None:
            axis = whole_number("axis", axis)
            if all(name in constants or name.startswith("@") for name in names):
                raise ValueError(ONLY_CONSTANTS)
        self._request = absolute_patterns(path), group, axis, constants
        self._decode = decode
        self._regions = parse_regions(region, self._fields())
        self._storage_options = checked_options(storage_options)
        self.refresh()

    def refresh(self) -> None:
        """Take in new rows, groups and files. An epoch under way keeps the rows that it had."""
        if (earlier := self._source_reader) is not None:
            earlier.release()  # or HDF5 would answer from what it has cached
        self._source_reader = self._opened_reader(None)
        if isinstance(earlier, ColumnReader):
            earlier.is_superseded = True

    def _new_reader(self) -> Reader:
        stamps = [Stamp(*stamp) for stamp in self._stamps]
        for stamp in stamps:
            stamp.check("the unpickled source")
        here = [stamp for stamp in stamps if stamp.machine == platform.node()]
        return self._opened_reader(list(map(Segment._make, self._segments)), here)

    def _opened_reader(self, known: list[Segment] | None, earlier: Iterable[Stamp] = ()) -> Reader:
        opened = OpenFiles(self._storage_options, () if known is None else self._remote)
        reader, segments = open_segments(self._hdf5_arguments(), known, opened)
        files = {file for column in reader.columns for file in column.files()}
        # HDF5 searches for a linked file, in the working folder too, and may find a namesake.
        used = {file.stamp.identity for file in files}
        if lost := [stamp.path for stamp in earlier if stamp.identity not in used]:
            raise DataError(
                f"Cannot read the unpickled source: its links led to {lost[0]!r} when it was made, "
                "and lead to another file now. Use it in the same working folder, or make it again."
            )
        self._stamps: list[Any] = [tuple(f.stamp) for f in files if isinstance(f.stamp, Stamp)]
        self._remote = opened.saved()
        self._segments: list[Any] = list(map(tuple, segments))
        places, axis = [(s.group, s.length) for s in segments], self._hdf5_arguments().axis
        reader.asked = places, axis, bool(self._decode), sorted(self._regions.items())
        return reader

    def _hdf5_arguments(self) -> HDF5Arguments:
        fields = self._fields()
        return HDF5Arguments(*self._request, fields, self._decode, self._regions)

    def __repr__(self) -> str:
        patterns, group, _, _, fields, *_ = self._hdf5_arguments()
        paths = list(map(pattern_name, patterns))
        where = repr(paths[0]) if len(paths) == 1 else f"[{paths[0]!r} and {len(paths) - 1:,} more]"
        shown = repr(group) if isinstance(group, str) else reprlib.repr(list(group))
        rows = sum(length for _, _, length in self._segments)
        return f"{type(self).__name__}({where}, {fields!r}, group={shown}, {rows:,} rows)"
