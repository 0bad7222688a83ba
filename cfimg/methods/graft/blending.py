"""Composite a donor's parts over a reference's. Lengths are fractions of the image side."""

from typing import NamedTuple

import torch
from torch import Tensor

from cfimg.methods.graft.matting import compute_smoothstep, inpaint_images, inpaint_texture
from cfimg.methods.graft.parts import EPSILON
from cfimg.search.augmentation import gaussian_blur_relative as blur

_SEAM_SIGMA, _MIN_SEAM_SIGMA = 0.06, 0.012  # the first is relative to the region's side
_OUTLINE_SIGMA, _OFFSET_SIGMA = 0.009, 0.013
# Fractions of the difference in mean log-odds of intensity that are corrected.
_BRIGHTNESS_STRENGTH, _CHROMA_STRENGTH, _MAX_BRIGHTNESS_SHIFT = 0.55, 0.8, 0.8
_OFFSET_STRENGTH = 0.8
_EDGE_SIGMA, _MIN_EDGE_CONTRAST = 0.006, 0.025
# Weights of the artifacts, in log-odds.
_SEAM_WEIGHT, _HALO_WEIGHT, _BLUR_WEIGHT, _INPAINTING_WEIGHT = 15.0, 30.0, 3.0, 6.0
_INTERIOR_WEIGHT = 0.15  # in color matching, relative to the seam


class Layer(NamedTuple):
    """An image [1, C, H, W], its foreground [1, 1, H, W], and the region of the selected parts."""

    image: Tensor
    alpha: Tensor
    region: Tensor


def composite_layers(reference: Layer, donor: Layer) -> tuple[Tensor, Tensor, float]:
    """Return the graft, its mask [1, 1, H, W], outside which nothing changes, and a penalty.

    The donor's foreground is pasted over both regions, with matched colors. What it leaves
    uncovered of the reference's region is inpainted from the background.
    """
    sigma = max(_MIN_SEAM_SIGMA, _SEAM_SIGMA * float(reference.region.mean().sqrt()))
    zone = blur(donor.region.maximum(reference.region), 1.5 * sigma)
    zone = compute_smoothstep(zone, 0.08, 0.38)
    # Over the reference's background, the donor's unselected parts are excluded.
    selected = blur(donor.region * donor.alpha, 1.5 * sigma)
    selected = selected / (blur(donor.alpha, 1.5 * sigma) + EPSILON)
    zone = zone * compute_smoothstep(selected, 0.25, 0.45).maximum(reference.alpha)
    opacity = donor.alpha * zone
    pasted = _match_colors(reference, donor, zone, sigma)
    dilated = blur(reference.alpha, _OUTLINE_SIGMA)
    removed = compute_smoothstep(dilated, 0.01, 0.3)
    removed *= compute_smoothstep(blur(reference.region, _OFFSET_SIGMA), 0.1, 0.4)
    # Pixels that the unselected parts enclose must not be inpainted with background.
    is_interior = compute_smoothstep(blur(reference.alpha, 2.5 * sigma), 0.8, 1.0)
    is_enclosed = inpaint_images(reference.alpha, 1 - removed)
    removed = removed * (1 - is_interior * compute_smoothstep(is_enclosed, 0.1, 0.3))
    background = inpaint_texture(reference.image, (dilated < 0.03).float(), removed * (1 - opacity))
    image = reference.image.lerp(background, removed).lerp(pasted, opacity)
    mask = 1 - (1 - removed) * (1 - opacity)
    penalty = _measure_artifacts(reference, donor, pasted, zone)
    penalty += _INPAINTING_WEIGHT * _compute_mean(removed * (1 - opacity) / (mask + EPSILON), mask)
    return image, mask, float(penalty)


def _measure_artifacts(reference: Layer, donor: Layer, pasted: Tensor, zone: Tensor) -> Tensor:
    """Return a penalty for a visible seam, a halo, and a donor that is blurrier than the reference.

    A halo is where the donor's outline follows none of its edges, and differs from the new scene.
    """
    difference = blur(pasted - reference.image, _OFFSET_SIGMA).abs().mean(1, True)
    opacity = donor.alpha * zone
    seam = _compute_mean(
        difference, opacity * (1 - opacity) * reference.alpha * (1 - reference.region)
    )
    reference_edges, donor_edges = (
        (image - blur(image, _EDGE_SIGMA)).abs().mean(1, True)
        for image in (reference.image, pasted)
    )
    is_flat = (-2 * blur(donor_edges, _EDGE_SIGMA) / _MIN_EDGE_CONTRAST).exp()
    halo = _compute_mean(is_flat * difference, zone * donor.alpha * (1 - donor.alpha))
    sharpness = _compute_mean(donor_edges, opacity) + 1e-3
    ratio = (_compute_mean(reference_edges, reference.region) + 1e-3) / sharpness
    return _SEAM_WEIGHT * seam + _HALO_WEIGHT * halo + _BLUR_WEIGHT * ratio.log().clamp_min(0)


def _compute_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / (weights.sum() + EPSILON)


def _match_colors(reference: Layer, donor: Layer, zone: Tensor, sigma: float) -> Tensor:
    """Return the donor with a gain per channel, and an offset that fades away from the seam.

    Spreading the offset further, as Poisson blending does, would wash out the donor's colors.
    """
    overlap = donor.alpha * reference.alpha * zone
    seam = 4 * overlap * (1 - zone)
    weights = seam + _INTERIOR_WEIGHT * overlap + EPSILON
    means = (torch.cat([reference.image, donor.image]) * weights).sum((2, 3), True) / weights.sum()
    reference_logit, donor_logit = means.logit(0.03)
    brightness = (reference_logit - donor_logit).mean()
    gain = (
        (_BRIGHTNESS_STRENGTH * brightness).clamp(-_MAX_BRIGHTNESS_SHIFT, _MAX_BRIGHTNESS_SHIFT)
        + _CHROMA_STRENGTH * (reference_logit - donor_logit - brightness)
    ).exp()
    image = gain * donor.image / (1 + (gain - 1) * donor.image)  # black and white are fixed points
    offset = inpaint_images(blur(reference.image - image, _OFFSET_SIGMA), seam)
    falloff = (1.5 * blur(seam, 1.5 * sigma)).clamp(0, 1)
    return (image + _OFFSET_STRENGTH * offset * falloff).clamp(0, 1)
