"""The values of ``params``, as the Python objects that drivers know."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .syntax import Params


def plain_params(params: Any, nanoseconds: Callable[[Any], Any] | None = None) -> Any:
    """A copy with no NumPy values. SQLite would take them for blobs, and match nothing.

    ``nanoseconds`` converts a datetime64 that has some, where the database can compare them.
    """
    if isinstance(params, Mapping):
        return {name: plain_params(one, nanoseconds) for name, one in params.items()}
    if isinstance(params, np.ndarray) and params.dtype.kind in "MmO":
        params = list(params) if params.ndim else params[()]
    if isinstance(params, (list, tuple)):
        return [plain_params(value, nanoseconds) for value in params]
    if hasattr(params, "asm8"):  # pandas' times, whose nanoseconds no driver sees
        if getattr(params, "tzinfo", None) and not params.nanosecond:
            return params.to_pydatetime()
        params = params.asm8
    if isinstance(params, (np.datetime64, np.timedelta64)):
        return _time(params, nanoseconds)
    return params.tolist() if isinstance(params, (np.ndarray, np.generic)) else params


def refuse_params(params: Params, table: str) -> None:
    if params:
        raise ValueError(
            f"params are given, but query is the name of the table {table!r} and has no "
            "placeholders. Give a SELECT with a WHERE that uses them, or leave params out."
        )


def time_as_text(value: np.datetime64) -> str:
    return str(value).replace("T", " ")


def _time(value: Any, nanoseconds: Callable[[Any], Any] | None) -> Any:
    if np.datetime_data(value.dtype)[0] in ("ns", "ps", "fs", "as"):
        rounded = value.astype(f"{value.dtype.kind}8[us]")
        if rounded != value and not np.isnat(value):
            if nanoseconds and value.dtype.kind == "M":
                return nanoseconds(value)
            raise ValueError(
                f"params holds {value!r}, but the database counts whole microseconds. Round it "
                f'first, as with .astype("{value.dtype.kind}8[us]") or pandas\' .round("us").'
            )
        value = rounded
    if isinstance(plain := value.item(), int):
        raise ValueError(
            f"params holds {value!r}, which Python's datetime cannot. Give it as text."
        )
    return plain
