"""The default search: Adam in whitened coordinates, with an adaptive loss weight per image."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from cfimg.domains.spaces import PixelSpace
from cfimg.models.adapter import ModelAdapter
from cfimg.options.methods import AdamOptions
from cfimg.priors.gaussian import Identity
from cfimg.search.geometry import Geometry
from cfimg.search.problem import Problem, SearchProblem, Solution
from cfimg.search.schedule import StepParameters, get_step_parameters, select_schedule
from cfimg.search.step import Best, State, compute_merit, evaluate_points, update_points
from cfimg.search.step_size import dot_rows, l2_normalize

_MAX_STALL_STEPS = 6  # extra steps without a margin improvement that end an attempt
_CONVERGENCE_RATIO = 0.87  # a valid image continues while next distance / best distance is lower
_RESTART_DISTANCE = 4.0  # whitened; about the distance of a solution, so it reaches another basin
_RESTART_STEPS = 40  # stalled images are the hard cases, and get a longer schedule
# The initial fraction of the offset to the class prototype: per unit of margin deficit; maximum.
_INITIAL_FRACTION_RATE, _MAX_INITIAL_FRACTION = 0.11, 0.7
_MAX_MARGIN_SLOPE = 300  # log-odds per RMS change; an adversarial change has about as much
_BFLOAT16_MARGIN_TOLERANCE = 0.05  # in log-odds; covers the rounding error of bfloat16
_MAX_BFLOAT16_EXTRA_STEPS = 8  # after these, the search continues in float32
_MAX_BLOCK_LENGTH = 32  # extra steps on a GPU between two host synchronizations


def run_whitened_adam(problem: SearchProblem, options: AdamOptions) -> Solution:
    """Minimize ‖u‖ subject to c(m + Σ^½u) ≥ logit(confidence).

    c is the target's log-odds on the image quantized to 8 bits, with a straight-through gradient.
    Adam's second moment is one scalar per image. A step decays u, then moves along the first moment
    until the linearized c reaches the threshold; the ratio of update to decay is the loss weight γ
    of Eq. 6. After the scheduled steps, an image continues until it is valid and has converged. One
    that stalls in a local maximum restarts from a seeded random point. The user's own model
    evaluates each result, and one that is valid only in bfloat16 continues in float32.
    """
    geometry = replace(problem.geometry, covariance=problem.geometry.covariance.to_low_rank_sqrt())
    problem = replace(problem, geometry=geometry)
    initial_offset = _compute_initial_offset(problem)
    search = _AdamSearch(problem, options, initial_offset)
    rows = torch.arange(len(initial_offset))
    search.run_iterations(rows, initial_offset, 0, problem.gradient_model)
    if problem.gradient_model.use_bfloat16 and len(unfinished := search.select_unfinished(rows)):
        last_gradient_step = max(0, search.config.step_count - 2)
        offset = search.best.offset[unfinished]
        search.run_iterations(unfinished, offset, last_gradient_step, problem.model)
    search.run_restarts(rows)
    return search.create_solution()


def _compute_initial_offset(problem: SearchProblem) -> Tensor:
    """Return u = 0 or, if that is invalid, an offset toward the target's class prototype.

    The first steps decay nearly all of it, so it only selects the local optimum. A model is much
    smoother on the path back from a confident example than on the path toward one.
    """
    geometry = problem.geometry
    if geometry.class_prototypes is None:
        return geometry.covariance.whiten_gradient(torch.zeros_like(problem.center))
    prototype_offset = geometry.covariance.whiten(
        geometry.class_prototypes(problem.prior_classes) - problem.center
    )
    margin_deficit = problem.threshold - _estimate_center_margins(problem)
    fraction = (_INITIAL_FRACTION_RATE * margin_deficit).clamp(0, _MAX_INITIAL_FRACTION)
    return (prototype_offset * fraction[:, None]).nan_to_num_(0.0)


def _estimate_center_margins(problem: SearchProblem) -> Tensor:
    """Return the centers' log-odds, or the references' where a center is too near to be valid."""
    centers = problem.decode(problem.center)[0]
    rms_shift = (centers - problem.references).flatten(1).square().mean(1).sqrt()
    margins = problem.objective.compute_log_odds(problem.reference_outputs)
    if len(rows := (margins + _MAX_MARGIN_SLOPE * rms_shift >= problem.threshold).nonzero()[:, 0]):
        outputs = problem.gradient_model.compute_outputs(centers[rows])
        margins[rows] = problem.objective.select(rows).compute_log_odds(outputs)
    return margins


def refine_centers(problem: SearchProblem, options: AdamOptions) -> Solution:
    """Return the centers where their images are valid, and elsewhere the nearest valid points."""
    points = problem.center.clone()
    images = problem.decode(points)[0]
    outputs = problem.model.compute_outputs(images)
    is_invalid = ~(problem.objective.compute_log_odds(outputs) >= problem.threshold)
    extras = {"raw_valid": problem.objective.is_valid(outputs)}
    problem.update_progress(int((~is_invalid).sum()))
    step_counts, reasons = torch.zeros_like(problem.indices), [""] * len(points)
    if is_invalid.any():
        pending = replace(
            problem.select(is_invalid), geometry=replace(problem.geometry, headroom=0)
        )
        refined = run_whitened_adam(pending, options)
        assert refined.points is not None
        assert refined.outputs is not None
        images[is_invalid], points[is_invalid] = refined.images, refined.points
        step_counts[is_invalid], outputs[is_invalid] = refined.step_counts, refined.outputs
        for index, reason in zip(
            is_invalid.nonzero()[:, 0].tolist(), refined.failure_reasons, strict=True
        ):
            reasons[index] = reason
    return Solution(images, step_counts, reasons, points, outputs, extras=extras)


def refine_pixels(problem: Problem, images: Tensor, options: AdamOptions) -> Solution:
    """Return the nearest valid image in L2 for each image, without reporting progress."""
    geometry = Geometry(PixelSpace(images.shape[1:]), Identity())
    return refine_centers(
        problem.without_progress().with_geometry(geometry, images.flatten(1)), options
    )


class _AdamSearch:
    """Tracks each image's best point over all attempts. Row indices and flags are on the CPU."""

    def __init__(self, problem: SearchProblem, options: AdamOptions, offset: Tensor) -> None:
        self.problem, config = problem, select_schedule(problem)
        self.config = config._replace(step_count=options.steps or config.step_count)
        self.max_steps = self.config.step_count + options.extra_steps
        self.best = Best.create_empty(problem, offset)
        self.step_counts = torch.zeros(len(offset), dtype=torch.long)
        self.is_valid, self.is_exact, self.had_gradient = torch.zeros(3, len(offset)).bool()

    def select_unfinished(self, rows: Tensor) -> Tensor:
        """Return the `rows` whose images are invalid and have steps left."""
        return rows[~self.is_valid[rows] & (self.step_counts[rows] < self.max_steps)]

    def run_restarts(self, rows: Tensor) -> None:
        """Restart from seeded random points while an image is invalid and has steps left."""
        generator = torch.Generator().manual_seed(self.problem.seed)
        self.config = self.config._replace(step_count=_RESTART_STEPS)
        while len(rows := self.select_unfinished(rows)):
            direction = l2_normalize(torch.randn(1, self.best.offset.shape[1], generator=generator))
            offset = _RESTART_DISTANCE * direction.to(self.best.offset).repeat(len(rows), 1)
            # The early steps would decay the random offset, so start mid-schedule.
            self.run_iterations(rows, offset, _RESTART_STEPS // 2, self.problem.model)
            # If the gradient is still zero after a restart, the model is constant.
            rows = rows[self.had_gradient[rows]]

    def run_iterations(
        self, rows: Tensor, offset: Tensor, first_step: int, gradient_model: ModelAdapter
    ) -> None:
        """Run the schedule from `first_step` until each image converges, stalls or hits max_steps.

        Steps run in blocks without host synchronization. Finished images are dropped between them.
        """
        device, max_steps, threshold = offset.device, self.max_steps, self.problem.threshold
        step, step_count = first_step, self.config.step_count
        problem = replace(self.problem.select(rows.to(device)), gradient_model=gradient_model)
        if gradient_model.use_bfloat16:
            threshold += _BFLOAT16_MARGIN_TOLERANCE
            max_steps = min(max_steps, step_count + _MAX_BFLOAT16_EXTRA_STEPS)
        target_margin = threshold + problem.geometry.headroom
        state = State.from_offset(
            problem, problem.project(offset), self.best.select(rows.to(device))
        )
        progress_per_step, parameters = 0 if first_step else len(rows) / step_count, None
        while len(rows):
            steps_left = max_steps - int(self.step_counts[rows].max())
            block_length = min(_get_block_length(step, step_count, device), steps_left)
            for step_index in range(step, step + block_length):
                if parameters:
                    state = update_points(problem, parameters, target_margin, state)
                parameters = get_step_parameters(self.config, step_index)
                state = evaluate_points(problem, parameters, target_margin, state)
                problem.update_progress(progress_per_step * (step < step_count))
            self.step_counts[rows] += block_length
            step += block_length
            is_active = state.best.merit < math.inf  # a valid center is optimal
            if parameters and step >= step_count:
                is_active &= _is_unfinished(state, parameters, threshold, target_margin)
            is_active = self._record_flags(rows, state, is_active)
            is_active &= self.step_counts[rows] < max_steps
            if not is_active.all():
                self.best.assign(rows.to(device), state.best)
                rows, active = rows[is_active], is_active.nonzero()[:, 0].to(device)
                if len(rows):
                    state, problem = state.select(active), problem.select(active)
        self._reevaluate_best()

    def _record_flags(self, rows: Tensor, state: State, is_active: Tensor) -> Tensor:
        """Copy the flags of `rows` to the CPU, in one transfer, and return `is_active`."""
        has_gradient = state.moment.abs().amax(1).maximum(state.gradient.abs().amax(1)) > 0
        is_valid = state.best.margin >= self.problem.threshold
        flags = torch.stack([is_active, is_valid, state.best.is_exact, has_gradient]).cpu()
        self.is_valid[rows], self.is_exact[rows] = flags[1:3]
        self.had_gradient[rows] |= flags[3]
        return flags[0]

    def _reevaluate_best(self) -> None:
        """Evaluate the best points with the user's own model, where the gradient model did."""
        if not len(rows := (~self.is_exact).nonzero()[:, 0]):
            return
        problem, geometry = self.problem, self.problem.geometry
        best = self.best.select(indices := rows.to(problem.model.device))
        outputs = problem.model.compute_outputs(best.image)
        margin = problem.objective.select(indices).compute_log_odds(outputs)
        margin = margin.nan_to_num(-math.inf, math.inf, -math.inf)
        distance = best.offset.norm(geometry.norm, dim=1)
        merit = compute_merit(margin, distance, problem.threshold + geometry.headroom)
        self.best.assign(
            indices, Best(best.image, outputs, best.offset, merit, margin, ~best.is_exact)
        )
        self.is_valid[rows], self.is_exact[rows] = (margin >= problem.threshold).cpu(), True

    def create_solution(self) -> Solution:
        failure_reasons = [
            f"after {step_count} steps: lower the confidence, or raise extra_steps"
            for step_count in self.step_counts.tolist()
        ]
        best, step_counts = self.best, self.step_counts.to(self.problem.model.device)
        points = self.problem.to_points(best.offset)
        return Solution(best.image, step_counts, failure_reasons, points, best.outputs)


def _get_block_length(step: int, step_count: int, device: torch.device) -> int:
    """Return the steps until finished images are dropped, which requires waiting for a GPU."""
    if device.type == "cpu":
        return step_count - step if 0 < step < step_count else 1
    return step_count - step if step < step_count else min(_MAX_BLOCK_LENGTH, 2 + step - step_count)


def _is_unfinished(
    state: State, parameters: StepParameters, threshold: float, target_margin: float
) -> Tensor:
    """Return bool [N]: whether an image has not stalled, and is invalid or can come much nearer."""
    # If the margin were linear, scaling u by this factor would remove its excess.
    excess = state.margin - (target_margin + parameters.overshoot)
    scale = (1 - excess / dot_rows(state.gradient, state.offset).abs()).clamp_max(1)
    is_improving = scale * state.distance * state.best.merit < _CONVERGENCE_RATIO
    is_improving &= state.best.margin >= target_margin
    is_unfinished = (state.best.margin < threshold) | is_improving
    return is_unfinished & (state.stall_step_count < _MAX_STALL_STEPS)
