"""Any DALI operators as a transform."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..order.augmentation import SampleRandomness
from .base import SampleTransform


class Dali(SampleTransform):
    """Apply any DALI operators to a field.

    It runs only within a `DaliLoader` on the DALI backend, and must come before any plain callable,
    `Pad` or `CodePoints`. Random operators follow the loader's seed, given the same batch size, and
    may not have a `seed` of their own.

    Args:
        graph: A function from a DALI node to another, in which one row is one sample. The node has
            no layout, so DALI's image operators take it as channel-last. It is on the loader's
            device, except that bytes and one-dimensional rows of uint8 stay on the CPU, where
            DALI's decoders want them.

    Raises:
        TypeError: If `graph` is not callable.

    Examples:
        >>> import numpy as np
        >>> from nvidia.dali import fn
        >>> from dali_adapt import ArraySource, DaliLoader
        >>> from dali_adapt import transforms as T
        >>> source = ArraySource(np.zeros((4, 20, 30, 3), np.uint8))
        >>> turn = T.Dali(lambda image: fn.rotate(image, angle=90))
        >>> next(iter(DaliLoader(source, 2, transform=turn))).shape
        torch.Size([2, 30, 20, 3])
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
