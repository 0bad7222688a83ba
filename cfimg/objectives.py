"""The validity criterion. Searches, methods and metrics know it only through `Objective`."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from cfimg.models.adapter import MARGIN_TOLERANCE
from cfimg.runtime.devices import move_tensors

DEFAULT_CONFIDENCE = 0.99
DEFAULT_LOG_ODDS = math.log(DEFAULT_CONFIDENCE / (1 - DEFAULT_CONFIDENCE))
_MIN_MARGIN_SCALE = 0.05  # so that a margin of 0 still has a finite slope, and some headroom
_MIN_RANGE_LOG_ODDS = 16  # across a two-sided range, whose middle must exceed any default headroom
Temperature = Tensor | float | None


@dataclass(frozen=True)
class Objective(ABC):
    """What makes each of N rows valid, given a `ModelAdapter`'s outputs [N, K].

    Every objective is mapped to the log-odds scale, on which the searches' constants are tuned.

    Attributes:
        targets: [N]. Indices of the targets among the adapter's outputs.
        conditioning: [N]. The values of `prior_classes`, if they are not the targets.
    """

    targets: Tensor
    conditioning: Tensor | None = field(default=None, kw_only=True)

    @property
    def target_values(self) -> Tensor:
        """The targets as the caller sees them, with one entry per row."""
        return self.targets

    @property
    def prior_classes(self) -> Tensor:
        """[N], the class on which a class-conditional prior is conditioned."""
        return self.targets if self.conditioning is None else self.conditioning

    @property
    def threshold(self) -> float:
        """The log-odds at which a search may stop: validity plus a rounding tolerance."""
        return DEFAULT_LOG_ODDS + MARGIN_TOLERANCE

    @property
    @abstractmethod
    def scales(self) -> Tensor:
        """[N], the change of the model's output per unit of `compute_log_odds`."""

    def select(self, indices: Tensor | slice | list[int]) -> Self:
        if isinstance(indices, slice) and indices == slice(0, len(self.targets)):
            return self
        return replace(self, **{k: v[indices] for k, v in self._get_tensors().items()})

    def to(self, device: torch.device) -> Self:
        return replace(self, **move_tensors(self._get_tensors(), device))

    def _get_tensors(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def without_threshold(self) -> Self:
        """Return the objective whose log-odds are the model's own, for metrics and sampling."""
        return self

    @abstractmethod
    def compute_log_odds(self, outputs: Tensor, temperature: Temperature = None) -> Tensor:
        """Return [N], the value that a search raises to `threshold`.

        A `temperature` above 1 smooths the maximum over competing classes, for gradients.
        """

    def score_batch(self, outputs: Tensor, batch: slice) -> Tensor:
        """Return `compute_log_odds` for the rows `batch`, as `compute_gradient` takes it."""
        return self.select(batch).compute_log_odds(outputs)

    @abstractmethod
    def compute_margin(self, outputs: Tensor) -> Tensor:
        """Return float64 [N], which is at least 0 exactly where a row is valid."""

    def is_valid(self, outputs: Tensor) -> Tensor:
        return self.compute_margin(outputs) >= 0

    @abstractmethod
    def is_predicted(self, outputs: Tensor, reference_outputs: Tensor | None = None) -> Tensor:
        """Return bool [N]: whether the prediction has flipped, regardless of the threshold.

        If `outputs` are another model's, `reference_outputs` are its outputs for the references.
        """

    @abstractmethod
    def to_class_logits(self, outputs: Tensor) -> Tensor:
        """Return logits [N, ≥ 2] whose softmax is the likelihood, for posterior sampling."""

    @abstractmethod
    def compute_loss(self, outputs: Tensor) -> Tensor:
        """Return the negative log-likelihood of the target, [N]."""

    @abstractmethod
    def compute_columns(self, outputs: Tensor) -> dict[str, Tensor]:
        """Return the `Result` fields, each [N], that describe the counterfactuals' outputs."""

    @abstractmethod
    def describe_thresholds(self) -> list[str]:
        """Return each row's validity criterion."""

    @abstractmethod
    def describe_failure(self, outputs: Tensor) -> list[str]:
        """Return, for each row, how it misses the criterion."""


@dataclass(frozen=True)
class ClassObjective(Objective):
    """The target class is predicted, at a probability of `confidence` or by a calibrated margin.

    A class group, and the presence or absence of a label, are classes of the adapter's outputs.

    Attributes:
        margins: [N]. The required z_target − max z_others; NaN where `confidence` applies.
    """

    confidence: float = DEFAULT_CONFIDENCE
    margins: Tensor | None = None

    @property
    def threshold(self) -> float:
        return self._confidence_log_odds + MARGIN_TOLERANCE

    @property
    def _confidence_log_odds(self) -> float:
        return math.log(self.confidence / (1 - self.confidence))

    @property
    def scales(self) -> Tensor:
        """margin / logit(0.99), so that a method's headroom shrinks with the margin."""
        if self.margins is None:
            return torch.ones_like(self.targets, dtype=torch.float32)
        return (self.margins / DEFAULT_LOG_ODDS).nan_to_num(1.0).clamp(_MIN_MARGIN_SCALE, 1)

    def without_threshold(self) -> Self:
        return replace(self, confidence=0.5, margins=None)

    def compute_log_odds(self, outputs: Tensor, temperature: Temperature = None) -> Tensor:
        """Return z_target − T · logsumexp(z_others / T), which at T = 1 is the target's log-odds.

        With a margin m it is logit(confidence) + (z_target − max z_others − m) / scale. Below a
        confidence of 1/2, which a competing class can exceed, it is capped by that value at m = 0.
        """
        log_odds = compute_class_log_odds(
            outputs, self.targets, 1.0 if temperature is None else temperature
        )
        if self.confidence < 0.5:
            logit_margin = compute_logit_margin(outputs, self.targets)
            log_odds = log_odds.minimum(self._confidence_log_odds + logit_margin)
        if self.margins is None:
            return log_odds
        logit_margin = (
            compute_logit_margin(outputs, self.targets)
            if temperature is None
            else compute_class_log_odds(outputs, self.targets, temperature * self.scales)
        )
        excess = (logit_margin - self.margins.nan_to_num(0.0)) / self.scales
        return log_odds.where(self.margins.isnan(), self._confidence_log_odds + excess)

    def compute_margin(self, outputs: Tensor) -> Tensor:
        excess = compute_class_probability(outputs, self.targets).double() - self.confidence
        if self.margins is not None:
            logit_margin = compute_logit_margin(outputs, self.targets).double()
            excess = excess.where(self.margins.isnan(), logit_margin - self.margins)
        return excess.where(self.is_predicted(outputs), excess.clamp_max(-1e-12))

    def is_predicted(self, outputs: Tensor, reference_outputs: Tensor | None = None) -> Tensor:
        return outputs.argmax(1) == self.targets

    def to_class_logits(self, outputs: Tensor) -> Tensor:
        return outputs

    def compute_loss(self, outputs: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs, self.targets, reduction="none")

    def compute_columns(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"probability": compute_class_probability(outputs, self.targets)}

    def describe_thresholds(self) -> list[str]:
        return [
            f"p >= {self.confidence}" if math.isnan(margin) else f"margin >= {margin:g}"
            for margin in self._list_margins()
        ]

    def describe_failure(self, outputs: Tensor) -> list[str]:
        probabilities = compute_class_probability(outputs, self.targets).tolist()
        logit_margins = compute_logit_margin(outputs, self.targets).tolist()
        return [*map(self._describe_row, probabilities, logit_margins, self._list_margins())]

    def _list_margins(self) -> list[float]:
        return [math.nan] * len(self.targets) if self.margins is None else self.margins.tolist()

    def _describe_row(self, probability: float, logit_margin: float, margin: float) -> str:
        if not math.isnan(margin):
            return f"the target's logit margin is {logit_margin:.6g}, below {margin:g}"
        if probability >= self.confidence:
            return f"p(target) is {probability:.6g}, but another class is predicted"
        digits = next(
            (n for n in range(6, 18) if float(f"{probability:.{n}g}") < self.confidence), 6
        )
        return f"p(target) is {probability:.{digits}g}, below {self.confidence}"


@dataclass(frozen=True)
class RangeObjective(Objective):
    """A regressor's output y lies in a closed interval.

    Its log-odds are those of a binary classifier that gives the reference a probability of 0.01 and
    the nearer bound 0.99. They do not depend on the unit of y.

    Attributes:
        bounds: [N, 2]. The lower and upper bounds, which may be infinite.
        reference_predictions: [N]. y of the references.
        min_scale: The lower limit of `scales`, for a reference that is almost in range.
    """

    bounds: Tensor
    reference_predictions: Tensor
    min_scale: float

    @property
    def target_values(self) -> Tensor:
        return self.bounds

    @property
    def required_changes(self) -> Tensor:
        """[N], the signed distance from the reference's prediction to the range."""
        return self.reference_predictions.clamp(*self.bounds.T) - self.reference_predictions

    @property
    def scales(self) -> Tensor:
        scales = (self.required_changes.abs() / (2 * DEFAULT_LOG_ODDS)).clamp_min(self.min_scale)
        return scales.minimum(self.bounds.diff()[:, 0] / _MIN_RANGE_LOG_ODDS)

    def compute_log_odds(self, outputs: Tensor, temperature: Temperature = None) -> Tensor:
        return DEFAULT_LOG_ODDS + self._compute_signed_distance(outputs[:, 0]) / self.scales

    def compute_margin(self, outputs: Tensor) -> Tensor:
        return self._compute_signed_distance(outputs[:, 0].double())

    def _compute_signed_distance(self, predictions: Tensor) -> Tensor:
        """Return the distance to the nearer bound, negative outside the range."""
        return (predictions - self.bounds[:, 0]).minimum(self.bounds[:, 1] - predictions)

    def is_predicted(self, outputs: Tensor, reference_outputs: Tensor | None = None) -> Tensor:
        """Return whether y has covered at least half of the distance to the range."""
        predictions = outputs[:, 0]
        if reference_outputs is not None:  # cancels the other model's bias
            predictions = predictions - reference_outputs[:, 0] + self.reference_predictions
        required = self.required_changes
        has_moved = (predictions - self.reference_predictions) / required >= 0.5
        return has_moved.where(required != 0, self._compute_signed_distance(predictions) >= 0)

    def to_class_logits(self, outputs: Tensor) -> Tensor:
        return nn.functional.pad(self.compute_log_odds(outputs)[:, None], (1, 0))

    def compute_loss(self, outputs: Tensor) -> Tensor:
        return nn.functional.softplus(-self.compute_log_odds(outputs))

    def compute_columns(self, outputs: Tensor) -> dict[str, Tensor]:
        predictions = outputs[:, 0]
        return {"probability": torch.full_like(predictions, math.nan), "prediction": predictions}

    def describe_thresholds(self) -> list[str]:
        return ["in range"] * len(self.targets)

    def describe_failure(self, outputs: Tensor) -> list[str]:
        return [
            f"the prediction is {prediction:.6g}, outside [{lower:.6g}, {upper:.6g}]"
            for prediction, (lower, upper) in zip(
                outputs[:, 0].tolist(), self.bounds.tolist(), strict=True
            )
        ]


def compute_class_log_odds(
    logits: Tensor, classes: Tensor, temperature: float | Tensor = 1.0
) -> Tensor:
    """Return z_class − T · logsumexp(z_others / T), [N], for logits [N, K] and classes [N]."""
    column = classes[:, None]
    others = logits.scatter(1, column, -math.inf).T / temperature
    return logits.gather(1, column)[:, 0] - temperature * others.logsumexp(0)


def compute_logit_margin(logits: Tensor, classes: Tensor) -> Tensor:
    """Return z_class − max z_others, [N]."""
    column = classes[:, None]
    return logits.gather(1, column)[:, 0] - logits.scatter(1, column, -math.inf).amax(1)


def compute_class_probability(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.softmax(1).gather(1, classes[:, None])[:, 0]
