"""Checking arguments, choosing an engine, keeping the position, and reporting."""

from .loader import DaliLoader

__all__ = ["DaliLoader"]
