"""Conversion between DataFrame rows and features in [0, 1]."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from cfimg.errors import CfimgError, require
from cfimg.runtime.limits import MAX_FEATURES

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_MAX_DECIMALS = 4


def is_dataframe(value: object) -> TypeGuard["DataFrame"]:
    """Return whether `value` is a DataFrame, without importing the optional pandas."""
    return hasattr(value, "iloc") and hasattr(value, "columns")


@dataclass(frozen=True)
class NumericEncoding:
    """One feature, (value − low) / (high − low), with `decimals` digits (None: continuous)."""

    low: float
    high: float
    decimals: int | None
    width = 1

    @property
    def span(self) -> float:
        return self.high - self.low or 1.0

    def encode(self, series: "Series") -> np.ndarray:
        require(
            series.dtype.kind in "iufb",
            f"column {series.name!r} is {series.dtype}: give numbers, as in the training table",
        )
        values = series.to_numpy(np.float64)
        require(np.isfinite(values).all(), f"column {series.name!r} contains infinity: remove it")
        return ((values - self.low) / self.span)[:, None]

    def decode(self, features: np.ndarray) -> np.ndarray:
        values = self.low + self.span * features[:, 0].astype(np.float64)
        in_range = (features[:, 0] >= 0) & (features[:, 0] <= 1)
        values = np.where(in_range, values.clip(self.low, self.high), values)
        if self.decimals is None:
            return values
        rounded = values.round(self.decimals)
        # Remove only float32 error, since a reference may have more decimals.
        return np.where(abs(rounded - values) < 1e-6 * self.span, rounded, values)


@dataclass(frozen=True)
class CategoricalEncoding:
    """One-hot features. With two categories, a single feature indicates the second."""

    categories: tuple[Any, ...]

    @property
    def width(self) -> int:
        return 1 if len(self.categories) == 2 else len(self.categories)

    def encode(self, series: "Series") -> np.ndarray:
        codes = series.astype(object).map({value: n for n, value in enumerate(self.categories)})
        for unknown in series[codes.isna()].iloc[:1]:
            raise CfimgError(
                f"column {series.name!r} holds {unknown!r}, which the prior never saw: "
                f"use one of {', '.join(map(repr, self.categories[:10]))}"
            )
        return np.eye(len(self.categories))[codes.to_numpy(np.int64)][:, -self.width :]

    def decode(self, features: np.ndarray) -> np.ndarray:
        codes = features[:, 0] > 0.5 if len(self.categories) == 2 else features.argmax(1)
        return np.array(self.categories, dtype=object)[codes.astype(np.int64)]


class TableEncoding:
    """The feature encoding of a table, as in CARLA: min-max scaling and one-hot categories.

    Attributes:
        encodings, feature_slices, dtypes: By column name, in column order.
        column_indices: [d]. Column index of each feature.
    """

    def __init__(
        self, frame: "DataFrame", categorical: Collection[Any], ranges: Mapping[Any, Any]
    ) -> None:
        require(
            len(frame) >= 2 and frame.shape[1],
            f"a prior needs a column and at least 2 rows, got shape {frame.shape}",
        )
        _require_complete(frame, frame.columns)
        self.dtypes = dict(frame.dtypes)
        self.check_column_names([*categorical, *ranges])
        self.encodings = {
            name: _infer_encoding(series, name in categorical, ranges.get(name))
            for name, series in frame.items()
        }
        widths = [encoding.width for encoding in self.encodings.values()]
        widest = frame.columns[widths.index(max(widths))]
        require(
            sum(widths) <= MAX_FEATURES,
            f"the table has {sum(widths):,} features, past the limit of {MAX_FEATURES:,}: drop "
            f"columns such as {widest!r}, which has {max(widths):,}",
        )
        self.column_indices = np.repeat(np.arange(len(widths)), widths)
        slices = starmap(slice, pairwise(accumulate(widths, initial=0)))
        self.feature_slices = dict(zip(self.encodings, slices, strict=True))

    def check_column_names(self, names: Collection[Any]) -> None:
        for name in names:
            require(
                name in self.dtypes,
                f"there is no column {name!r}: use one of {', '.join(map(str, self.dtypes))}",
            )

    def get_categorical_names(self) -> list[Any]:
        return [name for name, e in self.encodings.items() if isinstance(e, CategoricalEncoding)]

    def get_one_hot_groups(self) -> list[slice]:
        """Return the feature slices of the columns with more than two categories."""
        return [self.feature_slices[name] for name, e in self.encodings.items() if e.width > 1]

    def get_feature_mask(self, names: Collection[Any]) -> np.ndarray:
        """Return a bool mask [d] of the features of the columns `names`."""
        return np.array([name in names for name in self.encodings])[self.column_indices]

    def encode(self, frame: "DataFrame") -> Tensor:
        """Return float32 features [N, d]. Columns are matched by name; extra ones are ignored."""
        require(
            is_dataframe(frame), "the prior is for a table: give a DataFrame, such as frame[:1]"
        )
        _require_complete(frame, self.encodings)
        columns = [encoding.encode(frame[name]) for name, encoding in self.encodings.items()]
        return torch.from_numpy(np.concatenate(columns, axis=1, dtype=np.float32))

    def decode(self, features: Tensor) -> "DataFrame":
        from pandas import DataFrame, Series

        values, columns = features.detach().cpu().numpy(), {}
        for name, dtype in self.dtypes.items():
            series = Series(self.encodings[name].decode(values[:, self.feature_slices[name]]))
            columns[name] = series.astype(dtype) if _is_representable(series, dtype) else series
        return DataFrame(columns)

    def apply_changes(self, originals: "DataFrame", features: Tensor) -> "DataFrame":
        """Return `originals` with only those cells decoded whose `features` differ."""
        feature_changed = (features.cpu() != self.encode(originals)).numpy()
        decoded = self.decode(features)
        rows = originals.reset_index(drop=True)
        for name, feature_slice in self.feature_slices.items():
            if (row_changed := np.asarray(feature_changed[:, feature_slice].any(1))).any():
                series = decoded[name].astype(object).where(row_changed, rows[name].astype(object))
                fits = _is_representable(series, dtype := rows[name].dtype)
                rows[name] = series.astype(dtype) if fits else series.infer_objects()
        return rows.set_axis(originals.index)


def _is_representable(series: "Series", dtype: Any) -> bool:
    """Return whether `dtype` can represent the values of `series`."""
    if dtype == "category":
        return bool(series.isin(dtype.categories).all())
    if dtype.kind in "iu":
        limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
        return bool(((series % 1 == 0) & series.between(limits.min, limits.max)).all())
    return dtype.kind != "f" or dtype.itemsize >= 4


def _require_complete(frame: "DataFrame", names: Collection[Any]) -> None:
    for name in frame.columns[frame.columns.duplicated()]:
        raise CfimgError(f"two columns are called {name!r}: rename one")
    for name in names:
        require(name in frame, f"the rows have no column {name!r}, which the prior requires")
        require(
            not frame[name].isna().any(),
            f"column {name!r} has missing values: fill them in, or drop those rows",
        )


def _infer_encoding(
    series: "Series", categorical: bool, bounds: Any
) -> NumericEncoding | CategoricalEncoding:
    name = series.name
    require(
        series.dtype.kind not in "mMc", f"column {name!r} is {series.dtype}: convert it to numbers"
    )
    if categorical or series.dtype.kind not in "iuf":
        require(bounds is None, f"column {name!r} is categorical: remove it from ranges")
        return CategoricalEncoding(tuple(series.astype("category").cat.categories.tolist()))
    values = series.to_numpy(np.float64)
    low, high = map(float, bounds or (values.min(), values.max()))
    require(
        np.isfinite([low, high]).all() and low <= high,
        f"column {name!r} has the range ({low}, {high}): give a finite range, least first",
    )
    exact_decimals = (n for n in range(_MAX_DECIMALS + 1) if (values.round(n) == values).all())
    return NumericEncoding(low, high, next(exact_decimals, None))
