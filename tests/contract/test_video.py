"""The contract for videos, whose rows cannot be the floats that the other sources hold."""

import numpy as np
import pytest

from dali_adapt import VideoSource
from dali_adapt import transforms as T

from ..helpers import epoch, load
from ..sources.video.films import B_FRAMES, decoded, film, pictures
from . import test_dense
from .cases import ROWS

FOR_FLOATS = ("test_normalized_values_equal_numpys", "test_fit_equals_numpy")
globals().update(
    {n: t for n, t in vars(test_dense).items() if n.startswith("test_") and n not in FOR_FLOATS}
)


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    folder, parts = tmp_path_factory.mktemp("films"), np.split(pictures(ROWS, 32, 16), [22])
    options = {"x264": f"{B_FRAMES}:open-gop=1"}
    paths = [film(folder / f"{n}.mp4", part, **options) for n, part in enumerate(parts)]
    return paths, decoded(*paths)[0]


@pytest.fixture
def source(films, monkeypatch):
    paths, frames = films
    monkeypatch.setattr(test_dense, "X", frames)
    monkeypatch.setattr(test_dense, "stored", lambda rows, dtype: frames[rows].astype(dtype))
    return VideoSource(paths, ["frames", "#row"])


def test_fitted_and_normalized_values_equal_numpys(source, films, way):
    frames, axes = films[1].astype(float), {"axis": (0, 2, 3), "keepdims": True}
    normalize = T.Normalize.fit(source, "frames")
    x, y = epoch(load(source, 8, shuffle=True, transform=normalize, backend=way))
    expected = (frames - frames.mean(**axes)) / frames.std(**axes)
    np.testing.assert_allclose(x, expected[y], rtol=1e-5, atol=1e-5)
