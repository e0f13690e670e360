"""Every use of a private name of Hugging Face's datasets. A test fails when one of them changes."""

from __future__ import annotations

from typing import Any


def is_hugging_face_stream(stream: Any) -> bool:
    return hasattr(stream, "_starting_state_dict")


def is_split_by_node(stream: Any) -> bool:
    return getattr(getattr(stream, "_distributed", None), "world_size", 1) > 1


def has_shuffle_buffer(stream: Any) -> bool:
    """Its state leaves out the rows that wait in that buffer."""
    steps = [getattr(stream, "_ex_iterable", None)]
    for step in steps:
        steps += filter(None, [getattr(step, "ex_iterable", None)])
        steps += getattr(step, "ex_iterables", ())
    return any(hasattr(step, "buffer_size") for step in steps)


def forget_loaded_state(stream: Any) -> None:
    """Otherwise every later pass with the same epoch number would start there too."""
    if is_hugging_face_stream(stream):
        stream._starting_state_dict = None
