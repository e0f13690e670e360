import io

import h5py
import numpy as np

from dali_adapt import HDF5Source, Source


def noise(*shape, dtype="u1", seed=0):
    return np.random.default_rng(seed).integers(1, 256, shape).astype(dtype)


def encoded(pixels, kind="PNG", convert=None, **options):
    """From channel-first pixels."""
    from PIL import Image

    image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    (image.convert(convert) if convert else image).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def opened(file, mode="RGB"):
    from PIL import Image

    image = Image.open(io.BytesIO(file))
    return np.atleast_3d(image.convert(mode) if mode else image).transpose(2, 0, 1)


def resized(pixels, size):
    """By Pillow, in floats."""
    from PIL import Image

    planes = pixels.reshape(-1, *pixels.shape[-2:]).astype("f4")
    each = [
        Image.fromarray(plane).resize(size[::-1], Image.Resampling.BILINEAR) for plane in planes
    ]
    return np.reshape(each, (*pixels.shape[:-2], *size))


def grid(height, width):
    """Each pixel holds its own place, counted from 1."""
    return np.indices((height, width)).astype("i2") + 1


def in_hdf5(path, files):
    with h5py.File(path, "w") as file:
        stored = file.create_dataset("image", len(files), h5py.vlen_dtype("u1"))
        for row, one in enumerate(files):
            stored[row] = np.frombuffer(one, "u1")
    return HDF5Source(path, "image")


class Listed(Source):
    """Fields given as lists, whose entries may differ in shape."""

    def __init__(self, **lists):
        super().__init__(list(lists) if len(lists) > 1 else next(iter(lists)))
        self.lists = lists

    def __len__(self):
        return len(next(iter(self.lists.values())))

    def read(self, rows, names):
        return {name: [self.lists[name][row] for row in rows] for name in names}
