"""Per-sample metrics: one value for each row of a result."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from cfimg.data.splits import Split
from cfimg.metrics.image_metrics import (
    compute_augmented_validity,
    compute_changed_pixel_fraction,
    compute_cout,
)
from cfimg.metrics.redundancy import compute_redundancy
from cfimg.models.adapter import ModelAdapter
from cfimg.models.black_box import Model
from cfimg.outliers import find_nearest_images, flag_outliers
from cfimg.record import Record
from cfimg.runtime.devices import move_tensors
from cfimg.runtime.torch_state import use_default_tensor_type

_NEIGHBOR_COUNT = 5

# By model, dataset and image index. The chunks of a run share many neighbors.
_training_outputs: WeakKeyDictionary[ModelAdapter, Any] = WeakKeyDictionary()


@use_default_tensor_type()
def measure(
    result: Record,
    model: Model,
    *,
    oracle: Model = None,
    data: Any = None,
    labels: Tensor | np.ndarray | None = None,
    probes: int = 16,
    cout: bool = False,
    seed: int = 0,
) -> dict[str, Tensor]:
    """Return every metric that the arguments allow, each [N] on the CPU, invalid rows included.

    For a regression model, "predicts the target" means that the prediction has covered at least
    half of the distance from the reference's prediction to the target range.

    Args:
        result: N counterfactuals.
        model: The explained classifier.
        oracle: An independently trained classifier of the same classes.
        data, labels: Training images [M, C, H, W] or table rows, and their classes [M].
        probes: Changed pixels tested per row for redundancy, which is exact up to this count and
            estimated beyond it. It is always exact for a table's columns. 0 omits it.
        cout: Whether to compute COUT, which takes 51 forward passes.
        seed: Seeds the augmentations and the probes.

    Returns:
        l1, l2, linf: Norms of the change, in pixels or features scaled to [0, 1].
        redundancy: Number of changed pixels that can each be reverted with the target predicted.
        oracle, oracle_before: 1 if `oracle` predicts the target for the counterfactual, and for
            the reference.
        oracle_right: 1 if `oracle` predicts the reference's label or, without one, its source. For
            regression, if it ranks the reference and another one as `model` does.
        prior_only_flip: 1 if `model` already predicts the target at the method's center.
        oracle_change: For a regression model, the change of the oracle's prediction.
        is_outlier: 1 if further from the training images than 99% of real images are.
        ynn: Fraction of the 5 nearest neighbors in `data` that `model` assigns to the target.
        implausibility: Mean L2 to the 5 nearest neighbors in `data` whose label is the target.
        changed_pixel_fraction: Fraction of pixels that change by more than 8/255. Images only.
        augmented_validity: 1 if the target is still predicted after a random shift, scaling and
            noise. Images only.
        cout: Counterfactual transition score, in [-1, 1]. Images only.
        diversity: Mean pairwise L2 among one reference's counterfactuals, if there are several.
    """
    images = result.images.cpu()
    change = result.change.cpu().flatten(1).abs()
    metrics = {"l1": change.sum(1), "l2": change.norm(dim=1), "linf": change.amax(1)}
    if oracle is not None:
        metrics |= _compute_oracle_metrics(oracle, result)
    with result.get_adapter(model) as adapter:
        classifier = adapter.prepare("float32", len(result))
        metrics["prior_only_flip"] = _compute_prior_only_flip(classifier, result)
        if data is not None:
            training_data = result.domain.load_data(data, labels)
            metrics |= _compute_neighbor_metrics(classifier, result, training_data)
        elif result.is_outlier is not None:
            metrics["is_outlier"] = result.is_outlier.float().cpu()
        if result.domain.has_pixels and len(result):
            metrics["changed_pixel_fraction"] = compute_changed_pixel_fraction(result)
            metrics["augmented_validity"] = compute_augmented_validity(classifier, result, seed)
            if cout:
                result.require_classes("COUT")
                metrics["cout"] = compute_cout(classifier, result)
        if probes:
            metrics["redundancy"] = compute_redundancy(classifier, result, probes, seed)
    if len(result.index.unique()) < len(result):
        metrics["diversity"] = compute_diversity(images, result.index.cpu())
    return metrics


def _compute_oracle_metrics(oracle: Model, result: Record) -> dict[str, Tensor]:
    with result.get_adapter(oracle) as adapter:
        both = [*map(adapter.compute_outputs, (result.stored_images, result.stored_references))]
    outputs, reference_outputs = move_tensors(both, "cpu")
    objective = result.objective.to(outputs.device)
    metrics = {
        "oracle": objective.is_predicted(outputs, reference_outputs),
        "oracle_before": objective.is_predicted(reference_outputs, reference_outputs),
    }
    if result.reference_prediction is None:
        labels = result.source
        if result.label is not None:
            labels = result.label.where(result.label >= 0, result.source)
        metrics["oracle_right"] = reference_outputs.argmax(1).cpu() == labels.cpu()
    else:
        values = torch.stack([reference_outputs[:, 0].cpu(), result.reference_prediction.cpu()])
        metrics["oracle_right"] = (values - values.roll(len(result) // 2, 1)).sign().prod(0) > 0
        metrics["oracle_change"] = (outputs - reference_outputs)[:, 0]
    return {name: values.float().cpu() for name, values in metrics.items()}


def _compute_prior_only_flip(classifier: ModelAdapter, result: Record) -> Tensor:
    """Return 1 where the center is predicted as the target.

    A trimmed result gets 0, because the classifier selected every pixel of its change.
    """
    flips = torch.zeros(len(result))
    if not result.settings.get("trim"):
        is_shifted = result.pull.flatten(1).any(1)
        outputs = classifier.compute_outputs(result.centres[is_shifted])
        objective = result.objective.select(is_shifted).to(outputs.device)
        flips[is_shifted.cpu()] = objective.is_predicted(outputs).float().cpu()
    return flips


def _compute_neighbor_metrics(
    classifier: ModelAdapter, result: Record, data: Split
) -> dict[str, Tensor]:
    """Return yNN, implausibility and outlier flags, from one neighbor search per label."""
    images, targets = result.images.cpu(), result.objective.targets.cpu()
    labels, metrics, neighbors = data.labels.unique().tolist(), {}, []
    for label in labels:
        class_indices = (data.labels == label).nonzero()[:, 0]
        distances, indices = find_nearest_images(
            images, data.select(class_indices), _NEIGHBOR_COUNT, classifier.device
        )
        neighbors.append((distances, class_indices.to(indices.device)[indices]))
    neighbors = move_tensors(neighbors, "cpu")
    if result.prediction is None and (data.labels >= 0).any():
        metrics["implausibility"] = torch.full((len(images),), math.nan)
        for label, (distances, _) in zip(labels, neighbors, strict=True):
            metrics["implausibility"][targets == label] = distances[targets == label].mean(1)
    distances, indices = (torch.cat(parts, 1) for parts in zip(*neighbors, strict=True))
    order = distances.topk(min(_NEIGHBOR_COUNT, len(data)), largest=False).indices
    outputs = _compute_training_outputs(classifier, data, indices.gather(1, order))
    is_target = torch.stack([result.is_predicted(column) for column in outputs.unbind(1)], 1)
    if (flags := flag_outliers(images, data, classifier.device, distances.amin(1))) is not None:
        metrics["is_outlier"] = flags.float()
    return {"ynn": is_target.float().mean(1)} | metrics


def _compute_training_outputs(classifier: ModelAdapter, data: Split, indices: Tensor) -> Tensor:
    """Return the outputs [N, k, K] of the images `indices` [N, k]. Each is computed only once."""
    known = _training_outputs.setdefault(classifier, WeakKeyDictionary()).setdefault(data, {})
    missing = sorted(set(index_list := indices.flatten().tolist()) - known.keys())
    outputs = classifier.compute_outputs(data.select(torch.tensor(missing).long()).images)
    known |= zip(missing, outputs.cpu().numpy(), strict=True)
    stacked = np.array([known[index] for index in index_list], np.float32)
    return torch.from_numpy(stacked).view(*indices.shape, classifier.class_count)


def compute_diversity(images: Tensor, reference_indices: Tensor) -> Tensor:
    """Return, per row, the mean pairwise L2 among its reference's rows; NaN for a single row."""
    values = torch.empty(len(images))
    group_sizes = reference_indices.unique(return_counts=True)[1].tolist()
    for indices in reference_indices.argsort(stable=True).split(group_sizes):
        values[indices] = torch.pdist(images[indices].flatten(1)).mean()
    return values
