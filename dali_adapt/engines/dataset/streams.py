"""An IterableDataset as torch's workers run it where it is sharded, or has a state to save."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

from ...order.own_state import frozen_state, has_own_state, once_through, restore
from ...order.own_values import checksum, frozen, thawed
from ...order.sharding import Shard
from ...order.shuffle import SAMPLER, WORKERS, EpochSeed
from ...order.streams import Place, StreamPass
from ...runtime.datasets_private import (
    forget_loaded_state,
    has_shuffle_buffer,
    is_hugging_face_stream,
)
from ...runtime.generators import global_states, seeded_globally
from ..settings import Settings

_SAMPLES_CHECKED = 4
_STATE_BYTES_A_BATCH = 16 << 10  # a larger state is taken less often, since each is pickled


class Sent(NamedTuple):
    """What a worker sends. It sends its place alone as it starts, waits for its turn, or ends."""

    worker: int
    place: Place
    batch: Any = None
    rows: int = 0
    real_rows: int | None = None  # of all ranks' batches together, in a step that is short
    opening: tuple[int | None, ...] = ()  # with its first batch, checksums of the first samples
    leftover: bytes | None = None  # its last samples, where they are too few for a step


class StreamBatches(IterableDataset[Sent]):
    """Every rank reads the whole stream and keeps its share, so all take the same steps."""

    def __init__(
        self, stream: Any, settings: Settings, collate: Callable[[Any], Any], shard: Shard
    ) -> None:
        self.stream, self.shard, self._collate = stream, shard, collate
        self._batch_size, self._drop_last = settings.batch_size, settings.drop_last
        self.turn = settings.step_size * shard.world_size  # the samples of one step
        # So that only the last step is short, as the loader's length and Accelerate expect.
        self.joins_leftovers = settings.num_workers > 1 and shard != Shard()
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

    def step(
        self, samples: list[Any], worker: int, place: Place, repeats: Iterable[Any] = ()
    ) -> Sent:
        """This rank's batch of all ranks' samples, which ``repeats`` even out for Accelerate."""
        shard, is_short = self.shard, len(samples) < self.turn
        if shard.step:
            size = shard.count(len(samples))
            filled = itertools.chain(samples, repeats, itertools.cycle(samples))
            own = list(itertools.islice(filled, shard.rank * size, (shard.rank + 1) * size))
        else:
            own = samples if shard.world_size == 1 else list(shard.of_stream(samples))
        if not own or (self._drop_last and len(own) * shard.world_size < self.turn):
            return Sent(worker, place)
        batch = self._collate(own if self._batch_size else own[0])
        real_rows = min(len(samples), len(own) * shard.world_size) if is_short else None
        return Sent(worker, place, batch, len(own), real_rows)


class _Pass(Iterator[Sent]):
    """No generator, since an error in one batch must leave the following ones to come."""

    def __init__(
        self, batches: StreamBatches, seed: EpochSeed, worker: int, place: Place, waits: bool
    ) -> None:
        self._batches, self._seed, self._worker, self._place = batches, seed, worker, place
        self._stream, self._turn = batches.stream, batches.turn
        self._places_to_send = 2 if waits else 1
        self._items: Iterator[Any] | None = None
        self._drawn = place.drawn
        self._repeats: list[Any] = []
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
        is_first = self._items is None
        samples = self._first_samples() if is_first else self._draw(self._turn)
        opening = tuple(map(checksum, samples[:_SAMPLES_CHECKED])) if is_first else ()
        if is_first and self._batches.shard.step:  # those that Accelerate would repeat
            self._repeats = samples[: self._batches.shard.world_size]
        place = self._note_place(len(samples) < self._turn, opening)
        if place.ended and samples and self._batches.joins_leftovers:
            with suppress(Exception):  # samples that cannot be pickled make a batch here
                return Sent(self._worker, place, opening=opening, leftover=frozen(samples))
        # Workers are seeded alike on all ranks, but a collate_fn's draws should differ.
        rank = self._batches.shard.rank
        with self._seeded(WORKERS, rank) if get_worker_info() else nullcontext():
            sent = self._batches.step(samples, self._worker, place, self._repeats)
        return sent._replace(opening=opening)

    def _first_samples(self) -> list[Any]:
        place, generators = self._place, global_states()
        may_be_spent, self._batches.may_be_spent = self._batches.may_be_spent, False
        try:
            # A stream whose loaded state is that of its end gives an empty pass first.
            for _ in range(2 if may_be_spent and place.replays else 1):
                self._drawn = first = 0 if place.replays else place.drawn - place.behind
                self._items = None
                while self._drawn < place.drawn:
                    if not self._draw(min(self._turn, place.drawn - self._drawn)):
                        break
                samples = self._draw(self._turn)
                if self._drawn > first:
                    break
        finally:
            if self._is_loaded:
                forget_loaded_state(self._stream)
        is_random = global_states() != generators and not is_hugging_face_stream(self._stream)
        self._place = place._replace(is_random=is_random)
        return samples

    def _draw(self, count: int) -> list[Any]:
        """The ranks must draw the same samples, whatever their generators say."""
        with self._seeded(SAMPLER):
            if self._items is None:
                self._items = iter(())  # an error in iter() comes once
                self._items = once_through(self._stream)
                self._at_first_sample = self._state()
            samples = []
            for sample in itertools.islice(self._items, count):
                samples.append(sample)
                self._drawn += 1
                if self._drawn == 1 and self._turn > 1:
                    self._at_first_sample = self._state()
            if self._drawn == 2 and self._turn == 1:  # one sample could not tell
                self._at_first_sample, self._state_tells_place = self._place.state, False
            return samples

    def _seeded(self, *stream: int) -> AbstractContextManager[None]:
        alone = self._batches.shard.world_size == 1
        return nullcontext() if alone else seeded_globally(self._seed.key(*stream, self._drawn))

    def _note_place(self, ended: bool, opening: tuple[int | None, ...]) -> Place:
        """Returns it as it is sent, without the states that were sent before."""
        place = self._place
        behind = place.behind + self._drawn - place.drawn
        place = place._replace(drawn=self._drawn, ended=ended, opening=place.opening or opening)
        is_due = behind * _STATE_BYTES_A_BATCH >= len(place.state or b"") * self._turn
        if not (is_due or ended or self._drawn <= 2):
            self._place = place._replace(behind=behind)
            return self._place._replace(state=None, start=None)
        state = self._state()
        self._state_tells_place |= state != self._at_first_sample
        replays = self._always_replays or not self._state_tells_place
        self._place = place._replace(state=state, replays=replays, behind=0)
        return self._place

    def _state(self) -> bytes | None:
        return frozen_state(self._stream) if self._batches.has_state else None


class Receiver:
    """Takes what the workers send, on the loop's thread, and notes their places."""

    def __init__(self, batches: StreamBatches, sent: Iterable[Sent], one_pass: StreamPass) -> None:
        self._batches, self._pass = batches, one_pass
        self._sent: Iterator[Sent] = once_through(sent)
        self._ends: dict[int, Sent] = {}
        self.leftovers: list[Any] | None = None

    def next_batch(self) -> Sent:
        """Raises StopIteration at the end."""
        for sent in self._sent:
            self._pass.note_opening(sent.worker, sent.opening)
            if sent.leftover is not None:
                self._ends[sent.worker] = sent
                continue
            self._pass.note_place(sent.worker, sent.place, has_batch=sent.rows > 0)
            if sent.rows:
                return sent
        return self._next_of_leftovers()

    def _next_of_leftovers(self) -> Sent:
        """Until the pass ends, their workers' places stay before them."""
        turn = self._batches.turn
        if self.leftovers is None:
            ends = sorted(self._ends.items())
            self.leftovers = [sample for _, end in ends for sample in thawed(end.leftover)]
            del self.leftovers[: self._pass.first_leftover]
        samples, self.leftovers = self.leftovers[:turn], self.leftovers[turn:]
        self._pass.note_leftovers(len(samples))
        if (sent := self._batches.step(samples, 0, Place())).rows:
            return sent
        for worker, end in self._ends.items():
            self._pass.note_end(worker, end.place)
        raise StopIteration
