"""Whichever frames are asked for, they are those of decoding the whole file in order."""

import gc
import os
import pickle

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset

from dali_adapt import Clips, DataError, TableSource, VideoSource
from dali_adapt import transforms as T

from ...helpers import assert_same, epoch, load, require
from .films import B_FRAMES, decoded, film, packed, pictures, remuxed

OPEN_GOP = f"{B_FRAMES}:open-gop=1"
UNEVEN = np.cumsum(np.random.default_rng(0).integers(1, 9, 43)).tolist()
X265 = {"x265-params": "log-level=none:keyint=10:pools=none:frame-threads=1", "preset": "fast"}


def cut(path, packets, **options):
    """As ``ffmpeg -ss ... -c copy`` leaves it, or a recording that began in mid-stream."""
    return remuxed(path, film(path.with_stem("whole"), **options), skip=packets)


KINDS = {
    "b-frames.mp4": film,
    "no-b-frames.mp4": lambda path: film(path, x264="bframes=0"),
    "open-gop.mp4": lambda path: film(path, x264=OPEN_GOP),
    "open-gop.mkv": lambda path: film(path, x264=OPEN_GOP, audio=True),
    "open-gop.ts": lambda path: film(path, x264=OPEN_GOP),
    "open-gop.h264": lambda path: film(path, x264=OPEN_GOP),
    "b-frames.avi": film,
    "b-frames.flv": film,
    "slices.mov": lambda path: film(path, x264=f"{B_FRAMES}:slices=3", audio=True),
    "interlaced.mp4": lambda path: film(path, x264=f"{B_FRAMES}:tff=1"),
    "intra-refresh.mp4": lambda path: film(path, x264="intra-refresh=1:bframes=0"),
    "uneven-rate.mp4": lambda path: film(path, stamps=UNEVEN),
    "uneven-rate.mkv": lambda path: film(path, stamps=UNEVEN),
    "live.mkv": lambda path: film(path, muxer={"live": "1"}),
    "edit-list.mp4": lambda path: film(path, stamps=range(-13, 30)),
    "edit-list-open-gop.mp4": lambda path: film(path, stamps=range(-19, 24), x264=OPEN_GOP),
    "late-start.mp4": lambda path: film(path, stamps=range(60, 103)),
    "fragments.mp4": lambda path: film(path, muxer={"movflags": "frag_keyframe+empty_moov"}),
    "cut-at-an-open-gop.mp4": lambda path: cut(path, 9, x264=OPEN_GOP),
    "cut-within-a-gop.mp4": lambda path: cut(path, 4),
    "mpeg2-cut-at-an-open-gop.ts": lambda path: cut(path, 10, codec="mpeg2video", bf="2"),
    "mpeg2-cut-within-a-gop.ts": lambda path: cut(path, 4, codec="mpeg2video", bf="2"),
    "mpeg4-cut-at-an-open-gop.mp4": lambda path: cut(path, 10, codec="mpeg4", bf="2", b="2M"),
    "camcorder.m2ts": lambda path: film(path, audio=True),
    "still.mp4": lambda path: film(path, pictures(1).repeat(43, axis=0)),
    "one-frame.mp4": lambda path: film(path, 1),
    "odd-size.mp4": lambda path: film(path, pictures(23, 37, 21), pixels="yuv444p"),
    "narrow.mp4": lambda path: film(path, pictures(23, 34, 22), colorspace="bt709"),
    "ten-bits.mp4": lambda path: film(path, pixels="yuv420p10le"),
    "hevc.mp4": lambda path: film(path, codec="libx265", **X265),
    "vp8.webm": lambda path: film(path, codec="libvpx"),
    "vp9.webm": lambda path: film(path, codec="libvpx-vp9", speed="8"),
    "av1.mp4": lambda path: film(path, pictures(23, 64, 64), "libsvtav1", preset="12"),
    "mpeg4.mp4": lambda path: film(path, codec="mpeg4", bf="2"),
    "mpeg4.avi": lambda path: film(path, codec="mpeg4", bf="2"),
    "packed.avi": packed,
    "mpeg2.mpg": lambda path: film(path, codec="mpeg2video", bf="2"),
    "mjpeg.avi": lambda path: film(path, codec="mjpeg", pixels="yuvj420p"),
    "ffv1.mkv": lambda path: film(path, codec="ffv1", pixels="gray"),
    "palette.gif": lambda path: film(path, 12, "gif", pixels="rgb8"),
}


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    folder = tmp_path_factory.mktemp("films")
    return [film(folder / f"take{n}.mp4", pictures(25 + n, seed=n)) for n in (2, 9, 10)]


@pytest.fixture
def sent(monkeypatch):
    """The rows whose packets went to a decoder, and those that were converted to RGB."""
    require("av")
    from dali_adapt.sources.video.colours import Converter
    from dali_adapt.sources.video.decoder import Decoder

    receive, write, rows = Decoder._receive, Converter.write, {"decoded": [], "converted": []}

    def received(self, frames):
        rows["decoded"] += [frame.pts for frame in frames]
        receive(self, frames)

    def written(self, frame, out):
        rows["converted"].append(frame.pts)
        write(self, frame, out)

    monkeypatch.setattr(Decoder, "_receive", received)
    monkeypatch.setattr(Converter, "write", written)
    return rows


def open_videos(folder):
    """Only those of one test, since the loader of another may still be closing its own."""
    return [one for one in psutil.Process().open_files() if one.path.startswith(str(folder))]


@pytest.mark.parametrize("name", KINDS)
def test_any_frames_equal_those_of_the_whole_file(name, tmp_path):
    frames, times = decoded(path := KINDS[name](tmp_path / name))
    source, random = VideoSource(path, ["frames", "time"]), np.random.default_rng(1)
    assert len(source) == len(frames)
    for row in [*range(len(frames)), *random.permutation(len(frames))]:
        assert_same(source[row][0].numpy(), frames[row])
    for _ in range(8):
        start, step = random.integers(len(frames)), random.integers(1, 5)
        for rows in (np.arange(len(frames))[start::step][:7], random.integers(0, len(frames), 5)):
            assert_same(source[rows][0].numpy(), frames[rows])
    if not name.endswith((".h264", ".avi")):
        assert_same(source.column("time").numpy(), times)
    else:  # their frames have no time stamps, or those of the order of decoding
        np.testing.assert_allclose(np.diff(source.column("time")), 1 / 30)


@pytest.mark.parametrize("name", [n for n in KINDS if "open" in n or "hevc" in n or "mpeg4" in n])
def test_a_late_frame_is_decoded_from_its_own_keyframe(name, tmp_path, sent):
    source = VideoSource(KINDS[name](tmp_path / name))
    source[len(source) - 5]
    assert 0 < len(sent["decoded"]) <= 12


def test_a_clip_is_one_run_and_only_its_frames_are_converted(tmp_path, sent):
    source = VideoSource(film(tmp_path / "long.mp4", g="30"))
    source[list(range(20, 36, 2))]
    assert sent["converted"] == list(range(20, 36, 2))
    assert len(set(sent["decoded"])) == len(sent["decoded"]) < 30  # not frames that none leans on


def test_frame_after_frame_goes_on_without_seeking(tmp_path, sent):
    source = VideoSource(film(tmp_path / "long.mp4", g="100"))
    for row in range(43):
        source[row]
    assert len(sent["decoded"]) <= 44


def test_a_pattern_gives_a_segment_for_each_file_in_natural_order(films):
    source = VideoSource(films[0].with_name("take*.mp4"), {"x": "frames", "file": "#segment"})
    assert source.segments == [range(27), range(27, 61), range(61, 96)]
    assert source.segment_names == list(map(str, films))
    assert source.column("file").tolist() == [0] * 27 + [1] * 34 + [2] * 35
    assert_same(source.column("x").numpy(), decoded(*films)[0])
    assert VideoSource(films, "#row").column("#row").tolist() == list(range(96))
    assert "h264 video decoded by PyAV" in load(source, 4).explain()


@pytest.mark.filterwarnings("ignore:The shuffle mixes")
@pytest.mark.parametrize("options", [{}, {"memory_limit": "600kB"}, {"cache": "disk"}], ids=str)
@pytest.mark.parametrize("per_segment", [None, 3])
def test_clips_with_a_table_of_actions(films, backend, options, per_segment):
    frames, actions = decoded(*films)[0], np.random.default_rng(0).random((96, 2))
    table = require("pyarrow").table({"x": actions[:, 0], "y": actions[:, 1]})
    joined = StackDataset(
        seen=VideoSource(films), row=VideoSource(films, "#row"), do=TableSource(table, "x")
    )
    window = {"seen": [-4, -2, 0], "row": 0, "do": range(3)}
    clips = Clips(joined, window, per_segment=per_segment)
    anchors = []
    for batch in load(clips, 4, shuffle=True, backend=backend, **options):
        rows = batch["row"].numpy()[:, None]
        assert_same(batch["seen"].numpy(), frames[rows + np.array([-4, -2, 0])])
        np.testing.assert_allclose(batch["do"], actions[rows + np.arange(3), 0], rtol=1e-6)
        anchors += rows[:, 0].tolist()
    possible = {*range(4, 25), *range(31, 59), *range(65, 94)}
    assert len(set(anchors)) == len(anchors) == (9 if per_segment else len(possible))
    assert set(anchors) <= possible


@pytest.mark.filterwarnings("ignore:The shuffle mixes")
def test_the_block_shuffle_decodes_each_frame_once(films, sent):
    loader = load(VideoSource(films, ["frames", "#row"]), 4, True, memory_limit="600kB")
    loader.dataset._reader().reads_ahead = False  # or the next epoch's frames would count too
    frames, rows = epoch(loader)
    assert sorted(rows) == list(range(96)) != rows.tolist()
    assert_same(frames, decoded(*films)[0][rows])
    assert len(sent["decoded"]) == 96


def test_scattered_clips_are_decoded_straight_into_their_batch(films, backend):
    frames, window = decoded(*films)[0], {"frames": [2, 0, 2], "#row": 0}
    clips = Clips(VideoSource(films * 8, ["frames", "#row"]), window, per_segment=2)
    assert "a window at a time" in load(clips, 4, True, memory_limit="4MB").explain()
    loader = load(clips, 4, True, memory_limit="600kB", backend=backend)
    assert "a window at a time" not in loader.explain()
    seen, rows = epoch(loader)
    assert len(set(rows)) == 48
    assert_same(seen, frames[rows[:, None] % 96 + np.array([2, 0, 2])])


def test_videos_of_several_sizes_make_batches_once_they_are_resized(films, tmp_path, backend):
    paths = [films[0], film(tmp_path / "small.mp4", pictures(12, 32, 32))]
    source, whole = VideoSource(paths), [decoded(path)[0] for path in paths]
    assert_same(source[26].numpy(), whole[0][26])
    assert_same(source[27:].numpy(), whole[1])
    crops = np.concatenate([whole[0][..., 16:32, 24:40], whole[1][..., 8:24, 8:24]])
    loader = load(source, 5, transform=T.CenterCrop(16), backend=backend)
    assert_same(torch.cat(list(loader)).numpy(), crops)
    clips = load(Clips(source, 3, step=3), 5, transform=T.CenterCrop(16), backend=backend)
    assert_same(torch.cat(list(clips)).flatten(0, 1).numpy(), crops)
    with pytest.raises(DataError, match="frames"):
        list(load(source, 5, backend=backend))


def test_open_decoders_are_bounded_over_all_sources_and_returned(films, tmp_path):
    from dali_adapt.sources.video.decoder import MOST_IDLE_DECODERS

    paths = [tmp_path / f"{number}.mp4" for number in range(MOST_IDLE_DECODERS + 8)]
    for path in paths:
        path.write_bytes(films[0].read_bytes())
    firsts = ConcatDataset([Subset(VideoSource(path), [3]) for path in paths])
    assert not open_videos(tmp_path)
    with load(firsts, 4) as loader:
        assert len(list(loader)) == 10
        assert MOST_IDLE_DECODERS // 2 < len(open_videos(tmp_path)) <= MOST_IDLE_DECODERS
    assert not open_videos(tmp_path)
    firsts[0]
    del firsts, loader
    gc.collect()
    assert not open_videos(tmp_path)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers_do_not_share_their_parents_decoder(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (40, 96, 96, 3), np.uint8)
    frames = decoded(path := film(tmp_path / "a.mp4", noise, g="40", qp="5"))[0]  # past a buffer
    source = VideoSource(path)
    source[0], source[1]
    workers = DataLoader(source, 2, num_workers=2, multiprocessing_context="fork")
    assert_same(torch.cat(list(workers)).numpy(), frames)
    assert_same(torch.stack([source[row] for row in range(2, 40)]).numpy(), frames[2:])


def test_a_pickle_is_small_and_needs_no_second_pass_over_the_files(films, monkeypatch):
    source = VideoSource(films)
    source[5]
    pickled = pickle.dumps(source)
    monkeypatch.setattr("dali_adapt.sources.video.index.index_of", None)
    assert_same(pickle.loads(pickled)[:].numpy(), decoded(*films)[0])
    assert len(pickled) < 5000


def test_a_state_belongs_to_its_videos(films):
    state = load(VideoSource(films), 4).state_dict()
    load(VideoSource(films), 4).load_state_dict(state)
    with pytest.raises(ValueError, match="other data"):
        load(VideoSource(films[::-1]), 4).load_state_dict(state)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_phone_video_is_turned_as_a_player_shows_it(tmp_path, degrees, mirrored):
    path = film(tmp_path / "a.mov", 12, turn=(degrees, mirrored))
    shown = np.rot90(decoded(path)[0], degrees // 90, (2, 3))[..., :: -1 if mirrored else 1]
    assert_same(pickle.loads(pickle.dumps(VideoSource(path)))[:].numpy(), shown)


def test_upright_and_turned_videos_share_a_batch_but_no_cache(tmp_path):
    turned = film(tmp_path / "a.mp4", 12, turn=(-90, False))
    upright = film(tmp_path / "b.mp4", pictures(12, 48, 64))
    shown = np.concatenate([np.rot90(decoded(turned)[0], -1, (2, 3)), decoded(upright)[0]])
    frames, rows = epoch(load(VideoSource([turned, upright], ["frames", "#row"]), 5, True))
    assert_same(frames, shown[rows])
