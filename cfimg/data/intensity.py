"""Mapping high-bit-depth (integer or floating-point) images to uint8."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from cfimg.errors import require

# Pillow has no high-bit-depth RGB mode, so the values [H, W, 3] go in `Image.info` under this key.
HIGH_BIT_DEPTH_RGB_KEY = "high_bit_depth_rgb"

_PHOTOMETRIC_TAG, _WHITE_IS_ZERO = 262, 0
_OUTLIER_FRACTION = 0.005  # of an image's nonzero values, in each tail
_MIN_VALUES_FOR_OUTLIERS = 8
_RANGE_TOLERANCE = 0.05  # rounding and resampling may overshoot a range by this fraction
_MIN_PEAK_FOR_UINT8_RANGE = 32  # a darker dataset would be almost black in [0, 255]


class IntensityStats(NamedTuple):
    """An image's minimum and maximum, and the same without outliers (`low`, `high`)."""

    minimum: float
    low: float
    high: float
    maximum: float
    is_integer: bool


def is_high_bit_depth(image: Image.Image) -> bool:
    """Return whether the image has more than 8 bits per value, without decoding it."""
    return image.mode.startswith(("I", "F")) or HIGH_BIT_DEPTH_RGB_KEY in image.info


def get_raw_values(image: Image.Image) -> np.ndarray:
    return np.asarray(image.info.get(HIGH_BIT_DEPTH_RGB_KEY, image))


def has_inverted_intensity(image: Image.Image) -> bool:
    """Return whether `image` is a WhiteIsZero TIFF of over 8 bits, which Pillow does not invert."""
    is_white_zero = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO
    return is_white_zero and is_high_bit_depth(image)


def rescale_to_uint8(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Clip `values` to [black, white] and rescale them to uint8."""
    values = np.nan_to_num(values.astype(np.float64), copy=False).clip(black, white)
    return np.rint((values - black) * (255 / (white - black))).astype(np.uint8)


def compute_intensity_stats(values: np.ndarray) -> IntensityStats:
    # Exclude zeros, so that a few bright pixels on a black background are not outliers.
    nonzero = values[np.isfinite(values) & (values != 0)]
    is_integer = values.dtype.kind != "f"
    if not nonzero.size:
        return IntensityStats(0, 0, 0, 0, is_integer)
    can_trim = nonzero.size >= _MIN_VALUES_FOR_OUTLIERS
    outlier_count = math.ceil(_OUTLIER_FRACTION * nonzero.size) if can_trim else 0
    ranks = [0, outlier_count, -1 - outlier_count, -1]
    extrema = np.partition(nonzero, ranks)[ranks].astype(float)
    if nonzero.size < values.size:
        extrema[:2], extrema[2:] = extrema[:2].clip(max=0), extrema[2:].clip(min=0)
    minimum, low, high, maximum = extrema.tolist()
    return IntensityStats(minimum, low, high, maximum, is_integer)


def infer_intensity_range(image_stats: Sequence[IntensityStats]) -> list[float]:
    """Return a dataset's [black, white]: a standard range if all but outliers fit one."""
    minimum, low = min(s.minimum for s in image_stats), min(s.low for s in image_stats)
    high, maximum = max(s.high for s in image_stats), max(s.maximum for s in image_stats)
    if all(stats.is_integer for stats in image_stats):
        return compute_enclosing_range(minimum, maximum, is_integer=True)
    if low >= -_RANGE_TOLERANCE * high:
        if high <= 1 + _RANGE_TOLERANCE:
            return [0, 1]
        if _MIN_PEAK_FOR_UINT8_RANGE <= high <= 255 * (1 + _RANGE_TOLERANCE):
            return [0, 255]
    if max(abs(low + 1), abs(high - 1)) <= _RANGE_TOLERANCE:
        return [-1, 1]
    low = min(low, 0)
    max_outlier_distance = high - low  # including more distant values would reduce the contrast
    black = min(minimum, 0) if minimum >= low - max_outlier_distance else low
    white = maximum if maximum <= high + max_outlier_distance else high
    return [black, max(white, black + 1)]


def compute_enclosing_range(minimum: float, maximum: float, is_integer: bool) -> list[float]:
    """Return a range that contains all values: [0, 2^bits - 1] for non-negative integers."""
    if minimum < 0:
        return [minimum, max(maximum, minimum + 1)]
    if is_integer:
        return [0, 2 ** max(8, int(maximum).bit_length()) - 1]
    return [0, 1 if maximum <= 1 else max(maximum, 255)]


def infer_unambiguous_range(values: np.ndarray, name: str) -> list[float]:
    """Return the range of a high-bit-depth image for an 8-bit checkpoint. Raise if ambiguous."""
    stats = compute_intensity_stats(values)
    minimum, _, high, maximum, is_integer = stats
    if minimum >= 0 and 4096 <= maximum < 65536 and (is_integer or high > 1):
        return [0, 65535]
    require(
        infer_intensity_range([stats]) == [0, 1] or 0 <= minimum <= maximum <= 1,
        f"{name} has values in [{minimum:g}, {maximum:g}], and the checkpoint was trained on "
        "8-bit images, so white is unknown: save it in 8 bits",
    )
    return [0, 1]
