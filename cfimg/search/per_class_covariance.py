"""A covariance per target class, so that one search handles a batch with mixed targets."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


class PerClassCovariance:
    """Row n uses `covariances[class_indices[n]]`. Rows of one class should be adjacent."""

    def __init__(self, covariances: Sequence[Any], class_indices: Tensor) -> None:
        self._covariances, self._class_indices = covariances, class_indices
        run_indices, run_lengths = class_indices.unique_consecutive(return_counts=True)
        self._run_covariances = [covariances[index] for index in run_indices.tolist()]
        self._run_lengths = run_lengths.tolist()

    def select(self, indices: Tensor | slice) -> "PerClassCovariance":
        return PerClassCovariance(self._covariances, self._class_indices[indices])

    def to_low_rank_sqrt(self) -> "PerClassCovariance":
        return PerClassCovariance(
            [covariance.to_low_rank_sqrt() for covariance in self._covariances], self._class_indices
        )

    @cached_property
    def axis_lengths(self) -> Tensor | None:
        lengths = [covariance.axis_lengths for covariance in self._covariances]
        return None if lengths[0] is None else torch.stack(lengths)[self._class_indices]

    def _apply_per_class(
        self, vectors: Tensor, operation: Callable[[Any, Tensor], Tensor]
    ) -> Tensor:
        return torch.cat([*map(operation, self._run_covariances, vectors.split(self._run_lengths))])

    def solve(self, vectors: Tensor) -> Tensor:
        return self._apply_per_class(vectors, lambda covariance, chunk: covariance.solve(chunk))

    def unwhiten(self, vectors: Tensor) -> Tensor:
        return self._apply_per_class(vectors, lambda covariance, chunk: covariance.unwhiten(chunk))

    def whiten(self, vectors: Tensor) -> Tensor:
        return self._apply_per_class(vectors, lambda covariance, chunk: covariance.whiten(chunk))

    def whiten_gradient(self, vectors: Tensor) -> Tensor:
        return self._apply_per_class(
            vectors, lambda covariance, chunk: covariance.whiten_gradient(chunk)
        )
