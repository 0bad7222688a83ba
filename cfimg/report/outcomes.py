"""Text for each row of a result: its source, its target, its threshold and its other labels."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from cfimg.record import Record
from cfimg.report.labels import format_probability

_MAX_LISTED_THRESHOLDS, _MAX_LISTED_LABELS = 10, 3
_MIN_LABEL_CHANGE = 0.01  # in probability


def format_sources(result: Record) -> list[str]:
    """Return each reference's predicted class, or its predicted value."""
    if result.reference_prediction is not None:
        return [*map(format_value, result.reference_prediction.tolist())]
    return [result.classes[index] for index in result.source.tolist()]


def format_targets(result: Record) -> list[str]:
    """Return each row's target class, or its range."""
    if result.prediction is not None:
        return [_format_range(*bounds) for bounds in result.target.tolist()]
    return [result.classes[index] for index in result.target.tolist()]


def format_labels(result: Record) -> list[str]:
    """Return each reference's true class or value; "" if it is unknown."""
    labels = [] if result.label is None else result.label.tolist()
    if result.prediction is not None:
        return [*map(format_value, labels)]
    return [result.classes[label] if label >= 0 else "" for label in labels]


def format_value(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1e3 else f"{value:.{3 + (abs(value) >= 10)}g}"


def _format_range(lower: float, upper: float) -> str:
    if math.isinf(lower) or math.isinf(upper):
        return f"≥ {format_value(lower)}" if math.isinf(upper) else f"≤ {format_value(upper)}"
    return f"{format_value(lower)} to {format_value(upper)}"


def format_output(probability: float, prediction: float | None) -> str:
    """Return the model's output on an image, such as "p = 0.990" or "y = 2.31"."""
    if prediction is None:
        return f"p = {format_probability(probability)}"
    return f"y = {format_value(prediction)}"


def format_label_changes(result: Record) -> list[str]:
    """Return, per row, the largest changes among a multi-label model's other labels."""
    before, after = result.reference_label_probabilities, result.label_probabilities
    if before is None or after is None or not result.label_names:
        return []
    changes = (after - before).abs()
    changes[:, result.settings["finding"]] = 0
    largest = changes.topk(min(_MAX_LISTED_LABELS, changes.shape[1])).indices.tolist()
    return [
        "; ".join(
            f"{result.label_names[k]}: {before[row, k]:.2f} to {after[row, k]:.2f}"
            for k in labels
            if changes[row, k] >= _MIN_LABEL_CHANGE
        )
        for row, labels in enumerate(largest)
    ]


def format_thresholds(rows: Iterable[Mapping[str, Any]], origin: str) -> str:
    """Return the validity criteria of rows with a `target` and a `threshold`, and their origin."""
    by_target = {row["target"]: row["threshold"] for row in rows}
    text = ", ".join(f"{by_target[target]} for {target}" for target in sorted(by_target))
    if len(criteria := set(by_target.values())) == 1:
        (text,) = criteria
    elif len(by_target) > _MAX_LISTED_THRESHOLDS:
        text = "a threshold for each target class, listed in results.csv"
    return f"{text} ({origin})"
