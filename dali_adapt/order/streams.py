"""Where an IterableDataset is: one place for each worker, as of the batch that was delivered."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import warn
from ..runtime.datasets_private import is_hugging_face_stream
from .own_state import frozen_state, has_own_state, restore_if_changed
from .own_values import frozen, thawed
from .position import Progress

_MOST_STEPS_AHEAD = 8  # that an engine takes before the loop has them


class Place(NamedTuple):
    """Of one worker's copy of the stream."""

    drawn: int = 0  # samples in this pass, those of other ranks included
    ended: bool = False
    state: bytes | None = None
    replays: bool = True  # the state does not tell the place, so resuming skips what was drawn
    start: bytes | None = None  # the state before the pass, where it replays
    is_random: bool = False  # it drew from the global generators, which a replay cannot repeat
    behind: int = 0  # samples drawn since the state was taken
    opening: Sequence[int | None] = ()  # checksums of the pass's first samples

    def saved(self) -> dict[str, Any]:
        start = thawed(self.start) if self.replays else None
        return {
            **self._asdict(),
            "state": thawed(self.state),
            "start": start,
            "opening": list(self.opening),
        }

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> Place:
        return cls(**{**saved, "state": frozen(saved["state"]), "start": frozen(saved["start"])})


class Places(NamedTuple):
    """Of all workers."""

    each: list[Place]
    next_worker: int = 0
    leftovers: int = 0  # delivered, of the samples that the workers had left at their ends


class StreamPass:
    """One iterator's pass. With places in ``first``, the workers start from a loaded state."""

    def __init__(self, progress: Progress, first: Places, most_steps: int | None) -> None:
        self.first_places, self.first_worker, self.first_leftover = first
        self._places, self._next_worker = dict(enumerate(first.each)), first.next_worker
        self._leftovers = {0: first.leftovers}  # by step
        self._real_rows, self._most_steps = progress.real_rows, most_steps
        self._ahead: deque[tuple[int, int, Place, bool]] = deque()
        self._ends: dict[int, Place] = {}
        self._steps = 0
        self.opening: Sequence[int | None] = ()  # of the first samples that came

    def note_opening(self, worker: int, opening: Sequence[int | None]) -> None:
        self.opening = self.opening or opening
        loaded = self.first_places[worker] if worker < len(self.first_places) else Place()
        pairs = list(zip(opening, loaded.opening, strict=False))
        if pairs and not loaded.replays and all(a == b and a is not None for a, b in pairs):
            warn(
                "The IterableDataset gave its first samples again after its state was loaded, so "
                "rows are repeated. Its __iter__ must go on from what load_state_dict was given."
            )

    def note_place(self, worker: int, place: Place, has_batch: bool) -> None:
        self._ahead.append((self._steps + has_batch, worker, place, has_batch))
        self._settle(self._steps - _MOST_STEPS_AHEAD)

    def note_leftovers(self, count: int) -> None:
        self._leftovers[self._steps + 1] = max(self._leftovers.values()) + count

    def note_end(self, worker: int, place: Place) -> None:
        """Of a worker whose last samples were left over."""
        self._ends[worker] = place

    def note_step(self, real_rows: int | None) -> None:
        self._steps += 1
        if real_rows is not None:
            self._real_rows[self._steps] = real_rows
        if self._most_steps is not None and self._steps == self._most_steps + 1:
            warn(
                "Length of IterableDataset was reported to be less than what it has given. With "
                "several workers, each gives every sample unless __iter__ splits them by "
                "torch.utils.data.get_worker_info()."
            )

    def places_after(self, steps: int, ended: bool) -> Places:
        self._settle(steps)
        places = {**self._places, **(self._ends if ended else {})}
        leftovers = max(count for step, count in self._leftovers.items() if step <= steps)
        return Places([places[worker] for worker in sorted(places)], self._next_worker, leftovers)

    def _settle(self, steps: int) -> None:
        while self._ahead and self._ahead[0][0] <= steps:
            _, worker, place, has_batch = self._ahead.popleft()
            if place.behind and place.state is None:
                earlier = self._places[worker]
                place = place._replace(state=earlier.state, start=earlier.start)
            self._places[worker] = place
            self._next_worker = worker + 1 if has_batch else self._next_worker


class StreamDriver:
    """Saves and restores a stream's own state."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._has_state = has_own_state(stream)
        # Their state is a place and nothing else, so it is of no use in another epoch.
        self._outlasts_a_pass = not is_hugging_face_stream(stream)

    def saved(
        self, last: Progress | None, workers: int, reported_steps: int | None
    ) -> dict[str, Any] | None:
        if not self._has_state:
            return None
        places, next_worker, leftovers = (
            last.own.places_after(last.steps_done, last.ended) if last else Places([])
        )
        if any(place.drawn and place.state is None for place in places):
            return None
        was_spent = last is None or last.ended or last.steps_done == reported_steps
        counts_passes = all(place.ended or (place.replays and place.drawn) for place in places)
        in_mid_pass = not (workers or was_spent or counts_passes)
        is_kept = self._outlasts_a_pass and not in_mid_pass
        return {
            "state": thawed(frozen_state(self._stream)) if is_kept else None,
            "was_spent": was_spent,
            "num_workers": workers,
            "places": [place.saved() for place in places],
            "next_worker": next_worker,
            "leftovers": leftovers,
        }

    def load(self, own: Mapping[str, Any], workers: int, is_this_ranks: bool) -> bool:
        """Whether it fits. Each worker has a state of its own, so their number must be the same."""
        if not self.can_continue(own, workers):
            if self._has_state and self._outlasts_a_pass:
                warn(
                    f"The IterableDataset's own state is not loaded, since it was saved with "
                    f"num_workers={own['num_workers']}. Pass that to load it."
                )
            return False
        if is_this_ranks:
            restore_if_changed(self._stream, own["state"])
        return True

    def can_continue(self, own: Mapping[str, Any], workers: int) -> bool:
        return self._has_state and own.get("num_workers") == workers

    def places_within(self, own: Mapping[str, Any], is_this_ranks: bool) -> list[Place]:
        places = list(map(Place.restored, own["places"]))
        if not is_this_ranks:
            return [Place(place.drawn) for place in places]
        if any(place.replays and place.is_random and not place.ended for place in places):
            warn(
                "The IterableDataset's state does not hold its place, so it is read again up to "
                "there. It draws from a global random generator, so the rest of the epoch may "
                "repeat or miss rows. Seed it from its epoch, or put its place in its state_dict."
            )
        return places

    def places_anew(self, own: Mapping[str, Any], workers: int, persistent: bool) -> list[Place]:
        """For a whole epoch after a loaded state. Only persistent workers outlive a pass."""
        anew = [Place()] * max(1, workers)
        if not self._outlasts_a_pass or (workers and not persistent):
            return anew
        places = list(map(Place.restored, own["places"]))
        if not (own["was_spent"] or all(place.ended or place.replays for place in places)):
            warn(
                "The IterableDataset starts from its beginning, without its own state, since that "
                "holds a place within an earlier epoch. Resume that epoch to go on from there."
            )
            return anew
        if not (workers and places):
            return anew
        # A place short of the end would make the pass only its last samples.
        is_short = own["leftovers"] or any(place.behind for place in places)
        return [
            Place(start=p.state if p.ended or p.replays or not is_short else None) for p in places
        ]

    def places_before_peek(self, peek: Progress, workers: int) -> list[Place]:
        """There are none if the program has changed the stream since."""
        places = peek.own.places_after(peek.steps, peek.ended).each
        if not (self._has_state and self._outlasts_a_pass):
            return []
        if not (workers or places[0].state == frozen_state(self._stream)):
            return []
        return [Place(start=place.start) for place in places]
