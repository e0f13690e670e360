"""Taking an ordinary Dataset's samples once, for a cache."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from ...cache import fingerprint
from ...cache.columns import CachedPickles, Filled, pickled
from ...cache.filling import fill
from ...cache.media import Medium
from ...errors import DataError
from ...rows.dtypes import as_array, objects
from ...rows.fields import Fields, fields_of
from ...rows.nested import Path, UnevenList, is_text, leaves_of, map_leaves, parts_of
from ...rows.ranges import checked_rows
from ...rows.slab import Rows, as_rows
from ...runtime.torch_private import from_a_worker, shut_down_workers
from ..settings import Settings
from .worker_errors import explained
from .workers import worker_options

_SAMPLES_AT_ONCE = 16


def batches_in_order(
    dataset: Any, settings: Settings, size: int, collate: Any, rows: list[int] | None = None
) -> Iterator[Any]:
    options = {**worker_options(settings), "generator": torch.Generator(), "sampler": rows}
    options.pop("in_order", None)
    options["generator"].manual_seed(torch.initial_seed())
    count, batches = 0, None
    try:
        for batch in (batches := iter(DataLoader(dataset, size, collate_fn=collate, **options))):
            count += size
            yield batch
    except Exception as error:
        record = from_a_worker(error)
        raise (explained(error, record, dataset) if record else error) from error.__cause__
    finally:
        shut_down_workers(batches)  # left to the collector, each would be waited for in vain
    if count < len(rows or dataset):
        raise RuntimeError(f"The Dataset raised StopIteration near sample {count}")


def _identified(dataset: Any, settings: Settings) -> fingerprint.Fingerprint:
    rows = fingerprint.sampled_rows(len(dataset)).tolist()
    pieces = batches_in_order(dataset, settings, 1, _pickle_samples, rows)
    return fingerprint.of_dataset(dataset, (pickle.loads(piece.values) for piece in pieces))


class KeptSamples(Dataset[Any]):
    """Samples of any kind, each unpickled anew when it is asked for."""

    def __init__(self, dataset: Any, settings: Settings, medium: Medium) -> None:
        self._length = len(dataset)
        self._column = CachedPickles(medium, "the Dataset")
        # A timeout is meant for a batch.
        self._size = settings.step_size if settings.timeout else _SAMPLES_AT_ONCE
        pieces = batches_in_order(dataset, settings, self._size, _pickle_samples)
        checked = itertools.starmap(self._checked, enumerate(pieces))
        self._filled = medium.kept(
            lambda: Filled([self._column], None, fill(checked, self._length)),
            partial(_identified, dataset, settings),
        )

    def _checked(self, number: int, piece: Any) -> list[tuple[CachedPickles, Any]]:
        if piece.length != min(self._size, self._length - number * self._size):
            raise DataError(
                "The Dataset cannot be cached: its __getitems__ does not return a list with a "
                "sample for each index. Leave cache out, or use a source."
            )
        return [(self._column, piece)]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Any) -> list[Any]:
        rows = checked_rows(indices, self._length, "With a cache, the sampler")
        return self._filled.samples(rows)


def _pickle_samples(samples: list[Any]) -> Any:
    return pickled(objects(samples if isinstance(samples, list) else []))


@dataclass(frozen=True)
class _NestedFields(Fields):
    """A field for each single value of a batch that is like ``template``."""

    template: Any = field(default=None, compare=False)
    paths: tuple[Path, ...] = ()

    def arrange(self, values: list[Any]) -> Any:
        by_path = dict(zip(self.paths, values, strict=True))
        return map_leaves(lambda _, path: by_path[path], self.template)

    def indices_of(self, field: Any, purpose: str) -> list[int]:
        parts = parts_of(self.template) or {}
        paths = [
            (list(parts)[index],)
            for index in fields_of(self.template, parts).indices_of(field, purpose)
        ]
        if not set(paths) <= set(self.paths):
            raise ValueError(f"With a cache, {purpose} cannot take {field!r}, which is nested.")
        return list(map(self.paths.index, paths))


class CollatedPieces:
    """A Dataset's collated batches as fields. They can be had only once, in order."""

    def __init__(self, dataset: Any, settings: Settings, collate: Callable[[Any], Any] | None):
        size, self.identify = settings.step_size, partial(_identified, dataset, settings)
        self._batches = batches_in_order(dataset, settings, size, collate or default_collate)
        first = self._first = next(self._batches)
        self._paths = list(leaves_of(first))
        parts = parts_of(first)
        fields = fields_of(first, parts)
        if parts is not None and (
            type(first) not in (list, dict) or max(map(len, self._paths)) > 1
        ):
            names = tuple("/".join(map(str, path)) for path in self._paths)
            template = map_leaves(lambda *_: 0, first)
            fields = _NestedFields("list", names, (), template, tuple(self._paths))
        self.fields = fields

    def pieces(self) -> Iterator[tuple[np.ndarray, list[Rows]]]:
        batch, self._first, done = self._first, None, 0
        while batch is not None:
            leaves = leaves_of(batch)
            if set(leaves) != set(self._paths):
                raise DataError(
                    f"The Dataset cannot be cached: the samples from {done} on have other fields "
                    f"than the first, {sorted(map(str, set(leaves) ^ set(self._paths)))}."
                )
            values = [_stored(leaves[path], path) for path in self._paths]
            yield np.arange(done, done + len(values[0])), list(map(as_rows, values))
            done += len(values[0])
            batch = next(self._batches, None)


def _stored(leaf: Any, path: Path) -> np.ndarray:
    if isinstance(leaf, torch.Tensor):
        return as_array(leaf, f"field {path!r}")
    if isinstance(leaf, UnevenList) or is_text(leaf):
        return objects(leaf)
    raise DataError(f"The Dataset cannot be cached: field {path!r} is a {type(leaf).__name__}.")
