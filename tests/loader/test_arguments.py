import inspect

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import dali_adapt
from dali_adapt import ArraySource, DaliLoader
from dali_adapt import transforms as T
from dali_adapt.loader.arguments import byte_count

from ..helpers import load, require, run_python

SOURCE = ArraySource({"x": np.zeros((6, 3), np.float32), "name": list("abcdef")})


def test_dataloaders_arguments_have_their_places_and_defaults():
    ours = list(inspect.signature(DaliLoader).parameters.values())
    theirs = list(inspect.signature(DataLoader).parameters.values())
    facts = [[(p.name, p.kind, p.default) for p in both] for both in (ours, theirs)]
    assert facts[0][: len(theirs)] == facts[1]
    assert {p.kind for p in ours[len(theirs) :]} == {inspect.Parameter.KEYWORD_ONLY}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batch_size": 2.5}, TypeError, "batch_size"),
        ({"shuffle": "yes"}, ValueError, "shuffle"),
        ({"shuffle": True, "sampler": [0]}, ValueError, "mutually exclusive"),
        ({"batch_size": 2, "batch_sampler": [[0]]}, ValueError, "mutually exclusive"),
        ({"sampler": 3}, TypeError, "iterable"),
        ({"num_workers": -1}, ValueError, "num_workers"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"prefetch_factor": 0}, ValueError, "prefetch_factor"),
        ({"seed": "a"}, TypeError, "seed"),
        ({"generator": 1}, TypeError, "generator"),
        ({"memory_limit": "lots"}, ValueError, "500MB"),
        ({"memory_limit": 0}, ValueError, "memory_limit"),
        ({"backend": "jax"}, ValueError, '"dali" or "torch"'),
        ({"device": "gpu"}, ValueError, '"cuda"'),
        ({"device": "cuda:99"}, ValueError, 'Use device="auto"'),
        ({"transform": {"xx": T.Cast(torch.half)}}, ValueError, "'xx'.*It has 'x'"),
        ({"transform": {2: T.Cast(torch.half)}}, ValueError, "position 2"),
        ({"transform": {"x": 3}}, TypeError, "callable"),
        ({"transform": T.Normalize}, TypeError, "is the class"),
        ({"transform": T.Normalize([0, 0], [1, 1])}, ValueError, "'x'.* 2 values.*3 along"),
        ({"transform": T.Permute(1, 0)}, ValueError, r"shape \(3,\)"),
        ({"transform": {"name": T.Normalize(0, 1)}}, ValueError, "'name' is text"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(options, error, words):
    with pytest.raises(error, match=words):
        load(SOURCE, **options)


def test_cuda_without_a_gpu_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(ValueError, match="device='cuda'"):
        DaliLoader(SOURCE, device="cuda")


@pytest.mark.parametrize(
    ("size", "count"),
    [("200MB", 200_000_000), ("2GiB", 2 << 30), (" 1.5 kib ", 1536), ("7", 7), (2e9, 2 * 10**9)],
)
def test_sizes(size, count):
    assert byte_count("size", size) == count


def test_members():
    loader = load(SOURCE, 4, drop_last=True)
    assert (loader.dataset, loader.batch_size, loader.drop_last) == (SOURCE, 4, True)
    assert (loader.backend, loader.device) == ("torch", torch.device("cpu"))
    assert (len(loader.sampler), loader.batch_sampler.batch_size) == (6, 4)
    assert not isinstance(loader, DataLoader)


def test_auto_is_dali_where_it_is_installed():
    require("nvidia.dali")
    assert DaliLoader(SOURCE, device="cpu").backend == "dali"


def test_every_exported_name_exists():
    for module in (dali_adapt, T):
        assert all(hasattr(module, name) for name in module.__all__)


def test_optional_libraries_are_imported_late_and_may_be_missing():
    printed = run_python(
        """
        import sys
        import numpy as np
        from dali_adapt import ArraySource, DaliLoader, transforms as T
        optional = ("nvidia.dali", "hdf5plugin", "imagecodecs", "pyarrow", "pandas", "psycopg")
        assert not [name for name in sys.modules if name.startswith(optional)]
        sys.modules["nvidia"] = None
        loader = DaliLoader(ArraySource(np.arange(3)), 3, transform=T.Normalize(1, 2))
        print(loader.backend, next(iter(loader)).tolist())
        try:
            DaliLoader(loader.dataset, backend="dali")
        except ImportError as error:
            print(error)
        """
    )
    assert "torch [-0.5, 0.0, 0.5]" in printed and "dali-adapt[dali]" in printed
