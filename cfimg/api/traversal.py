"""A figure of references whose predicted value is moved across a sequence of targets."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from matplotlib.figure import Figure

from cfimg.errors import require
from cfimg.explainer import Explainer
from cfimg.models.black_box import Model
from cfimg.ranges import TargetRange
from cfimg.report.grid import draw_traversal

_TOLERANCE = (
    0.2  # half the width of each range, as a fraction of the smallest spacing of the values
)
_MAX_VALUES, _MAX_ROWS = 32, 64


def plot_traversal(model: Model, images: Any, values: Iterable[float], **options: Any) -> Figure:
    """Return a figure with a row per image, and its counterfactual for each of `values`.

    Args:
        model: A regression model.
        images: At most 64 references, as for `explain`.
        values: 2 to 32 outputs to reach, each within a fifth of their smallest spacing.
        options: Those of `explain`, such as `prior`, `method` and `task="regression"`.
    """
    return traverse_values(Explainer(model, **options), images, values)


def traverse_values(
    explainer: Explainer, images: Any, values: Iterable[float], **options: Any
) -> Figure:
    """Return the figure of `plot_traversal`. `options` are those of `Explainer.explain`."""
    values = sorted(set(map(float, values)))
    require(
        2 <= len(values) <= _MAX_VALUES,
        f"values must have 2 to {_MAX_VALUES} distinct numbers, got {len(values)}",
    )
    tolerance = _TOLERANCE * min(upper - lower for lower, upper in pairwise(values))
    results = []
    for value in values:
        result = explainer.explain(
            images, TargetRange(value - tolerance, value + tolerance), **options
        )
        result.domain.require_images("a traversal")
        results.append(result.select(result.sample_indices == 0))
        require(
            0 < len(results[0]) <= _MAX_ROWS,
            f"a traversal takes 1 to {_MAX_ROWS} images, got {len(results[0])}",
        )
    return draw_traversal(results)
