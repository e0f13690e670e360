"""Encoding text where a row may be a list of texts, as a sample of Segments is."""

from __future__ import annotations

import itertools
import math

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
    flat, inner = list(itertools.chain.from_iterable(texts.flat)), list[int]()
    while flat and isinstance(flat[0], list):  # such as the frames of a segment's clips
        if len(counts := set(map(len, flat))) > 1:
            message = f"{encoder!r} takes lists of one length within a sample. Use Clips for those."
            raise SampleError(message, lengths.reshape(texts.shape) > 0)
        flat, inner = list(itertools.chain.from_iterable(flat)), [*inner, *counts]
    try:
        labels = encoder._encode(objects(flat))
    except SampleError as error:
        holder = range_of(edges_of(lengths * math.prod(inner)), np.array(error.place))
        error.place = int(np.unravel_index(holder, texts.shape)[0])
        raise
    shapes = np.column_stack([lengths, np.tile(np.array(inner, np.int64), (texts.size, 1))])
    return RaggedRows.end_to_end(labels, shapes.reshape(*texts.shape, -1))
