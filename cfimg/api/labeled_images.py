"""Loading a classifier with labeled images, for `audit`, `Finding.evaluate` and `repair`."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset

from cfimg.api.audit_trials import MIN_IMAGES_PER_CLASS, ClassifiedImages
from cfimg.api.inputs import get_channel_count
from cfimg.data.image_inputs import is_path_or_pil_image, list_originals, load_images
from cfimg.data.splits import Split, sample_per_class
from cfimg.data.streams import load_split
from cfimg.domains.columns import is_dataframe
from cfimg.domains.images import ImageDomain
from cfimg.errors import require
from cfimg.models.adapter import ModelAdapter
from cfimg.models.loading import LoadedModel
from cfimg.targets import resolve_class_indices

_MAX_CLASSES_AT_FULL_SIZE = 20  # with more classes, per_class shrinks in proportion


def sample_balanced_indices(labels: np.ndarray, per_class: int, seed: int) -> list[int]:
    """Return up to `per_class` random indices per class, or fewer if there are many classes."""
    classes, label_indices = np.unique(labels, return_inverse=True)
    per_class = min(
        per_class,
        max(
            4 * MIN_IMAGES_PER_CLASS, per_class * _MAX_CLASSES_AT_FULL_SIZE // max(1, len(classes))
        ),
    )
    return sample_per_class(torch.from_numpy(label_indices), per_class, seed).tolist()


def load_labeled_images(
    model: LoadedModel,
    images: Any,
    labels: Any,
    device: torch.device,
    per_class: int | None = None,
    seed: int = 0,
    groups: Any = None,
) -> tuple[ModelAdapter, Split, list[int]]:
    """Return the classifier's adapter, the images with class indices, and their input indices.

    With `per_class` they are a shuffled sample. With `labels`, only that sample is decoded.
    """
    require(not is_dataframe(images), "images must not be a DataFrame: use explain for a table")
    load_batch = partial(
        load_images, preprocessing=model.preprocessing, channels=get_channel_count(model, None)
    )
    images = list_originals(images) if is_path_or_pil_image(images) else images
    if labels is None or not hasattr(images, "__getitem__") or isinstance(images, IterableDataset):
        images = load_split(images, None, load_batch)
        require(
            labels is not None or (images.labels >= 0).all(),
            "images has unlabeled items, and labels is None: pass labels=",
        )
        labels = images.labels if labels is None else labels
    labels = _to_column("labels", labels, len(images))
    indices = (
        sample_balanced_indices(labels, per_class, seed) if per_class else [*range(len(labels))]
    )
    require(indices, "images is empty")
    if groups is not None:
        groups = _to_column("groups", groups, len(images))[indices].tolist()
    if isinstance(images, Split):
        data = images.select(torch.tensor(indices))
    else:
        is_array = isinstance(images, Tensor | np.ndarray)
        data = load_split(
            images[indices] if is_array else Subset(images, indices), None, load_batch
        )
        data = replace(data, names=data.names or [f"input-{index}" for index in indices])
    if groups is not None:
        stored_groups = dict(zip(data.indices.tolist(), groups, strict=True))
        data = replace(data, groups=[*map(stored_groups.get, range(len(data.storage)))])
    with model.get_adapter(ImageDomain(data.shape), device) as classifier:
        probe = data.select(slice(2)).images
        classifier.check_deterministic(probe, classifier.compute_outputs(probe))
    require(
        not classifier.contract.is_regression, "audit requires a classifier, got a regression model"
    )
    shape = (len(data), classifier.class_count)
    labels = resolve_class_indices(labels[indices], "label", shape, model.synonyms)
    return classifier, replace(data, labels=labels), indices


def _to_column(name: str, values: Any, count: int) -> np.ndarray:
    values = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    require(
        values.shape in ((count,), (count, 1)),
        f"{name} must have shape [{count}], one per image, got {list(values.shape)}",
    )
    return values.flatten()


def classify_images(classifier: ModelAdapter, data: Split) -> ClassifiedImages:
    """Run the classifier on `data`. An image without a group forms a group of its own."""
    first_indices: dict[Hashable, int] = {}
    groups = [
        index
        if (group := data.get_group(index)) is None
        else first_indices.setdefault(group, index)
        for index in range(len(data))
    ]
    images, names = data.images, [*map(data.get_name, range(len(data)))]
    logits = classifier.compute_outputs(images).cpu()
    return ClassifiedImages(classifier, images, data.labels, logits, names, torch.tensor(groups))
