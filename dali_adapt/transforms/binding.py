"""The ``transform`` argument: checking it, and making a chain of steps of it for each field."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import transforms
from ..errors import warn
from ..order.augmentation import SampleRandomness
from ..rows.fields import Fields, fields_of
from ..rows.nested import parts_of, rebuilt
from . import Dali, Pad, PerSample
from .base import SampleTransform, Transform
from .chain import Step, TransformChain
from .draws import DrawWatch
from .image import ImageTransform

# Type checkers take a list or dict of mixed steps for one of objects, so its items are left open.
TransformArgument = Step | tuple[Step, ...] | list[Any] | Mapping[Any, Any]
StepsByKey = Mapping[Any, list[Step]]

_RANDOM_TORCHVISION = ("Rand", "Augment", "AugMix", "Jitter", "GaussianBlur", "Elastic")
_OUR_RANDOM = [name for name in transforms.__all__ if name.startswith("Random")]


def steps_by_key(transform: TransformArgument | None) -> dict[Any, list[Step]]:
    """The ``transform`` argument, checked and in one form."""
    if transform is None:
        return {}
    by_key = {}
    for key, given in (transform if isinstance(transform, Mapping) else {0: transform}).items():
        by_key[key] = list(given) if isinstance(given, (list, tuple)) else [given]
        for step in by_key[key]:
            _check_step(step, key)
    return by_key


def needs_dali(by_key: StepsByKey) -> bool:
    return any(isinstance(step, Dali) for steps in by_key.values() for step in steps)


def per_sample_steps(by_key: StepsByKey) -> list[PerSample]:
    return [step for steps in by_key.values() for step in steps if isinstance(step, PerSample)]


def chains_for(
    by_key: StepsByKey, fields: Fields, label: Callable[[int], str]
) -> list[TransformChain]:
    by_field: list[list[Step]] = [[] for _ in fields.entries]
    indices = {key: field_indices_of(key, fields, "transform") for key in by_key}
    streams = itertools.count()
    masks = set()
    watches: list[dict[int, DrawWatch]] = [{} for _ in fields.entries]
    for key, steps in by_key.items():
        for step in steps:
            masks |= _masks(step, indices[key], fields)
    for key, steps in by_key.items():
        for step in steps:
            if not isinstance(step, SampleTransform):
                own = dict.fromkeys(indices[key], step)
            else:
                stream = next(streams) if step._is_random else 0
                shared = len(indices[key]) > 1
                own = {index: step._bound(stream, index in masks, shared) for index in indices[key]}
            watch = DrawWatch(key, len(own))
            for index, bound in own.items():
                if isinstance(bound, PerSample):  # a name may stand for several fields too
                    bound._fields = tuple(own) if isinstance(key, tuple) else (index,)
                by_field[index].append(bound)
                if len(own) > 1:
                    watches[index][id(bound)] = watch
    chains = [TransformChain(label(index), steps) for index, steps in enumerate(by_field)]
    for chain, watched in zip(chains, watches, strict=True):
        chain.watches = chain.last.watches = watched
        if late := [step for step in chain.in_caller if isinstance(step, Dali)]:
            raise ValueError(
                f"{late[0]!r} runs ahead of the loop, so in the transform of {chain.label} it "
                "must come before any callable, Pad or CodePoints."
            )
        _check_order(chain)
    return chains


def _check_order(chain: TransformChain) -> None:
    for before, function in zip(chain.before, chain.functions, strict=True):
        if before.in_caller:
            raise ValueError(
                f"{function!r} runs ahead of the loop, but in the transform of {chain.label} it "
                f"comes after {before.in_caller[0]!r:.80}, which runs on the loop's thread. Put "
                "that step after it, or do its work in the function."
            )
        if isinstance(pad := before.pad, Pad) and (pad.return_lengths or pad.return_mask):
            raise ValueError(
                f"{function!r} cannot take the pair that {pad!r} makes of {chain.label}. Put Pad "
                "after it."
            )


def calls_in_order(chains: Sequence[TransformChain]) -> list[PerSample]:
    """A bound step for each call that a sample gets. Fields under one tuple key share a call."""
    calls = {(one._stream, one._fields): one for chain in chains for one in chain.functions}
    return [calls[key] for key in sorted(calls)]


def through_functions(
    values: list[Any], chains: Sequence[TransformChain], call: Callable[[Step, Any], Any]
) -> None:
    """Takes a collated batch's values as far as each chain's ``last`` part, on this thread."""
    before = [iter(chain.before) for chain in chains]
    for step in calls_in_order(chains):
        given = [
            next(before[index]).call_steps(slice(None), values[index], call, lambda same: same)
            for index in step._fields
        ]
        made = step._on_batches(given, SampleRandomness.from_torch(len(given[0])))
        for index, value in zip(step._fields, made, strict=True):
            values[index] = value


def field_indices_of(key: Any, fields: Fields, purpose: str) -> list[int]:
    named = key if isinstance(key, tuple) and key not in fields.keys else (key,)
    return list(
        dict.fromkeys(index for field in named for index in fields.indices_of(field, purpose))
    )


def _masks(step: Step, applied_to: list[int], fields: Fields) -> set[int]:
    """A field that one step calls a mask is one for all its steps."""
    named = step.masks if isinstance(step, ImageTransform) else ()
    masks = set(field_indices_of(named, fields, f"masks of {step!r}"))
    if strays := masks.difference(applied_to):
        raise ValueError(
            f"{step!r} names {fields.label(min(strays))} as a mask, but is not applied to it. "
            'List both fields in the key, as in transform={("image", "mask"): ...}.'
        )
    return masks


def _check_step(step: Any, key: Any) -> None:
    if isinstance(step, type) and issubclass(step, Transform):
        raise TypeError(f"transform[{key!r}] is the class {step.__name__}; call it to make one")
    if not callable(step):
        raise TypeError(f"transform[{key!r}] must be a callable or a list of them, not {step!r}")
    if name := _random_torchvision_name(step):
        ours = ", ".join(f"T.{one}" for one in ([name] if name in _OUR_RANDOM else _OUR_RANDOM))
        warn(
            f"transform[{key!r}] holds torchvision's {name}. A callable gets a whole batch, so all "
            f"samples of a batch will share one random draw. To draw for each sample, use {ours} "
            "or T.Dali from dali_adapt.transforms."
        )


def _random_torchvision_name(step: Any) -> str | None:
    kind = type(step)
    if kind.__module__.startswith("torchvision") and any(
        word in kind.__name__ for word in _RANDOM_TORCHVISION
    ):
        return kind.__name__
    inner = step if isinstance(step, torch.nn.Sequential) else getattr(step, "transforms", ())
    if not isinstance(inner, (list, tuple, torch.nn.Sequential)):
        return None
    return next(filter(None, map(_random_torchvision_name, inner)), None)


class BatchChains:
    """The chains for collated batches, whose fields only a batch tells."""

    def __init__(self, by_key: StepsByKey, named: Fields | None) -> None:
        self._by_key, self._named = by_key, named
        self._known: tuple[Any, list[TransformChain]] = None, []

    def split(self, batch: Any, whole: bool) -> tuple[list[Any], list[TransformChain], Step]:
        """Its fields' values and chains, and what makes such a batch of other values."""
        parts = None if whole else parts_of(batch)
        if (fields := fields_of(batch, parts, self._named)) != self._known[0]:
            self._known = fields, chains_for(self._by_key, fields, fields.label)
        chains = list(self._known[1])
        if parts is None:
            return [batch], chains, operator.itemgetter(0)
        keys = list(parts)
        return [*parts.values()], chains, lambda v: rebuilt(batch, dict(zip(keys, v, strict=True)))
