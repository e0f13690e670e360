"""Video files, and how to load clips of them."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from typing import Any

import numpy as np

from ...runtime.formatting import counted
from ...sources.clips import Clips
from ...sources.video.source import VideoSource
from .recipe import Choice, Recipe, Survey, Wrapper, split_names

START_BYTES = 3 * 192 + 5
_SIGNATURES = re.compile(
    rb"\0...(?:ftyp|moov|mdat|wide|free)"  # MP4 and QuickTime
    rb"|\x1a\x45\xdf\xa3|RIFF....AVI |FLV\x01|OggS\0|\x30\x26\xb2\x75"  # Matroska, ..., WMV
    rb"|\0{2,3}\x01"  # MPEG program streams, and bare H.264
    rb"|YUV4MPEG2 |DKIF\0"  # Y4M and IVF
    rb"|(?=.*\0)(?:(?:G.{187}){3}|(?:....G.{187}){3}....)G",  # transport streams: .ts and .mts
    re.S,
)
_CLIP_FRAMES, _BATCH_SIZE = 16, 8
_MOST_FRAMES_BETWEEN_KEYFRAMES = 4 * _CLIP_FRAMES
_HEADER = ["file", "frames", "size", "codec", "frames a second", "keyframe every"]


def is_video(start: bytes) -> bool:
    """By the first ``START_BYTES`` of a file."""
    return bool(_SIGNATURES.match(start))


def survey_video(data: str, choice: Choice) -> Survey:
    source = VideoSource(data)  # once, since it reads the files through
    indexes = source._indexes()
    survey = Survey(f"{counted(len(indexes), 'video')} at {data!r}", _HEADER)
    for path, index in zip(source.segment_names, indexes, strict=True):
        frames, size = len(index.times), f"{index.shape[2]} x {index.shape[1]}"
        apart = f"{frames / len(index.starts):,.0f}"
        row = [os.path.basename(path), f"{frames:,}", size, index.codec, _rate(index), apart]
        survey.rows.append(row)
    spacing = len(source) // sum(len(index.starts) for index in indexes)
    if spacing > _MOST_FRAMES_BETWEEN_KEYFRAMES:
        survey.slow.append(
            f"Keyframes are {spacing:,} frames apart, and each clip is decoded from the one before "
            'it. Cure: cache="disk", or encode again with ffmpeg -i old -g 16 new.mp4.'
        )
    if decoded := sum(not index.is_timed for index in indexes):
        survey.slow.append(
            f"Making the source decodes all of {counted(decoded, 'file')}, whose time stamps do "
            "not tell the frames. Cure: pickle the source, or encode again as H.264 in MP4."
        )
    is_uneven = len({index.shape for index in indexes}) > 1
    if is_uneven:
        survey.remarks.append(
            "The videos differ in size. For batches of several clips, give them one size with "
            "transform=T.Resize((height, width)) or a crop."
        )

    def opened(_: str, fields: Any) -> VideoSource:
        return source._with_fields(fields)

    opened.__name__ = VideoSource.__name__  # for the code that is printed
    span = min(_CLIP_FRAMES, *(len(index.times) for index in indexes))
    clips = Wrapper(Clips, (span,), {"step": span}, _BATCH_SIZE)
    fields = split_names(choice.fields, ()) or ["frames", "time"]
    recipe = Recipe(opened, (data,), fields, one_at_a_time=is_uneven)
    survey.settle(replace(recipe, wrapper=clips) if span > 1 else recipe, True)
    return survey


def _rate(index: Any) -> str:
    gaps = np.diff(index.times)
    if not len(gaps) or not np.isfinite(gaps).all():
        return ""
    is_steady = gaps.max() < 1.5 * gaps.min()  # Matroska rounds its time stamps to milliseconds
    return f"{1 / gaps.mean():.3g}" + ("" if is_steady else ", uneven")
