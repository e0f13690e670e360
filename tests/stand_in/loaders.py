"""Lets a test that was written for the CPU run its loaders on a GPU, or on the stand-in."""

import weakref

import torch

from dali_adapt import DaliLoader
from dali_adapt.rows.nested import map_leaves

from .tensors import CudaTensor, host_view

iterated = weakref.WeakSet()


class LoaderOnGpu(DaliLoader):
    """It takes ``device="cpu"`` for the GPU, and shows each batch to the test as CPU tensors."""

    def __init__(self, *args, device, **options):
        super().__init__(*args, device="cuda" if device == "cpu" else device, **options)

    def __iter__(self):
        iterated.add(self)
        return _OnHost(super().__iter__())


class _OnHost:
    def __init__(self, batches):
        self._batches = batches

    def __iter__(self):
        return self

    def __next__(self):
        return map_leaves(_on_host, next(self._batches))


def _on_host(leaf, path):
    if isinstance(leaf, CudaTensor):
        return host_view(leaf)  # not a copy, so that a test can see who else has its memory
    return leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf
