"""Transforms for `DaliLoader(transform=...)`, usually imported as `T`.

- Numbers: `Normalize`, `Cast` and `Permute`.
- Classes: `Labels` and `OneHot`.
- Strings and rows of differing lengths: `CodePoints` and `Pad`.
- Images: `DecodeImage`, `Resize`, `CenterCrop`, `RandomCrop`, `RandomResizedCrop`,
  `RandomHorizontalFlip` and `RandomVerticalFlip`.
- Your own code: `PerSample` for a function of one sample, and `Dali` for DALI operators.

`transform` is a dict from a field of the batch to a transform or a list of them. Axes count within
one sample, without the batch axis. Images are channel-first: the last two axes of a sample are its
height and width.

On a source, these transforms run ahead of your loop. Any other callable works too: it gets the
field's whole batch on your loop's thread, and the transforms after it run there as well.

A random transform treats each sample differently, and all frames of one clip alike. Its random
numbers follow from the loader's seed, the epoch and the sample's place in the epoch. The fields of
a tuple key, such as `("image", "mask")`, get the same random numbers.

Every transform but `Dali` can also be called on a batch, without a loader. Its random numbers then
come from torch's global generator.

Examples:
    >>> import numpy as np
    >>> from dali_adapt import ArraySource, DaliLoader
    >>> from dali_adapt import transforms as T
    >>> source = ArraySource({"image": np.zeros((4, 32, 32, 3), np.uint8), "pet": ["cat"] * 4})
    >>> transform = {
    ...     "image": [T.Permute(2, 0, 1), T.RandomCrop(24), T.Normalize(128, 64)],
    ...     "pet": T.Labels(["cat", "dog"]),
    ... }
    >>> batch = next(iter(DaliLoader(source, 2, transform=transform)))
    >>> batch["image"].shape, batch["pet"].tolist()
    (torch.Size([2, 3, 24, 24]), [0, 0])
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
