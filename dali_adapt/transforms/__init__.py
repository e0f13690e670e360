"""Transforms for ``DaliLoader(transform=...)``. Axes count within one sample.

Any other callable works too: it gets a field's whole batch.
"""

from .basic import Cast, Permute
from .classes import Labels, OneHot
from .custom import Dali
from .decode import DecodeImage
from .image import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from .normalize import Normalize
from .pad import Pad
from .per_sample import PerSample
from .text import CodePoints

__all__ = [
    "Cast",
    "CenterCrop",
    "CodePoints",
    "Dali",
    "DecodeImage",
    "Labels",
    "Normalize",
    "OneHot",
    "Pad",
    "PerSample",
    "Permute",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomVerticalFlip",
    "Resize",
]
