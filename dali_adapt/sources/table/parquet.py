"""Reading the wanted columns of a Parquet file or folder, without holding them twice."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

from .arrow import ArrowTable
from .base import Table

_BUFFER_BYTES = 1 << 18  # for each column
_VALUES_AT_ONCE = 1 << 17
_LISTS_AT_ONCE = 1 << 10  # decoding them takes several times their size


def parquet_table(path: str, asked: Sequence[tuple[str, str]]) -> Table:
    """``asked`` has a column and the argument that names it, for each time that it will be read."""
    dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")
    stored = set(pyarrow.dataset.dataset(path, format="parquet").schema.names)
    # These are in the names of folders, where zip=007 would be taken for a number.
    written = [name for name in dataset.schema.names if name not in stored]
    if written:
        as_text = pyarrow.dataset.partitioning(
            pa.schema(dict.fromkeys(written, pa.string())), flavor="hive"
        )
        dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning=as_text)
    columns = dataset.schema.names

    def handed_over(place: int) -> Any:
        """A column is let go at its last use."""
        uses[name := columns[place]] -= 1
        return read[name] if uses[name] else read.pop(name)

    table = ArrowTable(repr(path), columns, handed_over, written)
    uses = Counter(columns[table.place(*one)] for one in asked)
    wanted = pa.schema(map(dataset.schema.field, uses))
    batches = [b for part in dataset.get_fragments() for b in _batches(part, dataset, wanted)]
    read = dict(zip(uses, pa.Table.from_batches(batches, wanted).columns, strict=True))
    return table


def _batches(part: Any, dataset: Any, wanted: Any) -> Iterator[Any]:
    """A dataset decodes a whole row group at once, which can take four times its size. So it gets
    only the files that need a cast, or a column from a folder's name."""
    names, in_folders = wanted.names, pyarrow.dataset.get_partition_keys(part.partition_expression)
    has_lists = any(pa.types.is_nested(getattr(t, "storage_type", t)) for t in wanted.types)
    with pyarrow.parquet.ParquetFile(
        part.path, buffer_size=_BUFFER_BYTES, pre_buffer=False
    ) as file:
        own = {field.name: field for field in file.schema_arrow if field.name not in in_folders}
        if not all(field.name in own and own[field.name].equals(field) for field in wanted):
            yield from part.to_batches(dataset.schema, names)
            return
        rows = _LISTS_AT_ONCE if has_lists else _VALUES_AT_ONCE
        for group in range(file.num_row_groups):  # a batch of lists may not span two dictionaries
            for batch in file.iter_batches(rows, [group], names, use_threads=False):
                yield batch.select(names)
