"""Pixel-level foreground masks, and inpainting. Lengths are fractions of the image side."""

from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from cfimg.methods.graft.parts import EPSILON
from cfimg.search.augmentation import gaussian_blur_relative as blur

_PRIOR_SIGMA, _INTERIOR_SIGMA = 0.015, 0.04
_COLOR_SIGMA, _ALPHA_SIGMA, _EDGE_SIGMA = 0.004, 0.008, 0.003
_DETAIL_SIGMA, _SHIFTS, _COPY_COUNT = 0.015, (-0.22, -0.1, 0.0, 0.1, 0.22), 3
# The log-odds of foreground are linear in the log ratio of the color distances, and in the prior.
_COLOR_WEIGHT, _PRIOR_WEIGHT, _PRIOR_MIDPOINT = 3.0, 10.0, 0.62
_COLOR_NOISE, _MATTING_STEPS = 0.017, 3


def upsample_map(patch_map: Tensor, images: Tensor) -> Tensor:
    return functional.interpolate(patch_map, images.shape[2:], mode="bicubic").clamp(0, 1)


def compute_smoothstep(values: Tensor, lower: float, upper: float) -> Tensor:
    """Return 3t² − 2t³, where t rises from 0 at `lower` to 1 at `upper`."""
    fraction = ((values - lower) / (upper - lower)).clamp(0, 1)
    return fraction.square() * (3 - 2 * fraction)


def inpaint_images(images: Tensor, weights: Tensor) -> Tensor:
    """Fill `images` [N, C, H, W] where `weights` [N, 1, H, W] is below 1, by push-pull."""
    if max(images.shape[2:]) == 1:
        return images
    pooled = functional.avg_pool2d(torch.cat([images * weights, weights], 1), 2, ceil_mode=True)
    sums, totals = pooled[:, :-1], pooled[:, -1:]
    coarse = inpaint_images(sums / totals.clamp_min(EPSILON), (2 * totals).clamp_max(1))
    return functional.interpolate(coarse, images.shape[2:], mode="bilinear").lerp(images, weights)


def inpaint_texture(image: Tensor, is_known: Tensor, needed: Tensor) -> Tensor:
    """Inpaint `image` [1, C, H, W], and add fine detail from shifted copies of its known pixels.

    The first shift is the one that covers most of `needed` [1, 1, H, W], and so on.
    """
    filled = inpaint_images(image, is_known)
    detail, unfilled = filled - blur(filled, _DETAIL_SIGMA), 1 - is_known
    height, width = image.shape[2:]
    shifts = [(round(y * height), round(x * width)) for y, x in product(_SHIFTS, repeat=2)]
    sources = compute_smoothstep(blur(is_known, _ALPHA_SIGMA), 0.7, 1.0)
    padded = functional.pad(torch.cat([sources, detail], 1), (width, width, height, height))
    copies = [
        padded[..., height + y : 2 * height + y, width + x : 2 * width + x] for y, x in shifts
    ]
    coverages = torch.cat([copy[:, :1] for copy in copies])
    for _ in range(_COPY_COUNT):
        best = int((coverages.flatten(1) @ (needed * unfilled).flatten()).argmax())
        filled = filled + unfilled * coverages[best] * copies[best][:, 1:]
        unfilled = unfilled * (1 - coverages[best])
    return filled.clamp(0, 1)


def estimate_alpha(images: Tensor, foreground: Tensor) -> Tensor:
    """Refine `foreground` [N, 1, G, G] by each pixel's distance to nearby colors on either side.

    Patches beside an object often count as foreground. So its colors are first sampled deep inside
    it, and then from each estimate.
    """
    upsampled, colors = upsample_map(foreground, images), blur(images, _COLOR_SIGMA)
    prior, interior = blur(upsampled, _PRIOR_SIGMA), blur(upsampled, _INTERIOR_SIGMA)
    interior = interior / interior.amax((2, 3), True).clamp_min(EPSILON)
    prior_log_odds = _PRIOR_WEIGHT * ((prior + interior) / 2 - _PRIOR_MIDPOINT)
    lower, upper = compute_smoothstep(interior, 0.9, 0.97), compute_smoothstep(prior, 0.1, 0.3)
    samples = compute_smoothstep(interior, 0.8, 0.97) ** 4, (prior < 0.3).float()
    for _ in range(_MATTING_STEPS):
        inner, outer = (
            (colors - inpaint_images(colors, weights)).square().mean(1, True).sqrt() + _COLOR_NOISE
            for weights in samples
        )
        alpha = (_COLOR_WEIGHT * (outer / inner).log() + prior_log_odds).sigmoid()
        alpha = blur(alpha.maximum(lower) * upper, _ALPHA_SIGMA)
        samples = (alpha > 0.95).float(), (alpha < 0.1).float()
    return blur(compute_smoothstep(alpha, 0.35, 0.85), _EDGE_SIGMA)
