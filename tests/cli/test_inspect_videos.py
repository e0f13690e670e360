"""The loader that ``inspect`` prints for videos gives clips of their frames."""

import re

import numpy as np
import pytest

from dali_adapt import DataError

from ..helpers import assert_same
from ..sources.video.films import decoded, film, pictures
from .command import inspected, run_its_code


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv", "avi", "ts", "m2ts", "flv", "h264"])
def test_a_video_is_known_by_its_content(tmp_path, capsys, suffix):
    frames = decoded(path := film(tmp_path / f"a.{suffix}"))[0]
    printed = inspected(capsys, path.rename(tmp_path / "recording"))
    assert re.search(r"recording +43 +64 x 48 +h264 +30 +9\n", re.sub(" +\n", "\n", printed))
    assert "VideoSource(" in printed
    assert_same(run_its_code(printed)["source"][1][0].numpy(), frames[16:32])


def test_what_is_slow_or_uneven_is_named(tmp_path, capsys):
    film(tmp_path / "a.mp4", 150, g="150")
    film(tmp_path / "b.mp4", pictures(5, 32, 32), stamps=[0, 1, 5, 6, 9])
    printed = inspected(capsys, tmp_path / "*.mp4", "--fields", "frames,#segment")
    said = " ".join(printed.split())
    assert "2 videos" in said and "uneven" in said
    assert "Keyframes are 77 frames apart" in said and "differ in size" in said
    clip, files = run_its_code(printed)["source"][30]
    assert clip.shape == (5, 3, 32, 32) and files.tolist() == [1] * 5


def test_a_folder_or_a_bad_video(tmp_path, capsys):
    path = film(tmp_path / "a.mp4")
    with pytest.raises(ValueError, match=r"pattern such as .*\*\.mp4"):
        inspected(capsys, tmp_path)
    with pytest.raises(ValueError, match="a video has 'frames'"):
        inspected(capsys, path, "--fields", "frame")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(DataError, match="cut short"):
        inspected(capsys, path)


def test_a_table_is_not_taken_for_a_video(tmp_path, capsys):
    lines = [f"G{number:0183},{number}\n" for number in range(10, 20)]  # as long as MPEG's packets
    (tmp_path / "a.csv").write_text("".join(lines))
    assert {len(line) for line in lines} == {188}
    numbers = run_its_code(inspected(capsys, tmp_path / "a.csv"))["source"][:][-1]
    np.testing.assert_array_equal(numbers[-3:], [17, 18, 19])


def test_a_phone_video_has_the_size_at_which_it_is_shown(tmp_path, capsys):
    film(tmp_path / "a.mp4", turn=(-90, False))
    film(tmp_path / "b.mp4", pictures(20, 48, 64))
    printed = inspected(capsys, tmp_path / "*.mp4")
    assert printed.count("48 x 64") == 2 and "differ in size" not in printed
