"""What would read an ordinary Dataset's data by the batch, as far as its attributes tell."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset, IterableDataset, Subset

from ..pickles import in_slots
from ..runtime.formatting import counted, printable
from ..sources.base import Source
from ..sources.hdf5.held import held_file
from ..sources.wrappers import leaves_of, ordinary_parts

_MOST_PARTS, _MOST_ITEMS, _MOST_DEPTH, _MOST_VALUES = 16, 16, 4, 2000
LOSSES = (
    "That loses reading by the batch in threads, and the block shuffle, without which a "
    "compressed chunk is decoded again for each of its rows."
)


def cures(dataset: Any) -> list[str]:
    """Sentences for ``explain()`` and ``stats()``. None of the Dataset's own code is run."""
    parts = ordinary_parts(dataset)[:_MOST_PARTS]
    found = [wasted_source(dataset), next(filter(None, map(_file_of, parts)), None)]
    return [printable(sentence) for sentence in found if sentence]


def wasted_source(dataset: Any, only_if_sure: bool = False) -> str | None:
    """Where a source is asked for one row at a time because of the Dataset around or beside it."""
    parts = ordinary_parts(dataset)[:_MOST_PARTS]
    for part in parts:
        name = type(part).__name__
        if isinstance(part, Source):
            return (
                f"{name} is a source with a __getitem__ of its own, so it is read one row at a "
                f"time. {LOSSES} Override read() instead, or move that code into T.PerSample."
            )
        held = next((value for value in _held(part) if isinstance(value, Source)), None)
        if held is not None:
            if only_if_sure and _may_read_batches(part):
                return None
            return (
                f"{name} wraps a source ({type(held).__name__}), which the loader cannot see "
                f"through it. {LOSSES} Pass the source itself, and move the code of {name} into "
                "transform (T.PerSample runs a function on each sample) or batch_transform. Join "
                "sources with StackDataset or ConcatDataset."
            )
    if parts and (sources := [leaf for leaf in leaves_of(dataset) if isinstance(leaf, Source)]):
        return (
            f"A source ({type(sources[0]).__name__}) is joined with a "
            f"{type(parts[0]).__name__}, which is not one, so both are read one row at a time. "
            f"{LOSSES} Make each part a source; ArraySource takes arrays and lists."
        )
    return None


def _may_read_batches(part: Any) -> bool:
    own = getattr(type(part), "__getitems__", None)
    return isinstance(part, IterableDataset) or own not in (None, Subset.__getitems__)


def _file_of(part: Any) -> str | None:
    found = list(dict.fromkeys(filter(None, map(held_file, _held(part)))))
    if not found:
        return None
    path, others = found[0].path, len({one.path for one in found}) - 1
    names = [one.dataset for one in found if one.path == path and one.dataset]
    command = f"dali-adapt inspect {shlex.quote(path)}"
    holds = f"{type(part).__name__} holds the HDF5 file {path}"
    if others:
        holds += f" and at least {counted(others, 'other')}"
    if names and not others:
        return f"{holds}. HDF5Source({path!r}, {names!r}) reads it by the batch; see `{command}`."
    return f"{holds}. `{command}` prints the HDF5Source that reads it by the batch."


def _held(dataset: Any) -> Iterator[Any]:
    """The values in its attributes, the nearest first, through containers and other Datasets."""
    level = [dataset]
    for _ in range(_MOST_DEPTH):
        within = itertools.chain.from_iterable(map(_within, level))
        yield from (level := list(itertools.islice(within, _MOST_VALUES)))


def _within(value: Any) -> list[Any]:
    if type(value) in (list, tuple, dict):
        return list(itertools.islice(value.values() if type(value) is dict else value, _MOST_ITEMS))
    is_dataset = isinstance(value, Dataset) or (
        hasattr(type(value), "__getitem__") and type(value).__module__.split(".")[0] != "h5py"
    )
    if isinstance(value, Source) or not is_dataset:
        return []
    attributes = vars(value) if type(value).__dictoffset__ else {}
    return [*attributes.values(), *in_slots(value).values()]
