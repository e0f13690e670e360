"""The DALI executor. Nothing outside this folder imports nvidia.dali, and nor does this file."""

import importlib.util


def dali_is_installed() -> bool:
    try:
        return importlib.util.find_spec("nvidia.dali") is not None
    except ImportError:
        return False


def import_dali() -> None:
    import nvidia.dali  # noqa: F401
