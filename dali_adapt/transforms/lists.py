"""Encoding text where a row may be a list of texts, as a sample of Segments is."""

from __future__ import annotations

import itertools

import numpy as np

from ..errors import SampleError
from ..rows.dtypes import objects
from ..rows.ragged import RaggedRows
from ..rows.ranges import edges_of, range_of
from .classes import Labels
from .text import CodePoints


def encoded_texts(encoder: Labels | CodePoints, texts: np.ndarray) -> np.ndarray | RaggedRows:
    """The labels of lists are variable-length rows."""
    if not (isinstance(encoder, Labels) and texts.size and isinstance(texts.flat[0], list)):
        return encoder._encode(texts)
    lengths = np.fromiter(map(len, texts.flat), np.int64, texts.size)
    try:
        labels = encoder._encode(objects(list(itertools.chain.from_iterable(texts.flat))))
    except SampleError as error:
        holder = range_of(edges_of(lengths), np.array(error.place))
        error.place = int(np.unravel_index(holder, texts.shape)[0])
        raise
    return RaggedRows.end_to_end(labels, lengths.reshape(*texts.shape, 1))
