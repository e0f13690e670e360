"""Transforms for ``DaliLoader(transform=...)``. Axes count within one sample.

Any other callable works too: it gets a field's whole batch.
"""

from .basic import Cast, Permute
from .normalize import Normalize
from .pad import Pad

__all__ = ["Cast", "Normalize", "Pad", "Permute"]
