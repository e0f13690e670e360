"""The public face of HDF5 reading."""

from __future__ import annotations

import platform
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...errors import DataError, nearest_first, whole_number
from ...rows.fields import FieldsArgument
from ...storage.files import Stamp
from ..argument_types import Regions
from ..base import BuiltInSource
from ..paths import StorageOptions, checked_options, pattern_name
from ..readers.base import Reader
from ..readers.columns import ColumnReader
from ..regions import RegionSpec, parse_regions
from .file import OpenFiles
from .find import PathArgument, absolute_patterns, group_patterns
from .opening import ONLY_CONSTANTS, HDF5Arguments, Segment, open_segments


class HDF5Source(BuiltInSource):
    """A source over the datasets of HDF5 files, netCDF-4, h5ad and MATLAB 7.3 files included.

    Each row along the datasets' first axis is a sample. Each group that `group` matches, in each
    file, is a segment, and the source has the rows of all segments one after another. Files are
    opened read-only. For a file that you do not know, `dali-adapt inspect FILE` prints a loader.

    Args:
        path: A file, a list of files, or a glob pattern. A pattern's matches come in natural order,
            with 2 before 10. A file may also be an open binary file, or a URL such as
            `"s3://bucket/data.h5"`, which needs the extra `remote`. Both are read in place.
        fields: A dataset's name, or a list or dict of names, which gives a batch its form. A list
            within the list or dict is stacked along a new last axis. `"table/energy"` is a member
            of a compound dataset, `"@gain"` an attribute of the group, and `"image/@unit"` an
            attribute of a dataset. `"#row"` and `"#segment"` are the numbers of the row and its
            segment. A sparse matrix of AnnData or 10x comes as dense rows, and a categorical column
            as its values.
        group: The group that holds the fields: a name that may have wildcards, or a list of such
            names. The default is the root. If a field is `"."`, then `group` matches datasets,
            `"."` is each of those datasets, and `"@name"` is its attribute.
        axis: The axis that counts the samples, such as -1 for MATLAB's transposed arrays. With
            None, each segment is one sample.
        constants: The fields that have one value per segment, which is repeated for each of its
            rows. Attributes are always constants.
        decode: Whether to apply netCDF's `scale_factor`, `add_offset`, `_Unsigned`, `_FillValue`
            and `missing_value`. With True, a dataset that has any of them comes as floats, with NaN
            where a value is missing. False gives the stored numbers. None does too, but with a
            `LoaderWarning` if a field is packed or an integer field has a fill value. For a column
            that anndata 0.7 or earlier wrote, True gives the categories and False their codes.
        region: A dict from a field to the part of each row to read, such as
            `{"t2m": np.s_[40:104, 100:164]}`. It leaves out the sample axis. An integer drops its
            axis, and one axis may take a list of indices or a boolean mask. None reads whole rows.
        storage_options: The settings for URLs, such as credentials, as pandas and fsspec take them.
            None uses the store's own defaults.

    Raises:
        FileNotFoundError: If a path or pattern matches no file.
        TypeError: If an argument has the wrong type, such as an open `h5py.File` for `path`.
        ValueError: If `constants` or `region` names something that is not in `fields`, or if all
            fields are constants and `axis` is not None.
        DataError: If a group or field is missing or cannot be read, if the fields differ in their
            number of rows, or if a region reaches beyond a row.

    Examples:
        >>> import h5py
        >>> from dali_adapt import HDF5Source
        >>> with h5py.File("scans.h5", "w") as file:
        ...     file["x"], file["y"] = [[1, 2], [3, 4], [5, 6]], [0, 1, 0]
        >>> source = HDF5Source("scans.h5", ["x", "y"])
        >>> len(source), source[1]
        (3, [tensor([3, 4]), tensor(1)])

        A wildcard joins the rows of several groups:

        >>> with h5py.File("runs.h5", "w") as file:
        ...     file["run1/signal"], file["run2/signal"] = [1, 2], [3]
        >>> HDF5Source("runs.h5", ["signal", "#segment"], group="run*")[:]
        [tensor([1, 2, 3]), tensor([0, 0, 1])]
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
        region: Regions | None = None,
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
        """Take in the rows, groups and files that were added since the source was made.

        A loader has the new rows from its next epoch on. An epoch that is under way keeps the rows
        that it had. A `ConcatDataset` keeps its old lengths, so make it again afterwards.

        Raises:
            FileNotFoundError: If a path or pattern matches no file.
            DataError: If a group or field is missing, cannot be read, or disagrees with the others.

        Examples:
            >>> import h5py
            >>> from dali_adapt import HDF5Source
            >>> with h5py.File("day1.h5", "w") as file:
            ...     file["x"] = [1, 2]
            >>> source = HDF5Source("day*.h5", "x")
            >>> with h5py.File("day2.h5", "w") as file:
            ...     file["x"] = [3]
            >>> source.refresh()
            >>> source[:]
            tensor([1, 2, 3])
        """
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
