"""The default validity threshold: the confidence that real images of the target class reach."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cfimg.data.splits import Split, sample_per_class
from cfimg.errors import require
from cfimg.models.adapter import ModelAdapter
from cfimg.objectives import (
    DEFAULT_CONFIDENCE,
    DEFAULT_LOG_ODDS,
    ClassObjective,
    compute_class_log_odds,
    compute_logit_margin,
)
from cfimg.priors.prior import CALIBRATION_PART, Prior, Tensors

MIN_CALIBRATION_IMAGES = 50  # of a class
# A class keeps the default confidence if its images reach it at the first quantile. Otherwise it
# gets their margin at the second, chosen on validation images of RetinaMNIST and BreastMNIST.
_CONFIDENT_QUANTILE, _MARGIN_QUANTILE = 0.9, 0.75
_MAX_IMAGES_PER_CLASS, _MAX_IMAGES, _MIN_IMAGES, _MAX_ELEMENTS = 250, 5000, 500, 2**24
_LOGIT_TOLERANCE = 5e-3  # between devices; models that differ by less share their thresholds


@dataclass(frozen=True)
class Threshold:
    """Validity for each target class: its entry in `margins`, or else `confidence`.

    Attributes:
        origin: A phrase that says where the values come from.
    """

    origin: str
    confidence: float = DEFAULT_CONFIDENCE
    margins: Mapping[int, float] = field(default_factory=dict)

    def create_objective(self, targets: Tensor) -> ClassObjective:
        margins = [self.margins.get(k, math.nan) for k in targets.tolist()] if self.margins else []
        if all(map(math.isnan, margins)):
            return ClassObjective(targets, self.confidence)
        return ClassObjective(
            targets, self.confidence, torch.tensor(margins, device=targets.device)
        )


def measure_calibration(model: ModelAdapter, data: Split) -> Tensors:
    """Return a classifier's margins [K] on real images, with the outputs that identify the model.

    A margin is inf where the class reaches the default confidence, and NaN where it has fewer than
    `MIN_CALIBRATION_IMAGES` images. Labels that the model does not predict above chance are taken
    to index other classes, and are replaced by its predictions.
    """
    if model.contract.is_regression:
        return {}
    class_count = model.class_count
    budget = min(_MAX_IMAGES, max(_MIN_IMAGES, _MAX_ELEMENTS // math.prod(data.shape)))
    label_count = len(data.labels[data.labels >= 0].unique())
    if label_count > 1:
        per_class = min(_MAX_IMAGES_PER_CLASS, max(MIN_CALIBRATION_IMAGES, budget // label_count))
        data = data.select(sample_per_class(data.labels, per_class, seed=0))
    else:
        data = data.sample(budget, seed=0)
    logits = torch.cat([model.compute_outputs(c.images).cpu() for c in data.get_chunks(256)])
    labels, predictions = data.labels, logits.argmax(1)
    recalls = [(predictions[labels == k] == k).float().mean() for k in labels[labels >= 0].unique()]
    if (
        len(recalls) < 2
        or labels.max() >= class_count
        or sum(recalls) <= len(recalls) / class_count
    ):
        labels = predictions
    margins = torch.full((class_count,), math.nan)
    for label in labels[labels >= 0].unique().tolist():
        rows = (labels == label) & ~logits.isnan().any(1)
        if rows.sum() >= MIN_CALIBRATION_IMAGES:
            margins[label] = _select_margin(logits[rows], labels[rows])
    return {"margins": margins, "probe_outputs": model.probe_outputs}


def _select_margin(logits: Tensor, labels: Tensor) -> float:
    log_odds = compute_class_log_odds(logits, labels).clamp(-1e3, 1e3)
    if log_odds.quantile(_CONFIDENT_QUANTILE) >= DEFAULT_LOG_ODDS:
        return math.inf
    margin = compute_logit_margin(logits, labels).clamp(0, DEFAULT_LOG_ODDS)
    return float(margin.quantile(_MARGIN_QUANTILE))


def find_calibration(model: ModelAdapter, priors: Iterable[Prior | None]) -> Tensors | None:
    """Return the first stored calibration that was measured on this model."""
    for prior in priors:
        if prior is not None and (calibration := prior.tensors.get(CALIBRATION_PART)):
            stored, actual = calibration["probe_outputs"], model.probe_outputs
            if stored.shape == actual.shape and stored.allclose(actual, 1e-3, _LOGIT_TOLERANCE):
                return calibration
    return None


def select_threshold(
    model: ModelAdapter,
    confidence: float | None,
    margins: Mapping[int, float] | None,
    priors: Iterable[Prior | None],
    data: Split | None = None,
) -> Threshold:
    """Return the caller's threshold, or else one from a stored calibration or from `data`."""
    if model.contract.is_regression:
        require(
            not margins and confidence is None,
            "confidence and margins have no effect on a regression model: omit them",
        )
        return Threshold("as specified")
    if margins or confidence is not None:
        require(
            isinstance(margins or {}, Mapping)
            and all(
                k in range(model.class_count) and 0 <= m < math.inf
                for k, m in (margins or {}).items()
            ),
            f"margins must map class indices to finite values >= 0, got {margins!r}",
        )
        return Threshold("as specified", confidence or DEFAULT_CONFIDENCE, dict(margins or {}))
    calibration = find_calibration(model, priors)
    if calibration is None and data is not None:
        calibration = measure_calibration(model, data)
    if calibration is None:
        return Threshold("the default, since this model has no calibration on training images")
    values = calibration["margins"]
    origin = "calibrated on training images"
    if values.isnan().any():
        origin += f", or the default for a class with fewer than {MIN_CALIBRATION_IMAGES} of them"
    return Threshold(
        origin, margins={k: round(m, 2) for k, m in enumerate(values.tolist()) if math.isfinite(m)}
    )
