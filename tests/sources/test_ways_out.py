"""An error names a way out, and that way works."""

import io
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import ConcatDataset

from dali_adapt import ArraySource, DataError, TableSource
from dali_adapt import transforms as T

from ..helpers import load, require


def test_a_hugging_face_table_that_holds_only_paths(tmp_path):
    datasets = require("datasets")
    require("PIL.Image").new("RGB", (3, 2), (1, 2, 3)).save(path := tmp_path / "a.png")
    dataset = datasets.Dataset.from_dict({"image": [str(path)]})
    table = dataset.cast_column("image", datasets.Image()).with_format("arrow")[:]
    with pytest.raises(DataError, match=r'"image\.path"'):
        list(load(TableSource(table, "image"), transform=T.DecodeImage()))
    steps = [T.PerSample(lambda name: Path(name).read_bytes()), T.DecodeImage()]
    (images,) = load(TableSource(table, "image.path"), transform=steps)
    assert images[0, :, 0, 0].tolist() == [1, 2, 3]


def test_paths_in_an_array_source():
    with pytest.raises(DataError, match=r"str\(\) for a path"):
        ArraySource({"file": [Path("a.png")]})
    assert ArraySource({"file": [str(Path("a.png"))]})[0] == {"file": "a.png"}


def test_a_table_that_is_joined_to_arrays_of_another_type():
    require("pyarrow")

    def both(**options):
        table = TableSource(io.BytesIO(b"x\n0.25\n"), "x", **options)
        return ConcatDataset([ArraySource(np.ones(1, np.float32)), table])

    with pytest.raises(DataError, match="dtypes="):
        list(load(both(), 2))
    assert [x.tolist() for x in load(both(dtypes={"x": "float32"}), 2)] == [[1, 0.25]]
