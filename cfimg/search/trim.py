"""Restrict a change to the smallest smooth region that keeps the counterfactual valid.

The result is x + m · (x′ − x), where the mask m is a blurred field clipped to [0, 1]. The margin is
evaluated under small random augmentations, or m would shrink to a few adversarial pixels.
"""

from dataclasses import replace

import torch
from torch import Tensor

from cfimg.runtime.bisection import bisect_intervals
from cfimg.search.augmentation import (
    AUGMENTATION_NOISE_STD,
    AffineAugmentation,
    gaussian_blur_relative,
)
from cfimg.search.gradient_estimation import estimate_gradient_spsa
from cfimg.search.problem import Problem, Solution
from cfimg.search.rng import PerSampleGenerator

# Tuned on validation images of Fashion-MNIST, with method="class".
_STEPS, _BISECTION_STEPS = 24, 7
_FIELD_SIGMA = 0.058  # as a fraction of the image side; smaller values fragment the masks
_INITIAL_FIELD, _FIELD_OVERSHOOT = 0.7, 1.5  # the overshoot is how far the field may leave [0, 1]
_STEP_SIZE, _MOMENTUM = 0.8, 0.6
_AREA_PENALTY_WEIGHT = 0.5  # initial value; cost and gradient each have a mean magnitude of 1
# The maximum change of log(penalty weight) per step, and the log-odds at which it saturates.
_PENALTY_RATE, _MARGIN_SCALE = 0.15, 2.0
# A pixel's cost saturates at 1 above the threshold, plus the weighted square of its change.
_VISIBLE_CHANGE_THRESHOLD, _SQUARED_CHANGE_WEIGHT = 8 / 255, 0.5
_AUGMENTATION_COUNT, _MIN_AUGMENTED_MARGIN = 3, 1.5  # the margin is their mean, in log-odds
_SEED_STREAM = 7919  # added to the seed sequence, for random numbers independent of any method's


def trim_solution(problem: Problem, solution: Solution) -> Solution:
    """Return `solution` with each valid image and its center masked. Others are unchanged."""
    references = problem.references
    images = problem.quantize(solution.images).clone()
    indices = (problem.compute_log_odds(images) >= problem.threshold).nonzero()[:, 0]
    masks = torch.ones_like(references[:, :1])
    step_counts = solution.step_counts + 0 * problem.targets
    if len(indices):
        optimizer = _MaskOptimizer(problem.select(indices), images[indices])
        masks[indices] = optimizer.find_smallest_valid_mask(optimizer.optimize_field())
        images[indices] = optimizer.apply_masks(masks[indices])
        step_counts[indices] += _STEPS * problem.model.is_differentiable
    centers = None if solution.centers is None else references.lerp(solution.centers, masks)
    extras = solution.extras | {"mask": masks * solution.extras.get("mask", 1)}
    return replace(
        solution,
        images=images,
        step_counts=step_counts,
        outputs=None,
        centers=centers,
        extras=extras,
    )


class _MaskOptimizer:
    """Optimizes a mask for the change of each valid image."""

    def __init__(self, problem: Problem, images: Tensor) -> None:
        self.problem, self.change = problem, images - problem.references
        magnitude = self.change.abs().amax(1, keepdim=True)
        self.cost = (
            magnitude / _VISIBLE_CHANGE_THRESHOLD
        ).tanh() + _SQUARED_CHANGE_WEIGHT * magnitude.square()
        self.generator = PerSampleGenerator(
            problem.references, problem.sample_indices, problem.seed, _SEED_STREAM
        )
        self.augmentations = [self._sample_augmentation(1.0) for _ in range(_AUGMENTATION_COUNT)]
        # Robustness to augmentation is required only if the untrimmed image has it.
        self.is_robust = self._compute_augmented_margin(images) >= _MIN_AUGMENTED_MARGIN

    def apply_masks(self, masks: Tensor) -> Tensor:
        return self.problem.quantize(self.problem.references + masks * self.change)

    def optimize_field(self) -> Tensor:
        """Return a smooth map [N, 1, H, W] that, clipped to [0, 1], is a barely valid mask.

        Maximizes margin − penalty_weight · cost. An image's weight increases while it is valid.
        """
        cost = _normalize_magnitude(self.cost)
        raw_field = torch.full_like(self.cost, _INITIAL_FIELD)
        moment = torch.zeros_like(raw_field)
        penalty_weight = torch.full_like(raw_field[:, :, :1, :1], _AREA_PENALTY_WEIGHT)
        for step in range(_STEPS):
            log_odds, gradient = self._compute_mask_gradient(
                gaussian_blur_relative(raw_field, _FIELD_SIGMA).clamp(0, 1)
            )
            excess_margin = (
                ((log_odds - self.problem.threshold) / _MARGIN_SCALE).nan_to_num(0.0).tanh()
            )
            penalty_weight = (
                penalty_weight * (_PENALTY_RATE * excess_margin.view(-1, 1, 1, 1)).exp()
            )
            moment = moment.lerp(
                gaussian_blur_relative(
                    _normalize_magnitude(gradient) - penalty_weight * cost, _FIELD_SIGMA
                ),
                1 - _MOMENTUM,
            )
            raw_field = (
                raw_field + _STEP_SIZE * (1 - step / _STEPS) * _normalize_magnitude(moment).tanh()
            )
            raw_field = raw_field.clamp(-_FIELD_OVERSHOOT, 1 + _FIELD_OVERSHOOT)
        return gaussian_blur_relative(raw_field, _FIELD_SIGMA)

    def find_smallest_valid_mask(self, field: Tensor) -> Tensor:
        """Return the smallest valid mask by bisecting an offset to `field`; at worst, all ones."""

        def is_invalid(shift: Tensor) -> Tensor:
            images = self.apply_masks((field + shift).clamp(0, 1))
            is_valid = self.problem.compute_log_odds(images) >= self.problem.threshold
            return ~(
                is_valid
                & (
                    ~self.is_robust
                    | (self._compute_augmented_margin(images) >= _MIN_AUGMENTED_MARGIN)
                )
            ).view_as(shift)

        limit = torch.full_like(field[:, :, :1, :1], 1 + _FIELD_OVERSHOOT)
        shift = bisect_intervals(is_invalid, -limit, limit, _BISECTION_STEPS)[1]
        return (field + shift).clamp(0, 1).masked_fill(shift == limit, 1)

    def _sample_augmentation(self, strength: Tensor | float) -> tuple[AffineAugmentation, Tensor]:
        noise = AUGMENTATION_NOISE_STD * self.generator.sample_normal(*self.change.shape[1:])
        scale = torch.as_tensor(strength, device=noise.device).view(-1, 1)
        return AffineAugmentation(noise, scale * self.generator.sample_uniform(3)), scale[
            ..., None, None
        ] * noise

    def _compute_augmented_margin(self, images: Tensor) -> Tensor:
        augmented = (
            (augmentation(images) + noise).clamp(0, 1) for augmentation, noise in self.augmentations
        )
        outputs = map(self.problem.gradient_model.compute_outputs, augmented)
        return torch.stack([*map(self.problem.objective.compute_log_odds, outputs)]).mean(0)

    def _compute_mask_gradient(self, masks: Tensor) -> tuple[Tensor, Tensor]:
        """Return the margin [N], and its gradient with respect to `masks`."""
        problem = self.problem
        (augmentation, noise) = self._sample_augmentation(self.is_robust.float())
        if problem.model.is_differentiable:
            augmented = (augmentation(self.apply_masks(masks)) + noise).clamp(0, 1)
            log_odds, gradient = problem.compute_gradient(augmented)
            return log_odds, (augmentation.apply_transpose(gradient) * self.change).sum(
                1, keepdim=True
            )

        def compute_margins(candidate_masks: Tensor) -> Tensor:
            return problem.compute_log_odds(self.apply_masks(candidate_masks))

        return compute_margins(masks), estimate_gradient_spsa(
            compute_margins, masks, self.generator
        ) * self.cost


def _normalize_magnitude(maps: Tensor) -> Tensor:
    """Return `maps` scaled to a mean magnitude of 1."""
    return maps / maps.abs().mean((2, 3), keepdim=True).clamp_min(1e-12)
