"""A sampler's or a stream's own state, between a loader's saving, loading and next epoch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterDataPipe

from ..engines.base import Sampled
from ..engines.settings import Settings
from ..errors import warn
from ..order.own_values import as_json, from_json
from ..order.position import Position, Progress
from ..order.samplers import SamplerDriver
from ..order.streams import Place, Places, StreamDriver, StreamPass
from ..runtime.machine import process_group


class OwnStates:
    """Under ``shard`` every rank runs the same sampler or stream, so any rank's state serves."""

    def __init__(self, sampler_driver: SamplerDriver, stream: Any) -> None:
        self._sampler, self._is_stream = sampler_driver, stream is not None
        self._stream = StreamDriver(None if isinstance(stream, IterDataPipe) else stream)
        self._last: Progress | None = None
        self._began_spent = True  # the last pass began where no other had been broken off
        self.reported_steps: int | None = None  # a stream's, once len() has been asked for

    def saved(
        self, described: Progress | None, position: Position, settings: Settings
    ) -> dict[str, Any] | None:
        last = described if described and described.own else self._last
        if position.splits and last is not described:  # a copy of a loader has no pass
            return None
        if self._is_stream:
            own = self._stream.saved(last, settings.num_workers, self.reported_steps)
        else:
            own = self._sampler.saved(last, is_within=bool(position.splits))
        return own and as_json({**own, "of": self._kind, "rank": _rank(settings)})

    def load(self, own: dict[str, Any] | None, settings: Settings) -> dict[str, Any] | None:
        """Returns it, if it is of use to the next epoch."""
        self._last = None
        if own is None or own["of"] != self._kind:
            return None
        if not self._is_stream:
            self._sampler.load(from_json(own))
        elif not self._stream.load(
            from_json(own), settings.num_workers, _is_this_ranks(own, settings)
        ):
            return None
        if not _is_this_ranks(own, settings):
            outcome = "It is read again up to the step" if self._is_stream else "It takes the state"
            warn(
                f"The {self._kind}'s own state was saved on another rank. {outcome} of that rank. "
                "Save and load a state on each rank, or let shard=True split the epoch."
            )
        return own

    def can_continue(self, own: Mapping[str, Any] | None, settings: Settings) -> bool:
        """Whether a stream can go on within its epoch."""
        if own is None or not self._stream.can_continue(own, settings.num_workers):
            return False
        return bool(own["rank"][1] == _rank(settings)[1])

    def begin(
        self,
        progress: Progress,
        position: Position,
        own: Mapping[str, Any] | None,
        settings: Settings,
    ) -> Sampled:
        """``own`` is the state that has been loaded for this epoch."""
        own = from_json(own)
        is_mine = own is not None and _is_this_ranks(own, settings)
        last, self._last = self._last, progress
        if settings.user_sampler is not None:
            return self._sampler.steps(progress, position, own, verify=is_mine)
        if not self._is_stream:
            return None
        workers = settings.num_workers
        if own is not None and position.splits:
            places = self._stream.places_within(own, is_mine)
            first = Places(places, own["next_worker"], own["leftovers"])
        elif own is not None and is_mine:
            first = Places(self._stream.places_anew(own, workers, settings.persistent_workers))
        else:
            first = Places(self._places_after(last, progress, settings) if last else [])
        self._began_spent = last is None or last.ended or (last.is_peek and self._began_spent)
        most = self.reported_steps
        if most is not None and settings.step_size > 1:
            most += max(0, workers - 1)  # each worker may end with a short batch
        progress.own = sampled = StreamPass(progress, first, most)
        return sampled

    def _places_after(self, last: Progress, progress: Progress, settings: Settings) -> list[Place]:
        """There are none where the stream is simply iterated again."""
        workers = settings.num_workers
        if workers and not settings.persistent_workers:
            return []
        if last.was_a_peek_at(progress.epoch) and self._began_spent:
            return self._stream.places_before_peek(last, workers)
        # The state of an end is loaded still, since nothing was drawn.
        return [Place()] if not workers and any(p.ended for p in last.own.first_places) else []

    @property
    def _kind(self) -> str:
        return "IterableDataset" if self._is_stream else "sampler"


def _rank(settings: Settings) -> list[int]:
    return [0, 1] if settings.shard else list(process_group())


def _is_this_ranks(own: Mapping[str, Any], settings: Settings) -> bool:
    return list(own["rank"]) == _rank(settings)
