"""The paper's method (Eq. 6): reference and counterfactual are jointly Gaussian."""

import math
from typing import Any

from torch import Tensor

from cfimg.domains.spaces import Space
from cfimg.methods.geometric import MethodContext
from cfimg.methods.prototypes import with_prototypes
from cfimg.search.geometry import Geometry


def create_joint_geometry(context: MethodContext) -> Geometry:
    """Return the Mahalanobis distance from μ + α(z − μ), for data distributed as N(μ, Σ)."""
    prior, device = context.prior, context.device
    geometry = create_conditional_geometry(
        prior.domain.space.to(device), prior["gaussian"], context, context.frozen
    )
    return with_prototypes(geometry, context, prior["gaussian"])


def create_conditional_geometry(
    space: Space, distribution: Any, context: MethodContext, frozen: Tensor | None
) -> Geometry:
    """Return the geometry of z′ | z under `distribution`, where corr(z, z′) = α."""
    alpha = context.options.alpha
    covariance, compute_center = distribution.condition_on_reference(alpha, frozen, context.device)
    return Geometry(space, covariance, compute_center, posterior_scale=math.sqrt(1 - alpha**2))
