"""Edits that paste pixels of target-class images: in a fixed region, or as a small patch."""

import copy
import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from cfimg.data.pixels import to_float
from cfimg.edits.donor_edits import MAX_DONORS, DonorEdit
from cfimg.edits.edit import MIN_FLIP_RATE_DIFFERENCE, ClassPair, Edit, Intervention
from cfimg.objectives import ClassObjective
from cfimg.search.augmentation import gaussian_blur_relative
from cfimg.search.gradient_estimation import estimate_gradient_spsa
from cfimg.search.rng import PerSampleGenerator

_REGION_AREAS = (0.008, 0.015, 0.03, 0.06, 0.12)  # fractions of the image area
_PATCH_SIDES = (0.11, 0.18, 0.25)  # fractions of the shorter image side
# Flip rate per unit of area. Any large region flips the prediction, through real class features.
_AREA_PENALTY_WEIGHT = 4.0
# A marker, such as a tag or a frame, is a single cue whatever its area, so its penalty is lower.
_MARKER_PENALTY_WEIGHT, _MAX_MARKER_AREA = 0.5, 0.2
_MIN_MARKER_GAP = 0.04  # one class's 0.2 quantile minus the other's 0.8 quantile, per pixel
_MAX_FIT_IMAGES, _MAX_CONTROL_PATCHES, _INTEGRATION_STEPS = 96, 16, 6
_SMOOTHING = 0.018  # blur σ, as a fraction of the image side
_BORDER_WIDTH = 0.125  # as a fraction of each side
_GRID_SIZE, _GRID_IMAGE_COUNT = 3, 24
_MAX_TEMPLATES, _MAX_TEMPLATE_SIDE = 16, 7  # a larger patch is downsampled for `Patch.score`


class RegionEdit(DonorEdit):
    """Pastes the donor's pixels in a fixed `region`."""

    region: Tensor

    def __init__(self, pair: ClassPair, region: Tensor) -> None:
        super().__init__(pair)
        self.region, self.area = region, float(region.float().mean())

    def transfer_property(self, images: Tensor, donors: Tensor) -> Tensor:
        return donors.where(self.region, images)

    def extract_features(self, images: Tensor) -> Tensor:
        return images[:, :, self.region].flatten(1)

    def create_intervention(self, sources: Tensor, targets: Tensor) -> Intervention:
        """Cover all of a marker that `region` touches, or the model would learn the rest of it."""
        markers, edit = (
            _find_marker_pixels(sources, targets, include_constant=True),
            copy.copy(self),
        )
        while True:
            neighbors = functional.max_pool2d(edit.region[None].float(), 3, 1, 1)[0] > 0
            if not (added := neighbors & markers & ~edit.region).any():
                break
            edit.region = edit.region | added
        is_marker = edit.region.float().mean() <= self.area + _MAX_MARKER_AREA
        return DonorEdit.create_intervention(edit if is_marker else self, sources, targets)


def _select_best[Paste: (RegionEdit, "Patch")](
    edits: Iterable[Paste], pair: ClassPair, penalty_weight: float = _AREA_PENALTY_WEIGHT
) -> tuple[Paste, float]:
    """Return the best edit after the area penalty, and its flip rate difference.

    `edits` have increasing areas, so the search ends when even a difference of 1 cannot win.
    """
    sources, results = pair.get_sources(_MAX_FIT_IMAGES), []
    best_value = -math.inf
    for edit in edits:
        penalty = penalty_weight * edit.area
        if 1 - penalty <= best_value:
            break
        difference = float(pair.predicts_target(edit.apply(sources)).float().mean())
        if difference - penalty > best_value:
            difference -= float(pair.predicts_target(edit.apply_control(sources)).float().mean())
        if difference - penalty > best_value:
            best_value = difference - penalty
            results.append((edit, difference))
    return results[-1]


class Border(RegionEdit):
    name, description, is_broad = "border", "Replacing the border", True

    @classmethod
    def fit(cls, pair: ClassPair) -> Edit | None:
        region = ~_create_centered_mask(pair, 1 - 2 * _BORDER_WIDTH)
        return cls(pair, region) if region.any() else None


class Center(RegionEdit):
    """As large as `Border`, for comparison. It usually holds the object, so it is not combined."""

    name, description, is_broad, is_combinable = "center", "Replacing the center", True, False

    @classmethod
    def fit(cls, pair: ClassPair) -> Edit:
        return cls(pair, _create_centered_mask(pair, math.sqrt(1 - (1 - 2 * _BORDER_WIDTH) ** 2)))


def _create_centered_mask(pair: ClassPair, side_fraction: float) -> Tensor:
    """Return bool [H, W]: a centered rectangle with `side_fraction` of each side."""
    height, width = pair.sources.shape[2:]
    top, left = (int(side * (1 - side_fraction) / 2 + 0.5) for side in (height, width))
    mask = torch.zeros(height, width, dtype=torch.bool)
    mask[top : height - top, left : width - left] = True
    return mask


class Grid(RegionEdit):
    """The cell of a coarse grid that adds the most logit margin. It needs no gradient."""

    name, is_broad = "grid", True

    @classmethod
    def fit(cls, pair: ClassPair) -> Edit:
        rows, columns = (torch.arange(n) * _GRID_SIZE // n for n in pair.sources.shape[2:])
        cells, sources = _GRID_SIZE * rows[:, None] + columns, pair.get_sources(_GRID_IMAGE_COUNT)
        edit = max(
            (cls(pair, cells == index) for index in cells.unique()),
            key=lambda edit: float(pair.compute_margins(edit.apply(sources)).mean()),
        )
        edit.description = f"Replacing the grid cell {_describe_location(edit.region)}"
        return edit


class Region(RegionEdit):
    name = "region"

    @classmethod
    def fit(cls, pair: ClassPair) -> Edit:
        """Try marker pixels separately first, as real class features would inflate their flips."""
        gain = gaussian_blur_relative(_get_pixel_gains(pair).mean(0, True), _SMOOTHING)[0, 0]
        markers = _find_marker_pixels(pair.sources, pair.targets)
        markers &= markers.float().mean() <= _MAX_MARKER_AREA  # a larger area is a global change
        candidates = (
            (markers, _MARKER_PENALTY_WEIGHT, (*_REGION_AREAS, _MAX_MARKER_AREA)),
            (~markers, _AREA_PENALTY_WEIGHT, _REGION_AREAS),
        )
        for allowed, penalty_weight, areas in (
            candidate for candidate in candidates if candidate[0].any()
        ):
            order = (
                gain.masked_fill(~allowed, -math.inf)
                .flatten()
                .argsort(descending=True, stable=True)
            )
            rank = order.argsort().view_as(gain)
            sizes = dict.fromkeys(
                min(math.ceil(a * rank.numel()), int(allowed.sum())) for a in areas
            )
            edit, flip_rate_difference = _select_best(
                (cls(pair, rank < size) for size in sizes), pair, penalty_weight
            )
            if flip_rate_difference >= MIN_FLIP_RATE_DIFFERENCE:
                break
        location = _describe_location(edit.region)
        edit.description = f"Replacing {edit.area:.0%} of the image, {location},"
        return edit


class Patch(DonorEdit):
    """Pastes the square of a donor that adds the most to the target's log-odds.

    The control does too, since a selected square flips some predictions whatever its class.

    Attributes:
        masks, control_masks: Bool [M, 1, H, W]. The squares of the first M donors of each kind.
    """

    name = "patch"

    def __init__(self, pair: ClassPair, side: int) -> None:
        super().__init__(pair)
        self.masks, self.control_masks = (
            _find_best_windows(_get_pixel_gains(pair, is_control), side)
            for is_control in (False, True)
        )
        self.side, self.area = side, float(self.masks.float().mean())
        self.description = f"Pasting a patch of {side} × {side} pixels, whose position varies,"

    @classmethod
    def fit(cls, pair: ClassPair) -> Edit:
        shorter_side = min(pair.sources.shape[2:])
        sides = dict.fromkeys(max(1, round(side * shorter_side)) for side in _PATCH_SIDES)
        return _select_best((cls(pair, side) for side in sides), pair)[0]

    def apply(self, images: Tensor) -> Tensor:
        return self._paste_patches(images, self.donors, self.masks)

    def apply_control(self, images: Tensor) -> Tensor:
        return self._paste_patches(images, self.control_donors, self.control_masks)

    def _paste_patches(self, images: Tensor, donors: Tensor, masks: Tensor) -> Tensor:
        indices = self.sample_indices(images, len(masks))
        return to_float(donors[indices]).where(masks[indices], images)

    def extract_features(self, images: Tensor) -> Tensor:
        """Return [N, T]: the distance from each of T donor patches to its nearest window."""
        masks = self.masks[: min(_MAX_TEMPLATES, max(1, len(self.donors) // 4))]
        patches = to_float(self.donors[: len(masks)]).masked_select(masks)
        patches = patches.view(len(masks), -1, self.side, self.side)
        factor = math.ceil(self.side / _MAX_TEMPLATE_SIDE)
        patches, images = (functional.avg_pool2d(x, factor) for x in (patches, images))
        distances = functional.conv2d(images, -2 * patches, patches.square().sum((1, 2, 3)))
        distances += functional.conv2d(images.square(), torch.ones_like(patches[:1]))
        return distances.amin((2, 3)).clamp_min(0).sqrt()

    def create_intervention(self, sources: Tensor, targets: Tensor) -> Intervention:
        """Use the audit's donors, since the patches of other images have not been located."""

        def paste_cue(images: Tensor, _: Tensor, shows_cue: Tensor) -> Tensor:
            edit = self.with_random_seed()
            return edit.apply(images).where(shows_cue.view(-1, 1, 1, 1), edit.apply_control(images))

        return paste_cue

    def compute_residual_gap(self, other: Edit, pair: ClassPair) -> float:
        """Return the fraction of patches that do not overlap the fixed region of `other`."""
        if other.region is None:
            return 1.0
        return 1 - float((self.masks & other.region).flatten(1).any(1).float().mean())


def _get_pixel_gains(pair: ClassPair, is_control: bool = False) -> Tensor:
    if (key := f"gains {is_control}") not in pair.cache:
        donors = (
            pair.get_sources(_MAX_CONTROL_PATCHES)
            if is_control
            else pair.targets[: round(MAX_DONORS * pair.budget_fraction)]
        )
        pair.cache[key] = _compute_pixel_gains(pair, donors)
    return pair.cache[key]


def _compute_pixel_gains(pair: ClassPair, donors: Tensor) -> Tensor:
    """Return the log-odds gain of pasting each pixel of `donors` [M, C, H, W], as [M, 1, H, W].

    The gains are integrated gradients from a source to the donor, with a new source at each step.
    """
    classifier = pair.classifier
    ends, gains = donors.to(classifier.device), torch.zeros_like(donors[:, :1])
    targets = torch.full((len(donors),), pair.target, device=classifier.device)
    objective = ClassObjective(targets, confidence=0.5)
    for step in range(_INTEGRATION_STEPS):
        indices = (torch.arange(len(donors)) + step * len(donors) + step) % len(pair.sources)
        starts = pair.sources[indices].to(classifier.device)
        masks = torch.full_like(ends[:, :1], (step + 0.5) / _INTEGRATION_STEPS)
        if classifier.is_differentiable:
            blended = starts.lerp(ends, masks)
            gradient = classifier.compute_gradient(blended, objective.score_batch)[1]
            gain = (gradient * (ends - starts)).sum(1, keepdim=True)
        else:

            def compute_log_odds(weights: Tensor, starts: Tensor = starts) -> Tensor:
                return objective.compute_log_odds(
                    classifier.compute_outputs(starts.lerp(ends, weights))
                )

            gain = estimate_gradient_spsa(
                compute_log_odds, masks, PerSampleGenerator(ends, 0 * targets, pair.seed, step)
            )
            gain = gain * (ends - starts).abs().mean(1, keepdim=True)
        gains += gain.nan_to_num(0.0, 0.0, 0.0).cpu()
    return gains


def _find_marker_pixels(sources: Tensor, targets: Tensor, include_constant: bool = False) -> Tensor:
    """Return bool [H, W]: the pixels whose value alone nearly separates the two classes.

    `include_constant` adds those that are constant in one class, away from the other's median.
    """
    (source_low, source_median, source_high), (target_low, target_median, target_high) = (
        images[:_MAX_FIT_IMAGES].quantile(torch.tensor([0.2, 0.5, 0.8]), dim=0)
        for images in (sources, targets)
    )
    gap = torch.maximum(source_low - target_high, target_low - source_high)
    if include_constant:
        is_constant = (source_low == source_high) | (target_low == target_high)
        gap = (source_median - target_median).abs().where(is_constant, gap)
    return (gap > _MIN_MARKER_GAP).any(0)


def _find_best_windows(gains: Tensor, side: int) -> Tensor:
    """Return bool [M, 1, H, W]: the `side` × `side` square with the highest sum in each map."""
    sums = functional.avg_pool2d(gains, side, stride=1)
    corner = functional.one_hot(sums.flatten(1).argmax(1), sums[0].numel()).view_as(sums)
    return functional.max_pool2d(functional.pad(corner.float(), [side - 1] * 4), side, stride=1) > 0


def _describe_location(region: Tensor) -> str:
    positions = (region.nonzero() + 0.5) / torch.tensor(region.shape)
    if positions.std(0, correction=0).max() > 0.2:
        near_edge = (positions - 0.5).abs().amax(1).median() > 0.38
        return "along its edge" if near_edge else "in several fixed locations"
    row, column = (3 * positions.mean(0)).long().tolist()
    location = " ".join(filter(None, [("top", "", "bottom")[row], ("left", "", "right")[column]]))
    return f"at the {location}" if location else "in the middle"
