"""DaliLoader within Hugging Face's frameworks.

- `dali_adapt.integrations.accelerate` has `prepare`, and needs the extra `accelerate`.
- `dali_adapt.integrations.transformers` has `Trainer`, and needs the extra `transformers`.

Each module imports its framework when it is first used, and raises `ImportError` if that is not
installed. Lightning, ignite and plain `torch.distributed` need no module here.
"""

import importlib
from types import ModuleType

__all__ = ["accelerate", "transformers"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
