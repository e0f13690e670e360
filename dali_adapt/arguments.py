"""Checks of the loader's arguments."""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import torch

from .errors import whole_number

_SIZE = re.compile(
    r"\s*([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*(?:([kmgt])(i?))?b?\s*", re.I | re.A
)


def byte_count(name: str, value: Any) -> int:
    """Bytes from a number, or a string such as "200MB" (powers of 1000) or "2GiB" (of 1024)."""
    if isinstance(value, str):
        if not (match := _SIZE.fullmatch(value)):
            raise ValueError(f'{name} must be a size such as "500MB" or "2GiB", not {value!r}')
        number, prefix, binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        value = int(Fraction(number) * (1024 if binary else 1000) ** power)
    elif isinstance(value, float) and value.is_integer():  # as in 2e9
        value = int(value)
    return whole_number(name, value, least=1)


def checked_seed(seed: Any, generator: Any) -> int:
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, not {generator!r}")
    if seed is not None:
        return whole_number("seed", seed) % 2**64
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def checked_timeout(timeout: Any) -> float:
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not float(timeout) >= 0:
        raise ValueError("timeout option should be non-negative")
    return float(timeout)


def checked_flag(name: str, value: Any) -> bool:
    if value is not None and value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_sampling(
    batch_size: Any, shuffle: bool, sampler: Any, batch_sampler: Any, drop_last: bool
) -> None:
    """DataLoader's rules, in its words."""
    if sampler is not None and shuffle:
        raise ValueError("sampler option is mutually exclusive with shuffle")
    if batch_sampler is not None and (
        batch_size != 1 or shuffle or sampler is not None or drop_last
    ):
        raise ValueError(
            "batch_sampler option is mutually exclusive with batch_size, shuffle, sampler, "
            "and drop_last"
        )
    for name, given in (("sampler", sampler), ("batch_sampler", batch_sampler)):
        if (
            given is not None
            and not isinstance(given, Iterable)
            and not hasattr(given, "__getitem__")
        ):
            raise TypeError(f"{name} must be iterable, not {given!r}")
