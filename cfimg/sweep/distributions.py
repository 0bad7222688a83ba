"""The distributions of sweep parameters, as W&B defines them."""

import math
import random
import re
from collections.abc import Sequence
from typing import Any

from cfimg.errors import CfimgError, require
from cfimg.runtime.text import normalize_keyword


def _infer_distribution(spec: dict[str, Any]) -> str:
    if "value" in spec or "values" in spec:
        return "categorical"
    is_integer = all(re.fullmatch(r"-?\d+", str(spec.get(bound))) for bound in ("min", "max"))
    default = "int_uniform" if is_integer else "uniform"
    return normalize_keyword(spec.get("distribution") or default)


def get_grid_values(name: str, spec: dict[str, Any]) -> Sequence[Any]:
    distribution = _infer_distribution(spec)
    if distribution == "categorical":
        values = [spec["value"]] if "value" in spec else spec["values"]
        require(
            isinstance(values, list) and values,
            f"`values` of parameter {name} must be a non-empty list, got {values!r}",
        )
        return values
    if distribution == "int_uniform":
        return range(int(str(spec["min"])), int(str(spec["max"])) + 1)
    require(
        distribution == "q_uniform",
        f"parameter {name} is continuous ({distribution}): list its values, or use method random",
    )
    low, high, step = float(spec["min"]), float(spec["max"]), float(spec.get("q", 1))
    require(
        step > 0 and 0 < (high - low) / step < 1e6,
        f"parameter {name} requires q > 0 and 0 < (max - min) / q < 1e6, "
        f"got min={low}, max={high}, q={step}",
    )
    # W&B's grid is np.arange(min, max, q), which reaches max only through rounding.
    return [_round_value(low + n * step) for n in range(math.ceil((high - low) / step))]


def sample_value(name: str, spec: dict[str, Any], generator: random.Random) -> Any:
    distribution = _infer_distribution(spec)
    if distribution in ("categorical", "int_uniform"):
        weights = [float(probability) for probability in spec.get("probabilities") or ()]
        return generator.choices(get_grid_values(name, spec), weights or None)[0]
    value = _sample_continuous(name, distribution.removeprefix("q_"), spec, generator)
    if distribution.startswith("q_"):
        step = float(spec.get("q", 1))
        return _round_value(round(value / step) * step)
    return value


def _sample_continuous(
    name: str, distribution: str, spec: dict[str, Any], generator: random.Random
) -> float:
    if distribution in ("normal", "log_normal"):
        value = generator.gauss(float(spec.get("mu", 0)), float(spec.get("sigma", 1)))
        return value if distribution == "normal" else math.exp(value)
    # YAML parses 1e-3 as a string.
    low, high = float(spec["min"]), float(spec["max"])
    if distribution == "uniform":
        return generator.uniform(low, high)
    if distribution in ("log_uniform", "inv_log_uniform"):
        return math.exp(generator.uniform(low, high) * (1 if distribution == "log_uniform" else -1))
    if distribution in ("log_uniform_values", "inv_log_uniform_values"):
        return math.exp(generator.uniform(math.log(low), math.log(high)))
    raise CfimgError(
        f"parameter {name} has the unsupported distribution {distribution!r}: "
        "use another, or run the sweep with wandb agent"
    )


def _round_value(value: float) -> float:
    """Return `value` to 12 significant digits, as an int if it is integral."""
    value = float(f"{value:.12g}")
    return int(value) if value.is_integer() else value
