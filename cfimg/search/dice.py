"""DiCE (Mothilal et al.): several diverse counterfactuals per reference."""

from dataclasses import replace

import torch
from torch import Tensor

from cfimg.options.methods import DiceOptions
from cfimg.runtime.limits import check_element_count
from cfimg.search.adam import refine_centers, run_whitened_adam
from cfimg.search.problem import SearchProblem, Solution
from cfimg.search.step_size import l2_normalize

STEPS = 60
_HINGE_MARGIN, _PROXIMITY_WEIGHT = 1.0, 0.5  # from the DiCE paper: in log-odds, and λ₁
# Step lengths and the initial noise are relative to the nearest counterfactual's distance.
_INITIAL_STEP_SIZE, _FINAL_STEP_SIZE = 0.3, 0.01
_INITIAL_NOISE = 0.5  # needed because the gradient of det K is zero where samples coincide
_MOMENT_RATE = 0.3  # 1 − β₁; averages over steps with an active and an inactive hinge
_VALID_CENTER_SCALE = 0.1  # fraction of the offset from a valid center to the reference


def run_dice(problem: SearchProblem, options: DiceOptions) -> Solution:
    """Minimize mean max(0, 1 + logit(confidence) − c) + λ₁ mean ‖u‖/r − λ₂ det K over k samples.

    c is the target's log-odds, and K_ij = 1 / (1 + ‖u_i − u_j‖/r). The determinant is flat at
    distances far from 1, so r is the distance of the reference's nearest counterfactual, around
    which the samples are initialized. The result for each sample is its last valid iterate.
    """
    count, norm, step_count = options.count, problem.geometry.norm, options.steps or STEPS
    check_element_count(problem.center.numel() * count, "count")  # for the gradient of det K
    first_samples = problem.select(slice(None, None, count)).without_progress()
    nearest = run_whitened_adam(first_samples, replace(options, steps=None))
    assert nearest.points is not None
    whiten, center = problem.geometry.covariance.whiten, first_samples.center
    nearest_offset = whiten(nearest.points - center)
    # If the center is already valid, its offset to the reference sets the scale.
    reference_offset = whiten(problem.geometry.space.encode(first_samples.references) - center)
    initial_offset = torch.where(
        nearest_offset.any(1, keepdim=True), nearest_offset, _VALID_CENTER_SCALE * reference_offset
    ).repeat_interleave(count, 0)
    l2_length, radius = (
        initial_offset.norm(p, dim=1, keepdim=True).clamp_min(1e-6) for p in (2, norm)
    )
    noise = l2_normalize(problem.sample_noise(initial_offset.shape[1]))
    offset = problem.project(initial_offset + _INITIAL_NOISE * l2_length * noise)

    target_margin = problem.threshold + problem.geometry.headroom
    moment, result_offset = torch.zeros_like(offset), offset
    was_valid = torch.zeros_like(problem.targets, dtype=torch.bool)
    for step in range(step_count):
        _, outputs, gradient = problem.compute_offset_gradient(offset)
        margins = problem.objective.compute_log_odds(outputs)
        is_valid = margins >= target_margin
        was_valid |= is_valid
        result_offset = torch.where((is_valid | ~was_valid)[:, None], offset, result_offset)
        direction = gradient * (margins < target_margin + _HINGE_MARGIN)[:, None] / count
        direction -= _compute_regularizer_gradient(offset / radius, norm, options) / radius
        moment.lerp_(direction, _MOMENT_RATE)
        decay = (_FINAL_STEP_SIZE / _INITIAL_STEP_SIZE) ** (step / step_count)
        step_size = _INITIAL_STEP_SIZE * decay
        offset = problem.project(offset + step_size * l2_length * l2_normalize(moment))
        problem.update_progress(len(offset) / step_count)

    final_problem = replace(problem.without_progress(), center=problem.to_points(result_offset))
    solution = refine_centers(final_problem, replace(options, steps=None))
    initial_step_counts = torch.as_tensor(nearest.step_counts).repeat_interleave(count)
    step_counts = solution.step_counts + initial_step_counts + step_count
    return replace(solution, step_counts=step_counts, extras={})


def _compute_regularizer_gradient(offset: Tensor, norm: int, options: DiceOptions) -> Tensor:
    """Return the gradient of λ₁ mean ‖u‖ − λ₂ det K, per group of `count` adjacent rows."""
    with torch.enable_grad():
        samples = offset.detach().unflatten(0, (-1, options.count)).requires_grad_()
        loss = _PROXIMITY_WEIGHT * samples.norm(norm, dim=2).mean(1)
        loss = loss - options.diversity_weight * compute_kernel_determinant(samples, norm)
        return torch.autograd.grad(loss.sum(), samples)[0].flatten(0, 1)


def compute_kernel_determinant(samples: Tensor, norm: int) -> Tensor:
    """Return det K [N] for `samples` [N, k, d]. Jitter keeps it differentiable at duplicates."""
    distances = torch.cdist(samples, samples, norm, "donot_use_mm_for_euclid_dist")
    jitter = 1e-4 * torch.eye(samples.shape[1], device=samples.device)
    return torch.linalg.det(1 / (1 + distances) + jitter)
