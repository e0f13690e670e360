"""The DALI graph that decodes, crops, resizes, flips and normalizes images. One image is a sample.

Nothing in it is random: each sample's parameters are fed beside it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import Pipeline, backend, fn, types

from ...transforms.geometry import Crop, Flip, Operation, Resample
from .pipelines import decoder_threads, new_pipeline


class OperationKind(NamedTuple):
    """An operation without its parameters."""

    name: str
    fill: float | None = None

    @classmethod
    def of(cls, operation: Operation) -> OperationKind:
        if isinstance(operation, Crop):
            return cls("crop") if operation.fill is None else cls("padded crop", operation.fill)
        if isinstance(operation, Resample):
            return cls("resize")
        return cls("mirror" if operation.axis == -1 else "upturn")


@dataclass(frozen=True)
class ImageSpec:
    decoded_channels: int  # 0 where the input is pixels
    layout: str  # of the pixels, as fed or decoded
    dtype: str  # a pipeline's input may not change its type
    operations: tuple[OperationKind, ...]
    statistics: tuple[tuple[float, ...], tuple[float, ...]] | None  # mean and std by channel
    result_layout: str
    most_samples: int
    on_gpu: bool
    decodes_regions: bool = True

    @property
    def crops_in_decoding(self) -> bool:
        may = self.decodes_regions and bool(self.decoded_channels)
        return may and self.operations[:1] == (OperationKind("crop"),)

    @property
    def fused_from(self) -> int:
        """The first of the operations that crop_mirror_normalize takes over."""
        first = len(self.operations)
        for name in ("mirror", "crop") if self.statistics else ():
            if first > self.crops_in_decoding and self.operations[first - 1].name == name:
                first -= 1
        return first


class ImageGraph(NamedTuple):
    pipeline: Pipeline


@cache
def gpu_decodes_regions() -> bool:
    """nvImageCodec 0.9 is reported to crash on that: github.com/NVIDIA/nvImageCodec/issues/55."""
    for cuda in (12, 13):
        with contextlib.suppress(metadata.PackageNotFoundError):
            if metadata.version(f"nvidia-nvimgcodec-cu{cuda}").startswith("0.9."):
                return False
    return True


def build_image_graph(spec: ImageSpec, device_id: int | None) -> ImageGraph:
    # The mixed decoder leaves Huffman decoding, and PNG files, to the pipeline's threads.
    threads = decoder_threads() if spec.on_gpu and spec.decoded_channels else 1
    pipeline = new_pipeline(spec.most_samples, device_id, threads)
    with pipeline:
        node = _pixels(spec)
        for number in range(spec.crops_in_decoding, spec.fused_from):
            node = _applied(node, spec, number)
        if spec.statistics:
            node = _normalized(node, spec, *spec.statistics)
        pipeline.set_outputs(node)
    return ImageGraph(pipeline)


def parameters(
    spec: ImageSpec, operations: Sequence[Operation], sizes: np.ndarray
) -> dict[str, Any]:
    """The graph's inputs beside the images, whose heights and widths are ``sizes``."""
    fed: dict[str, tuple[np.ndarray, type]] = {}
    for number, operation in enumerate(operations):
        if isinstance(operation, Flip):
            fed[f"flipped{number}"] = operation.flipped, np.int32
        elif isinstance(operation, Resample):
            fed[f"size{number}"] = operation.sizes, np.float32
        elif number < spec.fused_from:
            fed[f"start{number}"] = operation.starts, np.int32
            fed[f"size{number}"] = operation.sizes, np.int32
        else:  # as shares of the spare pixels, which DALI rounds back to the same ones
            shares = operation.starts / np.maximum(1, sizes - operation.sizes)
            fed[f"top{number}"] = shares[:, 0], np.float32
            fed[f"left{number}"] = shares[:, 1], np.float32
            fed[f"size{number}"] = operation.sizes, np.float32
        sizes = operation.sizes
    return {name: np.ascontiguousarray(values, dtype) for name, (values, dtype) in fed.items()}


def _fed(name: str, number: int) -> Any:
    return fn.external_source(name=f"{name}{number}")


def _pixels(spec: ImageSpec) -> Any:
    if not spec.decoded_channels:
        node = fn.external_source(name="images", no_copy=True, layout=spec.layout)
        return node.gpu() if spec.on_gpu else node
    files = fn.external_source(name="images", no_copy=True)
    options = {
        "device": "mixed" if spec.on_gpu else "cpu",
        "output_type": types.RGB if spec.decoded_channels == 3 else types.GRAY,
        "jpeg_fancy_upsampling": True,  # as libjpeg does
    }
    if backend.GetSchema("decoders__Image").HasArgument("adjust_orientation"):
        options["adjust_orientation"] = False  # an older DALI never does
    if not spec.crops_in_decoding:
        return fn.decoders.image(files, **options)
    region = {"start": _fed("start", 0), "shape": _fed("size", 0), "axes": [0, 1]}
    return fn.decoders.image_slice(files, **region, **options)


def _applied(node: Any, spec: ImageSpec, number: int) -> Any:
    name, fill = spec.operations[number]
    if name == "resize":
        size = _fed("size", number)
        return fn.resize(node, size=size, interp_type=types.INTERP_LINEAR, antialias=True)
    if name == "mirror":
        return fn.flip(node, horizontal=_fed("flipped", number))
    if name == "upturn":
        return fn.flip(node, horizontal=0, vertical=_fed("flipped", number))
    padding = {} if fill is None else {"out_of_bounds_policy": "pad", "fill_values": float(fill)}
    axes = [spec.layout.index("H"), spec.layout.index("W")]
    start, shape = _fed("start", number), _fed("size", number)
    return fn.slice(node, start=start, shape=shape, axes=axes, **padding)


def _normalized(node: Any, spec: ImageSpec, mean: Sequence[float], std: Sequence[float]) -> Any:
    fused = {}
    for number in range(spec.fused_from, len(spec.operations)):
        if spec.operations[number].name == "mirror":
            fused["mirror"] = _fed("flipped", number)
        else:
            fused["crop"] = _fed("size", number)
            fused["crop_pos_y"], fused["crop_pos_x"] = _fed("top", number), _fed("left", number)
    return fn.crop_mirror_normalize(
        node,
        mean=list(mean),
        std=list(std),
        dtype=types.FLOAT,
        output_layout=spec.result_layout,
        **fused,
    )
