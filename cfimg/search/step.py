"""One step of the default search, without host-device synchronization."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cfimg.objectives import Objective
from cfimg.search.problem import SearchProblem
from cfimg.search.schedule import MAX_OVERSHOOT, StepParameters
from cfimg.search.step_size import EPSILON, compute_update, dot_rows, normalize_gradient

# Tuned together with the constants of the schedule. Margins are in log-odds.
_MIN_MARGIN_IMPROVEMENT = 0.02  # a smaller increase is rounding noise, and counts as a stall
_INITIAL_TRUST_RADIUS = 2.2  # for an update from the center, in whitened units
# Below this ratio of error to predicted increase the model is nearly linear, and the radius grows.
_MAX_RELATIVE_ERROR, _TRUST_RADIUS_GROWTH = 0.05, 4
_STALE_GRADIENT_FACTOR = 1.2  # the slope has fallen since the previous point
_DAMPING_FACTOR = 3.0  # for an axis of the gradient-weighted mean length


class Best(NamedTuple):
    """Each image's point of highest merit."""

    image: Tensor
    outputs: Tensor
    offset: Tensor
    merit: Tensor
    margin: Tensor
    is_exact: Tensor  # whether `outputs` are those of the user's own model

    @classmethod
    def create_empty(cls, problem: SearchProblem, offset: Tensor) -> "Best":
        lowest = torch.full_like(offset[:, 0], -math.inf)
        return cls(
            image=problem.references.clone(),
            outputs=torch.full_like(problem.reference_outputs, math.nan),
            offset=torch.zeros_like(offset),
            merit=lowest,
            margin=lowest.clone(),
            is_exact=lowest.isinf(),
        )

    def select(self, indices: Tensor) -> "Best":
        return Best(*(tensor.index_select(0, indices) for tensor in self))

    def assign(self, indices: Tensor, rows: "Best") -> None:
        for tensor, values in zip(self, rows, strict=True):
            tensor.index_copy_(0, indices, values)


class State(NamedTuple):
    """The search state, with one row per active image."""

    offset: Tensor  # u
    distance: Tensor  # ‖u‖
    margin: Tensor
    gradient: Tensor  # of the margin, at the last point where it was computed
    moment: Tensor
    direction: Tensor  # of the last update
    predicted_margin: Tensor  # by the previous step's linearization
    predicted_increase: Tensor  # the absolute margin change predicted for that step
    max_margin: Tensor  # the highest margin in this attempt
    stall_step_count: Tensor  # steps since `max_margin` last increased
    best: Best

    @classmethod
    def from_offset(cls, problem: SearchProblem, offset: Tensor, best: Best) -> "State":
        zero, zero_offset = torch.zeros_like(offset[:, 0]), torch.zeros_like(offset)
        return cls(
            offset=offset,
            distance=offset.norm(problem.geometry.norm, dim=1),
            margin=zero,
            gradient=zero_offset,
            moment=zero_offset,
            direction=zero_offset,
            predicted_margin=zero + math.nan,
            predicted_increase=zero,
            max_margin=zero - math.inf,
            stall_step_count=zero,
            best=best,
        )

    def select(self, indices: Tensor) -> "State":
        tensors: list[Any] = [tensor.index_select(0, indices) for tensor in self[:-1]]
        return State._make([*tensors, self.best.select(indices)])


def compute_merit(margins: Tensor, distance: Tensor, target_margin: float) -> Tensor:
    """Rank points at `target_margin` or above by proximity, and the rest below them by margin."""
    return torch.where(margins >= target_margin, 1 / distance, margins - target_margin)


def evaluate_points(
    problem: SearchProblem, parameters: StepParameters, target_margin: float, state: State
) -> State:
    """Run the model at each point, and record the point if it is the best so far."""

    def compute_score(objective: Objective, outputs: Tensor) -> Tensor:
        if not parameters.temperature_per_margin_deficit:
            return objective.compute_log_odds(outputs, parameters.temperature)
        margin_deficit = target_margin - objective.compute_log_odds(outputs.detach())
        temperature = parameters.temperature_per_margin_deficit * margin_deficit
        return objective.compute_log_odds(outputs, temperature.clamp_min_(parameters.temperature))

    if parameters.computes_gradient:
        images, outputs, gradient = problem.compute_offset_gradient(
            state.offset,
            compute_score,
            smoothing=parameters.smoothing,
        )
    else:
        images, gradient = problem.decode(problem.to_points(state.offset))[0], state.gradient
        outputs = problem.model.compute_outputs(images)
    margins = problem.objective.compute_log_odds(outputs)
    cost, geometry = state.distance, problem.geometry
    if problem.constraints.is_discrete:
        cost = geometry.compute_distance(geometry.space.encode(images), problem.center)
    merits = compute_merit(margins, cost, target_margin)
    is_better = merits > state.best.merit
    is_exact = not parameters.computes_gradient or problem.gradient_model is problem.model
    current = images, outputs, state.offset, merits, margins, torch.full_like(is_better, is_exact)
    best = Best._make(
        new.where(is_better.view(-1, *[1] * (new.ndim - 1)), old)
        for new, old in zip(current, state.best, strict=True)
    )
    state = state._replace(margin=margins, gradient=gradient, best=best)
    if not parameters.is_extra_step:
        return state._replace(max_margin=margins)
    is_improving = margins > state.max_margin + _MIN_MARGIN_IMPROVEMENT
    return state._replace(
        max_margin=torch.where(is_improving, margins, state.max_margin),
        stall_step_count=torch.where(is_improving, 0, state.stall_step_count + 1),
    )


def update_points(
    problem: SearchProblem, parameters: StepParameters, target_margin: float, state: State
) -> State:
    """Move each point, which `evaluate_points` has just evaluated with the same `parameters`.

    With margin c and its gradient g at u, the next point is u + S(t·moment − u), where t makes the
    linearized margin c + g·(u′ − u) slightly exceed `target_margin`. S is the per-coordinate decay.
    A step without a new gradient has no decay, and continues in the last direction.
    """
    offset, distance, gradient = state.offset, state.distance, state.gradient
    # A large linearization error raises the step's target; a small one widens the trust radius.
    error = (state.predicted_margin - state.margin).abs()
    is_linear = error < _MAX_RELATIVE_ERROR * state.predicted_increase
    overshoot = (parameters.error_margin_factor * error).nan_to_num(0.0).clamp_max(MAX_OVERSHOOT)
    required_increase = overshoot + (target_margin + parameters.overshoot) - state.margin
    trust_radius = torch.where(
        distance > 0, parameters.trust_radius * distance, _INITIAL_TRUST_RADIUS
    )
    if parameters.computes_gradient:
        # At the center, a decay of 1 gives the exact solution for a linear model.
        decay = torch.where(distance > 0, parameters.decay, 1)
        decay = _compute_coordinate_decay(decay, gradient, problem.geometry.covariance.axis_lengths)
        decay_term = offset * decay
        trust_radius += decay_term.norm(dim=1)
        required_increase += dot_rows(gradient, decay_term)
        start = offset - decay_term
        moment = normalize_gradient(problem, start, gradient).lerp_(state.moment, parameters.beta)
        direction = moment * decay
    else:
        start, moment, direction = offset.clone(), state.moment, state.direction
        required_increase *= _STALE_GRADIENT_FACTOR
    trust_radius = torch.where(
        is_linear,
        _TRUST_RADIUS_GROWTH * (trust_radius + distance),
        trust_radius,
    )
    next_offset = compute_update(
        problem, start, direction, gradient, required_increase.nan_to_num(0.0), trust_radius
    )
    predicted_increase = dot_rows(gradient, next_offset - offset)
    return state._replace(
        offset=next_offset,
        distance=next_offset.norm(problem.geometry.norm, dim=1),
        moment=moment,
        direction=direction,
        predicted_margin=state.margin + predicted_increase,
        predicted_increase=predicted_increase.abs(),
    )


def _compute_coordinate_decay(
    decay: Tensor, gradient: Tensor, axis_lengths: Tensor | None
) -> Tensor:
    """Return `decay` [N] per coordinate as 1 / (1 + ηℓ), [N, 1 or d], for axis lengths ℓ.

    A step along a long axis changes the image most, so the margin has the most curvature there.
    Short steps on long axes and long steps on the others converge faster, to the same point.
    """
    if axis_lengths is None:
        return decay[:, None]
    energy = gradient.square()
    mean_length = (dot_rows(energy, axis_lengths) / energy.sum(1).clamp_min(EPSILON)).clamp_min(1)
    return (
        (axis_lengths * (_DAMPING_FACTOR * (1 / decay - 1) / mean_length)[:, None])
        .add_(1)
        .reciprocal_()
    )
