"""Counterfactuals at the resolution of the original images."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from cfimg.data.image_files import is_cfimg_png
from cfimg.data.image_inputs import open_original
from cfimg.data.pixels import to_float
from cfimg.data.preprocessing import Preprocessing
from cfimg.data.resize_crop import Box
from cfimg.errors import require
from cfimg.record import Record

# Upsampling and then downsampling blurs a change, so the residual is added back iteratively.
# A graft's change is large, and more than one step would amplify it into a grid pattern.
_CORRECTION_STEPS = 3
_GRAFT_EXTENSION = 0.1  # of the side; a graft fades out past the crop box, instead of being cut
# What remains can cost a valid image its validity. Newton steps on the log-odds restore it, with a
# growing overshoot, and a bounded update in 8-bit levels.
_MAX_GRADIENT_STEPS, _OVERSHOOT, _MAX_UPDATE = 12, 0.3, 8


class FullSizeImage(NamedTuple):
    """An original image plus the upsampled change, evaluated after preprocessing."""

    image: Image.Image
    valid: bool
    probability: float


def was_resized(result: Record) -> bool:
    """Return whether preprocessing resized or cropped any reference."""
    if result.originals is None or (preprocessing := result.preprocessing) is None:
        return False
    for original in result.originals:
        with open_original(original) as file:
            left, top, *_ = preprocessing.compute_crop_box(file.size, is_cfimg_png(file))
            if file.size != preprocessing.size or (left, top) != (0, 0):
                return True
    return False


def iterate_full_size_images(result: Record) -> Iterator[FullSizeImage]:
    """Yield one image per row. Only a graft changes pixels outside the crop box."""
    originals, preprocessing = result.originals, result.preprocessing
    require(
        originals and preprocessing,
        "the references were not resized, so result.images are full size",
    )
    assert originals is not None
    assert preprocessing is not None
    for row, index in enumerate(result.index.tolist()):
        with open_original(originals[index]) as file:
            original = preprocessing.to_8bit_image(file, result.names[index])
            box = preprocessing.compute_crop_box(original.size, is_cfimg_png(file))
        yield _upsample_row(result.select(row), original, box, preprocessing)


def _upsample_row(
    row: Record, original: Image.Image, box: Box, preprocessing: Preprocessing
) -> FullSizeImage:
    """Return `original` plus the row's change, corrected to stay valid when preprocessed."""
    expected = row.stored_images[0].cpu().numpy().astype(np.float32)
    reference = row.stored_references[0].cpu().numpy().astype(np.float32)
    change = expected - reference
    is_gray = len(change) == 1 and original.mode == "L"
    pixels = np.atleast_3d(np.asarray(original.convert("L" if is_gray else "RGB"), np.float32))
    is_pasted = row.donor is not None and row.mask is not None
    padding = round(_GRAFT_EXTENSION * max(change.shape[1:])) * is_pasted
    upsample = partial(_upsample_array, size=original.size, box=box, padding=padding)
    opacity = (
        np.clip(upsample(np.ones_like(change[:1]), mode="linear_ramp"), 0, 1) if padding else 1
    )
    if row.mask is not None and is_pasted:
        # The original's finer detail would show through the pasted region.
        mask = opacity * upsample(row.mask[0].cpu().numpy()).clip(0, 1)
        pixels = pixels + mask * (upsample(reference) - pixels)

    def render_change() -> tuple[Image.Image, np.ndarray]:
        values = pixels + opacity * upsample(change)
        values = values.round().clip(0, 255).astype(np.uint8)
        image = Image.fromarray(values[..., 0] if is_gray else values)
        if original.mode == image.mode and "icc_profile" in original.info:
            image.info["icc_profile"] = original.info["icc_profile"]  # preserves displayed colors
        return image, preprocessing.apply(image, "")

    is_editable = change.any(0)
    image, model_input = render_change()
    for _ in range((1 if is_pasted else _CORRECTION_STEPS) * bool(is_editable.any())):
        change += expected - model_input
        image, model_input = render_change()
    with row.get_adapter(row.model) as model:
        objective = row.objective.to(model.device)
        for step in range(_MAX_GRADIENT_STEPS + 1):
            inputs = to_float(torch.tensor(model_input)[None].to(model.device))
            outputs = model.compute_outputs(inputs)
            is_valid = bool(objective.is_valid(outputs))
            can_correct = row.valid[0] and model.is_differentiable and step < _MAX_GRADIENT_STEPS
            if is_valid or not can_correct:
                break
            gradient = model.compute_gradient(inputs, objective.score_batch)[1][0]
            direction = gradient.nan_to_num(0.0, 0.0, 0.0).cpu().numpy() * is_editable
            deficit = objective.threshold - float(objective.compute_log_odds(outputs))
            increase = deficit + _OVERSHOOT * (step + 1)
            update = 255 * increase * direction / max(np.square(direction).sum(), 1e-12)
            change += np.nan_to_num(update).clip(-_MAX_UPDATE, _MAX_UPDATE)
            image, model_input = render_change()
    return FullSizeImage(image, is_valid, float(objective.compute_columns(outputs)["probability"]))


def _upsample_array(
    array: np.ndarray, size: tuple[int, int], box: Box, padding: int, mode: Any = "symmetric"
) -> np.ndarray:
    """Return [height, width, C] of `size`: `array` [C, H, W] stretched over `box`.

    It is extended by `padding` pixels in `np.pad`'s `mode`, and is 0 beyond them.
    """
    left, top, right, bottom = box
    scale_x, scale_y = array.shape[2] / (right - left), array.shape[1] / (bottom - top)
    affine = (scale_x, 0, padding - left * scale_x, 0, scale_y, padding - top * scale_y)
    arguments = size, Image.Transform.AFFINE, affine, Image.Resampling.BICUBIC
    planes = (Image.fromarray(np.pad(plane, padding, mode)) for plane in array)
    return np.dstack([np.asarray(plane.transform(*arguments)) for plane in planes])
