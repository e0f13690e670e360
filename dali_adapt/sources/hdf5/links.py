"""Where a dataset really is, whatever links led to it.

HDF5 names an object by the way that was walked. Past an external link, that name may mean another
object in the file that holds it, or none.
"""

from __future__ import annotations

import os
from typing import Any

import h5py

from ...errors import DataError
from .file import LINKS_OF_REMOTE_FILES, HDF5File, OpenFiles


def holder_of(found: Any, linking: HDF5File, files: OpenFiles) -> HDF5File:
    """The file that holds a group or dataset, which was opened through ``linking``."""
    if found.id.fileno == linking.handle().id.fileno:
        return linking
    if linking.remote:  # HDF5 has found a local file of that name
        raise DataError(f"Cannot read {found.name!r} of {linking.path!r}. {LINKS_OF_REMOTE_FILES}")
    return files[os.fsdecode(h5py.h5f.get_name(found.id))]


def own_name(dataset: h5py.Dataset, holder: HDF5File, files: OpenFiles) -> str:
    """A name that leads to this very dataset from the root of the file that holds it."""
    root, name = holder.handle().id, h5py.h5i.get_name(dataset.id)
    fileno, address = _identity(dataset.id, b".")
    try:
        is_right = _identity(root, name) == (fileno, address)
    except (KeyError, OSError, RuntimeError, TypeError, ValueError):
        is_right = False
    if not is_right:
        names = files.names_by_address[holder]
        if not names:  # one pass for all datasets, since HDF5 would search the file for each
            h5py.h5o.visit(root, lambda one: names.update({_identity(root, one)[1]: b"/" + one}))
        name = names[address]
    return str(name.decode(errors="surrogateescape"))


def opened(handle: h5py.File, name: str) -> h5py.Dataset:
    """The dataset of an ``own_name``, which need not be UTF-8."""
    return handle[name.encode(errors="surrogateescape")]


def _identity(place: Any, name: bytes) -> tuple[Any, Any]:
    status = h5py.h5g.get_objinfo(place, name)
    return status.fileno, status.objno
