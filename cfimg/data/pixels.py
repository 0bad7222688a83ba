"""Image tensor conversions: uint8 for storage, floats in [0, 1] for classifiers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfimg.errors import require

Images = Tensor | np.ndarray
Shape = tuple[int, ...]


def to_float(images: Tensor) -> Tensor:
    """Return uint8 `images` as float32 in [0, 1]. Floats are returned unchanged."""
    return images if images.is_floating_point() else _divide_by_255(images.float())


def quantize(images: Tensor) -> Tensor:
    """Return float `images` rounded to the nearest multiple of 1/255 in [0, 1]."""
    return _divide_by_255((images * 255).round_().clamp_(0, 255))


def _divide_by_255(images: Tensor) -> Tensor:
    # CUDA multiplies by the reciprocal of a Python scalar, which is one bit off for some values.
    return images.div_(torch.full((), 255.0, device=images.device))


def to_uint8(images: Tensor) -> Tensor:
    """Return float `images` in [0, 1] rounded to uint8. uint8 is returned unchanged."""
    if images.dtype == torch.uint8:
        return images
    return (images * 255).round_().to(torch.uint8)


def format_shape(shape: Shape) -> str:
    """Return `shape` as a string such as "1 × 28 × 28"."""
    return " × ".join(map(str, shape))


def to_uint8_batch(images: Any, channels: int | None = None) -> Tensor:
    """Validate `images` and return them as uint8 [N, C, H, W].

    The batch axis is optional, and the channel axis is first, last or absent. Shape [3, H, W] is
    one color image, unless `channels` is 1.
    """
    if isinstance(images, list | tuple) and images and hasattr(images[0], "shape"):
        images = torch.cat([to_uint8_batch(image, channels) for image in images])
    if not isinstance(images, Tensor):
        array = np.array(images)
        require(
            array.dtype.kind in "biuf",
            f"images must be files, PIL images or arrays, got {type(images).__name__}",
        )
        images = torch.from_numpy(array)
    images = images.detach()
    require(2 <= images.ndim <= 4, f"the images have shape {list(images.shape)}: give [N, C, H, W]")
    if images.ndim == 3:
        is_single_image = images.shape[2] in (1, 3, channels) or len(images) == (channels or 3)
        is_single_image |= len(images) == 3 and channels != 1
        require(
            is_single_image or not 2 <= images.shape[2] <= 4 < images.shape[1],
            f"the images have shape {list(images.shape)}, which could be one image with "
            f"{images.shape[2]} channels or {len(images)} gray images: give [N, C, H, W], "
            "or a PIL image to have its alpha blended",
        )
        images = images[None] if is_single_image else images[:, None]
    images = images[None, None] if images.ndim == 2 else images
    if images.shape[1] not in (1, 2, 3, 4, channels) and images.shape[3] in (1, 2, 3, 4):
        images = images.permute(0, 3, 1, 2)
    if images.dtype == torch.uint8:
        return images.contiguous()
    require(
        images.is_floating_point(),
        f"images must be floats in [0, 1], or uint8, got {images.dtype}",
    )
    if images.numel():
        low, high = images.aminmax()
        require(
            low.isfinite() and high.isfinite(), "the images contain NaN or infinity: remove them"
        )
        # Resampling overshoots by rounding errors, which quantization removes.
        require(
            low > -1e-3 and high < 1 + 1e-3,
            f"the images span [{low:.3g}, {high:.3g}]: give pixels in [0, 1], "
            "and move any normalisation inside the model, or give it as normalise=",
        )
    return to_uint8(images.float()).contiguous()


def require_drawable(shape: Shape) -> None:
    """Raise unless images of shape (C, H, W) can be shown as gray or RGB."""
    require(
        shape[0] in (1, 3),
        f"only images with 1 or 3 channels can be drawn or saved, got {shape[0]}: "
        "use result.images and result.table()",
    )
