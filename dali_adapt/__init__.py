"""Fast PyTorch batches from HDF5, databases, tables and video, on NVIDIA DALI or torch alone.

A source says where the data is and which fields to read. `DaliLoader` takes the place of torch's
DataLoader, and reads a source many rows at a time.

- Sources: `HDF5Source`, `SQLSource`, `TableSource`, `VideoSource` and `ArraySource`. Subclass
  `Source` for another format.
- `Clips`, `Segments` and `Patches` make other samples from a source: windows of consecutive rows,
  whole groups of rows, and boxes within a row.
- `transforms` normalizes, pads, decodes and augments fields.
- `compare` measures a loader beside the best DataLoader.
- `ExternalSource` feeds a source to a DALI pipeline of your own.
- `integrations` connects the loader to Accelerate and to the Hugging Face Trainer.
- `DataError` reports bad data, and `LoaderWarning` a likely mistake.

The names in `__all__` are the public API. Every other module is internal.

Examples:
    >>> import numpy as np
    >>> from dali_adapt import ArraySource, DaliLoader
    >>> source = ArraySource({"x": np.ones((100, 8), np.float32), "y": np.arange(100)})
    >>> loader = DaliLoader(source, batch_size=32, shuffle=True)
    >>> [len(batch["y"]) for batch in loader]
    [32, 32, 32, 4]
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
