"""The ``state_dict`` of a user's sampler, which a loader's state holds.

No protocol says what such a state means. One sampler's counts epochs, and another's holds its place
in the epoch. So a pass notes both kinds, and resuming takes the one that gives the same indices.
"""

from __future__ import annotations

import inspect
import itertools
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ..errors import warn
from ..runtime.generators import draws_undone
from .own_values import frozen, thawed

_ITEMS_CHECKED = 16

OTHER_ORDER = (
    "The sampler does not start this epoch as it did when the state was saved, so the rest of the "
    "epoch may repeat or miss rows. Seed it from the epoch, with a set_epoch method."
)


def has_own_state(owner: Any) -> bool:
    """A Module's state is its weights, and some streams' state_dict takes arguments."""
    if isinstance(owner, torch.nn.Module) or not hasattr(owner, "load_state_dict"):
        return False
    try:
        inspect.signature(owner.state_dict).bind()
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def frozen_state(owner: Any) -> bytes | None:
    """A copy that can be compared and sent. Failing to take one must not stop the training."""
    try:
        return frozen(owner.state_dict())
    except Exception:
        return None


def restore(owner: Any, state: bytes | None) -> None:
    if state is not None:
        owner.load_state_dict(thawed(state))


def restore_if_changed(owner: Any, state: Any) -> None:
    """Between epochs. Loading would make a place that is left over from a pass the next start."""
    if frozen(state) != frozen_state(owner):
        restore(owner, frozen(state))


def once_through(items: Iterable[Any]) -> Iterator[Any]:
    """Some are their own iterator, and would start again at each ``islice`` or after their end."""
    return itertools.chain(map(next, itertools.repeat(iter(items))))


def size_of(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except (TypeError, NotImplementedError):
        return None


class SamplerPass:
    """One pass over a sampler. ``owner`` is the sampler, or the one that it wraps."""

    def __init__(self, owner: Any, start: Callable[[], Iterator[Any]], size: int | None) -> None:
        self._owner, self._start, self._size = owner, start, size
        self._before: bytes | None = None
        self._after_first: bytes | None = None
        self._first: Any = None
        self._checks: list[int] = []
        self._left: bytes | None = None
        self.is_spent = False

    def note_pause(self) -> None:
        self._left = frozen_state(self._owner)

    def is_as_it_was_left(self) -> bool:
        return self._left is not None and self._left == frozen_state(self._owner)

    def saved(self) -> dict[str, Any]:
        return {
            "before": thawed(self._before),
            "after_first": thawed(self._after_first),
            "first": self._first,
            "checks": list(self._checks),
        }

    def items(self) -> Iterator[Any]:
        self._before = frozen_state(self._owner)
        yield from self._noted(self._start())

    def items_after_loading(self, was_spent: bool) -> Iterator[Any]:
        """A whole epoch, though the loaded state may hold a place in the one before."""
        if not was_spent and self._size is not None:
            state = frozen_state(self._owner)
            with draws_undone():
                left = sum(1 for _ in itertools.islice(self._start(), self._size))
            if left == self._size:
                restore(self._owner, state)
        for _ in range(2):
            yield from self.items()
            if self._checks:
                return

    def items_again(self, saved: Mapping[str, Any], verify: bool) -> Iterator[Any]:
        """Those of the pass that was saved, from its beginning."""
        self._before, self._after_first = frozen(saved["before"]), frozen(saved["after_first"])
        checks = saved["checks"] if verify else []
        for state, known in ((self._before, []), (self._after_first, [saved["first"]])):
            with draws_undone():
                restore(self._owner, state)
                tried = itertools.islice(itertools.chain(known, self._start()), len(checks) or 1)
                found = list(map(_check, tried))
            if found == checks or (found and not verify):
                break
        else:
            warn(OTHER_ORDER)
            state, known = self._before, []
        restore(self._owner, state)
        yield from self._noted(itertools.chain(known, self._start()))

    def _noted(self, items: Iterator[Any]) -> Iterator[Any]:
        self.is_spent = False
        for count, item in enumerate(items, 1):
            if count == 1:
                self._first = _plain(item)
                self._after_first = self._after_first or frozen_state(self._owner)
            if count <= _ITEMS_CHECKED:
                self._checks.append(_check(item))
            if count == self._size:  # a state saved at the last step is then that of the end
                beyond = list(itertools.islice(items, 1))
                self.is_spent = not beyond
                yield from (item, *beyond)
            else:
                yield item
        self.is_spent = True


def _plain(item: Any) -> Any:
    if hasattr(item, "tolist"):
        return item.tolist()
    if type(item) in (list, tuple):
        return type(item)(map(_plain, item))
    return operator.index(item) if hasattr(item, "__index__") else item


def _check(item: Any) -> int:
    return zlib.crc32(repr(_plain(item)).encode())
