"""Global edits, which shift one attribute of an image by the gap between two classes."""

import copy
import math

import torch
from torch import Tensor
from torch.nn import functional

from cfimg.data.pixels import quantize
from cfimg.edits.edit import (
    DOMINANT_SEPARATION_RATIO,
    MIN_FLIP_RATE_DIFFERENCE,
    ClassPair,
    Edit,
    Intervention,
    compute_score_gap,
)
from cfimg.search.augmentation import gaussian_blur

_MAX_FIT_IMAGES, _BISECTION_STEPS = 96, 8
_IMAGES_PER_RANDOM_AMOUNT = 4
_MIN_Z_SCORE = 3.0  # of the difference between the class medians
_BORDER_FRACTION = 0.11  # of the image side
_MIN_HUE_FRACTION = 0.6  # of the color gap's norm; a change in one channel has 0.82
_TAIL_QUANTILE = 0.15  # robust to a small marker in the image
_CAST_QUANTILE = 0.05  # dark pixels, which show a cast but little of an object's color


class GlobalEdit(Edit):
    """Edits one global attribute. Subclasses implement `measure_attribute` and `adjust_attribute`.

    Attributes:
        direction_labels: Descriptions for a negative and a positive `amount`.
        amount: Fitted strength in [−1, 1].
        statistic_index: Column of `measure_attribute` that `amount` was fitted to.
    """

    direction_labels = ("Lowering it", "Raising it")
    amount, statistic_index = 0.0, 0

    def measure_attribute(self, images: Tensor) -> Tensor:
        """Return statistics [N, R] of `images` [N, C, H, W], each increasing with `amount`."""
        raise NotImplementedError

    def adjust_attribute(self, images: Tensor, amount: float) -> Tensor:
        """Return `images` with the attribute changed by `amount` in [−1, 1]."""
        raise NotImplementedError

    def prepare_for_pair(self, pair: ClassPair) -> bool:
        """Precompute state for `pair`, and return whether the edit is applicable."""
        return True

    @classmethod
    def fit(cls, pair: ClassPair) -> "GlobalEdit | None":
        """Fit to the statistic with the highest z-score, or the next while the flip rate is low."""
        template, sources, fitted = cls(), pair.sources[:_MAX_FIT_IMAGES], None
        template.seed = pair.seed
        if not template.prepare_for_pair(pair):
            return None
        statistics = [template.measure_attribute(images) for images in (pair.sources, pair.targets)]
        gap = statistics[1].median(0).values - statistics[0].median(0).values
        variance = sum(_estimate_median_std(values).square() / len(values) for values in statistics)
        z_scores = gap.abs() / (variance + 1e-8) ** 0.5
        # A much weaker statistic adds the classes' real difference to the cue, and overshoots.
        min_z_score = max(_MIN_Z_SCORE, float(z_scores.max()) / DOMINANT_SEPARATION_RATIO)
        significant_count = int((z_scores >= min_z_score).sum())
        for index in z_scores.argsort(descending=True)[:significant_count].tolist():
            if (
                fitted
                and pair.predicts_target(fitted.apply(sources)).float().mean()
                >= MIN_FLIP_RATE_DIFFERENCE
            ):
                break
            fitted = copy.copy(template)
            fitted.statistic_index, fitted.separation = (index, float(z_scores[index]))
            fitted._calibrate_amount(fitted._measure_median(sources) + gap[index], sources)
        return fitted

    def _calibrate_amount(self, target: Tensor, sources: Tensor) -> None:
        """Find the smallest amount that reaches `target`. With clipping, larger ones do too."""
        sign = math.copysign(1, target - self._measure_median(sources))
        low, high = 0.0, sign
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            shortfall = sign * (
                target - self._measure_median(self.adjust_attribute(sources, middle))
            )
            low, high = (middle, high) if shortfall > 1e-6 else (low, middle)
        self.amount = (low + high) / 2
        self.description = self.direction_labels[self.amount > 0]

    def apply(self, images: Tensor) -> Tensor:
        return self.adjust_attribute(images, self.amount)

    def score(self, images: Tensor) -> Tensor:
        """Return the fitted statistic, negated if the edit lowers it."""
        return (
            math.copysign(1, self.amount) * self.measure_attribute(images)[:, self.statistic_index]
        )

    def create_intervention(self, sources: Tensor, targets: Tensor) -> Intervention:
        """Add the cue or apply the opposite edit, and then change the attribute by a random amount.

        The opposite edit is inexact, as sharpening does not undo a blur. Without the random change,
        its artifacts would identify the target class.
        """
        add_cue, inverse = super().create_intervention(sources, targets), copy.copy(self)
        inverse._calibrate_amount(self._measure_median(sources), targets[:_MAX_FIT_IMAGES])

        def set_cue(images: Tensor, is_target: Tensor, shows_cue: Tensor) -> Tensor:
            is_removed = (is_target & ~shows_cue).view(-1, 1, 1, 1)
            images = inverse.apply(images).where(is_removed, add_cue(images, is_target, shows_cue))
            chunks = images.clamp(0, 1).split(_IMAGES_PER_RANDOM_AMOUNT)
            amounts = (self.amount * (2 * torch.rand(len(chunks)) - 1)).tolist()
            return torch.cat([*map(self.with_random_seed().adjust_attribute, chunks, amounts)])

        return set_cue

    def compute_residual_gap(self, other: Edit, pair: ClassPair) -> float:
        return compute_score_gap(self, other, pair)

    def _measure_median(self, images: Tensor) -> Tensor:
        return self.measure_attribute(quantize(images.clamp(0, 1)))[
            :, self.statistic_index
        ].median()


def _estimate_median_std(values: Tensor) -> Tensor:
    """Return a robust estimate of √N times the standard error of the median."""
    return 1.86 * (values - values.median(0).values).abs().median(0).values


def _crop_border(images: Tensor) -> Tensor:
    """Remove the border, where a frame would bias contrast and sharpness."""
    top, left = (int(_BORDER_FRACTION * side) for side in images.shape[2:])
    return images[..., top : images.shape[2] - top, left : images.shape[3] - left]


def _compute_quantiles(images: Tensor, *quantiles: float) -> Tensor:
    sorted_pixels = images.mean(1).flatten(1).sort().values
    return sorted_pixels[:, [round(q * (sorted_pixels.shape[1] - 1)) for q in quantiles]]


class Brightness(GlobalEdit):
    name, direction_labels = "brightness", ("Darkening", "Brightening")

    def measure_attribute(self, images: Tensor) -> Tensor:
        return _compute_quantiles(images, _TAIL_QUANTILE, 0.5)

    def adjust_attribute(self, images: Tensor, amount: float) -> Tensor:
        return images + 0.5 * amount


class Contrast(GlobalEdit):
    name, direction_labels = "contrast", ("Lowering the contrast", "Raising the contrast")

    def measure_attribute(self, images: Tensor) -> Tensor:
        return _compute_quantiles(_crop_border(images), _TAIL_QUANTILE, 1 - _TAIL_QUANTILE).diff()

    def adjust_attribute(self, images: Tensor, amount: float) -> Tensor:
        return images.mean((1, 2, 3), keepdim=True).lerp(images, 4**amount)

    def apply_control(self, images: Tensor) -> Tensor:
        """Apply the opposite change, since a random one would also add contrast."""
        return 2 * images - self.apply(images).clamp(0, 1)


class Sharpness(GlobalEdit):
    name, direction_labels = "sharpness", ("Blurring", "Sharpening")

    def measure_attribute(self, images: Tensor) -> Tensor:
        """Return the log ratio of two adjacent frequency bands, excluding the finest (noise)."""
        scale_space = torch.stack(
            [gaussian_blur(_crop_border(images).mean(1, True), sigma) for sigma in (0.7, 1.4, 2.8)]
        )
        bands = scale_space.diff(dim=0).abs().mean((3, 4)) + 1e-6
        return (bands[0] / bands[1]).log()

    def adjust_attribute(self, images: Tensor, amount: float) -> Tensor:
        if amount < 0:
            return gaussian_blur(images, 0.25 - 2.75 * amount)
        return images + 4 * amount * (images - gaussian_blur(images, 1.0))


class Noise(GlobalEdit):
    """Only adds noise. Removing it would blur the image, and mask a sharpness cue."""

    name, direction_labels = "noise", ("", "Adding noise")

    def prepare_for_pair(self, pair: ClassPair) -> bool:
        if min(pair.sources.shape[2:]) < 3:
            return False
        return bool(self._measure_median(pair.targets) > self._measure_median(pair.sources))

    def measure_attribute(self, images: Tensor) -> Tensor:
        """Return the median absolute second difference along both axes (robust to edges)."""
        return images.diff(2, 2).diff(2, 3).abs().flatten(1).median(1, keepdim=True).values

    def adjust_attribute(self, images: Tensor, amount: float) -> Tensor:
        return images + 0.3 * max(0, amount) * self.create_generator(images).sample_normal(
            *images.shape[1:]
        )


class Tint(GlobalEdit):
    name, direction_labels = "colour", ("Shifting the color", "Shifting the color")

    def prepare_for_pair(self, pair: ClassPair) -> bool:
        """Take the direction from the pixel quantile whose hue separates the classes best.

        A cast shifts every quantile, but the objects' own color and exposure confound some of them.
        """
        if pair.sources.shape[1] != 3:
            return False
        candidates = []
        for quantile in (_CAST_QUANTILE, 0.5):
            sources, targets = (_measure_colors(x, quantile) for x in (pair.sources, pair.targets))
            gap = targets.median(0).values - sources.median(0).values
            hue = functional.normalize(gap - gap.mean(), dim=0)
            spread = sum(_estimate_median_std(colors @ hue) for colors in (sources, targets))
            candidates.append((float(gap @ hue / (spread + 1 / 255)), quantile, gap, hue))
        _, self.quantile, gap, self.hue = max(candidates, key=lambda candidate: candidate[0])
        is_mostly_hue = gap @ self.hue > _MIN_HUE_FRACTION * gap.norm()
        self.direction = functional.normalize(gap, dim=0) if is_mostly_hue else self.hue
        return True

    def measure_attribute(self, images: Tensor) -> Tensor:
        return _measure_colors(images, self.quantile) @ self.hue[:, None]

    def adjust_attribute(self, images: Tensor, amount: float) -> Tensor:
        return images + 0.5 * amount * self.direction[:, None, None]


def _measure_colors(images: Tensor, quantile: float) -> Tensor:
    """Return each channel's `quantile`, [N, C]."""
    return images.flatten(2).kthvalue(1 + round(quantile * (images[0, 0].numel() - 1))).values


class Saturation(GlobalEdit):
    name, direction_labels = "colour", ("Lowering the saturation", "Raising the saturation")

    def prepare_for_pair(self, pair: ClassPair) -> bool:
        return pair.sources.shape[1] == 3

    def measure_attribute(self, images: Tensor) -> Tensor:
        return (images.amax(1) - images.amin(1)).flatten(1).median(1, keepdim=True).values

    def adjust_attribute(self, images: Tensor, amount: float) -> Tensor:
        return images.mean(1, keepdim=True).lerp(images, (1 + amount) ** 2)
