"""Loading images from files, directories, PIL images, arrays and tensors, in any layout."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cfimg.data.image_files import apply_exif_orientation, find_images, open_image
from cfimg.data.intensity import is_high_bit_depth
from cfimg.data.pixels import format_shape, to_uint8_batch
from cfimg.data.preprocessing import Preprocessing, has_color
from cfimg.errors import CfimgError, require
from cfimg.runtime.limits import check_image_size

Original = Path | Image.Image


@dataclass(frozen=True)
class ImageBatch:
    """Preprocessed uint8 images [N, C, H, W], with their names and source files or PIL images."""

    images_uint8: Tensor
    names: list[str] | None = None
    originals: list[Original] | None = None


def open_original(original: Original) -> AbstractContextManager[Image.Image]:
    return open_image(original) if isinstance(original, Path) else nullcontext(original)


def is_path_or_pil_image(inputs: Any) -> bool:
    """Return whether `inputs`, or its first item, is a path or a PIL image."""
    first = inputs[0] if isinstance(inputs, list | tuple) and inputs else inputs
    return isinstance(first, str | PathLike | Image.Image)


def load_images(
    inputs: Any,
    preprocessing: Preprocessing | None,
    channels: int | None,
    is_cropped: bool = False,
    start: int = 0,
) -> ImageBatch:
    """Return `inputs` as a batch. Files, PIL images and arrays of another size are preprocessed.

    Args:
        channels: The model's channel count, if known.
        is_cropped: Whether images that already have the model's size skip resizing and cropping.
        start: The index in the default name of the first image.
    """
    if isinstance(inputs, ImageBatch):
        return inputs
    if isinstance(inputs, Dataset | DataLoader):
        raise CfimgError(f"the images are a {type(inputs).__name__}: use Explainer.explain_batches")
    items = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    have_same_shape = len({getattr(item, "shape", None) for item in items}) <= 1
    if have_same_shape and not is_path_or_pil_image(inputs):
        images_uint8 = to_uint8_batch(inputs, channels)
        size = preprocessing.shape[1:] if preprocessing and preprocessing.resize else None
        if size in (None, images_uint8.shape[2:]):
            return ImageBatch(images_uint8)
    originals = list_originals(items, channels)
    preprocessing = preprocessing or _infer_identity_preprocessing(originals, channels)
    without_crop = Preprocessing(preprocessing.shape, resize=True)
    images, names = [], []
    for index, original in enumerate(originals, start):
        name = original if isinstance(original, Path) else getattr(original, "filename", "")
        names.append(str(name or f"image-{index}"))
        with open_original(original) as image:
            is_model_input = is_cropped and image.size == preprocessing.size
            transform = without_crop if is_model_input else preprocessing
            images.append(transform.apply(image, names[-1]))
    return ImageBatch(torch.from_numpy(np.stack(images)), names, originals)


def list_originals(inputs: Any, channels: int | None = None) -> list[Original]:
    """Return the paths and PIL images in `inputs`, with directories expanded to their files."""
    originals: list[Original] = []
    for item in inputs if isinstance(inputs, list | tuple) else [inputs]:
        if isinstance(item, Image.Image):
            originals.append(item)
        elif is_path_or_pil_image(item):
            originals += find_images([str(item)])
        else:
            images = to_uint8_batch(item, channels).cpu().permute(0, 2, 3, 1).squeeze(3)
            originals += map(Image.fromarray, images.numpy())
    return originals


def _infer_identity_preprocessing(originals: list[Original], channels: int | None) -> Preprocessing:
    """Return a preprocessing that keeps the images' common size, and is gray if all are gray."""
    sizes, is_color = set(), False
    for original in originals:
        with open_original(original) as image:
            check_image_size(image.height, image.width)
            sizes.add(apply_exif_orientation(image).size[::-1])
            is_color |= not is_high_bit_depth(image) and has_color(image)
    require(
        len(sizes) == 1,
        f"the images have sizes {' and '.join(map(format_shape, sorted(sizes)[:2]))}, and the "
        "model has no preprocessing metadata: give size=",
    )
    return Preprocessing((channels or (3 if is_color else 1), *sizes.pop()), True, legacy=False)
