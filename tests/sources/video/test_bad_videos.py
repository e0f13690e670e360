"""A bad video gives an error that names the file and the field, and never another picture."""

import os
import pickle
import sys

import numpy as np
import pytest

from dali_adapt import DataError, VideoSource

from ...helpers import assert_same, load, require
from .films import add_silence, decoded, film, overwrite, packed, packets, pictures, remuxed

MUXERS = {
    "plain.mp4": {},
    "fast-start.mp4": {"movflags": "faststart"},
    "fragments.mp4": {"movflags": "frag_keyframe+empty_moov"},
    "plain.mkv": {},
    "live.mkv": {"live": "1"},
    "plain.avi": {},
    "plain.ts": {},
    "plain.m2ts": {},
    "plain.flv": {},
}


@pytest.mark.parametrize("name", MUXERS)
def test_a_video_that_is_cut_short_is_refused_when_it_is_opened(name, tmp_path):
    places = packets(path := film(tmp_path / name, muxer=MUXERS[name]))
    between_frames = [] if name.endswith(("ts", ".flv")) else [places[33][0]]
    for size in (places[37][0] + 9, *between_frames, places[1][0] - 50):
        os.truncate(path, size)
        with pytest.raises(DataError, match=rf"field 'frames'.*{name}.*cut short"):
            VideoSource(path)


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
@pytest.mark.parametrize("number", [10, 11, 12, 19])
@pytest.mark.parametrize("part", ["header", "end"])
def test_damage_costs_only_frames_of_its_own_gop(tmp_path, codec, number, part):
    noise = np.random.default_rng(0).integers(0, 60, (43, 48, 64, 3), np.uint8)
    options = {"qp": "20"} if codec == "libx264" else {"sc_threshold": "1000000000", "b": "4M"}
    frames = decoded(path := film(tmp_path / "a.mp4", pictures(43) // 2 + noise, codec, **options))
    place, size, _ = packets(path)[number]
    skipped = 0 if part == "header" else size // 4
    overwrite(path, place + skipped, bytes(size - skipped))
    source, failed = VideoSource(path), []
    for row in [*range(43), *range(42, -1, -1)]:
        try:
            frame = source[row]
        except DataError as error:
            assert f"'frames' at row {row}" in str(error) and "a.mp4' is damaged" in str(error)
            failed.append(row)
        else:
            assert_same(frame.numpy(), frames[0][row])
    assert failed and set(failed) <= set(range(10, 20))


@pytest.mark.parametrize("number", [1, 23])
def test_a_frame_that_decodes_to_nothing_does_not_renumber_the_others(tmp_path, number):
    """Only decoding all of such a file tells which packets are frames."""
    overwrite(path := packed(tmp_path / "a.avi"), packets(path)[number][0], b"no start")
    with pytest.raises(DataError, match=r"a\.avi' is damaged: a frame near frame"):
        VideoSource(path)


@pytest.mark.parametrize(
    "name", ["plain.mkv", "plain.ts", "plain.m2ts", "plain.flv", "fragments.mp4"]
)
def test_a_damaged_header_does_not_drop_a_frame(tmp_path, name):
    place = packets(path := film(tmp_path / name, muxer=MUXERS[name]))[-1][0]
    place = path.read_bytes().rindex(b"moof") - 4 if name == "fragments.mp4" else place
    overwrite(path, place, b"\x85" if name == "plain.mkv" else bytes(8))  # there, another track
    with pytest.raises(DataError, match=rf"{name}' is damaged"):
        VideoSource(path)


@pytest.mark.parametrize("number", [0, 1])
def test_damage_at_the_start_is_not_taken_for_a_cut(tmp_path, number):
    path = film(tmp_path / "a.mkv", codec="mpeg2video", bf="2")
    place, size, _ = packets(path)[number]
    overwrite(path, place + 4, bytes(size))  # behind the block's header
    with pytest.raises(DataError, match=r"a\.mkv' is damaged"):
        VideoSource(path)[:]


def test_the_loop_goes_on_after_a_damaged_batch(tmp_path):
    frames = decoded(path := film(tmp_path / "a.mp4", 30))[0]
    place, size, _ = packets(path)[11]
    overwrite(path, place, bytes(size))
    batches = iter(load(VideoSource(path), 10))
    assert_same(next(batches).numpy(), frames[:10])
    with pytest.raises(DataError, match="is damaged"):
        next(batches)
    assert_same(next(batches).numpy(), frames[20:])


def test_damage_to_a_frame_that_an_edit_list_hides_is_found(tmp_path):
    path = film(tmp_path / "a.mp4", stamps=range(-3, 40), x264="bframes=0:scenecut=0", qp="5")
    place, size, _ = packets(path)[1]
    overwrite(path, place + size // 4, bytes(size - size // 4))
    with pytest.raises(DataError, match="is damaged"):
        VideoSource(path)[2]


@pytest.mark.parametrize("name", ["a.mkv", "a.ts", "a.avi", "a.flv"])
def test_a_lost_stretch_does_not_renumber_the_frames_after_it(tmp_path, name):
    places = packets(path := film(tmp_path / name, x264="bframes=0:scenecut=0"))
    overwrite(path, places[14][0] - 8, bytes(places[17][0] - places[14][0]))
    with pytest.raises(DataError, match=rf"{name}' (is damaged|has lost data)"):
        VideoSource(path)[:]


@pytest.mark.parametrize("name", ["both.mp4", "both.mkv", "both.ts", "joined.ts", "joined.h264"])
def test_a_video_that_changes_its_size(tmp_path, name):
    suffix = ".h264" if name.endswith(".h264") else ".ts"
    parts = [film(tmp_path / f"{w}{suffix}", pictures(20, w, 32)) for w in (64, 32)]
    if name.startswith("joined"):
        (tmp_path / name).write_bytes(b"".join(part.read_bytes() for part in parts))
    else:
        remuxed(tmp_path / name, *parts)
    with pytest.raises(DataError, match=rf"'frames'.*{name}' changes its size: frame 20 is 32 x"):
        list(load(VideoSource(tmp_path / name), 8))


def test_files_that_hold_no_video(tmp_path):
    with require("av").open(str(tmp_path / "sound.mp4"), "w") as container:
        add_silence(container)
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "page.mp4").write_text("<html>Not found</html>")
    (tmp_path / "notes.txt").write_text("FFmpeg would draw this text.\n" * 200)
    causes = {
        "sound.mp4": "has no video stream, only audio",
        "empty.mp4": "is not a video",
        "page.mp4": "is not a video",
        "notes.txt": "has no video stream",
    }
    for name, cause in causes.items():
        with pytest.raises(DataError, match=f"field 'frames': .*{name}' {cause}"):
            VideoSource(tmp_path / name)


def test_wrong_arguments(tmp_path, monkeypatch):
    path = film(tmp_path / "a.mp4", 3)
    for given, error, words in [
        ((path, "frame"), ValueError, "a video has 'frames'"),
        (([],), ValueError, "empty list"),
        ((3,), TypeError, "path must be"),
        ((tmp_path / "b.mp4",), FileNotFoundError, "its folder has 'a.mp4'"),
        ((tmp_path / "*.mkv",), FileNotFoundError, "No file matches"),
        ((tmp_path,), DataError, r"pass a pattern: .*\*\.mp4"),
        (("s3://bucket/a.mp4",), ValueError, "only local files"),
    ]:
        with pytest.raises(error, match=words):
            VideoSource(*given)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match=r"dali-adapt\[video\]"):
        VideoSource(path)


@pytest.mark.parametrize("change", ["shrink", "replace", "remove", "keep the stamp"])
def test_a_video_that_changes_after_it_was_opened(tmp_path, change):
    source = VideoSource(path := film(tmp_path / "a.mp4"))
    pickled, status, (place, size, _) = pickle.dumps(source), path.stat(), packets(path)[30]
    if change == "shrink":
        os.truncate(path, place)
    elif change == "replace":
        film(tmp_path / "b.mp4", pictures(43, seed=1)).replace(path)
    elif change == "remove":
        path.unlink()
    else:
        overwrite(path, place + size // 2, b"other")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    for read in (lambda: source[35], lambda: pickle.loads(pickled)[35]):
        with pytest.raises(DataError, match=r"'frames'.*a\.mp4.*Make the source again"):
            read()
