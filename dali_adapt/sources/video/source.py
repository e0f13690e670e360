"""The public face of reading videos."""

from __future__ import annotations

import copy
import importlib
import os
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import DataError, MissingExtraError, missing_file, nearest_first
from ...rows.fields import Fields, FieldsArgument
from ...rows.ranges import edges_of
from ...runtime.formatting import progress_bar
from ...storage.files import Stamp
from ..base import BuiltInSource
from ..column import Column, MemoryColumn
from ..paths import find_files
from ..readers.base import Reader
from ..readers.columns import whole_columns
from ..readers.numbers import NUMBER_FIELDS

if TYPE_CHECKING:
    from .index import FrameIndex

_FIELDS = ("frames", "time", *NUMBER_FIELDS)
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+):/", re.I)  # pathlib drops a URL's second slash


class VideoSource(BuiltInSource):
    """A source whose rows are the frames of video files.

    Each file is a segment, so `Clips` makes samples of several frames that stay within one file.
    Row `n` of a file is the frame that PyAV gives as the `n`th when it decodes the file from the
    start. Only the first video stream is read, and it is decoded on the CPU.

    Making the source reads each file through once, to find its frames. For a large collection,
    pickle the source and load it in later runs. It needs the extra `video`.

    Args:
        path: A local file, a list of files, or a glob pattern. A pattern's matches come in natural
            order, with `take2` before `take10`.
        fields: A name, or a list or dict of names, which gives a batch its form. `"frames"` is the
            frame as uint8 RGB of shape `(3, height, width)`, turned upright as a player shows it.
            `"time"` is its time stamp in seconds, as float64. `"#row"` is its number among the
            frames of all files, and `"#segment"` is the number of its file.

    Raises:
        FileNotFoundError: If a path or pattern matches no file.
        ValueError: If `path` is a URL, or `fields` has another name than those four.
        ImportError: If PyAV is not installed.
        DataError: If a file is not a video, has no video stream or is cut short. A frame that is
            damaged or has another size raises it later, with the batch that needs the frame.

    Examples:
        >>> import av
        >>> import numpy as np
        >>> from dali_adapt import Clips, VideoSource
        >>> black = np.zeros((48, 64, 3), np.uint8)
        >>> with av.open("take.mp4", "w") as file:
        ...     stream = file.add_stream("libx264", 10, width=64, height=48)
        ...     for _ in range(20):
        ...         file.mux(stream.encode(av.VideoFrame.from_ndarray(black)))
        ...     file.mux(stream.encode())
        >>> frames = VideoSource("take.mp4")
        >>> len(frames), frames[0].shape
        (20, torch.Size([3, 48, 64]))
        >>> Clips(frames, 8)[0].shape
        torch.Size([8, 3, 48, 64])
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        fields: FieldsArgument = "frames",
    ) -> None:
        super().__init__(_checked(fields))
        _require_pyav()
        paths = list(find_files((os.getcwd(), pattern) for pattern in _patterns(path)))
        with progress_bar(total=len(paths), desc="Opening videos", unit=" files", delay=2) as bar:
            self._videos: list[Any] = []  # each one's stamp and index, as plain tuples
            for one in paths:
                self._videos.append(self._indexed(os.path.abspath(one)))
                bar.update()
        self._own_reader()

    def _with_fields(self, fields: FieldsArgument) -> VideoSource:
        """Of the same files, which are not read again."""
        other = copy.copy(self)
        BuiltInSource.__init__(other, _checked(fields))
        return other

    def _indexes(self) -> list[FrameIndex]:
        from .index import FrameIndex

        return [FrameIndex(*index) for _, index in self._videos]

    def _indexed(self, path: str) -> tuple[Any, Any]:
        from .container import Unreadable
        from .index import index_of

        if not os.path.exists(path):
            raise missing_file(path)
        if not os.path.isfile(path):
            pattern = os.path.join(path, "*.mp4")
            raise DataError(f"{path!r} is not a file. For a folder, pass a pattern: {pattern!r}.")
        stamp, what = Stamp.of(path), self._fields().label(0)
        try:
            return tuple(stamp), tuple(index_of(path))
        except Unreadable as problem:
            raise problem.as_error(what, path) from None
        finally:
            stamp.check(what)

    def _new_reader(self) -> Reader:
        _require_pyav()
        from .column import FrameColumn, VideoFile

        videos = []
        for (stamp, _), index in zip(self._videos, self._indexes(), strict=True):
            Stamp(*stamp).check(self._fields().label(0))
            videos.append(VideoFile(Stamp(*stamp).path, index))
        names, times = self._fields().names(), [video.index.times for video in videos]
        columns: dict[str, Column] = {}
        if "frames" in names:
            columns["frames"] = FrameColumn(videos, "field 'frames'")
        if "time" in names:
            columns["time"] = MemoryColumn(np.concatenate(times), "field 'time'")
        reader = whole_columns(self._fields(), columns, edges_of(list(map(len, times))))
        return reader.with_segment_names([video.stamp.path for video in videos])

    def __repr__(self) -> str:
        first, more = Stamp(*self._videos[0][0]).path, len(self._videos) - 1
        where = f"[{first!r} and {more:,} more]" if more else repr(first)
        return f"{type(self).__name__}({where}, {self._fields()!r}, {len(self):,} rows)"


def _checked(fields: FieldsArgument) -> FieldsArgument:
    for name in Fields.parse(fields).names():
        if name not in _FIELDS:
            raise ValueError(
                f"fields names {name!r}, but a video has {nearest_first(name, _FIELDS)}. Join "
                "other data to it with torch's StackDataset."
            )
    return fields


def _require_pyav() -> None:
    try:
        importlib.import_module("av")
    except ImportError as error:
        raise MissingExtraError("VideoSource needs PyAV. Install dali-adapt[video].") from error


def _patterns(path: Any) -> list[str]:
    several = isinstance(path, Iterable) and not isinstance(path, (str, bytes))
    paths = list(path) if several and not hasattr(path, "read") else [path]
    if not paths:
        raise ValueError("path is an empty list: name at least one file")
    for one in paths:
        if not isinstance(one, (str, os.PathLike)):
            raise TypeError(
                f"path must be a file's name, a list of them or a pattern, not {one!r:.80}"
            )
        if (url := _SCHEME.match(os.fspath(one))) and not os.path.exists(url[0]):
            # Only the scheme is shown, since the rest may hold a password or a signature.
            raise ValueError(
                f"path is a URL ({url[1]}://...), and VideoSource reads only local files. Download "
                "the file or mount its storage, and pass its path on this machine."
            )
    return [os.path.expanduser(one) for one in paths]
