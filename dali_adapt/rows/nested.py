"""Looking into batches of any structure, and rebuilding them with other values."""

from __future__ import annotations

import copy
import inspect
from collections import UserDict, deque
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ..pickles import in_slots
from ..runtime.streams import uploaded

Path = tuple[Hashable, ...]

_MOST_DEPTH = 16
_ATOMS = (torch.Tensor, np.ndarray, str, bytes, int, float, Enum, ModuleType)


class UnevenList(list[Any]):
    """One field of a Dataset's samples, left as a list since their shapes may differ."""


def is_text(value: Any) -> bool:
    if type(value) not in (list, tuple) or not value:
        return False
    return all(item is None or isinstance(item, (str, bytes)) for item in value)


def parts_of(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key, position or attribute. None for a single value."""
    if isinstance(value, (*_ATOMS, UnevenList)) or is_text(value):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (list, tuple, deque)):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if inspect.isroutine(value) or inspect.isclass(value):
        return None
    return {**in_slots(value), **getattr(value, "__dict__", {})} or None


def rebuilt(value: Any, parts: dict[Any, Any]) -> Any:
    """A container like ``value`` that holds these parts."""
    if type(value) is dict:
        return parts
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*parts.values())
    if isinstance(value, tuple) or type(value) is list:
        return type(value)(parts.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        try:
            return type(value)(parts)  # type: ignore[call-arg]
        except TypeError:
            return parts
    other: Any = copy.copy(value)
    for key, part in parts.items():
        if isinstance(value, (Mapping, list, deque)):
            other[key] = part
        else:
            object.__setattr__(other, key, part)
    return other


def moves_itself(value: Any) -> bool:
    """Such as a PackedSequence, part of which has to stay on the CPU."""
    return callable(getattr(type(value), "to", None)) and not isinstance(value, (dict, UserDict))


def map_leaves(
    change: Callable[[Any, Path], Any], value: Any, path: Path = (), within: tuple[int, ...] = ()
) -> Any:
    """``value`` with each single value changed. A container with no change in it is not copied."""
    if id(value) in within or len(path) > _MOST_DEPTH:
        return value
    parts = None if moves_itself(value) else parts_of(value)
    if parts is None:
        return change(value, path)
    within = (*within, id(value))
    changed = {key: map_leaves(change, part, (*path, key), within) for key, part in parts.items()}
    same = all(changed[key] is part for key, part in parts.items())
    return value if same else rebuilt(value, changed)


def moved(value: Any, device: torch.device, non_blocking: bool = False) -> Any:
    """``value`` with its tensors on the device."""

    def move(leaf: Any, _: Path) -> Any:
        if isinstance(leaf, torch.Tensor):
            if device.type == "cuda" and not non_blocking:
                return uploaded(leaf, device)
            return leaf.to(device, non_blocking=non_blocking)
        return leaf.to(device) if device.type != "cpu" and moves_itself(leaf) else leaf

    return move(value, ()) if isinstance(value, torch.Tensor) else map_leaves(move, value)


def leaves_of(value: Any) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    map_leaves(lambda leaf, path: found.setdefault(path, leaf), value)
    return found


def rows_in(batch: Any) -> int:
    """The length of its first field."""
    for _ in range(_MOST_DEPTH):
        if isinstance(batch, (torch.Tensor, np.ndarray)):
            return batch.shape[0] if batch.ndim else 1
        if type(batch) is list and batch and isinstance(batch[0], torch.Tensor):
            batch = batch[0]
        elif parts := parts_of(batch):
            batch = next(iter(parts.values()))
        else:
            break
    return len(batch) if isinstance(batch, (list, tuple, range)) else 1
