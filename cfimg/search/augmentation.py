"""Small affine augmentations and Gaussian blur, as matrix products."""

import math

import torch
from torch import Tensor

# Tuned on validation images of Cats vs Dogs. The shift is a fraction of the image side.
_MAX_SHIFT, _MAX_LOG_SCALE = 0.04, 0.1
AUGMENTATION_NOISE_STD = 0.025  # of the Gaussian noise added to an augmented image


class AffineAugmentation:
    """A small scaling and translation, as the linear map x ↦ RxCᵀ.

    `amounts` in [−1, 1] are (scale, shift_y, shift_x): [N, 3], or [1, 3] for the whole batch.
    """

    def __init__(self, images: Tensor, amounts: Tensor, mirrored: bool = False) -> None:
        scale, shift_y, shift_x = amounts.to(images.device).T[:, :, None, None, None]
        self.row_matrix = _create_resampling_matrix(
            images.shape[2], (_MAX_LOG_SCALE * scale).exp(), _MAX_SHIFT * shift_y
        )
        self.column_matrix = _create_resampling_matrix(
            images.shape[3], (_MAX_LOG_SCALE * scale).exp(), _MAX_SHIFT * shift_x
        )
        self.column_matrix = self.column_matrix.flip(2) if mirrored else self.column_matrix

    def __call__(self, images: Tensor) -> Tensor:
        return self.row_matrix @ images @ self.column_matrix.mT

    def apply_transpose(self, gradient: Tensor) -> Tensor:
        return self.row_matrix.mT @ gradient @ self.column_matrix


def gaussian_blur(images: Tensor, sigma: float) -> Tensor:
    """Return `images` blurred with `sigma` in pixels. The weights sum to 1 at the borders too."""
    positions = (torch.arange(size, device=images.device) for size in images.shape[2:])
    row_kernel, column_kernel = (
        ((axis[:, None] - axis) / sigma).square().div(-2).softmax(1) for axis in positions
    )
    return row_kernel @ images @ column_kernel.T


def gaussian_blur_relative(maps: Tensor, relative_sigma: float) -> Tensor:
    """Return `gaussian_blur(maps)`, with sigma as a fraction of the image side."""
    return gaussian_blur(maps, relative_sigma * math.sqrt(maps.shape[2] * maps.shape[3]))


def _create_resampling_matrix(size: int, scale: Tensor, shift: Tensor) -> Tensor:
    """Return linear interpolation matrices [N, 1, size, size], with reflection at the borders."""
    indices, last_index = torch.arange(size, device=scale.device), size - 1
    positions = (indices[:, None] - last_index / 2) * scale + last_index / 2 + shift * size
    positions = last_index - (last_index - positions.abs()).abs()
    return (1 - (positions - indices).abs()).clamp_min(0)
