"""The coordinate space of a table (App. G.2), and the constraints on a feasible row."""

import copy
import math
from collections.abc import Collection, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from cfimg.domains.columns import CategoricalEncoding, NumericEncoding, TableEncoding
from cfimg.domains.spaces import Space, VjpFunction, evaluate_with_vjp

_LOG_TRANSFORM_SKEWNESS = 1.0
# Margin of a row's category over the runner-up, in standard deviations of the logits.
_CATEGORY_MARGIN = 1.0
_MIN_CATEGORY_FREQUENCY = 1e-4


class _DeviceMixin:
    def to(self, device: torch.device) -> Self:
        moved = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor | _DeviceMixin):
                setattr(moved, name, value.to(device))
        return moved


class RowSpace(_DeviceMixin, Space):
    """One coordinate per feature f: z = offset + scale · t(f).

    Numeric features are standardized, after t(f) = log(f + mean f) if they are right-skewed.
    Categories are independent unit Gaussians centered on `logits`, the logits of their frequencies;
    a row's category is raised until it is the argmax. A binary column has one coordinate, the
    difference of its logits over √2.
    """

    def __init__(self, columns: TableEncoding, features: Tensor) -> None:
        features = features.double()
        mean = features.mean(0)
        names = columns.get_categorical_names()
        binary_names = [name for name in names if columns.encodings[name].width == 1]
        self.categorical = torch.from_numpy(columns.get_feature_mask(names))
        self._is_binary = torch.from_numpy(columns.get_feature_mask(binary_names))
        self._one_hot_groups = columns.get_one_hot_groups()
        skew = ((features - mean) ** 3).mean(0) / features.std(0).clamp_min(1e-12) ** 3
        is_skewed = (skew > _LOG_TRANSFORM_SKEWNESS) & (features.amin(0) >= 0)
        self._is_log_scaled, self._shift = is_skewed & ~self.categorical, mean.float()
        std, center = torch.std_mean(self._apply_log_transform(features), dim=0)
        scale = 1 / torch.where(std > 0, std, 1)
        offset = -center * scale

        logit_scale = torch.where(self._is_binary, math.sqrt(2), 1)
        self.logits = mean.logit(_MIN_CATEGORY_FREQUENCY) * logit_scale
        inactive_logits = self.logits.clamp_max(-_CATEGORY_MARGIN / math.sqrt(2))
        active_logits = self.logits.clamp_min(_CATEGORY_MARGIN / math.sqrt(2))
        for group in self._one_hot_groups:
            inactive_logits[group] = group_logits = self.logits[group]
            other_logits = group_logits.repeat(len(group_logits), 1).fill_diagonal_(-math.inf)
            active_logits[group] = group_logits.maximum(other_logits.amax(1) + _CATEGORY_MARGIN)
        self._offset = torch.where(self.categorical, inactive_logits, offset).float()
        self._scale = torch.where(self.categorical, active_logits - inactive_logits, scale).float()

    def _apply_log_transform(self, features: Tensor) -> Tensor:
        logarithms = (features + self._shift).clamp_min(1e-9).log()
        return torch.where(self._is_log_scaled, logarithms, features)

    def encode(self, images: Tensor) -> Tensor:
        return self._offset + self._scale * self._apply_log_transform(images)

    def decode(self, points: Tensor) -> Tensor:
        """Return features with categories as probabilities; the constraints take the argmax.

        The paper's softmax at temperature 0.01 selects the same category, but has no usable
        gradient.
        """
        values = (points - self._offset) / torch.where(self.categorical, 1, self._scale)
        values = torch.where(self._is_log_scaled, values.clamp_max(1).exp() - self._shift, values)
        values = torch.where(self._is_binary, torch.sigmoid(math.sqrt(2) * points), values)
        for group in self._one_hot_groups:
            values[:, group] = points[:, group].softmax(1)
        return values

    def decode_with_vjp(self, points: Tensor) -> tuple[Tensor, VjpFunction]:
        return evaluate_with_vjp(self.decode, points)


class RowConstraints(_DeviceMixin):
    """Constraints on a row: one-hot categories, numeric ranges and decimals, and actionability.

    An immutable column retains its value. Each of `dependent_columns`, in causal order, retains its
    noise term: Δz_j = Σ_k B[j, k] Δz_k, with the parents' changes taken after rounding.
    """

    is_discrete = True

    def __init__(
        self,
        columns: TableEncoding,
        space: RowSpace,
        weights: Tensor,
        immutable: Collection[Any],
        dependent_columns: Sequence[Any],
    ) -> None:
        self._space, self._weights = space, weights.float()
        self.frozen = torch.from_numpy(columns.get_feature_mask([*immutable, *dependent_columns]))
        self._dependents = [columns.feature_slices[name] for name in dependent_columns]
        self._one_hot_groups = columns.get_one_hot_groups()
        grids = torch.tensor(list(map(_get_grid, columns.encodings.values())), dtype=torch.float64)
        feature_grids = grids[torch.from_numpy(columns.column_indices)]
        self._grid_origin, self._grid_scale, self._min_value, self._max_value = feature_grids.T

    def apply(
        self, inputs: Tensor, references: Tensor, round_values: bool
    ) -> tuple[Tensor, VjpFunction]:
        def round_straight_through(features: Tensor) -> Tensor:
            detached = features.detach()
            snapped = self._snap_to_grid(detached, references) if round_values else detached
            return snapped + (features - detached)

        def apply_constraints(features: Tensor) -> Tensor:
            features = torch.where(self.frozen, references, round_straight_through(features))
            reference_points = self._space.encode(references) if self._dependents else references
            for column in self._dependents:
                points = self._space.encode(features)
                shift = (points - reference_points) @ self._weights[column].T
                shifted = reference_points[:, column] + shift
                points = points.slice_scatter(shifted, 1, column.start, column.stop)
                values = round_straight_through(self._space.decode(points))[:, column]
                # Floating-point error must not change a column whose parents are unchanged.
                unchanged = references[:, column] + (values - values.detach())
                values = torch.where((shift == 0).all(1, keepdim=True), unchanged, values)
                features = features.slice_scatter(values, 1, column.start, column.stop)
            return features

        return evaluate_with_vjp(apply_constraints, inputs)

    def _snap_to_grid(self, features: Tensor, references: Tensor) -> Tensor:
        values = features.double() * self._grid_scale + self._grid_origin
        values = torch.where(self._grid_origin.isnan(), features, values.round())
        values = values.clamp(self._min_value, self._max_value)
        snapped = ((values - self._grid_origin.nan_to_num()) / self._grid_scale).float()
        for group in self._one_hot_groups:
            category = features[:, group].argmax(1, keepdim=True)
            snapped[:, group] = torch.zeros_like(features[:, group]).scatter_(1, category, 1.0)
        return torch.where(features == references, references, snapped)


def _get_grid(encoding: NumericEncoding | CategoricalEncoding) -> tuple[float, float, float, float]:
    """Return (origin, scale, min, max), such that origin + scale · f is an integer in [min, max].

    For a continuous column, origin is NaN and the bounds apply to f itself.
    """
    if isinstance(encoding, CategoricalEncoding):
        return 0, 1, len(encoding.categories) == 1, 1
    if encoding.decimals is None:
        return math.nan, 1, 0, encoding.high > encoding.low
    low, high, scale = (
        round(v * 10**encoding.decimals, 6) for v in (encoding.low, encoding.high, encoding.span)
    )
    return low, scale, math.ceil(low), math.floor(high)
