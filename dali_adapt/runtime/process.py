"""Forks and exits. A forked child inherits its parent's objects, but none of their threads."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable


class Owner:
    """The process in which something was made."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_here(self) -> bool:
        return self._pid == os.getpid()


def on_fork(**hooks: Callable[[], object]) -> None:
    """As ``os.register_at_fork``. A child runs them in this order, so after those of h5py."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def first_at_exit(hook: Callable[[], None]) -> None:
    """Run ``hook`` before the exit hooks that there are so far, such as DALI's."""
    atexit.unregister(hook)
    atexit.register(hook)
