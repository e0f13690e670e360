"""A stand-in for one CUDA device, over host memory and with real values.

It takes the place of what lies beneath the package: torch's public CUDA functions, and the
``Driver`` through which the DALI executor reaches a GPU. The package's own code runs unchanged.

- ``card.py`` keeps the books: streams, waits, live bytes, and the rules that were broken.
- ``tensors.py`` has the tensors that say they are on ``cuda:0``, and the ways to make them.
- ``dali.py`` serializes each GPU graph, and runs its twin in DALI's CPU mode.

It runs no CUDA kernel, so it shows nothing about speed, or about which types a kernel takes. It
does not see memory that a kernel, DALI's operators or an allocator's pool take for themselves.
"""

import contextlib

import pytest
import torch

from dali_adapt.backends.dali import dali_is_installed
from dali_adapt.runtime import streams

from . import tensors
from .card import DEVICE, Card

__all__ = ["DEVICE", "Card", "installed"]


@contextlib.contextmanager
def installed():
    """Gives a new ``Card``, which torch takes for its only GPU."""
    card = Card()
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # or each of the loader's threads would start a team
        patch.setattr(streams, "side_streams", {})
        card.install(patch)
        tensors.install(card, patch)
        if dali_is_installed():
            from . import dali

            dali.install(card, patch)
        yield card
