"""On a real S3 server."""

import ast
import contextlib
import json
import pickle
import re
import runpy
import shlex
import traceback
from collections import Counter

import numpy as np
import pytest

from benchmarks.s3_server import KEY, SECRET
from dali_adapt import DataError, HDF5Source
from dali_adapt.storage import clients

from ..cli.command import inspected, run_its_code
from ..frameworks.launch import torchrun
from ..helpers import ROOT, assert_same, epoch, load, write

X = np.random.default_rng(0).random((3000, 256), np.float32)
Y = np.arange(len(X))


@pytest.fixture
def name(tmp_path):
    return f"{tmp_path.name}/data.h5"


@pytest.fixture
def url(s3, name, tmp_path):
    return s3.put(name, write(tmp_path / "data.h5", x=X, y=Y))


def assert_an_epoch(source):
    with load(source, 64, True, memory_limit="2MB") as loader:
        x, y = epoch(loader)
    assert_same(np.sort(y), Y)
    assert_same(x, X[y])
    return loader


@contextlib.contextmanager
def fails_without(secrets, kind, match):
    with pytest.raises(kind, match=match) as raised:
        yield
    error, told = raised.value, "".join(traceback.format_exception(raised.value))
    while error:  # also what a traceback leaves out
        told, error = f"{told} {error!r} {vars(error)}", error.__cause__ or error.__context__
    assert not [secret for secret in secrets if secret in told]


def test_a_pattern_of_oddly_named_objects(s3, tmp_path):
    for number, rows in zip((1, 2, 10), np.array_split(Y, 3), strict=True):
        s3.put(f"odd/a b+é%41=/{number}.h5", write(tmp_path / "a.h5", x=X[rows], y=rows))
    source = HDF5Source("s3://bucket/odd/*/*.h5", ["x", "y"], storage_options=s3.options)
    assert_same(source[:][1].numpy(), Y)
    assert_an_epoch(pickle.loads(pickle.dumps(source)))


@pytest.mark.parametrize("way", ["signed", "refusing signed URLs", "with other settings"])
def test_botocore_makes_only_the_requests_that_it_must(s3, url, monkeypatch, counted, way):
    calls, by_botocore, plain = [], clients.S3Client._get_by_botocore, clients.HTTPClient.get
    monkeypatch.setattr(
        clients.S3Client, "_get_by_botocore", lambda *a: calls.append(1) or by_botocore(*a)
    )
    if way != "signed":
        monkeypatch.setattr(clients.HTTPClient, "get", lambda *a: plain(*a[:2], a[2] + "0"))
    more = {"config_kwargs": {"read_timeout": 9}} if way == "with other settings" else {}
    monkeypatch.setenv("AWS_A_STORE_OF_ITS_OWN", way)
    source = HDF5Source(url, ["x", "y"], storage_options={**s3.options, **more})
    assert_an_epoch(source)
    assert len(calls) == 1 if way == "signed" else len(calls) > 100


def test_secrets_show_nowhere(s3, url, name):
    signed = s3.signed(name)
    for path, options in ((url, s3.options), (signed, None)):
        source = HDF5Source(path, ["x", "y"], storage_options=options)
        loader = assert_an_epoch(source)
        shown = [source, source.segment_names, loader, loader.explain(), loader.stats()]
        told = repr(shown) + json.dumps(loader.state_dict())
        assert name in told and not re.search(f"{KEY}|{SECRET}|X-Amz|{signed[-64:]}", told)


@pytest.mark.parametrize(
    ("path", "kind", "match"),
    [
        ("s3://bucket/missing.h5", FileNotFoundError, "No such object.*s3://bucket/missing.h5"),
        ("s3://missing/a.h5", FileNotFoundError, "No such bucket"),
        ("s3://missing/*.h5", FileNotFoundError, "s3://missing/"),
        ("s3://bucket/missing/*.h5", FileNotFoundError, "No object matches"),
        ("s3://bucket", DataError, "a folder"),
        ("s3://bucket/ready", DataError, "not an HDF5 file"),
    ],
)
def test_what_is_not_there(s3, path, kind, match):
    with fails_without([KEY, SECRET], kind, match):
        HDF5Source(path, "x", storage_options=s3.options)


def test_an_empty_object(s3, name):
    with pytest.raises(DataError, match=r"empty|not an HDF5 file"):
        HDF5Source(s3.put(name, b""), "x", storage_options=s3.options)


@pytest.mark.parametrize("wrong", ["key", "secret", "anon", "signature", "pattern"])
def test_refused_credentials(s3, url, name, wrong):
    word = "made-up-and-wrong"
    path, options = url, {**s3.options, "secret" if wrong == "pattern" else wrong: word}
    if wrong == "signature":
        path, options = s3.signed(name) + word, None
    with fails_without([KEY, SECRET, word], PermissionError, "denied.*credentials"):
        HDF5Source(path + "*" * (wrong == "pattern"), "x", storage_options=options)


@pytest.mark.parametrize("change", ["replaced", "removed"])
def test_an_object_that_changes_in_mid_epoch(s3, url, name, tmp_path, change):
    source = HDF5Source(url, ["x", "y"], storage_options=s3.options)
    saved, other = pickle.dumps(source), write(tmp_path / "other.h5", x=-X, y=Y)
    with (
        load(source, 64, True, memory_limit="1MB") as loader,
        fails_without([KEY, SECRET], DataError, f"{name}' has been.* {change}"),
    ):
        for number, (x, y) in enumerate(loader):
            assert_same(x.numpy(), X[y])
            if number == 1:
                s3.put(name, other) if change == "replaced" else s3.remove(name)
    with pytest.raises(DataError, match=f"has been.* {change}"):
        len(pickle.loads(saved))
    s3.put(name, other)
    source.refresh()
    assert_same(source[:][0].numpy(), -X)


def test_inspect_takes_its_settings_from_the_environment(s3, url, monkeypatch, capsys):
    for variable, value in s3.environment.items():
        monkeypatch.setenv(variable, value)
    printed = inspected(capsys, url.replace("data.h5", "*.h5"))
    assert "(3000, 256)" in printed and len(run_its_code(printed)["source"]) == 3000


def test_the_example_resumes_on_another_number_of_ranks(s3, tmp_path, monkeypatch):
    def trained_rows(printed):
        lines = re.findall(r"epoch (\d) rank \d loss \S+ rows (\[.*?\])", printed)
        return Counter((int(epoch), row) for epoch, rows in lines for row in ast.literal_eval(rows))

    for variable, value in s3.environment.items():
        monkeypatch.setenv(variable, value)
    script, folder = ROOT / "examples/object_storage.py", tmp_path / "run"
    data = ("--data", "s3://bucket/example", "--memory-limit", "1MB")
    monkeypatch.syspath_prepend(script.parent)
    runpy.run_path(str(script))["write"](data[1], 1200)
    before = trained_rows(torchrun(script, folder, *data, "--stop-after", 5, ranks=1))
    after = trained_rows(torchrun(script, folder, *data, ranks=2))
    assert before.total() == 5 * 48
    assert before + after == Counter((epoch, row) for epoch in range(2) for row in range(1200))


@pytest.fixture
def manual(s3, tmp_path, monkeypatch):
    """The page on object storage, with the objects, the endpoint and the keys that it names."""
    for variable, value in s3.environment.items():
        monkeypatch.setenv(variable, value)
    for name in ("scans/1.h5", "scans.h5"):
        s3.put(name, write(tmp_path / "a.h5", x=X[:99], y=Y[:99]))
    page = (ROOT / "docs/remote.md").read_text("utf-8")
    ours = {"https://storage.example.com": s3.endpoint, "MY_KEY": KEY, "MY_SECRET": SECRET}
    for placeholder, value in ours.items():
        assert placeholder in page
        page = page.replace(placeholder, value)
    return page


def test_the_manuals_code_for_buckets_runs(manual):
    names = {}
    exec("\n".join(re.findall(r"```py\n(.*?)```", manual, re.S)), names)
    assert len(names["source"]) == sum(len(y) for _, y in names["loader"]) == 99


def test_the_manuals_command_for_buckets_runs(manual, capsys):
    # Blocks marked "py" and "shell" need this server. Those marked "python" and "sh" need none.
    (line,) = re.findall(r"```shell\n(.*?)```", manual, re.S)
    program, command, *arguments = shlex.split(line)
    assert (program, command) == ("dali-adapt", "inspect")
    assert len(run_its_code(inspected(capsys, *arguments))["source"]) == 99
