"""Fast PyTorch batches from HDF5 files, databases and tables, through NVIDIA DALI or torch alone.

The names in ``__all__`` are the public API. Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import pickles  # noqa: F401  (importing it lets released pickles find their classes)

if TYPE_CHECKING:
    from . import integrations, transforms
    from .comparison.compare import compare
    from .errors import DataError, LoaderWarning
    from .loader.external import ExternalSource
    from .loader.loader import DaliLoader
    from .sources.arrays import ArraySource
    from .sources.base import Source
    from .sources.clips import Clips
    from .sources.hdf5.source import HDF5Source
    from .sources.patches.source import Patches
    from .sources.segments import Segments
    from .sources.sql.source import SQLSource
    from .sources.table.source import TableSource
    from .sources.video.source import VideoSource

__version__ = "0.1.0"

__all__ = [
    "ArraySource",
    "Clips",
    "DaliLoader",
    "DataError",
    "ExternalSource",
    "HDF5Source",
    "LoaderWarning",
    "Patches",
    "SQLSource",
    "Segments",
    "Source",
    "TableSource",
    "VideoSource",
    "__version__",
    "compare",
    "integrations",
    "transforms",
]

# Imported when first used, so that the command answers --help and Ctrl-C before torch has loaded.
_HOMES = {
    "ArraySource": "sources.arrays",
    "Clips": "sources.clips",
    "DaliLoader": "loader",
    "DataError": "errors",
    "ExternalSource": "loader.external",
    "HDF5Source": "sources.hdf5.source",
    "LoaderWarning": "errors",
    "Patches": "sources.patches.source",
    "SQLSource": "sources.sql.source",
    "Segments": "sources.segments",
    "Source": "sources.base",
    "TableSource": "sources.table.source",
    "VideoSource": "sources.video.source",
    "compare": "comparison.compare",
    "integrations": "integrations",
    "transforms": "transforms",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = importlib.import_module(f"{__name__}.{_HOMES[name]}")
        globals()[name] = home if name == _HOMES[name] else getattr(home, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
