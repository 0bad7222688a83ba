"""The distance that a method defines and a search minimizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cfimg.domains.spaces import Space
from cfimg.priors.gaussian import Covariance, Diagonal, Identity, LowRankSqrt
from cfimg.search.per_class_covariance import PerClassCovariance


@dataclass(frozen=True, eq=False)
class Geometry:
    """The distance ‖Σ^(−½)(z′ − m)‖ of a point z′ from a center m.

    Attributes:
        space: Maps images to points [N, d] and back.
        covariance: Σ.
        compute_center: Maps the references' points z [N, d] to centers m [N, d]. Default: m = z.
        posterior_scale: s, if the method also defines the distribution N(m, s²Σ).
        norm: 2, or 1 in a box-constrained space with a diagonal Σ.
        is_class_conditional: Whether N(m, s²Σ) is already the posterior for the target class.
        headroom: Log-odds added to the validity threshold to give the search's target margin.
        class_prototypes: Maps targets [N] to typical points [N, d], which initialize a search.
    """

    space: Space
    covariance: Covariance | LowRankSqrt | Diagonal | Identity | PerClassCovariance
    compute_center: Callable[[Tensor], Tensor] = lambda points: points
    posterior_scale: float | None = None
    norm: int = 2
    is_class_conditional: bool = False
    headroom: float = 0.0
    class_prototypes: Callable[[Tensor], Tensor] | None = None

    @staticmethod
    def concatenate_rows(geometries: Sequence["Geometry"], sizes: Tensor) -> "Geometry":
        """Return a geometry with `sizes[i]` adjacent rows of `geometries[i]`.

        The geometries may differ only in `covariance` and `compute_center`.
        """
        if len(geometries) == 1:
            return geometries[0]

        def compute_center(points: Tensor) -> Tensor:
            pairs = zip(geometries, points.split(sizes.tolist()), strict=True)
            return torch.cat([geometry.compute_center(chunk) for geometry, chunk in pairs])

        covariance = PerClassCovariance(
            [geometry.covariance for geometry in geometries], torch.repeat_interleave(sizes)
        )
        return replace(geometries[0], covariance=covariance, compute_center=compute_center)

    def select(self, indices: Tensor | slice) -> "Geometry":
        if not isinstance(self.covariance, PerClassCovariance):
            return self
        return replace(self, covariance=self.covariance.select(indices))

    @property
    def is_box_constrained(self) -> bool:
        """Whether a search projects its points onto [0, 1], instead of clipping when decoding."""
        return self.space.is_box_constrained and (
            self.norm == 1 or isinstance(self.covariance, Identity)
        )

    def compute_distance(self, points: Tensor, center: Tensor) -> Tensor:
        """Return the unsquared distances [N] between `points` and `center`, both [N, d]."""
        return self.covariance.whiten(points - center).norm(self.norm, dim=1)
