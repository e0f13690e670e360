"""A loader's position: counting an epoch's steps, and saving and loading where it is."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..engines.settings import Settings
from ..engines.slabs import listed_rows
from ..errors import warn
from ..order.position import Epoch, Position, Progress, Tracker
from ..order.samplers import SamplerDriver
from ..order.sharding import Shard, ShardProgress
from ..order.state import State
from ..pickles import Pickled
from . import lightning
from .own_states import OwnStates
from .snapshot import DatasetSnapshot, has_stack


class Resumable(Pickled):
    """The part of DaliLoader that keeps its position and does no reading."""

    _dataset: Any
    _is_stream: bool
    _settings: Settings
    _seed: int | None  # None until a sharded loader first needs it
    _tracker: Tracker
    _sampler_driver: SamplerDriver
    _own: OwnStates
    _seen: DatasetSnapshot | None
    _begun: tuple[DatasetSnapshot, int | None] | None  # with the sampler's epoch
    _restored: State | None
    _has_begun_since_loading = False
    _cycles = 0  # epochs that Lightning has run within epochs of its own
    _as_released = False  # see DatasetSnapshot

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_as_released": self._as_released}

    def __setstate__(self, state: Any) -> None:
        self._as_released = True  # for a pickle that does not say
        super().__setstate__(state)

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's position, to be saved in a checkpoint.

        The position is that of the iterator which gave a batch last, so evaluate through a loader
        of its own.

        Returns:
            A small JSON-compatible dict that includes the seed. It is the same on all ranks after
            the same number of steps. If the sampler or `IterableDataset` has a `state_dict` method,
            the dict holds that state too. It may then differ between ranks, unless `shard` splits
            the epoch.

        Examples:
            >>> import json
            >>> import numpy as np
            >>> from dali_adapt import ArraySource, DaliLoader
            >>> loader = DaliLoader(ArraySource(np.arange(6)), 2, shuffle=True)
            >>> state = loader.state_dict()
            >>> json.loads(json.dumps(state)) == state
            True
        """
        position = self._tracker.now()
        if position.splits and self._tracker.latest and self._begun is not None:
            snapshot, sampler_epoch = self._begun  # as they were, whatever has happened since
            identity = snapshot.identity() if position.finished else snapshot.epoch_identity()
        else:
            snapshot, sampler_epoch = self._snapshot(), self._sampler_driver.epoch
            identity = snapshot.identity()
        order = self._order_name(snapshot) if position.splits else ""
        own = self._own.saved(self._tracker.described(), position, self._settings)
        if self._restored is not None and not self._tracker.described():
            order = self._restored.order if position.splits else order
            own = self._loaded_own_state(position) or own
        seed = lightning.global_seed() if self._seed is None else self._seed
        return State(seed, position, *identity, order, sampler_epoch, own, self._cycles).as_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration continue where `state` was saved.

        The loader then gives exactly the batches that would have come, without reading the earlier
        ones. With another batch size or number of ranks, the rest of the epoch is the rows that
        were not yet delivered. A sampler's indices are replayed and skipped, which needs the same
        batch size and number of ranks.

        With `in_order=False`, or for an `IterableDataset` that has no `state_dict` method, the
        saved epoch starts again from its first batch, with a `LoaderWarning`.

        Args:
            state: A result of `state_dict`. An empty dict changes nothing.

        Raises:
            TypeError: If `state` is not a dict.
            DataError: If the state was saved from other data.
            ValueError: If the state is damaged, or was saved in the middle of an epoch that had
                another order, such as with another value of `shuffle`.

        Examples:
            >>> import numpy as np
            >>> from dali_adapt import ArraySource, DaliLoader
            >>> source = ArraySource(np.arange(6))
            >>> loader = DaliLoader(source, 2)
            >>> next(iter(loader)).tolist()
            [0, 1]
            >>> resumed = DaliLoader(source, 2)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> [batch.tolist() for batch in resumed]
            [[2, 3], [4, 5]]
        """
        if isinstance(state, Mapping) and not state:
            return
        saved = State.parse(state)
        snapshot = self._snapshot_for(saved)
        position = saved.position
        if position.finished:
            if self._order_name(snapshot) != saved.order or not snapshot.keeps_position:
                position = Position(position.epoch + 1)
        elif position.splits:
            group_may_come = self._settings.shard is True and self._shard().world_size == 1
            if snapshot.has_own_order or not group_may_come:
                saved.require_order(self._order_name(snapshot))
            if not (snapshot.keeps_position or self._own.can_continue(saved.own, self._settings)):
                warn(
                    f"Epoch {position.epoch} starts again from its beginning. A state keeps only "
                    "the epoch with in_order=False, and for an IterableDataset unless that has a "
                    "state_dict, and the same num_workers and ranks as when it was saved."
                )
                saved = saved._replace(own=None)
                position = Position(position.epoch)
        saved = saved._replace(own=self._own.load(saved.own, self._settings))
        self._seed, self._tracker, self._restored = saved.seed, Tracker(position), saved
        self._cycles, self._has_begun_since_loading = saved.cycles, False
        if saved.sampler_epoch is not None:
            self._sampler_driver.tell(saved.sampler_epoch)

    def _skip_to(self, step: int) -> int:
        """Start the coming epoch at that step. Returns how many batches are left to discard."""
        position, settings = self._tracker.coming(), self._settings
        wanted = ShardProgress(settings.current_shard().world_size, step * settings.step_size)
        if (
            not self._tracker.latest
            and (now := self._tracker.now()).finished
            and now.splits[-1] == wanted
        ):
            self._tracker.set_epoch(now.epoch)  # a restored epoch, of which nothing is left
            return 0
        resized = any(split.world_size != wanted.world_size for split in position.splits)
        if position.splits == (wanted,) or resized:  # a restored position knows better
            return 0
        if position.splits or (step and not self._is_stream):
            splits = (wanted,) if step and not self._is_stream else ()
            self._tracker, self._restored = Tracker(Position(position.epoch, splits)), None
        return step if self._is_stream else 0

    def _loaded_own_state(self, position: Position) -> dict[str, Any] | None:
        """It holds for the rest of the epoch that it was saved in, or else for the first one."""
        holds = position.splits or not self._has_begun_since_loading
        return self._restored.own if self._restored and holds else None

    def _coming_position(self, snapshot: DatasetSnapshot) -> Position:
        """A restored one is checked again, since data, group and sampler may have changed."""
        position, saved = self._tracker.coming(), self._restored
        if saved is not None and position.splits:
            if saved.sampler_epoch not in (None, self._sampler_driver.epoch):
                self._tracker.set_epoch(position.epoch + 1)
                return self._tracker.coming()
            saved.require_data(*snapshot.identity())
            saved.require_order(self._order_name(snapshot))
        return position

    def _progress_from(self, position: Position, snapshot: DatasetSnapshot) -> Progress:
        settings, epoch = self._settings, self._epoch_at(position, snapshot)
        progress = Progress(epoch, settings.step_size, self._steps_left(epoch), self._may_peek())
        progress.held = lightning.batches_held()
        if settings.gathered and snapshot.has_own_order and not settings.drop_last:
            last_rows = epoch.shard.rows_in_last_step(epoch.length, epoch.splits)
            progress.real_rows[progress.total_steps or 0] = last_rows
        return progress

    def _order_name(self, snapshot: DatasetSnapshot) -> str:
        return snapshot.order_name(self._sampler_driver.ranks(self._shard()))

    def _items_per_epoch(self) -> int:
        sampler: Any = self._settings.user_sampler
        return self._shard().count(len(self._dataset if sampler is None else sampler))

    def _may_peek(self) -> bool:
        try:
            return bool(self._settings.shard) and self._settings.steps(self._items_per_epoch()) > 1
        except (TypeError, NotImplementedError):  # a sampler with no length
            return True

    def _epoch_at(self, position: Position, snapshot: DatasetSnapshot) -> Epoch:
        if self._seed is None:
            self._seed = lightning.agreed_global_seed()
        length = snapshot.length if snapshot.has_own_order else 0
        return Epoch.at(position, self._seed, self._shard(), length)

    def _steps_left(self, epoch: Epoch) -> int | None:
        """For the first rank, which never has fewer than another."""
        settings, first = self._settings, epoch.shard._replace(rank=0)
        sampler: Any = settings.user_sampler
        if sampler is None:
            spans = first.spans(epoch.length, epoch.splits)
            return None if self._is_stream else settings.steps(sum(map(len, spans)))
        try:
            return settings.steps(max(0, first.count(len(sampler)) - epoch.splits[-1].delivered))
        except (TypeError, NotImplementedError):
            return None

    def _row_count(self) -> int:
        by_batches = self._settings.batch_sampler is not None
        return len(self._dataset) if by_batches else self._items_per_epoch()

    def _coming_rows(self) -> Iterator[int]:
        if self._settings.user_sampler is not None:
            own = self._settings.sampler
            yield from range(len(self._dataset)) if own is None else own
            return
        snapshot = self._snapshot()
        epoch = self._epoch_at(self._tracker.coming(), snapshot)
        for rows in listed_rows(epoch.ordered(snapshot.order), epoch.spans(1, False), 1):
            yield from rows

    def _shard(self) -> Shard:
        return self._settings.current_shard()

    def _snapshot(self) -> DatasetSnapshot:
        if self._seen is None or not self._seen.is_current():
            self._seen = DatasetSnapshot(self._dataset, self._settings, self._as_released)
        return self._seen

    def _snapshot_for(self, saved: State) -> DatasetSnapshot:
        """Of the data that the state was saved from, numbered as it was then."""
        snapshot = self._snapshot()
        with contextlib.ExitStack() as unless_it_fits:
            if snapshot.reader is not None and (saved.rows, saved.data) != snapshot.identity():
                for undo in snapshot.reader.number_as_released():
                    unless_it_fits.callback(undo)
                snapshot = self._snapshot()
            if has_stack(self._dataset) and (saved.rows, saved.data) != snapshot.identity():
                unless_it_fits.callback(self._take_as_released, self._as_released)
                self._take_as_released(not self._as_released)
                snapshot = self._snapshot()
            saved.require_data(*snapshot.identity())
            unless_it_fits.pop_all()
        return snapshot

    def _take_as_released(self, as_released: bool) -> None:
        self._as_released, self._seen = as_released, None
