"""Undoing what iterating does to generators, samplers and datasets."""

from __future__ import annotations

import contextlib
import copy
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ..loader.loader import DaliLoader
from ..order.samplers import nested
from ..runtime.generators import draws_undone


def can_be_used_up(loader: Any) -> bool:
    dataset = getattr(loader, "dataset", None)
    streams = [dataset, *vars(dataset).values()] if isinstance(dataset, IterableDataset) else []
    return any(isinstance(one, Iterator) for one in (*_samplers(loader), *streams))


@contextlib.contextmanager
def undone_afterwards(loaders: list[Any]) -> Iterator[None]:
    """The global generators, and the attributes of each sampler and ordinary dataset."""
    undo: list[Callable[[], Any] | None] = []
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        undo += [_saved(one, False) for one in torch.cuda.default_generators]
    for loader in loaders:
        undo.append(_saved(getattr(loader, "generator", None), False))
        undo += [step for one in _samplers(loader) for step in _saved_attributes(one, True)]
        if not (isinstance(loader, DaliLoader) and loader._snapshot().reader is not None):
            undo += _saved_attributes(getattr(loader, "dataset", None), False)
    try:
        with draws_undone():
            yield
    finally:
        for step in filter(None, undo):
            step()


def _samplers(loader: Any) -> list[Any]:
    if isinstance(loader, DaliLoader):
        return nested(loader._settings.user_sampler)
    return [getattr(loader, name, None) for name in ("sampler", "batch_sampler")]


def _saved_attributes(owner: Any, with_contents: bool) -> list[Callable[[], Any] | None]:
    """A dataset's lists and arrays may be all of its data, so their contents are not saved."""
    if not isinstance(attributes := getattr(owner, "__dict__", None), dict):
        return []
    own = [_saved(value, with_contents) for value in attributes.values()]
    return [attributes.clear, partial(attributes.update, dict(attributes)), *own]


def _saved(value: Any, with_contents: bool) -> Callable[[], Any] | None:
    """What puts it back as it is now."""
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    if isinstance(value, (np.random.RandomState, torch.Generator)):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    writable = isinstance(value, np.ndarray) and value.flags.writeable and value.ndim == 1
    if with_contents and (type(value) is list or writable):
        return partial(value.__setitem__, slice(None), copy.copy(value))
    return None
