"""Worst-group accuracy, and two published methods that raise it. Both are given group labels on
validation images: JTT to select its settings, and DFR to train on.
"""

from itertools import islice, product
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from benchmarks.cues import iterate_training
from cfimg.data.splits import sample_per_class
from cfimg.models.networks import Network

_JTT_SNAPSHOTS, _JTT_UPWEIGHTS = (0, 2), (20, 100)  # after 25 and 75 steps
_DFR_INVERSE_PENALTIES, _DFR_SUBSET_COUNT = (1.0, 0.7, 0.3, 0.1, 0.07, 0.03, 0.01), 10


class GroupedImages(NamedTuple):
    """`groups` [N] is 2 · label + whether the image has the cue."""

    images: Tensor
    groups: Tensor

    @property
    def labels(self) -> Tensor:
        return self.groups // 2


def compute_worst_group_accuracy(model: nn.Module, data: GroupedImages) -> float:
    predictions = torch.cat([model(batch).argmax(1) for batch in data.images.split(128)])
    is_correct = (predictions == data.labels).float()
    return min(float(is_correct[data.groups == group].mean()) for group in data.groups.unique())


def train_jtt(images: Tensor, labels: Tensor, validation: GroupedImages) -> nn.Module:
    """Just Train Twice (Liu et al., ICML 2021): upweight the errors of a briefly trained model.

    That model's training length, the upweight and the stopping point maximize the validation
    worst-group accuracy.
    """
    snapshots = [*islice(iterate_training(images, labels), max(_JTT_SNAPSHOTS) + 1)]
    error_sets = [snapshots[index](images).argmax(1) != labels for index in _JTT_SNAPSHOTS]
    candidates = (
        model
        for is_error, upweight in product(error_sets, _JTT_UPWEIGHTS)
        for model in iterate_training(images, labels, 1.0 + (upweight - 1) * is_error)
    )
    return max(candidates, key=lambda model: compute_worst_group_accuracy(model, validation))


def train_dfr(model: Network, validation: GroupedImages) -> nn.Module:
    """Deep Feature Reweighting (Kirichenko et al., ICLR 2023): refit the last layer on validation.

    The layer is the mean of L1 logistic regressions on group-balanced subsets of standardized
    features. The penalty is tuned by fitting on one half and scoring the other.
    """
    assert isinstance(model.body, nn.Sequential)
    backbone = Network(model.spec, model.shape, model.body[:-1]).eval()
    features = backbone(validation.images)
    scale, center = features.std(0) + 1e-6, features.mean(0)

    def fit_head(indices: Tensor, inverse_penalty: float, subset_count: int) -> nn.Module:
        groups, parameters = validation.groups[indices], []
        for seed in range(subset_count):
            subset = indices[sample_per_class(groups, int(groups.bincount().min()), seed)]
            regression = LogisticRegression(
                alpha=1 / inverse_penalty, l1_ratio=1, solver="newton-cd"
            ).fit((features[subset] - center) / scale, validation.labels[subset])
            parameters.append(np.append(regression.coef_[0], regression.intercept_))
        mean = torch.tensor(np.mean(parameters, 0)).float()
        weight, signs = mean[:-1] / scale, torch.tensor([0.0, 1.0])
        head = nn.Linear(len(weight), 2).requires_grad_(False)
        bias = mean[-1] - weight @ center
        head.load_state_dict({"weight": signs[:, None] * weight, "bias": signs * bias})
        return head

    # An image's two versions are adjacent, so they stay in one half.
    fitted, scored = torch.arange(len(features)).chunk(2)
    scored_features = GroupedImages(features[scored], validation.groups[scored])
    best = max(
        _DFR_INVERSE_PENALTIES,
        key=lambda value: compute_worst_group_accuracy(fit_head(fitted, value, 1), scored_features),
    )
    return nn.Sequential(backbone, fit_head(torch.arange(len(features)), best, _DFR_SUBSET_COUNT))
