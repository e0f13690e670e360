"""What a Parquet file and an Arrow file both offer, and the latter."""

from __future__ import annotations

import contextlib
import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.ipc

from ...errors import DataError
from .byte_file import ByteFile
from .files import Part
from .members import Member, member_of


class StoredFile(ABC):
    """A file of typed columns, whose rows lie in groups. It is thread-safe."""

    schema: Any
    group_count = 1

    def __init__(self, part: Part) -> None:
        self.part = part
        self.label = repr(part.path)

    @abstractmethod
    def length(self, group: int) -> int: ...

    @abstractmethod
    def batches(
        self, group: int, members: Sequence[Member], stop: int | None = None
    ) -> Iterator[list[Any]]:
        """The group's rows, some at a time, with an array for each of one or more members.

        The rows from ``stop`` on are not needed.
        """

    def empty(self, member: Member) -> Any:
        """No rows, of the type that ``batches`` gives."""
        return pa.nulls(0, member.type_in(self.schema))

    @contextlib.contextmanager
    def reading(self, what: str = "") -> Iterator[None]:
        try:
            yield
        except (PermissionError, MemoryError, DataError):
            raise
        except pa.ArrowNotImplementedError as error:
            raise DataError(
                f"Cannot read {what}{self.label} ({error}). Upgrade pyarrow, or write the file "
                "without that."
            ) from error
        except (OSError, UnicodeError, pa.ArrowException) as error:
            self.part.file.check(self.label)
            raise DataError(
                f"Cannot read {what}{self.label} ({str(error).strip()}). It is damaged or cut "
                "short. Try a fresh copy."
            ) from error


class ArrowFile(StoredFile):
    """It is one group, since only reading tells how many rows it has."""

    _length: int | None = None

    def __init__(self, part: Part) -> None:
        super().__init__(part)
        with self.reading():
            self.schema = self._opened([]).schema

    def length(self, group: int) -> int:
        return self._table([0]).num_rows if self._length is None else self._length

    def batches(
        self, group: int, members: Sequence[Member], stop: int | None = None
    ) -> Iterator[list[Any]]:
        places = sorted({member.column for member in members})
        columns = dict(zip(places, self._table(places).columns, strict=False))
        yield [member_of(columns[one.column], one.names_in(self.schema)) for one in members]

    def _table(self, places: list[int]) -> Any:
        with self.reading():
            reader = self._opened(places)
            table = reader if isinstance(reader, pa.Table) else reader.read_all()
            table.validate(full=True)  # nothing else looks at this format's offsets
        self._length = table.num_rows
        return table

    def _opened(self, places: list[int]) -> Any:
        """A reader of those columns, or of all."""
        file = pa.PythonFile(ByteFile(self.part.file, self.label), "r")
        start = file.read(4)
        file.seek(0)
        if start == b"FEA1":  # Feather's first version, which is not Arrow IPC
            feather = importlib.import_module("pyarrow.feather")
            return feather.read_table(file, places or None, use_threads=False)
        # pyarrow's own threads must not call into Python, or exit may hang.
        options = pyarrow.ipc.IpcReadOptions(included_fields=places, use_threads=False)
        opener = pyarrow.ipc.open_file if start == b"ARRO" else pyarrow.ipc.open_stream
        return opener(file, options=options)
