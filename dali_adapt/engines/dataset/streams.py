"""An IterableDataset as torch's workers run it where it is sharded, or has a state to save."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

from ...order.own_state import frozen_state, has_own_state, restore
from ...order.sharding import Shard
from ...order.shuffle import SAMPLER, EpochSeed
from ...order.streams import Place
from ...runtime.datasets_private import (
    forget_loaded_state,
    has_shuffle_buffer,
    is_hugging_face_stream,
)
from ...runtime.generators import global_states, seeded_globally
from ..settings import Settings


class Sent(NamedTuple):
    """What a worker sends. It sends its place alone as it starts, waits for its turn, or ends."""

    worker: int
    place: Place
    batch: Any = None
    rows: int = 0
    real_rows: int | None = None  # of all ranks' batches together, in a step that is short


class StreamBatches(IterableDataset[Sent]):
    """Every rank reads the whole stream and keeps its share, so all take the same steps."""

    def __init__(
        self, stream: Any, settings: Settings, collate: Callable[[Any], Any], shard: Shard
    ) -> None:
        self.stream, self.collate, self.shard = stream, collate, shard
        self.batch_size, self.drop_last = settings.batch_size, settings.drop_last
        self.has_state = has_own_state(stream)
        self.may_be_spent = False  # a state that was loaded may be that of a pass's end
        self._places: list[Place] = []
        self._first_worker = 0
        self._key = torch.zeros(1, dtype=torch.int64, device="cpu")
        if settings.persistent_workers:  # they see each epoch's there
            self._key.share_memory_()  # type: ignore[no-untyped-call]

    def set_pass(self, seed: EpochSeed, places: list[Place], first_worker: int) -> None:
        self._key.fill_(seed.key(SAMPLER) >> 1)
        self._places, self._first_worker = places, first_worker

    def __iter__(self) -> Iterator[Sent]:
        worker = info.id if (info := get_worker_info()) else 0
        places, self._places = self._places, []
        waits, self._first_worker = worker < self._first_worker, 0
        self.may_be_spent |= bool(places)
        place = places[worker] if worker < len(places) else Place()
        return _Pass(self, EpochSeed(int(self._key), worker), worker, place, waits)


class _Pass(Iterator[Sent]):
    """No generator, since an error in one batch must leave the following ones to come."""

    def __init__(
        self, batches: StreamBatches, seed: EpochSeed, worker: int, place: Place, waits: bool
    ) -> None:
        self._batches, self._seed, self._worker, self._place = batches, seed, worker, place
        self._stream, self._shard = batches.stream, batches.shard
        self._size = batches.batch_size or 1
        self._turn = self._size * self._shard.world_size
        self._places_to_send = 1 + waits
        self._items: Iterator[Any] | None = None
        self._drawn = place.drawn
        # A state tells the place if it differs from this one later.
        self._at_first_sample: bytes | None = None
        self._always_replays = has_shuffle_buffer(self._stream)
        self._state_tells_place = not place.replays
        self._is_loaded = place != Place()
        restore(self._stream, place.start if place.replays and not place.ended else place.state)
        if place.ended:
            forget_loaded_state(self._stream)
        elif place.replays and not is_hugging_face_stream(self._stream):
            self._place = place._replace(start=self._state())

    def __next__(self) -> Sent:
        if self._places_to_send:
            self._places_to_send -= 1
            return Sent(self._worker, self._place)
        if self._place.ended:
            raise StopIteration
        before = self._drawn
        samples = self._first_samples() if self._items is None else self._samples()
        drawn, batches = self._drawn - before, self._batches
        self._note_place(ended=drawn < self._turn)
        if not samples or (batches.drop_last and len(samples) < self._size):
            return Sent(self._worker, self._place)
        batch = batches.collate(samples if batches.batch_size else samples[0])
        real_rows = drawn if drawn < self._turn and self._shard.step else None
        return Sent(self._worker, self._place, batch, len(samples), real_rows)

    def _first_samples(self) -> list[Any]:
        place, generators = self._place, global_states()
        may_be_spent, self._batches.may_be_spent = self._batches.may_be_spent, False
        try:
            for _ in range(1 + (may_be_spent and place.replays)):
                self._drawn = first = 0 if place.replays else place.drawn
                self._items = None
                while self._drawn < place.drawn and self._skipped(place.drawn - self._drawn):
                    pass
                samples = self._samples()
                if self._drawn > first:
                    break
        finally:
            if self._is_loaded:
                forget_loaded_state(self._stream)
        is_random = global_states() != generators and not is_hugging_face_stream(self._stream)
        self._place = place._replace(is_random=is_random)
        return samples

    def _skipped(self, most: int) -> int:
        with self._seeded():
            return sum(1 for _ in self._draw(min(most, self._turn)))

    def _samples(self) -> list[Any]:
        """This rank's, of one step."""
        with self._seeded():
            items = self._draw(self._turn)
            if self._shard.step:
                return next(self._shard.whole_batches(items), ([], []))[0]
            return list(items if self._shard.world_size == 1 else self._shard.of_stream(items))

    def _seeded(self) -> Any:
        """The ranks must draw the same samples, whatever their generators say."""
        alone = self._shard.world_size == 1
        return nullcontext() if alone else seeded_globally(self._seed.key(self._drawn))

    def _draw(self, count: int) -> Iterator[Any]:
        if self._items is None:
            self._items = iter(())  # an error in iter() comes once
            self._items = iter(self._stream)
            self._at_first_sample = self._state()
        for item in itertools.islice(self._items, count):
            self._drawn += 1
            if self._drawn == 1 and self._turn > 1:
                self._at_first_sample = self._state()
            elif self._drawn == 2 and self._turn == 1:  # one sample could not tell
                self._at_first_sample, self._state_tells_place = self._place.state, False
            yield item

    def _note_place(self, ended: bool) -> None:
        state = self._state()
        self._state_tells_place |= state != self._at_first_sample
        replays = self._always_replays or not self._state_tells_place
        self._place = self._place._replace(
            drawn=self._drawn, ended=ended, state=state, replays=replays
        )

    def _state(self) -> bytes | None:
        return frozen_state(self._stream) if self._batches.has_state else None
