"""The verdict on a method: whether its counterfactuals are plausible, and faithful."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cfimg.metrics.perturbation_consistency import MIN_ROWS_PER_TARGET, Consistency
from cfimg.metrics.proportion import Proportion

_MIN_ORACLE_SKILL = 0.6  # (accuracy - chance) / (1 - chance)
_MIN_SUCCESS_RATE = 0.75  # of the oracle flip rate, and of the validity under augmentation
_MAX_PRIOR_ONLY_FLIP_RATE = 0.3  # a prior that flips this many also dominates the other changes
_RECOMMENDED_SAMPLE_SIZE = 20  # with fewer, a confidence interval is about 40 points wide
_SHORTCUT_THRESHOLD_IF_PLAUSIBLE = 1.3  # the oracle may share the shortcut, but that is less likely
_FLAG_CONDITIONS = {
    "outlier": ("is_outlier", 1),
    "oracle disagrees": ("oracle", 0),
    "oracle predicts the target for the input": ("oracle_before", 1),
    "prior-only flip": ("prior_only_flip", 1),
    "not robust to augmentation": ("augmented_validity", 0),
}


def _get_min_oracle_accuracy(class_count: int) -> float:
    return _MIN_ORACLE_SKILL + (1 - _MIN_ORACLE_SKILL) / max(2, class_count)


def is_oracle_reliable(accuracy: float, class_count: int) -> bool:
    """Return whether an oracle with this balanced accuracy is accurate enough to be used."""
    return accuracy >= _get_min_oracle_accuracy(class_count)


def format_flags(row: Mapping[str, Any], uses_oracle: bool) -> str:
    """Return a row's warnings, separated by "; "."""
    flags = (flag for flag, (name, value) in _FLAG_CONDITIONS.items() if row.get(name) == value)
    return "; ".join(flag for flag in flags if uses_oracle or "oracle" not in flag)


@dataclass(frozen=True, repr=False)
class Verdict:
    """Proportions are over the valid counterfactuals that are not outliers, one per reference.

    Attributes:
        oracle_accuracy: The oracle's balanced accuracy; None without an oracle.
        class_count: Number of classes, which sets the accuracy that an oracle needs. It is 1 for
            regression, where the accuracy is the fraction of pairs that are ranked correctly.
        oracle_target_rate: References for which the oracle already predicts the target.
        oracle_flip_rate: Among the others, counterfactuals for which it predicts the target.
        prior_only_flip: Those whose prediction the prior shift, or a donor, changes alone.
        augmented_validity: Those that keep the target after a random shift, scaling and noise.
        consistency: The perturbation consistency; None if no target has enough rows.
        audit_command: The command that audits this model.
        oracle_split: The images on which `oracle_accuracy` was measured.
        outlier_count: The references that are omitted, as all their valid rows are outliers.
    """

    oracle_accuracy: float | None
    class_count: int
    oracle_target_rate: Proportion
    oracle_flip_rate: Proportion
    prior_only_flip: Proportion
    augmented_validity: Proportion
    consistency: Consistency | None
    audit_command: str
    oracle_split: str = "the references"
    outlier_count: int = 0

    @classmethod
    def from_rows(
        cls,
        rows: Sequence[Mapping[str, Any]],
        consistency: Consistency | None,
        oracle_accuracy: float | None,
        class_count: int,
        audit_command: str,
    ) -> "Verdict":
        def compute_rate(metric: str, subset: Sequence[Mapping[str, Any]] = rows) -> Proportion:
            return Proportion.from_outcomes(row[metric] for row in subset if metric in row)

        return cls(
            oracle_accuracy,
            class_count,
            compute_rate("oracle_before"),
            compute_rate("oracle", [row for row in rows if not row.get("oracle_before")]),
            compute_rate("prior_only_flip"),
            compute_rate("augmented_validity"),
            consistency,
            audit_command,
        )

    @property
    def uses_oracle(self) -> bool:
        accuracy = self.oracle_accuracy
        return accuracy is not None and is_oracle_reliable(accuracy, self.class_count)

    @property
    def is_plausible(self) -> bool | None:
        """Whether the oracle validates the counterfactuals; None if it cannot evaluate them."""
        if not self.uses_oracle or not self.oracle_flip_rate.total:
            return None
        return self.oracle_flip_rate.value >= _MIN_SUCCESS_RATE

    @property
    def suggests_shortcut(self) -> bool:
        """Whether the classifier-driven changes are consistent enough to suggest a shortcut."""
        threshold = _SHORTCUT_THRESHOLD_IF_PLAUSIBLE if self.is_plausible else 1
        return (
            self.prior_only_flip.value < _MAX_PRIOR_ONLY_FLIP_RATE
            and self.consistency is not None
            and self.consistency.score >= threshold
        )

    @property
    def is_faithful(self) -> bool:
        """Whether the changes show what the classifier relies on."""
        return self.suggests_shortcut or (
            self.prior_only_flip.value < _MAX_PRIOR_ONLY_FLIP_RATE
            and not self.augmented_validity.value < _MIN_SUCCESS_RATE  # NaN passes
        )

    def format_summary(self) -> str:
        """Return the verdict as sentences."""
        sample_size = self.prior_only_flip.total
        if not sample_size and self.outlier_count:
            return "Every valid counterfactual is an outlier, so there is no verdict."
        if not sample_size:
            return "No counterfactual is valid, so there is no verdict."
        faithfulness = self._format_faithfulness()
        if self.is_plausible is None:
            text = f"{faithfulness}. Their plausibility is unchecked: {self._format_oracle_issue()}"
        else:
            status = "oracle-validated (plausible)" if self.is_plausible else "not oracle-validated"
            conjunction = "and" if self.is_plausible == self.is_faithful else "but"
            text = f"{status}, {conjunction} {faithfulness}"
        text = f"The counterfactuals are {text}."
        if count := self.outlier_count:
            text += f" This omits the outliers, {count} of {count + sample_size}."
        if sample_size < _RECOMMENDED_SAMPLE_SIZE:
            text += f" n = {sample_size}; at least {_RECOMMENDED_SAMPLE_SIZE} are recommended."
        if self.suggests_shortcut and self.consistency:
            text += f" They suggest a shortcut, since {self.consistency.description}."
            text += f" Run: {self.audit_command}" if self.class_count > 1 else ""
        return text

    def _format_faithfulness(self) -> str:
        if self.is_faithful:
            return "faithful to the classifier"
        if (flip_rate := self.prior_only_flip.value) >= _MAX_PRIOR_ONLY_FLIP_RATE:
            reason = f"the prior alone changes the prediction for {flip_rate:.0%} of inputs"
        else:
            reason = f"validity under augmentation is {self.augmented_validity.value:.0%}"
        return f"not faithful to the classifier: {reason}"

    def _format_oracle_issue(self) -> str:
        if self.oracle_accuracy is None:
            return "there is no oracle"
        if self.uses_oracle:
            return "the oracle predicts the target for every input"
        min_accuracy = _get_min_oracle_accuracy(self.class_count)
        metric = "balanced accuracy" if self.class_count > 1 else "concordance"
        return f"the oracle is ignored below {min_accuracy:.0%} {metric}"

    def format_statistics(self) -> dict[str, str]:
        """Return the cells of the verdict table, by heading."""
        cells = {}
        if self.oracle_accuracy is not None:
            suffix = "" if self.uses_oracle else " (ignored)"
            cells = {
                "oracle accuracy": f"{self.oracle_accuracy:.0%} on {self.oracle_split}{suffix}",
                "oracle target rate on the inputs": format(self.oracle_target_rate),
                "oracle flip rate": format(self.oracle_flip_rate),
            }
        return cells | {
            "prior-only flip rate": format(self.prior_only_flip),
            "validity under augmentation": format(self.augmented_validity),
            "perturbation consistency": f"{self.consistency.score:.1f}"
            if self.consistency
            else f"n/a (n < {MIN_ROWS_PER_TARGET})",
        }

    def __repr__(self) -> str:
        cells = (f"{heading} {cell}" for heading, cell in self.format_statistics().items())
        return f"{self.format_summary()} ({'; '.join(cells)})"
