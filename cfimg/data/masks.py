"""Binarizing and resizing mask images."""

import math
from itertools import pairwise

import numpy as np
from PIL import Image

from cfimg.data.image_files import apply_exif_orientation
from cfimg.data.intensity import has_inverted_intensity, is_high_bit_depth
from cfimg.data.resize_crop import Box, Size
from cfimg.errors import require

_MIN_GRAYSCALE_PEAK = 128  # a mask with a lower maximum is a label map
_BLACK_THRESHOLD, _WHITE_THRESHOLD = 1 / 8, 31 / 32  # as fractions of the maximum
_EDGE_PIXELS, _EDGE_FRACTION = 8, 0.05  # max soft-edge width: a JPEG block, or 5% of a side
_EPSILON = 1e-6


def binarize_mask(file: Image.Image, name: str) -> np.ndarray:
    """Return a bool mask [H, W] of the non-black pixels. Soft edges are thresholded at 50%."""
    values, is_grayscale = _compute_brightness(file, name)
    unique_values = np.unique(values)
    minimum, maximum = unique_values[0], unique_values[-1]
    if len(unique_values) == 1:
        return values > 0
    hint = "make frozen pixels white and the rest black"
    # Antialiasing and lossy compression produce several near-white values; label maps do not.
    if is_grayscale and unique_values[-2] > _WHITE_THRESHOLD * maximum:
        mask = values > maximum / 2
        non_black = values > minimum + _BLACK_THRESHOLD * (maximum - minimum)
        require(_is_near_mask(non_black, mask), f"{name} has ambiguous gray areas: {hint}")
        return mask
    has_gray_background = (
        is_grayscale and len(unique_values) == 2 and minimum <= maximum / 2 and file.mode != "P"
    )
    require(
        has_gray_background or abs(minimum) <= _BLACK_THRESHOLD * maximum,
        f"{name} has no black background: {hint}",
    )
    return values > minimum


def max_pool_mask(mask: np.ndarray, box: Box, size: Size) -> np.ndarray:
    """Max-pool the region `box` of `mask` to a bool array of `size` (width, height)."""
    left, top, right, bottom = box
    for start, stop, cell_count in ((top, bottom, size[1]), (left, right, size[0])):
        edges = np.linspace(start, stop, cell_count + 1).clip(min=0)
        intervals = [(int(a + _EPSILON), math.ceil(b - _EPSILON)) for a, b in pairwise(edges)]
        mask = np.stack([mask[a:b].any(axis=0) for a, b in intervals], axis=1)
    return mask


def _compute_brightness(file: Image.Image, name: str) -> tuple[np.ndarray, bool]:
    """Return the brightness [H, W] times alpha, and whether it is grayscale and not a label map."""
    image = apply_exif_orientation(file)
    if is_high_bit_depth(image):
        values = np.nan_to_num(np.asarray(image, np.float32))
        is_grayscale = bool(values.max() >= _MIN_GRAYSCALE_PEAK or (values % 1).any())
        return (values.max() - values if has_inverted_intensity(file) else values), is_grayscale
    channels = np.asarray(image.convert("RGBA"))
    rgb, alpha = channels[..., :3], channels[..., 3]
    values = rgb.sum(axis=2, dtype=np.float32) * alpha
    raw_values = np.asarray(image) if image.mode == "P" else alpha
    require(
        values.any() or raw_values.min() == raw_values.max(),
        f"{name} has only black or transparent pixels: make frozen pixels white",
    )
    return values, bool(rgb[alpha > 0].max(initial=0) >= _MIN_GRAYSCALE_PEAK)


def _is_near_mask(non_black: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether every `non_black` pixel is within the soft-edge distance of `mask`."""
    height, width = mask.shape
    cell_size = max(_EDGE_PIXELS, _EDGE_FRACTION * max(height, width))
    grid = (0, 0, width, height), (math.ceil(width / cell_size), math.ceil(height / cell_size))
    padded = np.pad(max_pool_mask(mask, *grid), 1)
    dilated = np.lib.stride_tricks.sliding_window_view(padded, (3, 3)).any(axis=(2, 3))
    return not (max_pool_mask(non_black, *grid) & ~dilated).any()
