"""The smallest update along Adam's first moment that raises the linearized margin as required."""

import torch
from torch import Tensor

from cfimg.domains.spaces import project_gradient_to_box
from cfimg.search.problem import SearchProblem

EPSILON = 1e-20  # avoids division by zero for a zero gradient
_NEWTON_STEPS = 2  # the next search step corrects the residual
# An L1 update considers max(_MIN_L1_COORDINATES, d // _L1_COORDINATE_DIVISOR) coordinates.
_MIN_L1_COORDINATES, _L1_COORDINATE_DIVISOR = 64, 16
_MAX_L1_STEP = 0.2  # per coordinate and update, as a fraction of the coordinate's range


def normalize_gradient(problem: SearchProblem, offset: Tensor, gradient: Tensor) -> Tensor:
    """Return the gradient divided by its norm (Adam's second moment), for the first moment.

    Under a box constraint, the norm is that of the projected gradient.
    """
    if problem.geometry.is_box_constrained and problem.geometry.norm == 2:
        projected_norm = project_gradient_to_box(gradient, problem.center + offset).norm(
            dim=1, keepdim=True
        )
        return gradient / projected_norm.clamp_min(EPSILON)
    return l2_normalize(gradient)


def compute_update(
    problem: SearchProblem,
    offset: Tensor,
    moment: Tensor,
    gradient: Tensor,
    required_increase: Tensor,
    trust_radius: Tensor,
) -> Tensor:
    """Return the new offset [N, d], overwriting `offset`. `trust_radius` [N] bounds L2 updates."""
    if problem.geometry.norm == 1:
        return _compute_greedy_l1_update(problem, offset, moment, gradient, required_increase)
    if problem.geometry.is_box_constrained:
        offset += problem.center
        direction = l2_normalize(project_gradient_to_box(moment, offset))
        return _compute_box_update(
            offset, direction, gradient, required_increase, trust_radius
        ).sub_(problem.center)
    moment_norm = moment.norm(dim=1).clamp_min(EPSILON)
    step_size = (
        required_increase / (dot_rows(gradient, moment) / moment_norm).clamp_min(EPSILON)
    ).clamp(-trust_radius, trust_radius)
    return offset.addcmul_(moment, (step_size / moment_norm)[:, None])


def _compute_box_update(
    points: Tensor,
    direction: Tensor,
    gradient: Tensor,
    required_increase: Tensor,
    trust_radius: Tensor,
) -> Tensor:
    """Return x′ = clip(x + t·direction), solving g·(x′ − x) = required_increase by Newton."""
    derivatives = gradient * direction
    step_size = (required_increase / derivatives.sum(1).clamp_min(EPSILON)).clamp(
        -trust_radius, trust_radius
    )
    for _ in range(_NEWTON_STEPS):
        unclipped = torch.addcmul(points, direction, step_size[:, None])
        clipped = unclipped.clamp(0, 1)
        derivative = dot_rows(derivatives, unclipped.eq_(clipped)).clamp_min(EPSILON)
        residual = required_increase - dot_rows(gradient, clipped.sub_(points))
        step_size = (step_size + residual / derivative).clamp(-trust_radius, trust_radius)
    return torch.addcmul(points, direction, step_size[:, None]).clamp_(0, 1)


def _compute_greedy_l1_update(
    problem: SearchProblem,
    offset: Tensor,
    moment: Tensor,
    gradient: Tensor,
    required_increase: Tensor,
) -> Tensor:
    """Solve the L1 update as a fractional knapsack, in order of margin gain per unit distance."""
    covariance, pixels = problem.geometry.covariance, problem.to_points(offset)
    max_changes = ((moment > 0).float() - pixels).clamp_(-_MAX_L1_STEP, _MAX_L1_STEP)
    efficiency = project_gradient_to_box(moment, pixels).abs_()
    efficiency, order = efficiency.topk(
        min(
            efficiency.shape[1],
            max(_MIN_L1_COORDINATES, efficiency.shape[1] // _L1_COORDINATE_DIVISOR),
        )
    )
    steps = covariance.whiten(max_changes).gather(1, order) * (efficiency > 0)
    gains = (steps * gradient.gather(1, order)).clamp_min_(0)
    fractions = (
        (required_increase[:, None] - gains.cumsum(1) + gains) / gains.clamp_min(EPSILON)
    ).clamp_(0, 1)
    return offset.scatter_add_(1, order, steps * fractions * (gains > 0))


def dot_rows(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1)


def l2_normalize(vectors: Tensor) -> Tensor:
    return vectors / vectors.norm(dim=1, keepdim=True).clamp_min(EPSILON)
