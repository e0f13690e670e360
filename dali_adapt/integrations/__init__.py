"""DaliLoader within other frameworks. Each module imports its framework, so import it by name."""

import importlib
from typing import Any

__all__ = ["accelerate", "transformers"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
