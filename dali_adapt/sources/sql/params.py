"""The values of ``params``, as the Python objects that drivers know."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .syntax import Params


def plain_params(params: Any, *, nanoseconds: bool = False) -> Any:
    """A copy with no NumPy values. SQLite would take them for blobs, and match nothing.

    ``nanoseconds`` says whether the database can compare them, given as text.
    """
    if isinstance(params, Mapping):
        return {name: plain_params(one, nanoseconds=nanoseconds) for name, one in params.items()}
    if isinstance(params, np.ndarray) and params.dtype.kind in "MmO":
        params = list(params) if params.ndim else params[()]
    if isinstance(params, (list, tuple)):
        return [plain_params(value, nanoseconds=nanoseconds) for value in params]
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


def _time(value: Any, nanoseconds: bool) -> Any:
    if np.datetime_data(value.dtype)[0] in ("ns", "ps", "fs", "as"):
        rounded = value.astype(f"{value.dtype.kind}8[us]")
        if rounded != value and not np.isnat(value):
            if nanoseconds and value.dtype.kind == "M":
                return str(value).replace("T", " ")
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
