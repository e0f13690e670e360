"""A loader that tells Accelerate where its epochs end, as a prepared DataLoader does."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import torch
from accelerate.state import GradientState
from accelerate.utils import find_batch_size, gather_object

from ..errors import warn
from ..loader.attributes import SETTABLE
from ..loader.facades import SamplerFacade
from ..loader.loader import DaliLoader
from .skipping import Cursor, EmptySteps, WithoutRows, rebuilt_error

_END = object()


class PreparedLoader:
    """A DaliLoader that works with Accelerate. `prepare` returns it.

    Iterate over it as over any loader. Besides the members listed here, it has those of its
    `DaliLoader`, such as `stats`, `explain`, `close`, `device` and `batch_size`.

    Examples:
        >>> import numpy as np
        >>> from accelerate import Accelerator
        >>> from dali_adapt import ArraySource, DaliLoader
        >>> from dali_adapt.integrations.accelerate import prepare
        >>> loader = prepare(Accelerator(), DaliLoader(ArraySource(np.arange(10)), 4))
        >>> len(loader), loader.total_batch_size
        (3, 4)
    """

    # Accelerate reads these two while the loader is being iterated.
    end_of_dataloader = False
    remainder = -1  # how many of the gathered rows are no repeats, where some are

    # skip_first_batches builds a DataLoader from these and the members below. That one only
    # passes on this loader's batches, so it must do no work of its own.
    num_workers, timeout = 0, 0
    pin_memory = persistent_workers = False
    prefetch_factor = multiprocessing_context = worker_init_fn = None
    generator = torch.Generator()

    def __init__(self, loader: DaliLoader, finish: Callable[[Any], Any] | None = None) -> None:
        self._loader, self._finish = loader, finish
        self._cursor: Cursor | None = None
        self._state: dict[str, Any] | None = None  # where the DaliLoader's is not the loop's
        self._steps_to_discard = 0
        self._epoch_offset: int | None = 0  # None where the next set_epoch means the coming epoch

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in SETTABLE:
            setattr(self._loader, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def dataset(self) -> Any:
        """The loader's dataset.

        An `IterableDataset`, or an ordinary Dataset with `__getitems__`, comes in a thin wrapper
        that passes on its attributes. Accelerate's `skip_first_batches` needs that.
        """
        loader = self._loader
        by_row = not (hasattr(loader.dataset, "__getitems__") or loader._is_stream)
        if by_row or loader._snapshot().reader is not None:
            return loader.dataset
        return WithoutRows(loader.dataset)

    @property
    def sampler(self) -> SamplerFacade:
        """An object that stands for this process's rows, with a length and `set_epoch`."""
        return SamplerFacade(self._loader)

    @property
    def batch_sampler(self) -> EmptySteps:
        """An object with a length, which only Accelerate's `skip_first_batches` may iterate."""
        return EmptySteps(self)

    def collate_fn(self, no_rows: Sized) -> Any:
        """Return the next batch to the DataLoader that `skip_first_batches` has built.

        Args:
            no_rows: The empty list of samples which that DataLoader passes.

        Raises:
            TypeError: If anything else calls this method.
        """
        if self._cursor is None or len(no_rows):
            raise rebuilt_error()
        return self._cursor.next_batch()

    @property
    def total_batch_size(self) -> int:
        """The number of rows per step, summed over all processes."""
        settings = self._loader._settings
        return settings.step_size * settings.current_shard().world_size

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._batches_from(None)

    def __enter__(self) -> PreparedLoader:
        return self

    def __exit__(self, *_: object) -> None:
        self._loader.close()

    def __repr__(self) -> str:
        return f"prepared {self._loader!r}"

    def set_epoch(self, epoch: int) -> None:
        """Choose which epoch the next iteration is, as `DaliLoader.set_epoch` does.

        Args:
            epoch: The number of the epoch, counted from 0.
        """
        coming = self._loader._tracker.coming().epoch
        if self._epoch_offset is None:
            self._epoch_offset = coming - epoch
        epoch += self._epoch_offset
        self._loader.set_epoch(epoch)
        if epoch != coming or not self._steps_to_discard:
            self._state, self._steps_to_discard = None, 0

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that your loop has got, as a small dict."""
        return self._loader.state_dict() if self._state is None else dict(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration continue where `state` was saved.

        An `IterableDataset` that has no `state_dict` method is read again up to that position.

        Args:
            state: A result of `state_dict`.

        Raises:
            DataError: If the state was saved from other data.
            ValueError: If the state is damaged, or was saved in the middle of an epoch that had
                another order.
        """
        settings, steps = self._loader._settings, 0
        if self._loader._is_stream and "own" not in state and len(state.get("deals", ())) == 1:
            ((world_size, delivered),) = state["deals"]
            if world_size == settings.current_shard().world_size:
                steps = delivered // settings.step_size
        self._loader.load_state_dict({**state, "deals": []} if steps else state)
        self._state, self._steps_to_discard = dict(state) if steps else None, steps

    def _save(self, folder: str | os.PathLike[str], name: str, rank: int) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        torch.save(self.state_dict(), Path(folder, f"{name}_{rank}.pt"))

    def _load(self, folder: str | os.PathLike[str], name: str, rank: int) -> bool:
        """A process that the saved job did not have takes the first one's state."""
        paths = [Path(folder, f"{name}_{number}.pt") for number in (rank, 0)]
        if (path := next(filter(Path.exists, paths), None)) is None:
            warn(
                f"The checkpoint {folder} has no {paths[0].name}, so the loader's position is not "
                "restored. Rows of the epoch in which it was saved may be repeated or missed."
            )
            return False
        # A stream's own state may hold any object, as the checkpoint's other files may.
        self.load_state_dict(torch.load(path, weights_only=False))
        return True

    def _batches_from(self, step: int | None) -> Iterator[Any]:
        """``step`` counts from the epoch's start, also where a position has been restored."""
        loader, gradient_state = self._loader, GradientState()
        discarded = self._steps_to_discard if step is None else loader._skip_to(step)
        self._state, self._steps_to_discard = None, 0
        loader._sampler_driver.tell(loader._tracker.coming().epoch)
        batches = iter(loader)
        batch = next(itertools.islice(batches, discarded, None), _END)
        progress, settings = batches.progress, loader._settings
        if loader._is_stream and progress.epoch.shard.world_size > 1:
            _compare_ranks(progress.own.opening)
        looks_ahead = progress.total_steps is None or settings.remainder == "keep"
        gradient_state._add_dataloader(self)
        try:
            while batch is not _END:
                real_rows = self._real_rows(progress.real_rows.get(progress.steps), batch)
                is_last = progress.steps == progress.total_steps
                if looks_ahead:  # only the next batch tells whether this is the last
                    self._state = loader.state_dict()
                    if is_last := (following := next(batches, _END)) is _END:
                        self._state = None  # that of the next epoch
                self.end_of_dataloader, self.remainder = is_last or real_rows > 0, real_rows
                yield batch if self._finish is None else self._finish(batch)
                batch = following if looks_ahead else next(batches, _END)
            self._state = None
        finally:
            gradient_state._remove_dataloader(self)

    def _real_rows(self, items: int | None, batch: Any) -> int:
        """Where the loader does no batching, it has counted batches."""
        if not items or self._loader._settings.collates:
            return items or 0
        return items * (find_batch_size(batch) or 1)


def _compare_ranks(opening: Any) -> None:
    """Accelerate reads a stream on one process only, so its users have had no need to seed it."""
    if len(set(gather_object([tuple(opening)]))) > 1:
        warn(
            "The IterableDataset gives other samples on each process, and each keeps only its "
            "share, so rows may be repeated or missed. Give its shuffle the same seed on all "
            "processes. If it splits the rows over them itself, pass shard=False."
        )
