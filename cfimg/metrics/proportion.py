"""A binomial proportion with its 95% confidence interval."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

Z_95 = 1.96


class Proportion(NamedTuple):
    """`design_effect` is the factor by which correlated outcomes inflate the variance."""

    success_count: float
    total: int
    design_effect: float = 1.0

    @classmethod
    def from_outcomes(
        cls, values: Iterable[float], groups: Iterable[Hashable] | None = None
    ) -> "Proportion":
        """Count true `values`. Those in one of `groups`, such as a patient, may be correlated.

        The design effect is Σ_g (Σ_{i ∈ g} (x_i − p))² / (n p (1 − p)), and at least 1. If all
        outcomes are equal, it is Σ_g n_g² / n, as for a perfect correlation.
        """
        outcomes = [bool(value) for value in values]
        proportion = cls(sum(outcomes), len(outcomes))
        if groups is None or not outcomes:
            return proportion
        variance = proportion.value * (1 - proportion.value)
        residuals: dict[Hashable, float] = defaultdict(float)
        for outcome, group in zip(outcomes, groups, strict=True):
            residuals[group] += (outcome - proportion.value) / variance**0.5 if variance else 1
        effect = sum(residual**2 for residual in residuals.values()) / len(outcomes)
        return proportion._replace(design_effect=max(1.0, round(effect, 6)))

    @property
    def value(self) -> float:
        return self.success_count / self.total if self.total else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson score interval, at the effective sample size."""
        success_count, total = (count / self.design_effect for count in self[:2])
        center = success_count + Z_95**2 / 2
        variance = success_count * (total - success_count) / max(1, total)
        half_width, scale = Z_95 * math.sqrt(variance + Z_95**2 / 4), total + Z_95**2
        return max(0, (center - half_width) / scale), min(1, (center + half_width) / scale)

    def __format__(self, precision: str) -> str:
        """Return text such as "84% (78–89)". The precision ".1" gives one decimal."""
        low, high = (f"{100 * bound:{precision or '.0'}f}" for bound in self.interval)
        return f"{self.value:{precision or '.0'}%} ({low}–{high})" if self.total else "none"
