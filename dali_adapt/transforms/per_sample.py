"""A user's function of one sample: what it gets, and what it may return."""

from __future__ import annotations

import inspect
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import DataError, SampleError, whole_number
from ..order.augmentation import SampleRandomness
from ..rows.dtypes import BFLOAT16, OBJECT, as_array, as_tensor, has_tensor, objects
from ..runtime.allowance import allowance
from ..runtime.buffers import Allocate
from .base import SampleTransform, Transform, as_numbers

_GENERATORS = 4  # rng, and the global ones of Python, NumPy and torch


class PerSample(SampleTransform):
    """Call your own function on each sample, ahead of your loop.

    Use it for the code of a `__getitem__`, such as albumentations or a tokenizer. The package's
    transforms may come before and after it, but a plain callable only after it. The function may be
    called more than once per sample, and for samples that your loop never gets.

    An exception from the function keeps its type, gains a note that names the row, and is raised at
    that row's batch. Results that do not form a batch raise `DataError`, and a process that dies
    raises `RuntimeError`.

    Args:
        function: Gets one sample as a writable NumPy array, or as `str` or `bytes`. It returns an
            array, a tensor, a number, a list of numbers or a string. The results of one batch must
            have one dtype, and one shape unless `Pad`, a crop or a resize follows. Under a tuple
            key, the function gets one argument per field, and returns as many values. A parameter
            named `rng` gets a `numpy.random.Generator` that follows from the loader's seed, the
            epoch and the sample's place in the epoch.
        processes: 0 runs the function in the loader's threads, on several samples at once, which
            suits code that releases the GIL, as NumPy and OpenCV do. For code that is mostly
            Python, give the number of processes to run it in. There the global generators of
            Python, NumPy and torch are seeded for each sample too.

    Raises:
        TypeError: If `function` is not callable, or is one of the package's own transforms.
        ValueError: If `processes` is negative.

    Examples:
        >>> from dali_adapt import ArraySource, DaliLoader
        >>> from dali_adapt import transforms as T
        >>> def word_lengths(sentence):
        ...     return [len(word) for word in sentence.split()]
        >>> source = ArraySource({"text": ["the cat sat", "a horse"]})
        >>> loader = DaliLoader(source, 2, transform=[T.PerSample(word_lengths), T.Pad()])
        >>> next(iter(loader))["text"].tolist()
        [[3, 3, 3], [1, 5, 0]]
    """

    _fields: tuple[int, ...] = (0,)  # once it is bound: those whose samples it gets

    def __init__(self, function: Callable[..., Any], *, processes: int = 0) -> None:
        if not callable(function):
            raise TypeError(f"PerSample takes a function of one sample, not {function!r}")
        if isinstance(function, Transform):
            raise TypeError(f"{function!r} takes whole batches. List it without PerSample.")
        self.function = function
        self.processes = whole_number("processes", processes, least=0)
        self._takes_rng = _has_parameter(function, "rng")

    def __repr__(self) -> str:
        inner = getattr(self.function, "func", self.function)  # of a partial
        name = getattr(inner, "__name__", type(inner).__name__)
        return f"PerSample({name}{f', processes={self.processes}' if self.processes else ''})"

    @property
    def _is_random(self) -> bool:
        return True

    def _seeds(self, randomness: SampleRandomness) -> np.ndarray:
        """A line for each sample."""
        return np.asarray(randomness.uniform(self._stream, _GENERATORS) * 2**53, np.int64)

    def _with_randomness(self, batch: Any, randomness: SampleRandomness) -> Any:
        return self._on_batches([batch], randomness)[0]

    def _on_batches(self, batches: Sequence[Any], randomness: SampleRandomness) -> list[Any]:
        """Outside a loader, for a batch of each field. Samples that differ come as a list."""
        made = self._call_each(list(map(_samples_of, batches)), self._seeds(randomness))
        if isinstance(made, Fault):
            raise made.error
        return [
            [as_tensor(one) if isinstance(one, np.ndarray) else one for one in field]
            if field.dtype == OBJECT
            else as_tensor(field)
            for field in made
        ]

    def _call_each(
        self,
        fields: Sequence[np.ndarray],
        seeds: np.ndarray,
        before_each: Callable[[int], None] | None = None,
        allocate: Allocate = np.empty,
    ) -> list[np.ndarray] | Fault:
        """Call the function on each row of ``fields``, which may be overwritten.

        Each result has a sample in each row too: numbers where all are alike, and else objects.
        """
        results = [_Results(len(seeds), allocate) for _ in fields]
        getters = list(map(_sample_getter, fields))
        function, options = self.function, {}
        with allowance(math.inf):  # the function may read a source of its own
            for place in range(len(seeds)):
                if before_each is not None:
                    before_each(place)
                if self._takes_rng:
                    options["rng"] = np.random.default_rng(int(seeds[place, 0]))
                try:
                    returned = function(*[get(place) for get in getters], **options)
                except (Exception, SystemExit) as error:
                    return Fault(place, error)
                try:
                    for result, value in zip(results, _values(returned, len(fields)), strict=True):
                        result.add(place, value)
                except ValueError as error:
                    return Fault(place, SampleError(f"{self!r} {error}", place=place), True)
        return [result.values for result in results]


class Fault(NamedTuple):
    """At which sample the calls ended, and why."""

    place: int
    error: BaseException
    is_of_result: bool = False  # else the function raised it


def seed_global_generators(seeds: np.ndarray) -> None:
    """From one sample's line of ``_seeds``."""
    _, of_python, of_numpy, of_torch = seeds.tolist()
    random.seed(of_python)
    np.random.seed(of_numpy % 2**32)
    torch.default_generator.manual_seed(of_torch)


def _has_parameter(function: Callable[..., Any], name: str) -> bool:
    try:
        called = function.forward if isinstance(function, torch.nn.Module) else function
        parameter = inspect.signature(called).parameters.get(name)
    except ValueError:  # some built-in functions have no signature
        return False
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return parameter is not None and parameter.kind in by_name


def _samples_of(batch: Any) -> np.ndarray:
    if isinstance(batch, torch.Tensor):
        return as_array(batch).copy()
    return objects([as_array(one) if isinstance(one, torch.Tensor) else one for one in batch])


def _sample_getter(field: np.ndarray) -> Callable[[int], Any]:
    if field.dtype == OBJECT:
        return lambda place: _own(field[place])
    numbers = as_numbers(field)
    return lambda place: numbers[place, ...]


def _own(sample: Any) -> Any:
    """Objects may be a source's or a cache's own. A clip of them becomes a list."""
    if not isinstance(sample, (np.ndarray, list)):
        return sample
    if isinstance(sample, list) or sample.dtype == OBJECT:
        return list(map(_own, sample))
    numbers = as_numbers(sample)
    return numbers.astype(numbers.dtype.newbyteorder("="), order="C")


def _values(returned: Any, count: int) -> Sequence[Any]:
    """One for each field. A list is one value where there is one field."""
    several = isinstance(returned, tuple) or (count > 1 and isinstance(returned, list))
    values = returned if several else (returned,)
    if len(values) == count:
        return values
    got = f"{len(values)} value(s)" if several else f"one {type(returned).__name__}"
    cure = (
        "Return a tuple with a value for each, in the order of the key."
        if count > 1
        else 'Return one array, or name several fields, as in transform={("image", "mask"): ...}.'
    )
    raise ValueError(f"returned {got}, but is applied to {count} field(s). {cure}")


class _Results:
    """One field's. Each is copied at once, since a function may use its buffer again."""

    def __init__(self, count: int, allocate: Allocate) -> None:
        self.values = np.empty(count, OBJECT)
        self._allocate = allocate
        self._kind: Any = None  # the type and shape, while all are alike

    def add(self, place: int, value: Any) -> None:
        if type(value) is np.ndarray and (value.dtype, value.shape) == self._kind:
            self.values[place] = value
            return
        value = _checked(value)
        kind = (value.dtype, value.shape) if isinstance(value, np.ndarray) else None
        if kind is not None and not place:
            self.values = self._allocate((len(self.values), *value.shape), value.dtype)
            self._kind = kind
        elif kind != self._kind and self._kind is not None:
            alike, self.values, self._kind = self.values, np.empty(len(self.values), OBJECT), None
            self.values[:place] = objects([alike[n, ...].copy() for n in range(place)])
        self.values[place] = value.copy() if kind and self._kind is None else value


def _checked(value: Any) -> Any:
    """Text, or an array of a type that torch has."""
    if isinstance(value, (str, bytes)):
        return value
    cure = "Return an array, a tensor, a number, a list of numbers, or text."
    try:
        array = as_array(value) if isinstance(value, torch.Tensor) else np.asarray(value)
    except (DataError, ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"returned what makes no array ({error}). {cure}") from None
    if isinstance(value, Mapping):
        raise ValueError(
            f"returned a {type(value).__name__} with the keys {list(value)!r:.80}. Return the "
            "entry that you want, or under a tuple key a tuple of them."
        )
    if np.ma.is_masked(value):
        raise ValueError("returned masked values. Say what they become, with .filled(value).")
    if isinstance(value, list) and not value:  # as a tokenizer gives for an empty text
        return array.astype(np.int64)
    if array.dtype == BFLOAT16:
        return array
    if not has_tensor(dtype := array.dtype.newbyteorder("=")):
        raise ValueError(f"returned {value!r:.80}, of which torch makes no tensor. {cure}")
    return array.astype(dtype, copy=False)
