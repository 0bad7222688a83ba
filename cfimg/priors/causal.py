"""Tabular prior: a linear regression of each column on its parents in a causal graph."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from cfimg.causal import CausalModel
from cfimg.domains.columns import TableEncoding, is_dataframe
from cfimg.domains.rows import RowConstraints, RowSpace
from cfimg.domains.tables import TableDomain
from cfimg.errors import CfimgError, require
from cfimg.linear import Normal
from cfimg.priors.deviations import compute_median_absolute_deviation
from cfimg.priors.gaussian import ConditionalGaussian, Covariance
from cfimg.priors.prior import Prior
from cfimg.runtime.torch_state import use_default_tensor_type

if TYPE_CHECKING:
    from pandas import DataFrame

_VARIANCE_FLOOR = 1e-4  # added to the variances (about 1), so collinear columns stay invertible


@dataclass(frozen=True)
class CausalGaussian:
    """A `CausalModel` with a bool mask [d] of the features that a search may change."""

    model: CausalModel
    actionable: Tensor

    def condition_on_reference(
        self, alpha: float, frozen: Tensor | None, device: torch.device
    ) -> ConditionalGaussian:
        """As `Gaussian.condition_on_reference`, with α = 1 for the non-actionable features.

        The constraints determine those features, so the covariance covers only the actionable ones.
        """
        alphas = torch.where(self.actionable, alpha, 1.0)
        matrix = self.model.compute_covariance(self.actionable.numpy())

        def compute_center(points: Tensor) -> Tensor:
            centers = self.model.compute_center(points.cpu().numpy(), alphas.numpy())
            return torch.from_numpy(centers).to(points)

        covariance = Covariance.from_dense(torch.from_numpy(matrix), self.actionable)
        return covariance.to(device), compute_center


@use_default_tensor_type()
def fit_table(
    rows: "DataFrame",
    *,
    immutable: Collection[Any] = (),
    non_actionable: Collection[Any] = (),
    graph: "Iterable[tuple[Any, Any]] | DataFrame | None" = None,
    categorical: Collection[Any] = (),
    ranges: Mapping[Any, tuple[float, float]] | None = None,
) -> Prior:
    """Fit a prior to a table.

    Args:
        rows: Training rows with the model's input columns, without the label column.
        immutable: Columns that never change.
        non_actionable: Columns that change only through their parents.
        graph: (cause, effect) edges of a DAG. By default, numeric columns have a full covariance,
            categorical columns are independent, and a non-actionable column is a child of all other
            columns that are not non-actionable.
        categorical: Numeric columns to treat as categorical. Text, bool and category columns always
            are.
        ranges: (min, max) by numeric column, overriding the range observed in `rows`.
    """
    require(is_dataframe(rows), f"rows has type {type(rows).__name__}: give a pandas DataFrame")
    immutable, non_actionable, categorical = (
        [names] if isinstance(names, str) else list(names)
        for names in (immutable, non_actionable, categorical)
    )
    columns = TableEncoding(rows, categorical, ranges or {})
    columns.check_column_names([*immutable, *non_actionable])
    for name in set(immutable) & set(non_actionable):
        raise CfimgError(f"column {name!r} is both immutable and non-actionable: choose one")
    require(
        columns.encodings.keys() - {*immutable, *non_actionable},
        "every column is immutable or non-actionable: leave one that may be changed",
    )
    if graph is None:
        parents = _get_default_parents(columns, immutable, non_actionable)
    else:
        parents = _parse_graph(columns, graph)
    try:
        order = list(TopologicalSorter(parents).static_order())
    except CycleError as error:
        cycle = " → ".join(map(str, error.args[1]))
        raise CfimgError(f"the graph has the cycle {cycle}: remove an edge") from None
    # Fixing a column is an intervention, which removes its incoming edges.
    parents |= {name: [] for name in immutable}

    features = columns.encode(rows)
    space = RowSpace(columns, features)
    causal_model = _fit_mechanisms(columns, space, features, parents)
    dependent_columns = [name for name in order if name in non_actionable]
    weights = torch.from_numpy(causal_model.weights)
    constraints = RowConstraints(columns, space, weights, immutable, dependent_columns)
    deviations = torch.where(space.categorical, 1, compute_median_absolute_deviation(features))
    gaussian = CausalGaussian(causal_model, ~constraints.frozen)
    parts = {"gaussian": gaussian, "deviations": deviations}
    return Prior(TableDomain(columns, space, constraints, features), loaded=parts)


def _get_default_parents(
    columns: TableEncoding, immutable: list[Any], non_actionable: list[Any]
) -> dict[Any, list[Any]]:
    """Return a complete DAG (a full covariance) over the numeric columns, immutable ones first."""
    causes = [name for name in columns.encodings if name not in non_actionable]
    numeric_names = [name for name in causes if name not in columns.get_categorical_names()]
    numeric_names.sort(key=lambda name: name not in immutable)
    return (
        {name: [] for name in causes}
        | {name: numeric_names[:index] for index, name in enumerate(numeric_names)}
        | dict.fromkeys(non_actionable, causes)
    )


def _parse_graph(columns: TableEncoding, graph: Any) -> dict[Any, list[Any]]:
    parents: dict[Any, list[Any]] = {name: [] for name in columns.encodings}
    edges = graph.to_numpy().tolist() if is_dataframe(graph) else getattr(graph, "edges", graph)
    for edge in edges:
        require(
            isinstance(edge, tuple | list) and len(edge) == 2,
            f"graph contains {edge!r}: give (cause, effect) pairs",
        )
        columns.check_column_names(edge)
        parents[edge[1]].append(edge[0])
    return parents


def _fit_mechanisms(
    columns: TableEncoding, space: RowSpace, features: Tensor, parents: dict[Any, list[Any]]
) -> CausalModel:
    points = space.encode(features).double().numpy()
    moments = Normal(points.mean(0), np.cov(points.T) + _VARIANCE_FLOOR * np.eye(points.shape[1]))
    parent_masks = np.array([columns.get_feature_mask(parents[name]) for name in columns.encodings])
    edges = parent_masks[columns.column_indices]
    fitted, categorical = CausalModel.fit(moments, edges), space.categorical.numpy()
    intercepts = np.where(categorical & ~edges.any(1), space.logits.numpy(), fitted.intercepts)
    return CausalModel(fitted.weights, intercepts, np.where(categorical, 1, fitted.variances))
