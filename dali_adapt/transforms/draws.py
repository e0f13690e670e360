"""Noticing that a callable which several fields share draws random numbers for each anew.

The draws are left as they are: two views of one image, for a contrastive loss, have to differ.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..errors import warn
from ..runtime.generators import global_states

_BATCHES_WATCHED = 8


class DrawWatch:
    """For one step of a key that names ``fields`` fields."""

    def __init__(self, key: Any, fields: int) -> None:
        self._key, self._fields = key, fields
        self._calls = 0
        self._draws = 0  # calls in a row, since another thread may draw during one

    def call(self, step: Callable[[Any], Any], value: Any) -> Any:
        if self._calls >= _BATCHES_WATCHED * self._fields:
            return step(value)
        before = _generator_states(value)
        result = step(value)
        self._calls += 1
        self._draws = self._draws + 1 if _generator_states(value) != before else 0
        if self._draws == self._fields:
            self._calls = _BATCHES_WATCHED * self._fields
            name = getattr(step, "__name__", type(step).__name__)
            warn(
                f"The callable {name} in transform[{self._key!r}] draws random numbers, and is "
                "called once for each field, so the fields get different draws. To treat them "
                "alike, use the Random transforms of dali_adapt.transforms, or T.PerSample, which "
                "gets the fields together. If you mean them to differ, list the callable under "
                "each field's own key."
            )
        return result


def _generator_states(value: Any) -> tuple[Any, ...]:
    on_gpu = isinstance(value, torch.Tensor) and value.is_cuda
    return global_states(), on_gpu and torch.cuda.get_rng_state(value.device).numpy().tobytes()
