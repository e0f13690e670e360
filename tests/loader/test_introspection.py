"""Programs that subclass, mock or inspect the public classes."""

import dataclasses
import inspect
import typing
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

import dali_adapt
from dali_adapt import ArraySource, DaliLoader, LoaderWarning, Source
from dali_adapt import transforms as T

SOURCE = ArraySource(np.arange(4))
ON_THE_CPU = {"backend": "torch", "device": "cpu"}
PUBLIC = [
    member
    for module in (dali_adapt, T)
    for name in module.__all__
    if callable(member := getattr(module, name))
]


def test_listing_a_loaders_members_gives_no_warning():
    loader = DaliLoader(SOURCE, 2, transform=T.Cast(torch.float32), **ON_THE_CPU)
    with warnings.catch_warnings():
        warnings.simplefilter("error", LoaderWarning)
        assert "num_workers" in dict(inspect.getmembers(loader))
        mock.create_autospec(loader)


def test_setting_an_attribute_that_a_subclass_defines_changes_the_loader():
    class Loader(DaliLoader):
        def collate_fn(self, samples):
            return "the method"

    loader = Loader(SOURCE, 2, **ON_THE_CPU)
    loader.collate_fn = len
    assert list(loader) == [2, 2]


def test_a_source_may_be_a_dataclass_with_a_member_named_fields():
    @dataclasses.dataclass
    class Numbers(Source):
        fields: str
        count: int

        def __post_init__(self):
            super().__init__(self.fields)

        def __len__(self):
            return self.count

        def read(self, rows, names):
            return {"number": rows}

    source = Numbers("number", 3)
    assert (source.fields, source[:].tolist()) == ("number", [0, 1, 2])


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_annotations_can_be_evaluated(public):
    methods = [method for _, method in inspect.getmembers(public, inspect.isfunction)]
    for function in methods if inspect.isclass(public) else [public]:
        is_private = function.__name__.startswith("_") and not function.__name__.endswith("__")
        if function.__module__.startswith("dali_adapt") and not is_private:
            typing.get_type_hints(function)


@pytest.mark.parametrize("masks", [frozenset([1]), {1: "mask"}.keys(), range(1, 2)])
def test_masks_may_be_any_collection_that_their_type_admits(masks):
    assert T.Resize(4, masks=masks).masks == (1,)
