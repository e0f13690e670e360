"""Fast PyTorch batches from HDF5 files, databases and tables, through NVIDIA DALI or torch alone.

The names in ``__all__`` are the public API. Every other module is internal.
"""

from . import transforms
from .errors import DataError, LoaderWarning
from .loader import DaliLoader
from .sources.arrays import ArraySource
from .sources.base import Source
from .sources.clips import Clips
from .sources.hdf5.source import HDF5Source
from .sources.sql.source import SQLSource
from .sources.table.source import TableSource

__version__ = "0.1.0"

__all__ = [
    "ArraySource",
    "Clips",
    "DaliLoader",
    "DataError",
    "HDF5Source",
    "LoaderWarning",
    "SQLSource",
    "Source",
    "TableSource",
    "__version__",
    "transforms",
]
