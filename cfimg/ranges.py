"""`TargetRange`, the target of a regression model."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from cfimg.errors import require
from cfimg.models.adapter import ModelAdapter
from cfimg.models.networks import Network
from cfimg.objectives import RangeObjective

_MIN_SCALE = 0.01  # of the standard deviation of the probe outputs; about their rounding noise


@dataclass(frozen=True)
class TargetRange:
    """A closed interval for a regression model's output, in the output's unit.

    Attributes:
        min, max: The bounds. At least one is required.
        relative: Whether they are offsets from each reference's prediction, so that
            `TargetRange(max=-1, relative=True)` means at least 1 lower.
    """

    min: float | None = None
    max: float | None = None
    relative: bool = False

    def __post_init__(self) -> None:
        for name in ("min", "max"):
            value = getattr(self, name)
            value = value.item() if getattr(value, "shape", None) in ((), (1,)) else value
            require(
                value is None or isinstance(value, Real),
                f"TargetRange {name} must be one number, got {value!r}: pass a list of ranges "
                "for one per image",
            )
            object.__setattr__(self, name, value if value is None else float(value))
        lower, upper = self.bounds
        require(
            lower < upper and (math.isfinite(lower) or math.isfinite(upper)),
            f"a target range needs a finite bound and min < max, got min={self.min}, "
            f"max={self.max}",
        )

    def __str__(self) -> str:
        lower, upper = self.bounds
        return f"[{lower:g}, {upper:g}]{', relative to the reference' * self.relative}"

    @property
    def bounds(self) -> tuple[float, float]:
        return (
            -math.inf if self.min is None else self.min,
            math.inf if self.max is None else self.max,
        )


def create_range_objective(target: Any, outputs: Tensor, model: ModelAdapter) -> RangeObjective:
    """Return the objective for one `TargetRange`, or N of them, given the `outputs` [N, 1]."""
    ranges = [*target] if isinstance(target, list | tuple) else [target]
    require(
        all(isinstance(item, TargetRange) for item in ranges),
        f"the target of a regression model must be a cfimg.TargetRange, got {target!r:.40}",
    )
    require(
        len(ranges) in (1, len(outputs)),
        f"target has {len(ranges)} ranges for {len(outputs)} images: give one, or one per image",
    )
    is_relative = torch.tensor([[item.relative] for item in ranges], device=outputs.device)
    bounds = outputs.new_tensor([item.bounds for item in ranges]) + outputs.where(is_relative, 0)
    min_scale = _MIN_SCALE * float(model.probe_outputs.std().nan_to_num(0.0))
    return RangeObjective(
        torch.zeros(len(outputs), dtype=torch.long, device=outputs.device),
        bounds,
        outputs[:, 0],
        max(min_scale, torch.finfo(outputs.dtype).tiny),
    )


def get_default_range(model: Any) -> TargetRange | None:
    """Return an increase by the labels' standard deviation, for a checkpoint's regression model."""
    if not isinstance(model, Network) or model.spec.label_std is None:
        return None
    return TargetRange(float(f"{model.spec.label_std:.1g}"), relative=True)
