"""What makes Accelerate's ``skip_first_batches`` keep to a prepared loader.

It builds a plain DataLoader from the loader's dataset, batch sampler and ``collate_fn``, and drops
the batch sampler's first steps. Here each step asks the dataset for no rows, and the ``collate_fn``
returns the loader's next batch, having counted the steps that were dropped.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from accelerate.data_loader import SkipBatchSampler

from ..order.own_state import size_of


class Cursor:
    """One pass of that DataLoader."""

    def __init__(self, batches_from: Callable[[int], Iterator[Any]]) -> None:
        self._batches_from = batches_from
        self._batches: Iterator[Any] | None = None
        self.step = self._expected = 0

    def next_batch(self) -> Any:
        """Its StopIteration ends the DataLoader's pass too."""
        if self._batches is None:
            self._batches = self._batches_from(self.step)
        elif self.step != self._expected:
            raise rebuilt_error()
        self._expected = self.step + 1
        return next(self._batches)


class EmptySteps:
    """A prepared loader's batch sampler."""

    def __init__(self, prepared: Any) -> None:
        self._prepared = prepared
        self.batch_size, self.drop_last = prepared.batch_size, prepared.drop_last
        self.sampler, self.set_epoch = prepared.sampler, prepared.set_epoch

    def __len__(self) -> int:
        return len(self._prepared)

    def __iter__(self) -> Iterator[list[int]]:
        if not isinstance(sys._getframe(1).f_locals.get("self"), SkipBatchSampler):
            raise rebuilt_error()
        return self._steps()

    def _steps(self) -> Iterator[list[int]]:
        """One more than there are batches, in which the loader finds its end."""
        count = None if self._prepared._loader._is_stream else size_of(self)
        cursor = Cursor(self._prepared._batches_from)
        for step in itertools.count() if count is None else range(count + 1):
            cursor.step = step
            self._prepared._cursor = cursor
            try:
                yield []
            finally:
                self._prepared._cursor = None


class WithoutRows:
    """Stands for a dataset that cannot be asked for no rows, such as a stream."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Iterator[Any]:
        yield from self._dataset

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __getitems__(self, indices: Any) -> Any:
        return self._dataset.__getitems__(indices) if len(indices) else []


def rebuilt_error() -> TypeError:
    return TypeError(
        "A prepared loader's batch_sampler and collate_fn serve skip_first_batches only. Iterate "
        "the prepared loader, or the result of skip_first_batches, without preparing it again."
    )
