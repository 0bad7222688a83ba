"""Inferring a dataset's preprocessing from its training images."""

import math
import random
from collections.abc import Sequence

import numpy as np
from PIL import Image

from cfimg.data.decoding import map_images
from cfimg.data.image_files import ImageDecodeError
from cfimg.data.intensity import (
    IntensityStats,
    compute_intensity_stats,
    get_raw_values,
    infer_intensity_range,
    is_high_bit_depth,
)
from cfimg.data.pixels import Shape
from cfimg.data.preprocessing import Preprocessing, has_color
from cfimg.data.resize_crop import ResizeCropSpec
from cfimg.data.sources import Source
from cfimg.errors import CfimgError, require
from cfimg.options import DataOptions

_DEFAULT_PIXEL_COUNT = 64 * 64
_SAMPLE_SIZE = 256


def infer_preprocessing(
    source: Source, indices: Sequence[int], options: DataOptions
) -> Preprocessing:
    """Infer the unset options from the images at `indices`. Raise if an option has no effect."""
    intensity = _infer_intensity(source, indices, options)
    shape = _infer_shape(source, indices, options, intensity)
    crop, crop_mode, framing = options.get_crop_fraction(), options.crop_mode, None
    if crop_mode is not None:
        if crop is None:
            raise CfimgError(
                f"--crop-mode {crop_mode} requires a crop fraction: set it with --crop"
            )
        framing = ResizeCropSpec.from_crop_fraction(shape[1:], crop, crop_mode, options.fill)
    require(
        not options.fill or options.crop_mode == "border",
        "--fill sets the border color: add --crop-mode border, or drop it",
    )
    resize = crop is not None or source.pixels is None or source.pixels.shape[1:] != shape
    require(
        resize or options.interpolation is None,
        f"the images in {source.origin} are not scaled: drop --interpolation, or give a --size",
    )
    interpolation = options.interpolation or Preprocessing.interpolation
    return Preprocessing(shape, resize, crop, intensity, interpolation, framing, legacy=False)


def _infer_shape(
    source: Source, indices: Sequence[int], options: DataOptions, intensity: list[float] | None
) -> Shape:
    converter = Preprocessing((0, 0, 0), intensity=intensity, legacy=False)

    def inspect_image(original: Image.Image, name: str) -> tuple[int, int, bool]:
        image = converter.to_8bit_image(original, name)
        return image.height, image.width, has_color(image)

    sample = random.Random(0).sample(indices, min(len(indices), _SAMPLE_SIZE))
    results = list(map_images(source, sample, inspect_image))
    valid_results = [result for result in results if not isinstance(result, ImageDecodeError)]
    if not valid_results:
        raise CfimgError(f"no image in {source.origin} can be read; the first error: {results[0]}")
    *sizes, color_flags = zip(*valid_results, strict=True)
    height, width = (float(np.median(sides)) for sides in sizes)
    scale = min(1, math.sqrt(_DEFAULT_PIXEL_COUNT / (height * width)))
    size = options.size or [max(1, round(side * scale)) for side in (height, width)]
    channels = 3 if any(color_flags) or len(set(options.fill)) > 1 else 1
    return options.channels or channels, size[0], size[-1]


def _infer_intensity(
    source: Source, indices: Sequence[int], options: DataOptions
) -> list[float] | None:
    if options.intensity:
        all_indices = range(len(source.records) if source.pixels is None else 0)
        require(
            True in map_images(source, all_indices, lambda image, _: is_high_bit_depth(image)),
            f"--intensity is for 16-bit or floating-point images, and those in {source.origin} "
            "are read in 8 bits: drop it",
        )
        return options.intensity
    if source.pixels is not None:
        return None
    results = map_images(source, indices, _compute_stats)
    image_stats = [result for result in results if isinstance(result, IntensityStats)]
    return infer_intensity_range(image_stats) if image_stats else None


def _compute_stats(image: Image.Image, name: str) -> IntensityStats | None:
    return compute_intensity_stats(get_raw_values(image)) if is_high_bit_depth(image) else None
