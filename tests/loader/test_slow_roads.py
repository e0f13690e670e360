"""An ordinary Dataset is told what would read its data by the batch."""

import re
import shlex
import time

import h5py
import numpy as np
import pytest
from torch.utils.data import Dataset, IterableDataset, StackDataset, Subset

from dali_adapt import ArraySource, HDF5Source, LoaderWarning

from ..helpers import load, write

N = np.arange(12)


class Holder(Dataset):
    def __init__(self, **held):
        vars(self).update(held)

    def __len__(self):
        return len(N)

    def __getitem__(self, row):
        time.sleep(0.002)
        return row

    @property
    def opened(self):
        raise AssertionError("the Dataset's own code has run")


class Slotted:
    __slots__ = ("path",)
    __len__, __getitem__ = Holder.__len__, Holder.__getitem__

    def __init__(self, path):
        self.path = path


class OwnItems(ArraySource):
    def __getitem__(self, row):
        return -super().__getitem__(row)


class OwnSubset(Subset):
    def __getitem__(self, row):
        return self.dataset[row]

    __getitems__ = None


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "my scans.h5", x=N, **{"meta/y": -N})


@pytest.mark.parametrize(
    "make",
    [
        lambda path: Holder(path=path),
        lambda path: Holder(config={"files": [str(path)]}),
        lambda path: Holder(file=h5py.File(path)),
        lambda path: Holder(inner=Holder(group=h5py.File(path)["meta"])),
        lambda path: Subset(Holder() + Holder(path=bytes(path)), [0, 1]),
        Slotted,
    ],
    ids=["path", "in containers", "file", "group", "in wrappers", "slots"],
)
def test_explain_names_the_file_and_a_command(path, make):
    (command,) = re.findall(
        r"holds the HDF5 file .*my scans.h5. `(.*)`", load(make(path)).explain()
    )
    assert shlex.split(command) == ["dali-adapt", "inspect", str(path)]


def test_open_datasets_are_named_in_a_source_that_works(path):
    with h5py.File(path) as file:
        said = load(Holder(x=file["x"], y=file["meta/y"])).explain()
    source = eval(re.search(r"HDF5Source\(.*\)", said)[0], {"HDF5Source": HDF5Source})
    assert [field.tolist() for field in source[:]] == [N.tolist(), (-N).tolist()]


def test_the_advice_names_it_too(path):
    loader = load(Holder(paths=[path, write(path.with_name("b.h5"), x=N)]), 2)
    list(loader)
    assert f"holds the HDF5 file {path} and at least 1 other. `dali-adapt" in loader.stats().advice


def test_nothing_else_is_taken_for_an_hdf5_file(path, tmp_path):
    (tmp_path / "text.h5").write_text("no")
    with h5py.File(path) as closed:
        dataset = closed["x"]
    held = Holder(a=closed, b=dataset, c=tmp_path / "text.h5", d="\0.h5", e="gone.h5", f=N)
    held.itself = held
    assert "HDF5" not in load(held).explain()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda source: Holder(inner=source), r"Holder wraps a source \(HDF5Source\)"),
        (lambda source: Holder(inner=Subset(source, [1])), "Holder wraps a source"),
        (lambda source: OwnSubset(source, [1]), "OwnSubset wraps a source"),
        (lambda source: OwnItems(N), "OwnItems is a source with a __getitem__ of its own"),
        (lambda source: StackDataset(source, N.tolist()), "A source .* is joined with a list"),
    ],
    ids=["wrapper", "of a subset", "subset", "subclass", "stack"],
)
def test_a_source_that_is_read_row_by_row_is_told_what_it_loses(path, make, message):
    loader = load(make(HDF5Source(path, "x")), 4)
    assert re.search(f"{message}.* loses reading by the batch", loader.explain())
    with pytest.warns(LoaderWarning, match=message):
        assert len(list(loader)) == len(loader)


def test_no_warning_where_the_wrapper_may_read_batches_or_a_cache_reads_once(path):
    class Stream(IterableDataset):
        def __init__(self):
            self.source = HDF5Source(path, "x")

        def __iter__(self):
            return iter(self.source[:])

    for loader in (load(Stream(), 4), load(Holder(source=Stream().source), 4, cache="host")):
        assert len(list(loader)) == 3 and "wraps a source" in loader.explain()


def test_a_callable_on_a_whole_part_of_a_stack_gets_it_as_before(path):
    stack = StackDataset(HDF5Source(path, ["x", "meta/y"]), N)
    loader = load(stack, 12, transform={0: lambda part: part[0] - part[1]})
    with pytest.warns(LoaderWarning, match=r"transform\[0\] gives a callable a whole part"):
        ((difference, _),) = loader
    assert difference.tolist() == (2 * N).tolist() and "Name a field" in loader.explain()
