"""States and pickles that releases wrote open, and give the batches that they gave then."""

import io
import json
import pickle
import re
import zipfile

import numpy as np
import pytest
import torch

import dali_adapt
from dali_adapt import pickles
from dali_adapt import transforms as T

from ..helpers import Numbers, require, run_python
from . import cases
from .record import DATA, HERE, STORED_DATA, STORED_URL, with_texts_replaced

RELEASES = sorted(path.parent.name for path in HERE.glob("*/states.json"))
STATES = {one: json.loads((HERE / one / "states.json").read_text()) for one in RELEASES}
pytestmark = pytest.mark.filterwarnings("ignore:The shuffle mixes only|Lookups by the key")


def stored(release, name):
    with zipfile.ZipFile(HERE / release / "pickles.zip") as archive:
        return archive.read(name)


EXPECTED = {release: json.loads(stored(release, "expected.json")) for release in RELEASES}


def each(by_release):
    return [(release, name) for release, named in by_release.items() for name in named]


@pytest.fixture(scope="module")
def database(cluster):
    psycopg, url = require("psycopg"), f"{cluster.url.rpartition('/')[0]}/pinned"
    with psycopg.connect(cluster.url, autocommit=True) as connection:
        connection.execute("CREATE DATABASE pinned")
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(cases.POSTGRES_TABLE)
    return url


@pytest.fixture
def url(name, request):
    return request.getfixturevalue("database") if "postgres" in name else STORED_URL


def assert_as_recorded(got, expected, name):
    got = json.loads(json.dumps(got))
    if got != expected and re.search("regions|Resize", name):  # torch's versions round differently
        numbers = [re.findall(r"\d+", json.dumps(one)) for one in (got, expected)]
        np.testing.assert_allclose(*np.array(numbers, float), atol=1, rtol=0)
    else:
        assert got == expected


def unpickled(release, name, url, data=DATA):
    places = {STORED_DATA: data, STORED_URL: url}
    return pickle.loads(with_texts_replaced(stored(release, f"{name}.pickle"), places))


def described(value, name, url):
    kind, case = name.split(" ", 1)
    if kind == "source":
        return cases.of_source(value, cases.sources(DATA, url)[case][1])
    if kind == "transform":
        return cases.of_transform(value, cases.transforms()[case][1])
    return cases.of_loader(value) if kind == "loader" else cases.of_other(value)


@pytest.mark.parametrize(("release", "name"), each(STATES))
def test_a_state_goes_on_with_the_very_same_batches(release, name, url):
    loader = cases.loaders(DATA, url)[name]()
    loader.load_state_dict(STATES[release][name]["state"])
    assert loader.state_dict() == STATES[release][name]["state"]
    assert_as_recorded(cases.rest(loader), STATES[release][name]["rest"], name)


@pytest.mark.parametrize(("release", "name"), each(EXPECTED))
def test_a_pickle_opens_whole_and_can_be_pickled_again(release, name, url):
    value = unpickled(release, name, url)
    again = pickle.loads(pickle.dumps(value))
    for one in (value, again):
        assert_as_recorded(described(one, name, url), EXPECTED[release][name], name)


@pytest.mark.parametrize(
    ("release", "name"),
    [at for at in each(EXPECTED) if not re.search("memmap|clips|^loader", at[1])],
)
def test_a_pickle_opens_where_its_data_is_out_of_reach(release, name, tmp_path):
    """One object that failed would lose the whole checkpoint."""
    assert repr(unpickled(release, name, STORED_URL, tmp_path / "gone"))


@pytest.mark.parametrize("release", RELEASES)
def test_the_pins_cover_every_public_class_and_the_block_shuffle(release):
    named = b"".join(stored(release, f"{name}.pickle") for name in EXPECTED[release])
    public = {*dali_adapt.__all__, *dali_adapt.transforms.__all__} - {"Source"}  # subclassed
    public -= {"ExternalSource", "Patches", "PerSample", "Segments", "VideoSource"}  # unreleased
    assert [n for n in public if n[0].isupper() and f"\n{n}\n".encode() not in named] == []
    windowed = [one["state"]["order"] for name, one in STATES[release].items() if "windows" in name]
    assert len(windowed) == 6 and all(" blocks " in order for order in windowed)


def classes_named(value):
    named = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("dali_adapt"):
                named.add(name)
            return super().find_class(module, name)

    Watching(io.BytesIO(pickle.dumps(value))).load()
    return named


@pytest.mark.parametrize("name", cases.loaders(DATA, STORED_URL))
def test_a_pickle_names_public_classes_only(name, url):
    loader, resumed = (cases.loaders(DATA, url)[name]() for _ in range(2))
    next(batches := iter(loader)), next(batches)
    resumed.load_state_dict(loader.state_dict())
    upgraded = unpickled("ceceec7", f"loader {name}, within an epoch", url)
    named = classes_named([loader, resumed, upgraded, loader.sampler, loader.batch_sampler])
    assert named <= {*dali_adapt.__all__, *T.__all__}


@pytest.mark.parametrize("kind", ["source csv", "transform Pad", "loader text, fresh"])
def test_a_pickle_of_a_newer_format_says_to_upgrade(kind, monkeypatch):
    value = unpickled("ceceec7", kind, STORED_URL)
    with monkeypatch.context() as later:
        later.setattr(pickles, "VERSION", pickles.VERSION + 1)
        pickled = pickle.dumps(value)
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        pickle.loads(pickled)


@pytest.mark.parametrize("release", RELEASES)
def test_a_new_process_opens_a_checkpoint_before_it_has_imported_the_package(release, tmp_path):
    names = ["loader hdf5 files, in windows, within an epoch", "source sqlite", "other stats"]
    for number, name in enumerate(names):
        pickled = with_texts_replaced(stored(release, f"{name}.pickle"), {STORED_DATA: DATA})
        (tmp_path / str(number)).write_bytes(pickled)
    code = """
        import pickle
        loader, source, stats = (pickle.load(open(name, "rb")) for name in "012")
        print(len(loader), len(source), stats.rows)
    """
    assert run_python(code, cwd=tmp_path).split() == ["30", "60", "60"]


def test_a_transform_stays_on_a_list_of_torchs_safe_globals(tmp_path):
    """That list goes by a class's module, so a public class must keep the one that it had."""
    torch.save(T.RandomCrop(3), tmp_path / "new.pt")
    torch.serialization.add_safe_globals([T.RandomCrop])
    assert torch.load(tmp_path / "new.pt", weights_only=True).size == (3, 3)
    for name, (step, _) in cases.transforms().items():
        assert type(step).__module__.encode() in stored("ceceec7", f"transform {name}.pickle")


def test_a_subclass_may_have_attributes_of_any_ordinary_name():
    source = Numbers(5)
    source._derived = {"length": 1}
    copied = pickle.loads(pickle.dumps(source))
    assert (copied.length, copied._derived) == (5, {"length": 1})
