"""Copies of what users' samplers and streams return: to compare, to send, and to save."""

from __future__ import annotations

import base64
import contextlib
import io
import pickle
import zlib
from typing import Any

import numpy as np
import torch

_KIND = "__kind__"
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "dict": dict}


class _ByValue(pickle.Pickler):
    """Equal values give equal bytes, wherever they lie in memory."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # one that NumPy cannot show
                return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def frozen(value: Any) -> bytes | None:
    if value is None:
        return None
    pickler = _ByValue(file := io.BytesIO(), protocol=4)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()


def thawed(value: bytes | None) -> Any:
    return None if value is None else pickle.loads(value)


def checksum(value: Any) -> int | None:
    try:
        return zlib.crc32(frozen(value) or b"")
    except Exception:
        return None


def as_json(value: Any) -> Any:
    """So that JSON and ``torch.load`` take it. Objects of other classes stay as they are."""
    kind = type(value)
    if kind is list:
        return list(map(as_json, value))
    if kind is dict and _KIND not in value and all(type(key) is str for key in value):
        return {key: as_json(item) for key, item in value.items()}
    if kind in _COLLECTIONS.values():
        items = value.items() if kind is dict else value
        return {_KIND: kind.__name__, "items": list(map(as_json, items))}
    if kind is bytes:
        return {_KIND: "bytes", "base64": base64.b64encode(value).decode()}
    is_array = kind is np.ndarray or isinstance(value, np.generic)
    if kind is torch.Tensor or (is_array and not value.dtype.hasobject):
        with contextlib.suppress(TypeError, RuntimeError):
            np.save(file := io.BytesIO(), value if is_array else value.numpy())
            name = kind.__name__ if kind in (np.ndarray, torch.Tensor) else "scalar"
            return {_KIND: name, "base64": base64.b64encode(file.getvalue()).decode()}
    return value


def from_json(value: Any) -> Any:
    if type(value) is list:
        return list(map(from_json, value))
    if type(value) is not dict:
        return value
    if (kind := value.get(_KIND)) is None:
        return {key: from_json(item) for key, item in value.items()}
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](map(from_json, value["items"]))
    data = base64.b64decode(value["base64"])
    if kind == "bytes":
        return data
    array = np.load(io.BytesIO(data))
    return torch.from_numpy(array) if kind == "Tensor" else array[()] if kind == "scalar" else array
