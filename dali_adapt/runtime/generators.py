"""The global random generators of torch, NumPy and Python, which users' code draws from."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


@contextlib.contextmanager
def draws_undone() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


@contextlib.contextmanager
def seeded_globally(key: int) -> Iterator[None]:
    with draws_undone():
        torch.default_generator.manual_seed(key)
        random.seed(key)
        np.random.seed(key % 2**32)
        yield


def global_states() -> Any:
    """Two of these are equal if nothing was drawn between them."""
    of_numpy = pickle.dumps(np.random.get_state(legacy=False))
    return random.getstate(), of_numpy, torch.get_rng_state().numpy().tobytes()
