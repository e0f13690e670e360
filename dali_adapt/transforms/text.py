"""Text as numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from ..errors import SampleError
from ..rows.dtypes import objects
from ..rows.ragged import RaggedRows
from .base import Transform


class CodePoints(Transform):
    """Turn each string into the int64 code points of its characters, and bytes into their values.

    Follow it with `Pad`, unless all strings of a batch have the same length. A missing value raises
    a `DataError` that names its row; give the source a `fill` for those.

    Examples:
        >>> from dali_adapt import ArraySource, DaliLoader
        >>> from dali_adapt import transforms as T
        >>> source = ArraySource({"dna": ["ACG", "T"]})
        >>> loader = DaliLoader(source, 2, transform=[T.CodePoints(), T.Pad()])
        >>> next(iter(loader))["dna"].tolist()
        [[65, 67, 71], [84, 0, 0]]
    """

    def __repr__(self) -> str:
        return "CodePoints()"

    def __call__(self, texts: Sequence[str] | Sequence[bytes]) -> list[torch.Tensor]:
        """Encode a batch, without a loader.

        Args:
            texts: A list of strings, or a list of bytes.

        Returns:
            One int64 tensor per item.

        Raises:
            TypeError: If `texts` is not a list or a tuple.
            DataError: If the items are not all strings or all bytes.
        """
        if not isinstance(texts, (list, tuple)):
            raise TypeError(f"{self!r} takes a list of texts, not a {type(texts).__name__}")
        ragged = self._encode(objects(texts))
        return list(torch.from_numpy(ragged.values).split(ragged.shapes[:, 0].tolist()))  # type: ignore[no-untyped-call]

    def _encode(self, texts: np.ndarray) -> RaggedRows:
        listed = texts.ravel().tolist()
        kind = bytes if listed and isinstance(listed[0], bytes) else str
        try:
            joined = kind().join(listed)
        except TypeError:
            wrong = np.array([not isinstance(text, kind) for text in listed])
            found = listed[wrong.argmax()]
            cure = " Give missing text a value with the source's fill=." if found is None else ""
            if isinstance(found, list):
                cure = " For the lists of texts that Segments give, use T.Labels, or else Clips."
            message = f"{self!r} takes text, but got {found!r:.80}.{cure}"
            raise SampleError(message, wrong.reshape(texts.shape)) from None
        if isinstance(joined, str):
            codes = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), "<u4")
        else:
            codes = np.frombuffer(joined, np.uint8)
        lengths = np.fromiter(map(len, listed), np.int64, len(listed))
        return RaggedRows.end_to_end(codes.astype(np.int64), lengths.reshape(*texts.shape, 1))
