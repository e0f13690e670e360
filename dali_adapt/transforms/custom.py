"""Any DALI operators as a transform."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..order.augmentation import SampleRandomness
from .base import SampleTransform


class Dali(SampleTransform):
    """``graph`` is a function from a DALI node of samples to another. One row is one sample.

    The node is on the loader's device; bytes stay on the CPU, where DALI's decoders want them.
    It needs the DALI backend.
    """

    def __init__(self, graph: Callable[[Any], Any]) -> None:
        if not callable(graph):
            raise TypeError(f"Dali takes a function from a DALI node to another, not {graph!r}")
        self.graph = graph

    def __repr__(self) -> str:
        return f"Dali({getattr(self.graph, '__name__', type(self.graph).__name__)})"

    @property
    def _is_random(self) -> bool:
        return True

    def _with_randomness(self, batch: Any, randomness: SampleRandomness) -> Any:
        raise TypeError(f"{self!r} runs only within a DaliLoader. List it in transform=.")
