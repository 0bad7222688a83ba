"""The per-step parameters of the default search.

The constants were tuned on validation images, with the classifiers of `benchmarks.speed` that are
not held out.
"""

from typing import NamedTuple

from cfimg.search.problem import SearchProblem

_SCHEDULED_EXTRA_STEPS = 20  # the parameters are constant after these
_DISCRETE_STEPS, _DISCRETE_TRUST_RADIUS = 100, (3, 1)  # rounding cancels short updates
_MAX_FINAL_DECAY = 0.5
_OVERSHOOT, MAX_OVERSHOOT = 0.02, 2.0  # in log-odds; the linearization is unreliable beyond 2

StartEnd = tuple[float, float]  # a parameter's values at the first and the last scheduled step


class ScheduleConfig(NamedTuple):
    """The geometry-dependent constants from which `StepParameters` are computed.

    Attributes:
        step_count: The default number of scheduled steps.
        progress_exponent: Parameters are interpolated geometrically at
            (step / step_count) ** progress_exponent.
        decay: The end value is divided by `step_count`, so a longer search converges more finely.
        trust_radius: Long updates find the decision boundary, and short ones stay on it.
        error_margin_factor: Increases, because only late steps must end on the valid side.
        smoothing: The end value is divided by `step_count`, so a long search ends at an optimum
            of the exact gradient.
        decay_shrink_factor: Multiplies `decay` once per extra step, to favor validity.
        overshoot_growth_factor: Multiplies `overshoot` once per extra step, to favor validity.
    """

    step_count: int
    progress_exponent: float
    decay: StartEnd
    temperature: StartEnd
    beta: StartEnd
    trust_radius: StartEnd
    error_margin_factor: StartEnd
    smoothing: StartEnd
    decay_shrink_factor: float
    overshoot_growth_factor: float
    temperature_per_margin_deficit: float = 0.0


_UNCONSTRAINED_SCHEDULE = ScheduleConfig(
    step_count=5,
    progress_exponent=1.1,
    decay=(0.55, 1.95),
    temperature=(7.5, 1),
    beta=(0.16, 0.44),
    trust_radius=(1.05, 0.24),
    error_margin_factor=(0.14, 0.14),
    smoothing=(0.13, 1.0),
    decay_shrink_factor=0.76,
    overshoot_growth_factor=1.15,
    temperature_per_margin_deficit=0.65,
)
# For an unconstrained geometry with no class information.
_UNGUIDED_SCHEDULE = _UNCONSTRAINED_SCHEDULE._replace(step_count=12, decay=(0.58, 4))
_BOX_CONSTRAINED_SCHEDULE = ScheduleConfig(
    step_count=29,
    progress_exponent=2.5,
    decay=(0.7, 1.5),
    temperature=(5, 1),
    beta=(0.5, 0.65),
    trust_radius=(0.65, 0.07),
    error_margin_factor=(0.03, 0.4),
    smoothing=(0.2, 0.3),
    decay_shrink_factor=0.85,
    overshoot_growth_factor=2.5,
)
_L1_SCHEDULE = _BOX_CONSTRAINED_SCHEDULE._replace(
    step_count=60,
    progress_exponent=1,
    decay=(0.3, 1.9),
    beta=(0.7, 0.7),
    smoothing=(0.05, 0.1),
    decay_shrink_factor=0.7,
)


def select_schedule(problem: SearchProblem) -> ScheduleConfig:
    """Return the problem's schedule. Box constraints, L1 and discrete values need more steps."""
    geometry = problem.geometry
    if geometry.is_box_constrained:
        config = _L1_SCHEDULE if geometry.norm == 1 else _BOX_CONSTRAINED_SCHEDULE
    else:
        is_guided = geometry.class_prototypes is not None or geometry.is_class_conditional
        config = _UNCONSTRAINED_SCHEDULE if is_guided else _UNGUIDED_SCHEDULE
    return (
        config._replace(step_count=_DISCRETE_STEPS, trust_radius=_DISCRETE_TRUST_RADIUS)
        if problem.constraints.is_discrete
        else config
    )


class StepParameters(NamedTuple):
    """The parameters of one step.

    Attributes:
        decay: The fraction of the offset that the step removes.
        trust_radius: How much longer than the decay term the update may be, as a fraction of ‖u‖.
        overshoot, error_margin_factor: The update targets a margin that is higher by overshoot +
            error_margin_factor · (the previous linearization error), in log-odds.
        temperature: Above 1, the gradient lowers several competing classes at once.
        smoothing: The width of a ReLU's derivative: see `PreparedModel.activate`.
        beta: The fraction of Adam's first moment that is retained.
        temperature_per_margin_deficit: Sets a minimum temperature. At a large deficit, lowering
            only the top competing classes can end on a plateau where every class is unlikely.
        computes_gradient: False where most images are expected to finish, which halves the cost.
    """

    decay: float
    trust_radius: float
    overshoot: float
    error_margin_factor: float
    temperature: float
    smoothing: float
    beta: float
    temperature_per_margin_deficit: float
    is_extra_step: bool
    computes_gradient: bool


def get_step_parameters(config: ScheduleConfig, step: int) -> StepParameters:
    """Early steps replace most of the offset, and late steps converge on the decision boundary.

    Extra steps, after the scheduled ones, trade distance for validity on still invalid images.
    """
    step_count = config.step_count
    last_step = max(1, step_count - 2)  # the last update that is evaluated within the schedule
    progress = min(1, step / last_step) ** config.progress_exponent
    extra_steps = min(max(0, step - last_step), _SCHEDULED_EXTRA_STEPS)

    def interpolate_geometrically(start: float, end: float) -> float:
        return float(start * (end / start) ** progress)

    final_decay = min(_MAX_FINAL_DECAY, config.decay[1] / step_count)
    return StepParameters(
        decay=interpolate_geometrically(config.decay[0], final_decay)
        * config.decay_shrink_factor**extra_steps,
        trust_radius=interpolate_geometrically(*config.trust_radius),
        overshoot=min(MAX_OVERSHOOT, _OVERSHOOT * config.overshoot_growth_factor**extra_steps),
        error_margin_factor=interpolate_geometrically(*config.error_margin_factor),
        temperature=interpolate_geometrically(*config.temperature),
        smoothing=interpolate_geometrically(config.smoothing[0], config.smoothing[1] / step_count),
        beta=interpolate_geometrically(*config.beta),
        temperature_per_margin_deficit=config.temperature_per_margin_deficit,
        is_extra_step=step >= step_count,
        computes_gradient=step != last_step + 1,
    )
