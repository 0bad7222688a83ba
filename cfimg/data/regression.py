"""Numeric labels, and the quantile bins that stand in for their classes."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cfimg.data.sources import SampleRecord
from cfimg.errors import CfimgError, require

_MAX_BINS, _IMAGES_PER_BIN = 8, 50
_DECIMAL_COMMA = re.compile(r",(?!\d{3}$)")  # in 1,234 it could separate thousands, which raises


def compute_bin_edges(values: np.ndarray) -> np.ndarray:
    """Return the inclusive upper edges of all quantile bins but the last. No bin is empty."""
    distinct = np.unique(values)
    require(len(distinct) > 1, "regression requires at least two distinct training labels")
    bin_count = min(_MAX_BINS, max(2, len(values) // _IMAGES_PER_BIN))
    edges = np.quantile(values, np.arange(1, bin_count) / bin_count, method="lower")
    return np.unique(np.minimum(edges, distinct[-2]))


def assign_bins(values: Tensor) -> Tensor:
    """Return the index of the quantile bin of each of `values` [N]."""
    require(values.isfinite().all(), "regression labels must be finite, got NaN or infinity")
    return torch.from_numpy(compute_bin_edges(values.numpy()).searchsorted(values.numpy()))


def bin_records(records: Sequence[SampleRecord]) -> tuple[list[SampleRecord], list[str], Tensor]:
    """Return the records labeled by bin, the bins' names, and the values [M] (NaN if missing)."""
    values = np.array([*map(_parse_value, records)])
    is_train = np.array([record.split == "train" for record in records]) & ~np.isnan(values)
    edges = compute_bin_edges(values[is_train])
    names = [*(f"up to {edge}" for edge in edges), f"above {edges[-1]}"]
    binned = [
        replace(record, labels=(names[index],)) if record.labels else record
        for record, index in zip(records, edges.searchsorted(values), strict=True)
    ]
    return binned, names, torch.from_numpy(values).float()


def _parse_value(record: SampleRecord) -> float:
    if not record.labels:
        return math.nan
    try:
        (value,) = (
            float(_DECIMAL_COMMA.sub(".", label.replace("−", "-"))) for label in record.labels
        )
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise CfimgError(
            f"--task regression requires one finite number per image, such as 2.5, but "
            f"{record.name} has the label {'|'.join(record.labels)!r}"
        )
    return value
