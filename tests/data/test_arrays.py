"""Image datasets in .npz files."""

import io
import zipfile

import numpy as np
import pytest
from conftest import load_splits
from hypothesis import given
from hypothesis import strategies as st

from cfimg import CfimgError
from cfimg.data.datasets import find_source, load_dataset_splits
from cfimg.data.intensity import compute_intensity_stats, infer_intensity_range
from cfimg.data.preprocessing import Preprocessing
from cfimg.options import DataOptions

RGB = np.random.default_rng(0).integers(256, size=(12, 6, 8, 3), dtype=np.uint8)
GRAY = RGB[..., :1]
INDICES = np.arange(12) % 2


def load_pixels(images, **options):
    """Save `images` to an .npz file and return the loaded pixels [N, H, W, C]."""
    np.savez("set.npz", x_train=images, y_train=INDICES)
    return load_splits("set.npz", **options).train.storage.permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize("images_uint8", [GRAY, RGB], ids=["gray", "rgb"])
@pytest.mark.parametrize("outlier", [1.0001, -0.0001, 1.02, 300, np.inf, np.nan])
def test_outlier_does_not_affect_other_pixels(images_uint8, outlier):
    images, expected = images_uint8 / 255, images_uint8.copy()
    images[:, 0, 0, 0], expected[:, 0, 0, 0] = outlier, 255 * (outlier > 0)
    np.testing.assert_array_equal(load_pixels(images), expected)


@given(st.sampled_from([(0, 1), (0, 255), (-1, 1)]), st.floats(-1e6, 1e6), st.integers(0, 11))
def test_standard_range_is_robust_to_one_outlier(value_range, outlier, index):
    images = value_range[0] + (value_range[1] - value_range[0]) * (RGB / 255)
    images[index, 0, 0, 0] = outlier
    assert infer_intensity_range([compute_intensity_stats(image) for image in images]) == list(
        value_range
    )


@pytest.mark.parametrize("white", [1.5, 16, 1000])
def test_nonstandard_float_range_keeps_contrast(white):
    np.testing.assert_array_equal(load_pixels(RGB / 255 * white), RGB)


def test_sparse_bright_pixels_are_not_outliers():
    dots = np.zeros((12, 32, 32, 1))
    dots[:, 3, 4:6, 0] = 100, 255
    np.testing.assert_array_equal(load_pixels(dots), dots)


@pytest.mark.parametrize("images_uint8", [GRAY, RGB], ids=["gray", "rgb"])
@pytest.mark.parametrize("dtype", ["f4", "u2"])
def test_intensity_rescales_and_raises_for_uint8(images_uint8, dtype):
    expected = ((images_uint8.astype(int) - 10) * 3).clip(0, 255)
    np.testing.assert_array_equal(
        load_pixels(images_uint8.astype(dtype), intensity=[10, 95]), expected
    )
    with pytest.raises(CfimgError, match="8 bits: drop it"):
        load_pixels(images_uint8, intensity=[10, 95])


def test_legacy_high_bit_depth_rgb_matches_0_2_0(tmp_path):
    np.savez("set.npz", x_train=RGB / 255 * 16)
    options = DataOptions(str(tmp_path / "set.npz"), intensity=[0, 1])
    legacy_preprocessing = Preprocessing((3, 6, 8), resize=False, crop=0.5, intensity=[0, 1])
    storage = load_dataset_splits(options, find_source(options), legacy_preprocessing).train.storage
    np.testing.assert_array_equal(storage.permute(0, 2, 3, 1), np.rint(RGB / 255 * 16))


def test_crop_applies_at_stored_size():
    expected = RGB[:, :, 1:7]
    np.testing.assert_array_equal(load_pixels(RGB, crop="1", size=[6]), expected)
    squares = RGB[:, :4, :4]
    expected = squares[:, 1:3, 1:3].repeat(2, 1).repeat(2, 2)
    np.testing.assert_array_equal(
        load_pixels(squares, crop="0.5", interpolation="nearest"), expected
    )


def test_booleans_are_black_and_white():
    np.testing.assert_array_equal(load_pixels(GRAY[..., 0] > 99), 255 * (GRAY > 99))


@pytest.mark.parametrize(
    "convert",
    [lambda x: x, lambda x: x / 255, lambda x: x * np.uint16(257), lambda x: np.moveaxis(x, 3, 1)],
)
def test_rgba_is_composited_onto_white(convert):
    rgba = np.concatenate([RGB, np.uint8(255) * (GRAY > 99)], axis=3)
    np.testing.assert_array_equal(load_pixels(convert(rgba)), np.where(GRAY > 99, RGB, 255))


@pytest.mark.parametrize("empty", [np.array([]), RGB[:0]])
def test_empty_split_and_byte_labels_load(empty):
    labels = np.array([b"chat", "éléphant".encode()])[INDICES]
    np.savez("set.npz", x_train=RGB, y_train=labels, x_test=empty, y_test=[], notes={"a": 1})
    data = load_splits("set.npz")
    assert (data.classes, len(data.test)) == (["chat", "éléphant"], 0)
    assert data.train.labels.tolist() == INDICES[data.train.positions].tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": RGB, "y": 1}, "one label for each"),
        ({"x": 1, "y": 1}, "not images"),
        ({"x": RGB[:0]}, "no pixels"),
        ({"x": RGB, "y": np.zeros((12, 0))}, "no labels"),
        ({"x": RGB, "y": np.full(12, np.nan)}, "neither class indices"),
        ({"x": RGB, "y": [b"\xe9"] * 12}, "not UTF-8"),
    ],
)
def test_invalid_arrays_raise(arrays, message):
    np.savez("set.npz", **arrays)
    with pytest.raises(CfimgError, match=message):
        load_splits("set.npz")


@pytest.mark.parametrize("count", [13, 10**12, 10**30])
def test_header_with_oversized_shape_raises(count):
    header = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": (count, 6, 8, 3)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile("set.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue() + RGB.tobytes())
    with pytest.raises(CfimgError, match="too short"):
        load_splits("set.npz")
