"""The generator states that DALI gives the random operators of a new pipeline.

Fed to a pipeline that is built already, they make it draw as a new one with that seed would. Saved
states depend on those draws.
"""

from __future__ import annotations

import re

import numpy as np

_COUNT, _GAP = 1024, 11  # DALI's number of seeds, and the C++ standard's ``t`` for so many
_BITS = 0xFFFFFFFF


def operator_seeds(seed: int) -> list[int]:
    """What C++'s ``std::seed_seq{seed}`` generates, which its standard lays down bit by bit."""
    words = [0x8B8B8B8B] * _COUNT
    near = (_COUNT - _GAP) // 2 - _COUNT  # offsets count from the end, so that indices wrap
    far, last = near + _GAP, words[-1]
    for k in range(_COUNT):
        mixed = words[k] ^ words[k + near] ^ last
        first = 1664525 * (mixed ^ mixed >> 27) & _BITS
        last = first + (k if k > 1 else 1 + k * seed) & _BITS
        words[k + near] = words[k + near] + first & _BITS
        words[k + far] = words[k + far] + last & _BITS
        words[k] = last
    for k in range(_COUNT):
        mixed = words[k] + words[k + near] + last & _BITS
        first = 1566083941 * (mixed ^ mixed >> 27) & _BITS
        last = first - k & _BITS
        words[k + near] ^= first
        words[k + far] ^= last
        words[k] = last
    return words


def places_among_seeds(checkpoint: bytes, names: list[str], seed: int) -> list[int] | None:
    """For these operators of a pipeline that has not run. None unless each of them has a Philox
    generator at its start, with one of ``operator_seeds(seed)`` as its key."""
    places, seeds = [], operator_seeds(seed)
    for name in names:
        state = re.escape(name.encode()) + rb"\x12.Philox_([0-9A-F]{16})_0{16}:0{16}_0"
        found = re.search(state, checkpoint, re.DOTALL)
        if found is None or (key := int(found[1], 16)) not in seeds:
            return None
        places.append(seeds.index(key))
    return places


def first_states(key: int, count: int) -> np.ndarray:
    """For each sample: Philox's 64-bit key, and then its counter and phase, which start at 0."""
    states = np.zeros((count, 7), np.uint32)
    states[:, 0] = key
    return states
