"""Pin a release: ``python -m tests.released.record NAME``, with that release's package installed.

It writes the folder NAME beside this file, which is never changed afterwards.
"""

import contextlib
import io
import json
import pickle
import pickletools
import platform
import sqlite3
import sys
import warnings
import zipfile
from pathlib import Path

import h5py
import numpy as np

from . import cases
from .cases import PIXELS, ROWS, TOKENS, WORDS

HERE = Path(__file__).parent
DATA = HERE / "data"
# A pickle holds these in place of the folders and the server of whoever recorded it.
STORED_DATA, STORED_FOLDER, STORED_URL = "/pinned/data", "/pinned", "postgresql://pinned"


def with_texts_replaced(pickled, replacements):
    """A pickle of protocol 2, as torch.save writes it, with other paths in it."""
    operations = list(pickletools.genops(pickled))
    stops = [start for _, _, start in operations[1:]] + [len(pickled)]
    pieces = []
    for (operation, text, start), stop in zip(operations, stops, strict=True):
        if operation.name != "BINUNICODE":
            pieces.append(pickled[start:stop])
            continue
        for old, new in replacements.items():
            text = text.replace(str(old), str(new))
        encoded = text.encode(errors="surrogatepass")
        pieces.append(b"X" + len(encoded).to_bytes(4, "little") + encoded)
    return b"".join(pieces)


def write_data():
    import pyarrow as pa
    import pyarrow.parquet
    from PIL import Image

    DATA.mkdir()
    n, tokens = np.arange(ROWS), np.fromiter(TOKENS, object)
    np.save(DATA / "x.npy", n * 1.5)
    for part, height in enumerate((4, 6)):
        with h5py.File(DATA / f"part{part}.h5", "w") as file:
            file.attrs["part"] = part
            x = (n[:, None] + [0.25, 0.5] + 100 * part).astype("f4")
            file.create_dataset("x", data=x, chunks=(height, 2), compression="gzip")
            file.create_dataset("y", data=-n, chunks=(height // 2,), compression="gzip")
            file["n"] = n + 100 * part
            ragged = h5py.vlen_dtype("i4")
            file.create_dataset("tokens", data=tokens, dtype=ragged, chunks=(5,), compression=1)
            file.create_dataset("word", data=WORDS, dtype=h5py.string_dtype())
            table = np.array(list(zip(TOKENS, n, strict=True)), [("tokens", ragged), ("n", "i2")])
            file.create_dataset("table", data=table, chunks=(3,), compression=1)
    with h5py.File(DATA / "part0.h5", "a") as file:
        for number in range(14):
            group = file.create_group(f"g{number}")
            group["x"], group["c"] = np.full((1 + number % 3, 2), number), -number
            group.attrs["n"] = number
        files = file.create_dataset("png", 12, h5py.vlen_dtype("u1"))
        for row in range(12):
            Image.fromarray(PIXELS[row].transpose(1, 2, 0)).save(png := io.BytesIO(), "PNG")
            files[row] = np.frombuffer(png.getvalue(), "u1")
    rows = [(k * 3, k // 20, k / 8, k if k % 5 else None, WORDS[k]) for k in range(ROWS)]
    with contextlib.closing(sqlite3.connect(DATA / "data.db")) as database, database:
        database.execute("CREATE TABLE pinned (id INT PRIMARY KEY, series, x, gappy, word, blob)")
        stored = [(*row, bytes([row[0], 0])) for row in rows]
        database.executemany("INSERT INTO pinned VALUES (?, ?, ?, ?, ?, ?)", stored)
        database.execute("CREATE UNIQUE INDEX words ON pinned (word, id)")
        database.execute("CREATE TABLE plain AS SELECT x, word FROM pinned")
    lines = ["id,series,x,gappy,word", *(",".join(map(str, row)) for row in rows)]
    (DATA / "data.csv").write_text("\n".join(lines).replace("None", ""), "utf-8")
    grids = [[[k, 1]] * 2 for k in range(ROWS)]
    table = pa.table({"id": n, "tokens": TOKENS, "grid": grids, "word": WORDS})
    pyarrow.parquet.write_table(table, DATA / "data.parquet", row_group_size=25)


def record(folder, url):
    states, expected, pickles = {}, {}, {}

    def keep(name, value, describe):
        pickled = pickle.dumps(value, 2)
        places = {DATA: STORED_DATA, Path.cwd(): STORED_FOLDER, url: STORED_URL}
        pickles[name] = with_texts_replaced(pickled, places)
        expected[name] = describe(pickle.loads(pickled))

    for name, make in cases.loaders(DATA, url).items():
        loader = make()
        loader.set_epoch(3)
        keep(f"loader {name}, fresh", loader, cases.of_loader)
        batches = iter(loader)
        next(batches), next(batches)
        state = loader.state_dict()
        keep(f"loader {name}, within an epoch", loader, cases.of_loader)
        resumed = make()
        resumed.load_state_dict(state)
        keep(f"loader {name}, resumed", resumed, cases.of_loader)
        states[name] = {"state": state, "rest": cases.rest(resumed)}
        assert states[name]["rest"][0][:2] == cases.first_batches(batches)
    for name, (make, steps) in cases.sources(DATA, url).items():
        keep(f"source {name}", make(), lambda one, steps=steps: cases.of_source(one, steps))
    for name, (step, batch) in cases.transforms().items():
        keep(f"transform {name}", step, lambda one, batch=batch: cases.of_transform(one, batch))
    for name, value in cases.others().items():
        keep(f"other {name}", value, cases.of_other)

    folder.mkdir()
    lines = (f"{json.dumps(name)}: {json.dumps(saved)}" for name, saved in states.items())
    (folder / "states.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    with zipfile.ZipFile(folder / "pickles.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, pickled in pickles.items():
            archive.writestr(f"{name}.pickle", pickled)
        archive.writestr("expected.json", json.dumps(expected))


def main():
    import psycopg

    from benchmarks.cluster import throwaway_cluster

    warnings.filterwarnings("ignore", "The shuffle mixes only|Lookups by the key")
    platform.node = lambda: "another machine"
    if not DATA.exists():
        write_data()
    with throwaway_cluster() as cluster:
        with psycopg.connect(cluster.url, autocommit=True) as connection:
            connection.execute(cases.POSTGRES_TABLE)
        record(HERE / sys.argv[1], cluster.url)


if __name__ == "__main__":
    main()
