"""The Feistel network of ``order/permutation.py``."""

from __future__ import annotations

import numpy as np

from .codes import DONE
from .memory import export, pointer


@export
def permute_range(
    start: int,
    stop: int,
    count: int,
    low_bits: int,
    highs: int,
    tables: int,  # for each round, one for the high half and one for the low half
    rounds: int,
    table_size: int,
    out: int,
) -> int:
    if not (0 <= start <= stop <= count <= highs << low_bits):
        return 0
    table, values = pointer(tables, np.int64), pointer(out, np.int64)
    low_mask = (1 << low_bits) - 1
    for place in range(stop - start):
        value = start + place
        while True:
            high, low = value >> low_bits, value & low_mask
            for number in range(rounds):
                first = 2 * number * table_size
                high += table[first + low]
                high += (high >> 63) & highs
                low ^= table[first + table_size + high]
            value = (high << low_bits) | low
            if value < count:
                break
        values[place] = value
    return DONE
