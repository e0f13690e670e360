"""Crops, flips and resizing against NumPy and Pillow. Draws are read off the results."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dali_adapt import ArraySource, DataError, LoaderWarning
from dali_adapt import transforms as T

from ...helpers import epoch, joined, load
from .pictures import Listed, grid, noise, resized

TYPES = ["u1", "i2", "u2", "f2", "f4", "f8", "i8", "u4", "?"]


def through(images, steps, way, batch_size=8, **options):
    source = ArraySource(images) if isinstance(images, np.ndarray) else Listed(x=images)
    return joined(load(source, batch_size, transform=steps, backend=way, seed=0, **options))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(9, 12), (3, 9, 12), (2, 3, 9, 12), (1, 300, 301)])
def test_a_center_crop_and_certain_flips_are_exact(way, dtype, shape):
    x = (noise(5, *shape) >> 7 * (dtype == "?")).astype(dtype)
    steps = [T.CenterCrop((4, 7)), T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1)]
    top, left = round((shape[-2] - 4) / 2), round((shape[-1] - 7) / 2)
    got = through(x, steps, way, 3)
    assert got.dtype == x.dtype
    assert_array_equal(got, x[..., top : top + 4, left : left + 7][..., ::-1, ::-1])


@pytest.mark.parametrize(
    ("padding", "sides"), [(0, (0, 0, 0, 0)), ((1, 2), (1, 2, 1, 2)), ((0, 1, 2, 0), (0, 1, 2, 0))]
)
def test_a_random_crop_takes_every_place_about_equally_often(way, padding, sides):
    left, top, right, bottom = sides
    image = noise(2, 6, 7)
    padded = np.pad(image, [(0, 0), (top, bottom), (left, right)], constant_values=9)
    places = itertools.product(range(padded.shape[1] - 4), range(padded.shape[2] - 5))
    counts = {padded[:, y : y + 5, x : x + 6].tobytes(): 0 for y, x in places}
    step = T.RandomCrop((5, 6), padding=padding, fill=9)
    for crop in through(np.stack([image] * 100 * len(counts)), step, way, 300):
        counts[crop.tobytes()] += 1
    assert min(counts.values()) > 60 and max(counts.values()) < 140


def test_a_crop_that_lies_wholly_in_the_padding_is_fill(way):
    got = through([noise(1, 2, 2), noise(1, 3, 2)] * 20, T.RandomCrop(2, padding=9, fill=0), way)
    assert got.shape == (40, 1, 2, 2) and (got.reshape(40, -1) == 0).all(axis=1).sum() > 30


@pytest.mark.parametrize(
    ("flip", "axis"), [(T.RandomHorizontalFlip, -1), (T.RandomVerticalFlip, -2)]
)
def test_a_flip_has_its_probability_and_serves_all_frames_of_a_clip(way, flip, axis):
    x = noise(1000, 4, 1, 5, 6)
    got = through(x, flip(0.3), way, 100)
    flipped = (got != x).any(axis=(1, 2, 3, 4))
    assert 250 < flipped.sum() < 350
    assert_array_equal(got[flipped], np.flip(x[flipped], axis))


def assert_resized(got, expected, tolerance):
    """On a GPU, DALI's filter repeats the border where Pillow's is cut off."""
    assert got.shape == expected.shape
    assert_allclose(got[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1], atol=tolerance)
    assert_allclose(got, expected, atol=255 / 4)


@settings(max_examples=15)
@given(
    st.tuples(st.integers(1, 60), st.integers(5, 60)),
    st.tuples(st.integers(1, 60), st.integers(1, 60)),
    st.sampled_from([(), (1,), (3,), (5,), (2, 3)]),
    st.sampled_from(["u1", "u2", "f4", "f8", "i4"]),
)
def test_resizing_agrees_with_pillow(way, size, new, leading, dtype):
    x = noise(2, *leading, *size, dtype=dtype)
    got = through(x, T.Resize(new), way)
    assert got.dtype == x.dtype
    assert_resized(got, resized(x, new), 0.01 if "f" in dtype else 1.01)


@pytest.mark.parametrize("size", [(5, 1), (80, 1), (1, 5), (20, 80)])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_on_the_cpu_the_border_agrees_too(backend, size, dtype):
    x = noise(2, 3, 37, 53, dtype=dtype)
    assert_allclose(through(x, T.Resize(size), backend), resized(x, size), atol=1.01)


def test_images_of_differing_sizes_are_resized_by_their_shorter_side(way):
    images = [noise(3, 20, 31), noise(3, 45, 18), noise(3, 10, 10)]
    got = through(images, [T.Resize(10), T.CenterCrop(10)], way)
    assert_resized(got[0], resized(images[0], (10, 15))[:, :, 2:12], 1.01)
    assert_resized(got[1], resized(images[1], (25, 10))[:, 8:18], 1.01)
    assert_array_equal(got[2], images[2])


def regions(grids):
    """Top, left, height and width, from grids that were enlarged by nearest neighbour."""
    low, high = grids.min(axis=(2, 3)).astype(int), grids.max(axis=(2, 3)).astype(int)
    return np.hstack([low - 1, high - low + 1])


def test_a_random_resized_crop_shares_its_region_with_a_mask(way):
    sizes = [(30, 40), (44, 25), (48, 48)] * 40
    images = [noise(3, *size, seed=n) for n, size in enumerate(sizes)]
    source = Listed(image=images, mask=[grid(*size) for size in sizes])
    step = T.RandomResizedCrop(48, (0.2, 0.6), (0.5, 2), masks=["mask"])
    got, grids = epoch(load(source, 16, transform={("image", "mask"): step}, backend=way, seed=0))
    shares, ratios = [], []
    for image, result, (top, left, height, width) in zip(images, got, regions(grids), strict=True):
        region = image[:, top : top + height, left : left + width]
        assert_resized(result, resized(region, (48, 48)), 1.01)
        shares.append(region.size / image.size)
        ratios.append(width / height)
    assert 0.18 < min(shares) < 0.24 and 0.55 < max(shares) < 0.63
    assert 0.45 < min(ratios) < 0.6 and 1.7 < max(ratios) < 2.2


def test_where_no_region_fits_it_is_the_middle():
    step = T.RandomResizedCrop(64, (0.9, 1), masks=0)
    got = through([grid(6, 60), grid(60, 6)], step, "torch")
    assert regions(got).tolist() == [[0, 26, 6, 8], [26, 0, 8, 6]]


@pytest.mark.parametrize("dtype", ["u1", "i8", "?", "u2"])
def test_a_mask_takes_the_nearest_pixel(way, dtype):
    x = (noise(3, 16, 24) % 3 * 70).astype(dtype)
    expected = torch.nn.functional.interpolate(
        torch.tensor(x * 1.0)[None], (7, 48), mode="nearest-exact"
    )
    assert_array_equal(through(x, T.Resize((7, 48), masks=0), way), expected[0].numpy())


@pytest.mark.parametrize("stored_last", [False, True])
@pytest.mark.parametrize("wanted_last", [False, True])
@pytest.mark.parametrize("padding", [0, 2])
def test_fused_steps_give_what_the_steps_give_one_by_one(way, stored_last, wanted_last, padding):
    x = noise(40, 3, 37, 1001)
    moves = [T.RandomCrop((8, 9), padding=padding), T.RandomHorizontalFlip()]
    mean, std = np.array([100, 110, 120]), np.array([50, 60, 70])
    expected = (through(x, moves, "torch").transpose(0, 2, 3, 1) - mean) / std
    steps = [T.Permute(2, 0, 1)] * stored_last + [*moves, T.Normalize(mean, std)]
    steps += [T.Permute(1, 2, 0)] * wanted_last
    got = through(x.transpose(0, 2, 3, 1).copy() if stored_last else x, steps, way)
    assert got.dtype == "f4"
    assert_allclose(got if wanted_last else got.transpose(0, 2, 3, 1), expected, 1e-5, 1e-5)


def test_other_transforms_may_stand_anywhere_among_them(way):
    images = [noise(3, 8, 9), noise(3, 10, 11)]
    by_pixel = noise(3, 6, 7, dtype="f4")
    steps = [T.Cast(torch.int32), T.Normalize(1, 2), T.CenterCrop((6, 7)), T.Normalize(by_pixel, 4)]
    got = through(images, [*steps, T.RandomVerticalFlip(1), T.Cast(torch.float64)], way)
    crops = np.stack([images[0][:, 1:7, 1:8], images[1][:, 2:8, 2:9]])
    assert_allclose(got, (((crops - 1.0) / 2 - by_pixel) / 4)[:, :, ::-1], 1e-5, 1e-5)


def test_clips_of_differing_lengths_are_padded_after_their_crop(way):
    clips = [noise(2, 1, 8, 8), noise(3, 1, 6, 10)]
    got = through(clips, [T.CenterCrop(6), T.Pad()], way)
    assert_array_equal(got[0], np.concatenate([clips[0][..., 1:7, 1:7], np.zeros((1, 1, 6, 6))]))
    assert_array_equal(got[1], clips[1][..., 2:8])


@pytest.mark.parametrize("steps", [[T.CenterCrop(8)], [T.Resize(8), T.RandomHorizontalFlip(0)]])
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("cache", [None, "host", "device"])
def test_a_batch_is_the_callers_even_where_nothing_changes(way, on_device, steps, ragged, cache):
    x = noise(6, 3, 8, 8)
    kept = x.copy()
    source = Listed(x=list(x)) if ragged else ArraySource(x)
    loader = load(source, 2, transform=steps, backend=way, cache=cache)
    for _ in range(2):
        batches = list(loader)
        assert_array_equal(joined(batches), kept)
        for batch in batches:
            assert batch.is_contiguous() and batch.untyped_storage().nbytes() == batch.nbytes
            batch.zero_()
    assert_array_equal(x, kept)


def test_called_directly_they_draw_from_torch():
    x, step = torch.tensor(noise(20, 1, 9, 9)), T.RandomCrop(4)
    torch.manual_seed(1)
    first, second = step(x), step(x)
    torch.manual_seed(1)
    assert step(x).equal(first) and not second.equal(first)
    assert T.CenterCrop(3)([x[0], x[1, :, :5]]).equal(
        torch.stack([x[0, :, 3:6, 3:6], x[1, :, 1:4, 3:6]])
    )


@pytest.mark.parametrize(
    ("shape", "step", "message"),
    [
        (
            (3, 8, 8),
            T.CenterCrop(9),
            r"CenterCrop.* larger than the image, which is 8 high.*Resize",
        ),
        ((3, 8, 8), T.RandomCrop(11, padding=1), "larger than the image"),
        ((8,), T.Resize(4), r"height and width, but got shape \(8,\).*DecodeImage"),
        ((), T.RandomHorizontalFlip(), "height and width"),
        ((3, 0, 8), T.Resize(4), "empty image"),
        ((3, 8, 8), T.RandomCrop(8, padding=1, fill=-1), "cannot hold -1"),
    ],
)
def test_what_cannot_fit_is_refused_when_the_loader_is_made(shape, step, message):
    with pytest.raises(DataError, match=f"array 'x'.*{message}"):
        load(ArraySource({"x": noise(2, *shape)}), transform={"x": step})


@pytest.mark.parametrize(
    ("odd", "steps", "message"),
    [
        (noise(3, 4, 9), [T.RandomCrop(6)], "larger than the image, which is 4 high"),
        (noise(9), [T.CenterCrop(6)], "height and width"),
        (noise(1, 9, 9), [T.CenterCrop(6), T.Normalize(1, 2)], "Grey and colour"),
        (noise(1, 9, 9), [T.CenterCrop(6), T.Normalize([1, 2, 3], 2)], "Grey and colour"),
        (noise(3, 9, 8), [T.RandomHorizontalFlip()], r"\(3, 9, 8\), but the first.*Resize"),
    ],
)
def test_an_odd_image_is_named_and_takes_only_its_batch(way, odd, steps, message):
    images = [noise(3, 9, 9)] * 12
    images[7] = odd
    batches = iter(load(Listed(x=images), 4, transform=steps, backend=way))
    next(batches)
    with pytest.raises(DataError, match=f"Row 7 of field 'x'.*{message}"):
        next(batches)
    assert len(list(batches)) == 1


def test_channels_last_are_pointed_out():
    with pytest.warns(LoaderWarning, match=r"T.Permute\(2, 0, 1\)"):
        load(ArraySource(noise(2, 32, 32, 3)), transform=T.Resize(16))


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: T.Resize(0), ValueError),
        (lambda: T.Resize(2.5), TypeError),
        (lambda: T.CenterCrop((1, 2, 3)), ValueError),
        (lambda: T.RandomCrop(4, padding=-1), ValueError),
        (lambda: T.RandomCrop(4, fill="black"), TypeError),
        (lambda: T.RandomResizedCrop(4, (1, 0.5)), ValueError),
        (lambda: T.RandomResizedCrop(4, ratio=1), TypeError),
        (lambda: T.RandomHorizontalFlip(2), ValueError),
        (lambda: T.DecodeImage("BGR"), ValueError),
        (lambda: T.Dali(None), TypeError),
        (lambda: load(Listed(a=[1], b=[1]), transform=T.Resize(4, masks="b")), ValueError),
        (lambda: load(Listed(a=[1], b=[1]), transform=T.Resize(4, masks="c")), ValueError),
        (lambda: load(Listed(a=[1]), transform=T.RandomHorizontalFlip), TypeError),
    ],
)
def test_wrong_arguments_are_refused(make, error):
    with pytest.raises(error):
        make()


@pytest.mark.parametrize("step", [T.RandomCrop(8), T.RandomResizedCrop(8, masks=1)])
@pytest.mark.parametrize("ordinary", [False, True])
def test_fields_that_share_a_crop_must_be_of_one_size(backend, step, ordinary):
    images, masks = [noise(3, 20, 24)] * 8, [noise(20, 24)] * 8
    masks[6] = noise(24, 20)
    dataset = list(zip(images, masks, strict=True)) if ordinary else Listed(a=images, b=masks)
    batches = iter(load(dataset, 4, transform={(0, 1): step}, backend=backend))
    next(batches)
    with pytest.raises(DataError, match=r"Row 6 .*20 by 24 pixels and this one 24 by 20"):
        next(batches)


def test_a_forgotten_mask_and_an_unbatched_image_are_pointed_out():
    with pytest.warns(LoaderWarning, match="name the field in masks="):
        load(ArraySource([noise(2, 3, 9, 9), noise(2, 9, 9)]), transform={(0, 1): T.Resize(4)})
    with pytest.warns(LoaderWarning, match="use batch_size=1"):
        list(load([noise(3, 9, 9)], None, transform=T.RandomCrop(4)))


def test_a_sliver_is_not_resized_beyond_the_pixel_limit():
    with pytest.raises(DataError, match=r"Row 0 .*80,000,000 pixels.* 1 high and 6000 wide"):
        through([noise(1, 1, 6000)], [T.Resize(256), T.CenterCrop(224)], "torch")


@pytest.mark.parametrize("after", [T.RandomCrop(20), T.Normalize(np.zeros((3, 24, 24)), 1)])
def test_a_step_after_a_random_resized_crop_sees_the_resized_image(after, way):
    source, steps = ArraySource(np.zeros((4, 3, 32, 32), "u1")), [T.RandomResizedCrop(24), after]
    side = 24 if isinstance(after, T.Normalize) else 20
    assert next(iter(load(source, 2, transform=steps, backend=way))).shape == (2, 3, side, side)
    with pytest.raises(ValueError, match="24 high and 24 wide"):
        load(source, 2, transform=[steps[0], T.CenterCrop(25)], backend=way)


def test_a_cast_is_not_dropped_on_a_guess_at_the_type_of_images(way):
    images = np.fromiter((np.ones((3, 9, n), "f4") for n in (9, 10)), object)
    steps = [T.CenterCrop(8), T.Cast(torch.uint8)]
    assert (
        next(iter(load(ArraySource(images), 2, transform=steps, backend=way))).dtype == torch.uint8
    )


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("shape", [(9, 12), (2, 9, 12), (1, 130, 131)])
def test_complex_values_move_as_their_parts_do(way, dtype, shape):
    real, imaginary = (noise(5, *shape, dtype="f8", seed=seed) for seed in (0, 1))
    x = (real + 1j * imaginary).astype(dtype)
    flips = [T.RandomHorizontalFlip(), T.RandomVerticalFlip()]
    for steps in ([T.RandomCrop(8, padding=2), *flips, T.CenterCrop(6)], [T.RandomResizedCrop(5)]):
        got = through(x, steps, way)
        expected = through(real, steps, way) + 1j * through(imaginary, steps, way)
        assert got.dtype == dtype
        assert_allclose(got, expected, atol=0 if len(steps) > 1 else 1e-2)


def test_complex_values_are_filled_shared_and_conjugated():
    x = (noise(2, 3, 3) * 1j).astype("c8")
    steps = {(0, 1): [T.RandomCrop(5, padding=1, fill=7), T.Resize(5)]}
    ((first, _),) = load(ArraySource([x, x]), 2, transform=steps)
    assert_array_equal(first, np.pad(x, [(0, 0), (1, 1), (1, 1)], constant_values=7))
    flipped = T.RandomHorizontalFlip(1)(torch.from_numpy(x).conj())
    assert_array_equal(flipped, x.conj()[..., ::-1])
