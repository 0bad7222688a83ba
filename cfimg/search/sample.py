"""Several counterfactuals per reference, sampled from the posterior."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from cfimg.errors import require
from cfimg.objectives import Objective
from cfimg.options.methods import SampleOptions
from cfimg.search.adam import refine_centers
from cfimg.search.problem import SearchProblem, Solution
from cfimg.search.step_size import dot_rows

_MODE_STEPS = 16  # the remaining error in the mode is far below the posterior's standard deviation
_BISECTION_STEPS = 20  # resolves λ in [0, 1] to float32 precision
_HESSIAN_CLASS_COUNT = 10  # the most probable classes; the others add negligible curvature


def sample_posterior(problem: SearchProblem, options: SampleOptions) -> Solution:
    """Sample z′ = m + sΣ^½u, and refine each invalid sample to the nearest valid point.

    A class Gaussian is already the posterior, so u ~ N(0, I). Otherwise u is sampled from App. B's
    Laplace approximation at the posterior mode.
    """
    geometry, scale = problem.geometry, problem.geometry.posterior_scale or 0.0
    require(
        scale > 1e-3,
        f"search='sample' needs a posterior with a scale above 0.001, got {scale:.3g}: lower alpha",
    )
    dimension = problem.center.shape[1]
    noise = problem.sample_noise(dimension + _HESSIAN_CLASS_COUNT)
    offset = noise[:, :dimension]
    if not geometry.is_class_conditional:
        # The samples of one reference are adjacent, and have the same mode.
        is_first_sample = problem.sample_indices == 0
        distinct, reference_indices = problem.select(is_first_sample), is_first_sample.cumsum(0) - 1
        distinct = replace(distinct, objective=distinct.objective.without_threshold())
        mode = _find_mode(distinct, scale)
        hessian_factor = _compute_hessian_factor(distinct, mode, scale)
        offset = mode[reference_indices] + compute_laplace_noise(
            hessian_factor[reference_indices], offset, noise[:, dimension:]
        )

    return refine_centers(replace(problem, center=problem.to_points(scale * offset)), options)


def compute_laplace_noise(
    hessian_factor: Tensor, prior_noise: Tensor, output_noise: Tensor
) -> Tensor:
    """Return samples of N(0, (I + FᵀF)⁻¹), from F [N, K, d] and noise ξ [N, d], ζ [N, ≥ K].

    For standard normal noise that is ξ − Fᵀ(I + FFᵀ)⁻¹(Fξ + ζ), which needs only a K × K solve.
    """
    class_count = hessian_factor.shape[1]
    gram = hessian_factor @ hessian_factor.mT + torch.eye(class_count, device=prior_noise.device)
    projection = hessian_factor @ prior_noise[:, :, None] + output_noise[:, :class_count, None]
    return prior_noise - (hessian_factor.mT @ torch.linalg.solve(gram, projection))[:, :, 0]


def _find_mode(problem: SearchProblem, scale: float) -> Tensor:
    """Return argmin ½‖u‖² − log p(target), by damped steps to the linearized problem's optimum.

    With the margin c + g·u that optimum is λg, where λ = sigmoid(−c − λ‖g‖²).
    """
    offset = torch.zeros_like(problem.center)
    for step in range(_MODE_STEPS):
        _, outputs, gradient = problem.compute_offset_gradient(scale * offset, quantize=False)
        gradient *= scale
        center_margin = problem.objective.compute_log_odds(outputs) - dot_rows(gradient, offset)
        weight = _solve_step_weight(center_margin, dot_rows(gradient, gradient))
        offset.lerp_(weight.nan_to_num(0.0)[:, None] * gradient, 1 / math.sqrt(1 + step))
    return offset


def _solve_step_weight(log_odds: Tensor, squared_norm: Tensor) -> Tensor:
    """Return λ [N] in [0, 1] with λ = sigmoid(−c − λ‖g‖²)."""
    weight = torch.full_like(squared_norm, 0.5)
    for exponent in range(2, 2 + _BISECTION_STEPS):  # unlike `bisect`, stays on an exact root
        weight += (
            torch.sign(torch.sigmoid(-log_odds - weight * squared_norm) - weight) / 2**exponent
        )
    return weight


def _compute_hessian_factor(problem: SearchProblem, mode: Tensor, scale: float) -> Tensor:
    """Return F [N, K, d] with FᵀF = Jᵀ(diag p − ppᵀ)J, the whitened Gauss-Newton Hessian."""

    def compute_centered_logit(objective: Objective, outputs: Tensor) -> Tensor:
        logits = objective.to_class_logits(outputs)
        probabilities = logits.detach().softmax(1)
        centered = logits - (probabilities * logits).sum(1, keepdim=True)
        return (probabilities.sqrt() * centered).gather(1, objective.targets[:, None])

    images = problem.decode(problem.to_points(scale * mode))[0]
    logits = problem.objective.to_class_logits(problem.gradient_model.compute_outputs(images))
    gradients = [
        replace(
            problem, objective=replace(problem.objective, targets=classes)
        ).compute_offset_gradient(scale * mode, compute_centered_logit, quantize=False)[2]
        for classes in logits.topk(min(_HESSIAN_CLASS_COUNT, logits.shape[1])).indices.T
    ]
    return scale * torch.stack(gradients, dim=1)
