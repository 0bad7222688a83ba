"""The robust method: an L2-bounded change that stays valid under small augmentations."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from cfimg.domains.spaces import project_gradient_to_box
from cfimg.options.methods import RobustOptions
from cfimg.runtime.bisection import bisect_intervals
from cfimg.search.augmentation import AUGMENTATION_NOISE_STD, AffineAugmentation
from cfimg.search.problem import Problem, Solution
from cfimg.search.step_size import l2_normalize

STEPS = 15
# Tuned on validation images of Cats vs Dogs.
_DEFAULT_RMS = 0.06  # the RMS change that also transfers to a second classifier
# The first step / radius, and the last step / first step. Long steps reach the L2 bound early.
_INITIAL_STEP_SIZE, _FINAL_STEP_RATIO = 0.7, 0.5
_ENERGY_EXPONENT = 0.25  # a step is weighted by the blurred gradient energy to this power
_LOW_PASS_CUTOFF = 50  # a squared frequency: limits the energy map to about 7 half-periods per side
_SPECTRAL_EXPONENT = 0.85  # 0.35 of the power-law exponent of natural images, which is about 2.4
_COLOR_WEIGHTS = (1.0, 0.15, 0.05)  # of luminance and the two chroma axes
# Refinement starts with short steps, which best preserve the robust change, and lengthens them.
_REFINE_STEP_SIZE, _REFINE_STEP_GROWTH, _MAX_REFINE_STEP_SIZE = 0.03, 1.3, 0.3
_MOMENT_RATE = 0.5  # 1 − β₁ of the refinement
_MAX_STALL_STEPS, _MIN_MARGIN_IMPROVEMENT = 20, 0.02  # its early stopping; in log-odds
_BISECTION_STEPS = 13  # for the scale at which a quantized change is within the radius


def run_robust(problem: Problem) -> Solution:
    """Maximize the margin under random augmentations, with an RMS change up to `options.robust`.

    Images that are still invalid are refined without augmentation, within the same bound. If
    `options.robust` is None, the bound is 0.06, and doubles for the images that stay invalid.
    """
    options: RobustOptions = problem.options
    images, step_counts = problem.references.clone(), torch.zeros_like(problem.targets)
    indices = torch.arange(len(images), device=images.device)
    max_rms = options.robust or _DEFAULT_RMS
    while len(indices):
        subproblem, radius = problem.select(indices), max_rms * math.sqrt(images[0].numel())
        change = _optimize_eot(subproblem, radius, options)
        images[indices], is_valid, refine_steps = _refine_change(
            subproblem, change, radius, options.extra_steps
        )
        step_counts[indices] += refine_steps + (options.steps or STEPS)
        reason = f"within an RMS of {max_rms:g}: raise robust, or lower the confidence"
        indices = indices[~is_valid & (options.robust is None and max_rms < 0.5)]
        max_rms = 2 * max_rms
    return Solution(images, step_counts, reason)


def _optimize_eot(problem: Problem, radius: float, options: RobustOptions) -> Tensor:
    """Return the change [N, C, H, W] within L2 `radius` that maximizes the expected margin.

    This is expectation over transformation (EOT), with one augmentation per step. The gradient is
    filtered toward a natural image spectrum, and weighted toward regions where it has been large.
    """
    references = problem.references
    frozen = problem.constraints.frozen
    steps = options.steps or STEPS
    generator, filters = torch.Generator().manual_seed(problem.seed), _DctFilters(references)
    change, energy = torch.zeros_like(references), torch.zeros_like(references[:, :1])
    for step in range(steps):
        amounts = 2 * torch.rand(1, 4, generator=generator) - 1
        augmentation = AffineAugmentation(
            references, amounts[:, :3], options.flips and bool(amounts[0, 3] > 0)
        )
        noise = torch.randn(references.shape[1:], generator=generator).to(references.device)
        augmented = (augmentation(references + change) + AUGMENTATION_NOISE_STD * noise).clamp_(
            0, 1
        )
        gradient = _normalize_images(
            augmentation.apply_transpose(problem.compute_gradient(augmented)[1])
        )
        energy += gradient.square().sum(1, keepdim=True)
        weight = filters.apply_low_pass(energy).clamp_min(1e-12) ** _ENERGY_EXPONENT
        weight = weight if frozen is None else weight * ~frozen
        step_size = radius * _INITIAL_STEP_SIZE * _FINAL_STEP_RATIO ** (step / max(1, steps - 1))
        update = step_size * _normalize_images(weight * filters.shape_spectrum(weight * gradient))
        change = ((references + change + update).clamp_(0, 1) - references).renorm(2, 0, radius)
        problem.update_progress(len(references) / steps)
    return change


def _refine_change(
    problem: Problem, change: Tensor, radius: float, max_steps: int
) -> tuple[Tensor, ...]:
    """Run projected gradient ascent on the margin. Return (best images, is_valid, step counts)."""
    images = _quantize_within_radius(problem, change, radius)
    best_margins = problem.compute_log_odds(images).nan_to_num(-math.inf)
    moment = torch.zeros_like(change)
    step_counts = torch.zeros_like(problem.targets)
    stall_step_counts = torch.zeros_like(problem.targets)
    for step in range(max_steps):
        indices = (
            (best_margins < problem.threshold) & (stall_step_counts < _MAX_STALL_STEPS)
        ).nonzero()[:, 0]
        if not len(indices):
            break
        subproblem = problem.select(indices)
        candidates = _quantize_within_radius(subproblem, change[indices], radius)
        margins, gradient = replace(subproblem, gradient_model=subproblem.model).compute_gradient(
            candidates
        )
        is_better = margins > best_margins[indices]
        stall_step_counts[indices] = torch.where(
            margins > best_margins[indices] + _MIN_MARGIN_IMPROVEMENT,
            0,
            stall_step_counts[indices] + 1,
        )
        images[indices[is_better]] = candidates[is_better]
        best_margins[indices[is_better]] = margins[is_better]
        step_counts[indices] += 1
        constraints_vjp = subproblem.constraints.apply(
            candidates, subproblem.references, round_values=False
        )[1]
        gradient = project_gradient_to_box(constraints_vjp(gradient), candidates)
        moment[indices] = moment[indices].lerp(_normalize_images(gradient), _MOMENT_RATE)
        step_size = min(
            _REFINE_STEP_SIZE * _REFINE_STEP_GROWTH ** min(step, _MAX_STALL_STEPS),
            _MAX_REFINE_STEP_SIZE,
        )
        updated = (
            subproblem.references + change[indices] + step_size * radius * moment[indices]
        ).clamp_(0, 1)
        change[indices] = (updated - subproblem.references).renorm(2, 0, radius)
    return images, best_margins >= problem.threshold, step_counts


def _quantize_within_radius(problem: Problem, change: Tensor, radius: float) -> Tensor:
    """Return quantized images, with each change scaled to be within `radius` after rounding."""
    references = problem.references

    def is_inside(scale: Tensor) -> Tensor:
        rounded = problem.quantize(references + scale * change) - references
        # float64 and a safety factor keep the bound true under any summation order.
        return rounded.double().square().sum((1, 2, 3), True) < 0.99999 * radius**2

    ones = torch.ones_like(change[:, :1, :1, :1])
    scale = bisect_intervals(is_inside, is_inside(ones).float(), ones, _BISECTION_STEPS)[0]
    return problem.quantize(references + scale * change)


def _normalize_images(images: Tensor) -> Tensor:
    return l2_normalize(images.flatten(1)).view_as(images)


class _DctFilters:
    """Filters in the DCT basis, which unlike the Fourier basis does not wrap at the borders."""

    def __init__(self, images: Tensor) -> None:
        self.color_basis, self.row_basis, self.column_basis = (
            _create_dct_matrix(n).to(images.device) for n in images.shape[1:]
        )
        frequency_y, frequency_x = (torch.arange(n, device=images.device) for n in images.shape[2:])
        self.squared_frequencies = frequency_y[:, None] ** 2 + frequency_x**2
        color_weights = _COLOR_WEIGHTS if images.shape[1] == 3 else (1.0,) * images.shape[1]
        self.color_matrix = (
            self.color_basis.T
            * torch.tensor(color_weights, device=images.device)
            @ self.color_basis
        )

    def _apply_gains(self, images: Tensor, gains: Tensor) -> Tensor:
        return (
            self.row_basis.T
            @ (self.row_basis @ images @ self.column_basis.T * gains)
            @ self.column_basis
        )

    def apply_low_pass(self, images: Tensor) -> Tensor:
        return self._apply_gains(images, torch.exp(-self.squared_frequencies / _LOW_PASS_CUTOFF))

    def shape_spectrum(self, images: Tensor) -> Tensor:
        mixed = torch.einsum("kc,nchw->nkhw", self.color_matrix, images)
        return self._apply_gains(mixed, (1 + self.squared_frequencies) ** (-_SPECTRAL_EXPONENT / 2))


def _create_dct_matrix(size: int) -> Tensor:
    """Return the orthonormal DCT-II matrix, [frequency, position]."""
    indices = torch.arange(size)
    return l2_normalize(torch.cos(math.pi * indices[:, None] * (indices + 0.5) / size))
