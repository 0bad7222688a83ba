"""The domain of images: pixels in [0, 1] that are saved in 8 bits."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfimg.data.image_inputs import ImageBatch, load_images
from cfimg.data.pixels import Shape, quantize, to_uint8_batch
from cfimg.data.preprocessing import Preprocessing
from cfimg.domains.domain import Domain
from cfimg.domains.spaces import LogitSpace, VjpFunction
from cfimg.errors import require
from cfimg.models.adapter import SHAPE_ERROR_HINT
from cfimg.models.vae import VAE
from cfimg.runtime.limits import check_image_size


class ImageDomain(Domain):
    """Images of one shape, (C, H, W). A unit is a pixel, with all its channels."""

    has_pixels, min_probe_count, error_hint, convert_inputs = True, 0, SHAPE_ERROR_HINT, None

    def __init__(self, shape: Shape) -> None:
        check_image_size(*shape[1:])
        self.shape, self.space = shape, LogitSpace(shape)
        self.units = torch.arange(math.prod(shape[1:])).repeat(shape[0])
        self.latent_size = min(128, max(16, math.prod(shape) // 96))

    def encode(self, inputs: Any) -> Tensor:
        return to_uint8_batch(inputs, self.shape[0])

    def load_inputs(
        self, inputs: Any, preprocessing: Preprocessing | None, is_cropped: bool = False
    ) -> ImageBatch:
        return load_images(inputs, preprocessing, self.shape[0], is_cropped)

    def validate_tensor(self, values: Any) -> Tensor:
        return self.encode(values)

    def parse_frozen_masks(self, frozen: Any, count: int) -> tuple[list[Tensor | None], Tensor]:
        mask = np.asarray(
            frozen.cpu() if isinstance(frozen, Tensor) else False if frozen is None else frozen
        )
        require(
            mask.dtype == bool, f"frozen must be a bool mask (True to freeze), got {mask.dtype}"
        )
        shape = (count, *self.shape)
        sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
        require(
            mask.ndim <= len(shape) and all(size in (1, full_size) for size, full_size in sizes),
            f"frozen has shape {list(mask.shape)}, which does not broadcast to {list(shape)}: "
            "give [H, W], or [N, 1, H, W] for a mask per image",
        )
        masks, mask_indices = torch.tensor(np.array(mask, ndmin=4)).unique(
            dim=0, return_inverse=True
        )
        expanded = [item.expand(self.shape) if item.any() else None for item in masks]
        return expanded, mask_indices.expand(count)

    def get_constraints(self, frozen: Tensor | None, device: torch.device) -> "PixelConstraints":
        return PixelConstraints(frozen)

    def create_vae(self, latent_size: int) -> VAE:
        return VAE(self.shape, latent_size)

    def decode_rows(self, inputs: Any, index: Tensor, counterfactuals: Tensor) -> None:
        return None


@dataclass
class PixelConstraints:
    """Quantizes images to 8 bits, and restores the reference's pixels where `frozen` is True."""

    frozen: Tensor | None = None
    is_discrete = False

    def apply(
        self, inputs: Tensor, references: Tensor, round_values: bool
    ) -> tuple[Tensor, VjpFunction]:
        frozen, images = self.frozen, quantize(inputs) if round_values else inputs
        if frozen is None:
            return images, lambda gradient: gradient
        return torch.where(frozen, references, images), lambda g: g.masked_fill(frozen, 0)
