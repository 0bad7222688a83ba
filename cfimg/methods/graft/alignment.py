"""Align donors to a reference by matching their patches, and rank them.

Positions are (x, y) in [−1, 1]², as in `grid_sample`. A transform [2, 3] maps a position in the
reference to one in the donor.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cfimg.methods.graft.parts import EPSILON, PatchMaps, select_region
from cfimg.search.augmentation import gaussian_blur_relative

_MATCH_SHARPNESS = 20.0
_INLIER_RADII = (1.5, 0.8, 0.5, 0.4)  # of successive fits, relative to the region's RMS radius
_MAX_ROTATION, _MIN_SCALE, _MAX_SCALE = 0.45, 0.25, 4.0
_AREA_SCALE_WEIGHT = 0.5  # of the regions' size ratio, since proportions differ between classes
_SHRINKAGE = 1.09  # a head that is too large is more conspicuous than one that is too small
_CONTEXT_WEIGHT, _REGION_SIGMA = 0.03, 0.06
# Weights of a donor's cost, relative to the mean squared distance of the descriptors.
_COLOR_WEIGHT, _UNCOVERED_WEIGHT, _TRUNCATION_WEIGHT, _EXCESS_WEIGHT = 3.0, 2.5, 4.0, 1.0
_ROTATION_WEIGHT, _CROPPING_WEIGHT = 1.5, 1.0
_CHROMA_WEIGHT, _RING_WEIGHT, _UPSCALING_WEIGHT, _CLUTTER_WEIGHT = 1.5, 2.0, 1.6, 1.5


class Alignment(NamedTuple):
    """N donors aligned to one reference: costs [N], and transforms [N, 2, 3]."""

    costs: Tensor
    transforms: Tensor


class DonorAligner:
    """Aligns N donors, and their mirror images, to any set of parts of one reference.

    Args:
        donors: [N, channels, G, G], the concatenated `PatchMaps`.
        aspect_ratio: The images' width divided by their height.
    """

    def __init__(self, reference: PatchMaps, donors: Tensor, aspect_ratio: float) -> None:
        self._reference, self._donors = reference, torch.cat([donors, donors.flip(3)])
        self._units = donors.new_tensor([aspect_ratio, 1.0])  # makes rotations isotropic
        self._identity = torch.eye(2, 3, device=donors.device)[None]
        grid = functional.affine_grid(self._identity, [1, *donors.shape[1:]], align_corners=False)
        self._positions = grid.view(-1, 2) * self._units
        maps = PatchMaps.from_stacked(self._donors)
        # A patch's match is the mean position of similar patches in the donor's foreground.
        logits = (
            _MATCH_SHARPNESS * reference.descriptors.flatten(2).mT @ maps.descriptors.flatten(2)
        )
        logits += _MATCH_SHARPNESS * (maps.foreground.flatten(2) - 1)
        self._confidences = (logits.amax(2) / _MATCH_SHARPNESS).clamp_min(0.01).square()
        self._matches = logits.softmax(2) @ self._positions

    def align_parts(self, is_selected: Tensor) -> Alignment:
        """Return each donor's best transform for the parts where `is_selected` [K] is 1."""
        reference = self._reference
        region = select_region(reference, is_selected)
        weights = (region + _CONTEXT_WEIGHT * reference.foreground) * reference.saliency.sqrt()
        donor_regions = select_region(PatchMaps.from_stacked(self._donors), is_selected)
        area_scales = ((donor_regions.sum((1, 2, 3)) + 1) / (region.sum() + 1)).sqrt()
        fitted = self._fit_transforms(weights.flatten() + EPSILON, area_scales)
        # The identity suits registered images, and replaces a fit to unreliable matches.
        transforms = torch.stack([fitted, self._identity.expand_as(fitted)])
        costs = torch.stack([self._compute_costs(t, region, donor_regions) for t in transforms])
        # Selected parts outside the main component belong to a second object.
        totals = PatchMaps.from_stacked(self._donors).parts.sum((2, 3)) @ is_selected
        costs += _CLUTTER_WEIGHT * (1 - donor_regions.sum((1, 2, 3)) / (totals + EPSILON))
        costs, transforms = costs.view(4, -1), transforms.view(4, -1, 2, 3)
        transforms[1::2, :, 0] *= -1  # from a mirrored donor's positions to the donor's
        if reference.foreground.min() == 1:  # left and right differ in a scan
            costs[1::2] = torch.inf
        costs, best = costs.min(0)
        return Alignment(costs, transforms.take_along_dim(best.view(1, -1, 1, 1), 0)[0])

    def _fit_transforms(self, weights: Tensor, area_scales: Tensor) -> Tensor:
        """Fit similarity transforms to the matches, by iteratively reweighted Procrustes analysis.

        The scale is the ratio of RMS radii, since least squares would bias it toward 0.
        """
        inlier_weights = self._confidences
        for radius in _INLIER_RADII:
            normalized = functional.normalize(weights * inlier_weights, 1)[:, None]
            center, match_center = normalized @ self._positions, normalized @ self._matches
            points, matches = self._positions - center, self._matches - match_center
            variance, match_variance = (
                normalized @ x.square().sum(2, True) + EPSILON for x in (points, matches)
            )
            scale = (match_variance / variance).sqrt().clamp(_MIN_SCALE, _MAX_SCALE)
            xx, xy, yx, yy = ((points.mT * normalized) @ matches).flatten(1).T
            angle = torch.atan2(xy - yx, xx + yy).clamp(-_MAX_ROTATION, _MAX_ROTATION)
            rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1)
            linear = scale * rotation.view(-1, 2, 2)
            errors = (points @ linear.mT - matches).square().sum(2) / match_variance[:, 0]
            inlier_weights = self._confidences / (1 + errors / radius**2).square()
        linear = _SHRINKAGE * linear
        linear = linear * (area_scales[:, None, None] / scale).clamp(0.5, 2) ** _AREA_SCALE_WEIGHT
        transforms = torch.cat([linear * self._units, match_center.mT - linear @ center.mT], 2)
        return transforms / self._units[:, None]

    def _compute_costs(self, transforms: Tensor, region: Tensor, donor_regions: Tensor) -> Tensor:
        """Return [2N]: the mismatch of descriptors, colors and outlines, plus pose penalties."""
        reference, maps = self._reference, torch.cat([self._donors, donor_regions], 1)
        grid = functional.affine_grid(transforms, [*maps.shape], align_corners=False)
        maps = functional.grid_sample(maps, grid, padding_mode="border", align_corners=False)
        warped, donor_region = PatchMaps.from_stacked(maps[:, :-1]), maps[:, -1:]
        is_outside = ((grid.abs().amax(3)[:, None] - 1) * grid.shape[1] / 2 + 0.5).clamp(0, 1)
        area = region.sum() + 1
        weights = (2 * gaussian_blur_relative(region, _REGION_SIGMA)).clamp(0, 1)
        weights = weights * reference.foreground
        color_errors = warped.colors - reference.colors
        chroma_errors = color_errors - color_errors.mean(1, True)
        color_errors = (color_errors + _CHROMA_WEIGHT * chroma_errors).norm(dim=1, keepdim=True)
        descriptor_errors = warped.descriptors * warped.foreground - reference.descriptors
        patch_costs = (
            weights
            * (descriptor_errors.square().sum(1, True) + _COLOR_WEIGHT * color_errors)
            / (weights.sum() + EPSILON)
        )
        patch_costs += _UNCOVERED_WEIGHT * region * (1 - warped.foreground) / area
        patch_costs += _TRUNCATION_WEIGHT * is_outside * donor_region.maximum(region) / area
        patch_costs += _EXCESS_WEIGHT * donor_region * (1 - weights) / area
        # Next to the region, the donor's colors and foreground must match the reference's.
        ring = (weights - region).clamp_min(0)
        ring_errors = color_errors + 0.5 * (1 - warped.foreground * (1 - is_outside))
        patch_costs += _RING_WEIGHT * ring * ring_errors / (ring.sum() + 2)
        scales, donors = compute_scales(transforms), PatchMaps.from_stacked(self._donors)
        visible = (warped.saliency * donor_region * (1 - is_outside)).sum((1, 2, 3)) * scales**2
        visible = visible / ((donors.saliency * donor_regions).sum((1, 2, 3)) + EPSILON)
        return (
            patch_costs.sum((1, 2, 3))
            + _UPSCALING_WEIGHT * (0.1 - scales.log()).clamp_min(0)
            + _ROTATION_WEIGHT * (transforms[:, 0, 1] * transforms[:, 1, 0]).abs() / scales**2
            + _CROPPING_WEIGHT * (1 - visible).clamp_min(0)
        )


def compute_scales(transforms: Tensor) -> Tensor:
    """Return [N], the donor pixels per reference pixel."""
    (a, b), (c, d) = transforms[:, :, :2].permute(1, 2, 0)
    return (a * d - b * c).abs().sqrt()


def warp_image(image: Tensor, transform: Tensor) -> tuple[Tensor, Tensor]:
    """Return `image` [1, C, H, W] warped with reflection, and each pixel's distance outside it.

    The distance is a fraction of the side, and negative inside.
    """
    grid = functional.affine_grid(transform[None], [*image.shape], align_corners=False)
    scale = float(compute_scales(transform[None]))
    if scale > 1.25:  # `grid_sample` does not antialias
        size = [math.ceil(1.25 * side / scale) for side in image.shape[2:]]
        image = functional.interpolate(image, size, mode="bicubic", antialias=True)
    warped = functional.grid_sample(image, grid, "bicubic", "reflection", align_corners=False)
    return warped.clamp(0, 1), (grid.abs().amax(3)[:, None] - 1) / (2 * scale)
