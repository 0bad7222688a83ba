"""Batched bisection."""

from collections.abc import Callable

from torch import Tensor


def bisect_intervals(
    is_too_low: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, step_count: int
) -> tuple[Tensor, Tensor]:
    """Return (low, high) after `step_count` halvings around where `is_too_low` turns false."""
    for _ in range(step_count):
        middle = (low + high) / 2
        is_low = is_too_low(middle)
        low, high = middle.where(is_low, low), high.where(is_low, middle)
    return low, high
