import contextlib
import sqlite3

import h5py
import numpy as np
import pytest

from ..helpers import corpus_files, require, write
from .command import inspected, run, run_its_code

pytestmark = pytest.mark.filterwarnings("ignore::dali_adapt.LoaderWarning")

NASTY = "[red]a'\"\\\x1b[2J\n:smile:$x$"


@pytest.mark.corpus
@pytest.mark.parametrize(
    "path",
    [p for kind in ("hdf5", "sqlite", "csv") for p in corpus_files(kind)],
    ids=lambda p: p.name,
)
def test_it_runs_on_files_that_others_wrote_and_so_does_its_code(path, capsys):
    assert "batch" in run_its_code(inspected(capsys, path))


def test_datasets_what_is_slow_and_the_cure(tmp_path, capsys):
    with h5py.File(tmp_path / "scans.h5", "w") as file:
        for group, rows in (("training", 200), ("testing", 10)):
            options = {"chunks": (10, 1, 20, 20), "compression": "gzip", "shuffle": True}
            file.create_dataset(
                f"{group}/inputs", data=np.ones((rows, 1, 400, 400), "u1"), **options
            )
            file[f"{group}/labels"] = np.arange(rows)
        file["normalization/mean"] = 3.0
    printed = " ".join((text := inspected(capsys, tmp_path / "scans.h5")).split())
    assert (
        "/training/inputs (200, 1, 400, 400) uint8 30.52 MiB chunks of (10, 1, 20, 20)" in printed
    )
    assert "with shuffle, gzip" in printed and "/normalization/mean () float64" in printed
    assert "one row means decoding 10" in printed and "chunks=(1, 1, 400, 400)" in printed
    assert len(run_its_code(text)["source"]) == 200
    chosen = inspected(capsys, tmp_path / "scans.h5", "--group", "testing", "--fields", "labels")
    assert sorted(run_its_code(chosen)["batch"][0].tolist()) == list(range(10))


def test_numbered_groups_are_episodes_or_samples(tmp_path, capsys):
    with (
        h5py.File(tmp_path / "a.h5", "w") as episodes,
        h5py.File(tmp_path / "b.h5", "w") as samples,
    ):
        for n in range(1, 5):
            episodes[f"demo_{n}/seen"], episodes[f"demo_{n}/done"] = np.ones((n, 3)), np.ones(n)
            samples[f"s{n}/x"], samples[f"s{n}/y"] = np.ones((n, 3)), n
    assert len(run_its_code(inspected(capsys, tmp_path / "a.h5"))["source"]) == 10
    assert run_its_code(inspected(capsys, tmp_path / "b.h5"))["batch"][0].shape == (4, 4, 3)


def test_image_files_are_decoded_and_a_pattern_is_joined(tmp_path, capsys):
    require("PIL")
    from ..transforms.images.pictures import encoded, in_hdf5, noise

    for part in range(2):
        in_hdf5(tmp_path / f"{part}.h5", [encoded(noise(3, 20, 30 + n), "JPEG") for n in range(3)])
    assert run_its_code(inspected(capsys, tmp_path / "*.h5"))["batch"][0].shape == (6, 3, 224, 224)


def as_sqlite(path):
    name = '"' + NASTY.replace('"', '""') + '"'
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute(f"CREATE TABLE {name} ({name} INTEGER, holed INTEGER)")
        database.execute(f"INSERT INTO {name} VALUES (7, NULL), (7, 1)")


def as_csv(path):
    path.write_text('"' + NASTY.replace('"', '""') + '",other\n7,1\n7,2\n')


def as_parquet(path):
    require("pyarrow.parquet").write_table(require("pyarrow").table({NASTY: [7, 7]}), path)


@pytest.mark.parametrize(
    "make", [lambda p: write(p, **{NASTY: [7, 7]}), as_sqlite, as_csv, as_parquet]
)
def test_names_stay_text(tmp_path, capsys, make):
    make(path := tmp_path / "[bold]it's\x07.data")
    printed = inspected(capsys, path)
    assert "[red]a" in printed and ":smile:" in printed and "[bold]it" in printed
    assert printed.replace("\n", "").isprintable()
    assert run_its_code(printed)["batch"][0].tolist() == [7, 7]


def test_postgresql_and_its_password(cluster, capsys):
    with require("psycopg").connect(cluster.url) as database:
        database.execute(
            'CREATE TABLE "Inspected" AS SELECT n AS id, array_fill(n, ARRAY[n % 3 + 1]) AS codes,'
            " point(1, 2) AS place FROM generate_series(1, 9) n;"
            ' ALTER TABLE "Inspected" ADD PRIMARY KEY (id)'
        )
    url = cluster.url + ("&" if "?" in cluster.url else "?") + "password=hunter2"
    assert "integer[]" in inspected(capsys, url, "--query", '"Inspected"')
    printed = inspected(
        capsys, url, "--query", 'SELECT * FROM "Inspected"', "--key", "id", "--fields", "codes"
    )
    assert "hunter2" not in printed and "PGPASSWORD" in printed
    printed = inspected(capsys, cluster.url, "--query", '"Inspected"')
    assert "Left out: Column 'place'" in printed
    assert run_its_code(printed)["batch"][1].shape == (9, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "absent.h5"], "No such file"),
        (["inspect", "cut.h5"], "cut short"),
        (["inspect", "empty"], "empty"),
        (["inspect", "a.h5", "--fields", "x", "nope\n"], "no field 'nope\\n'"),
        (["inspect", "a.h5", "--query", "t"], "--query is for a database"),
        (["inspect", "mysql+nope://me:hunter2@nowhere/db"], "mysql+nope://"),
        (["inspect", "a.h5", "postgresql://me:hunter2@nowhere/db"], "unexpected extra"),
        (["bench", "a.h5", "--batch-size", "0"], "--batch-size"),
        (["bench", "a.h5", "--step-ms", "nan"], "--step-ms"),
        (["bench", "a.h5", "--plot", "nowhere/a.png"], "cannot write"),
        (["bench", "--fields", "x"], "need DATA"),
        (["inspect", "a.h5", "--fields", "postgresql://u:hunter2@/db"], "no field"),
        (["inspect", "a.h5", "password = hunter2"], "unexpected extra"),
        (["inspect", "/dev/null"], "a pipe or a device"),
        (["inspect", "."], "is a folder"),
        (["bnech"], "No such command"),
    ],
    ids=str,
)
def test_bad_input_is_one_line_and_a_failure(tmp_path, arguments, message, monkeypatch, capsys):
    from dali_adapt.cli import main

    whole = write(tmp_path / "a.h5", x=np.ones(1000)).read_bytes()
    (tmp_path / "cut.h5").write_bytes(whole[:3000])
    (tmp_path / "empty").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["dali-adapt", *arguments])
    monkeypatch.setattr(main, "stop_at_once_on_signals", lambda: None)
    with pytest.raises(SystemExit) as stopped:
        main.main()
    out, err = capsys.readouterr()
    assert stopped.value.code and not out
    assert err.count("\n") == 1 and message in err and "hunter2" not in err


def test_a_failure_in_a_process_of_its_own_has_no_traceback(tmp_path):
    done = run("inspect", tmp_path / "absent.h5")
    assert done.returncode == 1 and done.stderr.count("\n") == 1


LAYOUTS = {
    "pictures": (
        {
            f"case{n}/{name}": shape
            for n in range(3)
            for name, shape in (("image", (16, 16, 3)), ("mask", (16, 16)))
        },
        [(3, 16, 16, 3), (3, 16, 16)],
    ),
    "splits": ({"train/x": (4, 2), "test/x": (9, 2), "val/x": (5, 2)}, [(4, 2)]),
    "suffixes": (
        {"X_train": (4, 2), "y_train": (4,), "X_test": (4, 3), "y_test": (4,)},
        [(4, 2), (4,)],
    ),
    "nested": (
        {
            f"data/demo_{n}/{name}": (n, width)
            for n in (1, 2)
            for name, width in (("obs/x", 5), ("actions", 2))
        },
        [(3, 5), (3, 2)],
    ),
    "many": ({**{f"f{n}": (4, 2) for n in range(12)}, "label": (4,)}, [(4, 2)] * 7 + [(4,)]),
    "matlab": ({"x": (3, 8, 20), "y": (1, 20)}, [(20, 3, 8), (20, 1)]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_common_layouts_are_recognized(tmp_path, capsys, layout):
    stored, shapes = LAYOUTS[layout]
    path = write(
        tmp_path / "a.h5", **{name: np.ones(shape, "u1") for name, shape in stored.items()}
    )
    guessed = run_its_code(printed := inspected(capsys, path))
    assert [field.shape for field in guessed["batch"]] == shapes
    assert f"# {shapes[0][0]} rows: uint8 of shape {shapes[0][1:]}" in printed
    named = ",".join(guessed["source"]._fields().entries)
    assert [
        f.shape for f in run_its_code(inspected(capsys, path, "--fields", named))["batch"]
    ] == shapes
