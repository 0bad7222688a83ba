"""Wachter et al.: distances in input space."""

from cfimg.domains.spaces import PixelSpace
from cfimg.methods.geometric import MethodContext
from cfimg.priors.gaussian import Diagonal, Identity
from cfimg.search.geometry import Geometry


def create_l2_geometry(context: MethodContext) -> Geometry:
    """Return the geometry of ‖x′ − x‖₂."""
    return Geometry(PixelSpace(context.prior.shape), Identity())


def create_l1_geometry(context: MethodContext) -> Geometry:
    """Return the geometry of Σ |x′ − x| / MAD, the training data's median absolute deviation."""
    deviations = context.prior["deviations"].to(context.device)
    return Geometry(PixelSpace(context.prior.shape), Diagonal(deviations), norm=1)
