"""Telling from an H.264 header whether a packet may be half a frame."""

import pytest

from dali_adapt import VideoSource

from ...helpers import require
from .films import B_FRAMES, film

ENCODINGS = {
    "baseline": {"profile": "baseline"},
    "main": {"profile": "main"},
    "high": {},
    "no b-frames": {"bf": "0"},
    "full chroma": {"pixels": "yuv444p"},
    "ten bits": {"pixels": "yuv420p10le"},
}


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_only_a_whole_progressive_header_promises_whole_frames(tmp_path, name, encoding):
    av = require("av")
    from dali_adapt.sources.video.interlacing import promises_whole_frames

    for scan in ["tff=0"] if encoding == "baseline" else ["tff=0", "tff=1", "fake-interlaced=1"]:
        path = film(tmp_path / name, 5, x264=f"cqm=jvt:{scan}", **ENCODINGS[encoding])
        with av.open(str(path)) as container:
            header = container.streams.video[0].codec_context.extradata
        assert promises_whole_frames(header) == (scan == "tff=0")
        assert not any(promises_whole_frames(header[:size]) for size in range(10))


@pytest.mark.parametrize("flag", "01")
def test_scaling_lists_and_picture_order_cycles_are_stepped_over(flag):
    """x264 writes neither into this header."""
    require("av")
    from dali_adapt.sources.video.interlacing import promises_whole_frames

    lists = "1" + "010" * 16 + "1" + "000010001" + "0000" + "1" + "011" + "1" * 63 + "0"
    cycle = "010" + "0" + "011" + "1" + "011" + "00100" * 2
    bits = "1" + "010" + "11" + "0" + "1" + lists + "1" + cycle + "010" + "0" + "00100" + "011"
    bits = (bits + flag).ljust(200, "10"[int(flag)])
    header = b"\0\0\x01\x67\x64\0\x0a" + int(bits, 2).to_bytes(25, "big")
    assert promises_whole_frames(header) == (flag == "1")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
@pytest.mark.parametrize("interlaced", [0, 1])
def test_only_decoding_counts_interlaced_frames(tmp_path, name, interlaced):
    path = film(tmp_path / name, x264=f"{B_FRAMES}:tff={interlaced}")
    from dali_adapt.sources.video.index import index_of

    assert index_of(str(path)).is_timed != interlaced
    assert len(VideoSource(path)) == 43
