"""Distances between the latent vectors of a VAE (App. B.1)."""

from cfimg.domains.spaces import LatentSpace
from cfimg.methods.geometric import MethodContext
from cfimg.methods.joint import create_conditional_geometry
from cfimg.methods.prototypes import with_prototypes
from cfimg.models.calling import copy_to_device
from cfimg.priors.gaussian import Identity
from cfimg.search.geometry import Geometry


def create_l2_geometry(context: MethodContext) -> Geometry:
    """Return the geometry of ‖l′ − l‖₂, where l is the reference's latent vector."""
    return with_prototypes(
        Geometry(_create_space(context), Identity()), context, context.prior.get("latent")
    )


def create_joint_geometry(context: MethodContext) -> Geometry:
    """Return the joint prior's geometry in latent space. Frozen pixels are restored on decoding."""
    geometry = create_conditional_geometry(
        _create_space(context), context.prior["latent"], context, frozen=None
    )
    return with_prototypes(geometry, context, context.prior["latent"])


def _create_space(context: MethodContext) -> LatentSpace:
    return LatentSpace(copy_to_device(context.prior["vae"], context.device))
