"""The domain of a table's rows."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from cfimg.domains.columns import TableEncoding
from cfimg.domains.domain import Domain
from cfimg.domains.rows import RowConstraints, RowSpace
from cfimg.errors import require
from cfimg.models.vae import RowVAE

if TYPE_CHECKING:
    from pandas import DataFrame


class TableDomain(Domain):
    """Rows as the features [d] of a `TableEncoding`. A unit is a column; redundancy tests all."""

    has_pixels = False

    def __init__(
        self, columns: TableEncoding, space: RowSpace, constraints: RowConstraints, features: Tensor
    ) -> None:
        self.columns, self.space, self._constraints = columns, space, constraints
        self._mean, self._std = features.mean(0), features.std(0)
        self.shape = (len(columns.column_indices),)
        self.units = torch.from_numpy(columns.column_indices)
        self.min_probe_count = len(columns.encodings)
        self.latent_size = min(8, len(columns.column_indices))
        self.convert_inputs = columns.decode
        self.error_hint = "a module receives prior.features(rows), and any other model a DataFrame"

    def encode(self, inputs: "DataFrame") -> Tensor:
        return self.columns.encode(inputs)

    def validate_tensor(self, values: Any) -> Tensor:
        features = torch.as_tensor(values).detach().float()
        require(features.isfinite().all(), "the rows contain NaN or infinity: remove them")
        return features

    def parse_frozen_masks(self, frozen: object, count: int) -> tuple[list[Tensor | None], Tensor]:
        require(frozen is None, "frozen is for images: give fit_table immutable= instead")
        return [None], torch.zeros(count, dtype=torch.long)

    def get_constraints(self, frozen: Tensor | None, device: torch.device) -> RowConstraints:
        return self._constraints.to(device)

    def create_vae(self, latent_size: int) -> RowVAE:
        return RowVAE(self._mean.clone(), self._std, latent_size)

    def decode_rows(
        self, inputs: "DataFrame", index: Tensor, counterfactuals: Tensor
    ) -> "DataFrame":
        return self.columns.apply_changes(inputs.iloc[index.numpy()], counterfactuals)
