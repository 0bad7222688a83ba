"""From a caller's target to an `Objective`, and to the class on which a prior is conditioned."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cfimg.calibration import Threshold
from cfimg.data.class_lookup import Names
from cfimg.errors import require
from cfimg.models.adapter import ModelAdapter
from cfimg.objectives import Objective, RangeObjective
from cfimg.priors.classes import create_class_space
from cfimg.priors.prior import Prior
from cfimg.ranges import create_range_objective
from cfimg.targets import Targets, choose_targets, resolve_class_indices

_SAMPLES_PER_CLASS = 8  # from each class Gaussian, to estimate the model's output on that class


class ObjectiveFactory:
    """Creates the objectives of one model.

    Args:
        names: The synonyms of the model's classes, if known.
        prior: None if the method uses none.
    """

    def __init__(
        self, model: ModelAdapter, names: Names | None, threshold: Threshold, prior: Prior | None
    ) -> None:
        self._model, self._names, self.threshold, self._prior = model, names, threshold, prior

    @cached_property
    def _class_gaussians(self) -> dict[int, Any]:
        return (self._prior is not None and self._prior.classes) or {}

    @property
    def prior_class_count(self) -> int:
        """The number of classes that a prior for this model may have."""
        if self._model.contract.is_regression:
            return max(self._class_gaussians, default=-1) + 1
        return self._model.without_groups().class_count

    def resolve_labels(self, labels: Any, outputs: Tensor) -> Tensor | None:
        """Return the true class indices, or a regression model's true values, [N]."""
        if labels is None:
            return None
        if not self._model.contract.is_regression:
            return resolve_class_indices(labels, "label", outputs.shape, self._names)
        values = torch.as_tensor(labels, dtype=torch.float32).flatten()
        require(len(values) == len(outputs), f"got {len(values)} labels for {len(outputs)} images")
        return values

    def create_objective(
        self,
        target: Targets,
        references: Tensor,
        outputs: Tensor,
        labels: Tensor | None,
        seed: int,
        start: int,
    ) -> Objective:
        """Return one row per reference, given its `outputs` [N, K]. See `choose_targets`."""
        if self._model.contract.is_regression:
            ranges = create_range_objective(target, outputs, self._model)
            return replace(ranges, conditioning=self._select_bins(ranges))
        targets = choose_targets(target, outputs, self._names, labels, seed, start)
        objective = self.threshold.create_objective(targets)
        return replace(objective, conditioning=self._select_members(references, targets))

    def _select_members(self, references: Tensor, targets: Tensor) -> Tensor | None:
        """Return the class of each target group that is most probable for its reference."""
        groups = self._model.contract.class_groups
        if not groups or self._prior is None:
            return None
        logits = self._model.without_groups().compute_outputs(references)
        is_member = torch.zeros(len(groups), logits.shape[1], dtype=torch.bool)
        for index, group in enumerate(groups):
            is_member[index, [k for k in group if k in self._class_gaussians] or [*group]] = True
        return logits.where(is_member.to(logits.device)[targets], -math.inf).argmax(1)

    def _select_bins(self, objective: RangeObjective) -> Tensor | None:
        """Return the prior's class whose typical output is nearest to each row's nearer bound."""
        if not self._class_gaussians:
            return None
        goals = objective.reference_predictions + objective.required_changes
        nearest = (goals[:, None] - self._class_predictions).abs().argmin(1)
        return torch.tensor([*self._class_gaussians], device=goals.device)[nearest]

    @cached_property
    def _class_predictions(self) -> Tensor:
        """The mean output on samples of each class Gaussian, so that labels need no unit."""
        assert self._prior is not None
        shape, generator = self._prior.shape, torch.Generator().manual_seed(0)
        points = []
        for gaussian in self._class_gaussians.values():
            factor = gaussian.covariance.factor
            noise = torch.randn(_SAMPLES_PER_CLASS // 2, factor.shape[1], generator=generator)
            points.append(gaussian.mean + torch.cat([noise, -noise]) @ factor.T)
        images = create_class_space(shape).decode_with_vjp(torch.cat(points))[0]
        return self._model.compute_outputs(images).view(-1, _SAMPLES_PER_CLASS).mean(1)
