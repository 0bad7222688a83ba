"""Accuracy metrics of a classifier or a regressor on labeled images."""

from typing import Any

import torch
from torch import Tensor, nn

from cfimg.data.splits import Split, create_permutation
from cfimg.errors import require
from cfimg.models.adapter import ModelAdapter
from cfimg.models.contract import OutputContract

_MAX_CONCORDANCE_IMAGES = 2000  # all pairs of these are compared


def compute_recall(predicted: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return per-class recall [K], NaN for an absent class. Its `nanmean` is balanced accuracy."""
    correct_counts = labels[predicted == labels].bincount(minlength=class_count)
    return correct_counts.double() / labels.bincount(minlength=class_count)


def compute_logits(
    network: nn.Module, split: Split, device: torch.device, class_count: int | None = None
) -> Tensor:
    with ModelAdapter(
        network, split.shape, device, OutputContract(class_count=class_count)
    ) as classifier:
        return torch.cat(
            [classifier.compute_outputs(chunk.images).cpu() for chunk in split.get_chunks(500)]
        )


def evaluate_classifier(
    network: nn.Module, split: Split, classes: list[str], device: torch.device
) -> dict[str, Any]:
    """Return accuracy, balanced accuracy and per-class recall, or {} if no image has a label."""
    logits = compute_logits(network, split, device, len(classes))
    require(
        not logits.isnan().any(), "the model returns NaN: check its weights and its normalization"
    )
    is_labeled = split.labels >= 0
    predicted, labels = logits.argmax(1)[is_labeled], split.labels[is_labeled]
    if not len(labels):
        return {}
    recalls = compute_recall(predicted, labels, len(classes))
    return {
        "accuracy": int((predicted == labels).sum()) / len(labels),
        "balanced accuracy": float(recalls.nanmean()),
        "recall": {classes[index]: float(recalls[index]) for index in labels.unique().tolist()},
    }


def evaluate_regressor(network: nn.Module, split: Split, device: torch.device) -> dict[str, Any]:
    """Return the MAE, and the concordance: the fraction of unequal pairs ranked correctly."""
    predictions, values = compute_logits(network, split, device)[:, 0], split.targets
    require(not predictions.isnan().any(), "the model returns NaN: lower --classifier.lr")
    indices = create_permutation(len(split), 0)[:_MAX_CONCORDANCE_IMAGES]
    is_higher, is_predicted_higher = (x[indices, None] > x[indices] for x in (values, predictions))
    return {
        "MAE": float((predictions - values).abs().mean()),
        "concordance": float(is_predicted_higher[is_higher].float().mean().nan_to_num(0.5)),
    }
