"""Resolution of targets and labels to class indices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfimg.data.class_lookup import Names, find_matching_classes, get_class_index
from cfimg.errors import CfimgError, require
from cfimg.models.classes import infer_class_groups
from cfimg.ranges import TargetRange

# A callable maps the references' logits [N, K] to their targets [N].
Targets = (
    int
    | str
    | TargetRange
    | Sequence[int | str | TargetRange]
    | Tensor
    | np.ndarray
    | Callable[[Tensor], Tensor]
    | None
)
RANDOM, CORRECT = "random", "correct"  # keywords, unless a class has that name


def choose_targets(
    target: Targets,
    logits: Tensor,
    names: Names | None,
    labels: Tensor | None,
    seed: int,
    start: int = 0,
) -> Tensor:
    """Return target indices [N], given the references' `logits` [N, K] and true `labels` [N].

    `start` is the index of the first image in the dataset.
    """
    items = target if isinstance(target, list | tuple) else [target]
    require(
        not any(isinstance(item, TargetRange) for item in items),
        "target is a TargetRange, but the model is a classifier: "
        "give a class, or task='regression'",
    )
    if target is None:
        return logits.scatter(1, logits.argmax(1, keepdim=True), -math.inf).argmax(1)
    if callable(target):
        return target(logits)
    if is_target_keyword(target, RANDOM, names):
        return sample_random_targets(logits, seed, range(start, start + len(logits)))
    if is_target_keyword(target, CORRECT, names):
        require(labels is not None, "target='correct' requires labels: give labels=")
        target = labels
    return resolve_class_indices(target, "target", logits.shape, names).to(logits.device)


def is_target_keyword(target: Targets, keyword: str, names: Names | None) -> bool:
    return (
        isinstance(target, str)
        and target == keyword
        and not find_matching_classes(keyword, names or [])
    )


def resolve_class_indices(
    classes: Any, role: str, shape: Sequence[int], names: Names | None
) -> Tensor:
    """Return indices [N] from one class index or name, or from N of them. `shape` is (N, K).

    `role` names the argument in error messages. The role "label" also allows −1, for unknown.
    """
    image_count, class_count = shape
    values = np.asarray(classes.cpu() if isinstance(classes, Tensor) else classes)
    if values.dtype.kind in "UO":
        items = np.array(classes, dtype=object)
        indices = {item: _look_up_name(item, role, names) for item in set(items.flat)}
        values = np.array([indices[item] for item in items.flat]).reshape(items.shape)
    values = values[:, 0] if values.shape == (image_count, 1) else values
    require(
        not values.size or values.dtype.kind in "iu",
        f"{role} is {values.dtype}, not a class index: pass integers or class names",
    )
    require(
        values.shape in ((), (1,), (image_count,)),
        f"{role} has shape {list(values.shape)} for {image_count} images: "
        "give one class, or one per image",
    )
    for unknown in values[(values < -(role == "label")) | (values >= class_count)][:1]:
        raise CfimgError(f"unknown class {unknown}: the model has classes 0 to {class_count - 1}")
    return torch.tensor(values.astype(np.int64)).expand(image_count)


def _look_up_name(item: Any, role: str, names: Names | None) -> Any:
    if not isinstance(item, str):
        return item
    require(names, f"{role} {item!r} is not a class index: give the model's names with classes=")
    require(
        not infer_class_groups([item], [[n] if isinstance(n, str) else [*n] for n in names or []]),
        f"{role} {item!r} is a group of ImageNet classes: give class_groups=[{item.casefold()!r}]",
    )
    return get_class_index(item, names or [])


def sample_random_targets(
    logits: Tensor, seed: int, indices: Sequence[int] | None = None
) -> Tensor:
    """Return [N]: for each image, a uniformly sampled class other than the predicted one.

    `indices` are those of the images in the dataset, so the result does not depend on chunking.
    """
    image_count, class_count = logits.shape
    # NumPy's stream is unrelated to the torch permutation that samples images from the same seed.
    samples = np.random.default_rng(seed).integers(
        1, class_count, indices[-1] + 1 if indices else image_count
    )
    shifts = torch.from_numpy(samples[list(indices)] if indices else samples)
    return (logits.argmax(1) + shifts.to(logits.device)) % class_count
