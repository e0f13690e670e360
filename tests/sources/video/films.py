"""Videos that FFmpeg's encoders write, and the oracle: decoding a whole file in order."""

from fractions import Fraction

import numpy as np

from ...helpers import require

B_FRAMES = "scenecut=0:b-adapt=0:bframes=3"


def pictures(count, width=64, height=48, seed=0):
    """A pattern that drifts, so that frames lean on each other and no two are alike."""
    across = np.arange(width + count)
    scene = 110 + 80 * np.sin(across / 5)[:, None] * np.cos(np.arange(height) / 4)[:, None, None]
    scene = (scene + np.random.default_rng(seed).integers(0, 40, (height, len(across), 3))) % 256
    return np.stack([scene[:, shift : shift + width] for shift in range(count)]).astype(np.uint8)


def film(path, frames=43, codec="libx264", *, stamps=None, muxer=None, audio=False, **options):
    """``stamps`` are in thirtieths of a second. ``x264`` is short for its parameters. ``turn`` is
    the degrees by which a player turns it to the left, and whether that then mirrors it."""
    av = require("av")
    frames = pictures(frames) if isinstance(frames, int) else frames
    pixels, turn = options.pop("pixels", "yuv420p"), options.pop("turn", None)
    if codec == "libx264":
        options = {"x264-params": options.pop("x264", B_FRAMES), **options}
    with av.open(str(path), "w", options=muxer or {}) as container:
        stream = container.add_stream(codec, 30, options={"g": "10", **options})
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pixels
        stream.thread_count = 1
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        if audio:
            add_silence(container)
        for stamp, picture in zip(stamps or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture))
            frame.pts, frame.time_base = stamp, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def add_silence(container):
    stream = container.add_stream("aac", 8000, layout="mono")
    frame = require("av").AudioFrame.from_ndarray(np.zeros((1, 8000), "f4"), "fltp", "mono")
    frame.sample_rate, frame.pts = 8000, 0
    container.mux([*stream.encode(frame), *stream.encode()])


def remuxed(path, *originals, skip=0):
    """The packets of some files, one after another and not encoded again, less the first few."""
    av, offset = require("av"), 0
    with av.open(str(path), "w") as container:
        for original in originals:
            with av.open(str(original)) as given:
                if not container.streams:
                    stream = container.add_stream_from_template(given.streams.video[0])
                packets = [packet for packet in given.demux(video=0) if packet.size]
                for packet in packets[skip:]:
                    packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                    packet.stream = stream
                    container.mux(packet)
                offset += given.streams.video[0].duration + 9000
    return path


def packed(path):
    """As DivX stores B-frames, in HMDB51 for one: with the frame before, and then a placeholder."""
    av, placeholder = require("av"), b"\0\0\1\xb6\x50\x4f"
    plain = film(path.with_stem("plain"), codec="mpeg4", bf="1", b="2M", sc_threshold="1000000000")
    with av.open(str(plain)) as given, av.open(str(path), "w") as container:
        stream = container.add_stream_from_template(given.streams.video[0])
        stored = []
        for packet in (packet for packet in given.demux(video=0) if packet.size):
            data = bytes(packet).replace(b"\xb2Lavc", b"\xb2DivX503b1393p")
            if data[data.index(b"\0\0\1\xb6") + 4] >> 6 == 2:  # a B-frame
                stored[-1][0] += data
                data = placeholder
            stored.append([data, packet.is_keyframe])
        for number, (data, is_keyframe) in enumerate(stored):
            packet = av.Packet(data)
            packet.pts = packet.dts = number
            packet.time_base, packet.is_keyframe = given.streams.video[0].time_base, is_keyframe
            packet.stream = stream
            container.mux(packet)
    return path


def decoded(*paths):
    """All frames, channel-first, and their times."""
    frames, times = [], []
    for path in paths:
        with require("av").open(str(path)) as container:
            container.streams.video[0].thread_count = 1
            for frame in container.decode(video=0):
                frames.append(frame.to_ndarray(format="rgb24", threads=1).transpose(2, 0, 1))
                times.append(frame.time)
    return np.stack(frames), np.array(times)


def packets(path):
    """Each one's place, size and time stamp, in the file's order."""
    with require("av").open(str(path)) as container:
        return [(one.pos, one.size, one.pts) for one in container.demux(video=0) if one.size]


def overwrite(path, place, data):
    with open(path, "r+b") as file:
        file.seek(place)
        file.write(data)
