"""Conversion of mask images to frozen pixels."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from cfimg import CfimgError
from cfimg.cli.masks import Masks
from cfimg.data.image_files import encode_png
from cfimg.data.masks import max_pool_mask
from cfimg.data.preprocessing import Preprocessing
from cfimg.data.resize_crop import ResizeCropSpec

LABELS = np.zeros((64, 64), np.uint8)
LABELS[5:21, 9:30], LABELS[41:55, 35:59] = 1, 2
MASK = LABELS > 0
NO_RESIZE = Preprocessing((3, 64, 64))


def load_mask(mask, preprocessing=NO_RESIZE, name="mask.png", image_name="test-0"):
    save_image(name, mask)
    return Masks(name, [image_name], preprocessing).load_masks([0])[0, 0].numpy()


def map_labels(*values):
    return np.array(values, np.uint8)[LABELS]


def create_palette_image(*colors):
    image = Image.fromarray(LABELS)
    image.putpalette([value for color in colors for value in color])
    return image


@pytest.mark.parametrize(
    "mask",
    [
        LABELS,
        MASK,
        LABELS.astype("u2"),
        map_labels(0, 1, 255),
        map_labels(0, 100, 255),
        map_labels(60, 255, 255),
        map_labels((0, 0, 0), (0, 0, 1), (255, 0, 0)),
        map_labels((255, 0), (255, 255), (255, 100)),
        create_palette_image((0, 0, 0), (128, 0, 0), (224, 224, 192)),
    ],
)
def test_all_foreground_pixels_are_frozen(mask):
    np.testing.assert_array_equal(load_mask(mask), MASK)


@pytest.mark.parametrize("name", ["mask.jpg", "mask.webp", "mask.png", "mask.gif"])
@pytest.mark.parametrize("blur", [0, 0.7, 2])
def test_soft_edge_is_thresholded_at_half(name, blur):
    mask = Image.fromarray(map_labels(0, 255, 255)).filter(ImageFilter.GaussianBlur(blur))
    np.testing.assert_array_equal(load_mask(mask, name=name), mask.point(lambda v: v > 127))


@pytest.mark.parametrize(
    ("mask", "name", "message"),
    [
        (LABELS + 1, "mask.png", "no black background"),
        (create_palette_image((255, 255, 255), (255, 0, 0), (255, 0, 0)), "mask.png", "no black"),
        (create_palette_image(*[(0, 0, 0)] * 3), "mask.png", "only black or transparent"),
        (map_labels((0, 0), (0, 255), (0, 255)), "mask.png", "only black or transparent"),
        (map_labels(0, 80, 255), "mask.jpg", "gray areas"),
    ],
)
def test_ambiguous_mask_raises(mask, name, message):
    with pytest.raises(CfimgError, match=message):
        load_mask(mask, name=name)


def test_downscaling_preserves_thin_line():
    np.testing.assert_array_equal(load_mask(np.eye(640, dtype=bool)), np.eye(64))


@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 9), st.integers(1, 9))
def test_max_pool_sets_cells_that_overlap_mask(height, width, row_count, column_count):
    mask = np.random.default_rng(height).random((height, width)) < 0.1
    upsampled = mask.repeat(row_count, 0).repeat(column_count, 1)
    expected = upsampled.reshape(row_count, height, column_count, width).any(axis=(1, 3))
    pooled = max_pool_mask(mask, (0, 0, width, height), (column_count, row_count))
    np.testing.assert_array_equal(pooled, expected)


@pytest.mark.parametrize(
    "framing", [None, ResizeCropSpec([128, 128]), ResizeCropSpec([32, 32], "border")]
)
def test_mask_is_cropped_like_its_image(framing):
    preprocessing = Preprocessing((1, 64, 64), True, 0.5, None, "box", framing, legacy=False)
    image = Image.fromarray(map_labels(0, 255, 255))
    image.save("image.png")
    expected = preprocessing.apply(image, "image")[0] > 0
    np.testing.assert_array_equal(load_mask(MASK, preprocessing, image_name="image.png"), expected)

    Path("reference.png").write_bytes(encode_png(torch.from_numpy(LABELS)[None]))
    for uncropped in ("reference.png", "test-0"):
        np.testing.assert_array_equal(load_mask(MASK, preprocessing, image_name=uncropped), MASK)
