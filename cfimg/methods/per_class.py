"""The class prior: the target class's Gaussian, conditioned on the reference."""

import math

import torch

from cfimg.errors import require
from cfimg.methods.geometric import MethodContext
from cfimg.priors.classes import compute_within_class_variance, create_class_space
from cfimg.priors.gaussian import Covariance, GaussianPosterior
from cfimg.runtime.limits import MIN_CLASS_IMAGES
from cfimg.search.geometry import Geometry

# Tuned on validation images of MNIST and Fashion-MNIST. It is a fraction of a class's total
# variance, so that it transfers to other datasets.
_RELATIVE_NOISE_VARIANCE = 0.032


def create_class_geometry(context: MethodContext) -> Geometry:
    """Return the geometry of z′ | z, for z′ ~ N(μ_c, S_c) and z | z′ ~ N(z′, τ²I).

    τ² = 0.032 · tr S · (1 − α²) / α². α = 0 gives the class Gaussian; α → 1, L2 from the reference.
    """
    classes, alpha, frozen = context.prior["classes"], context.options.alpha, context.frozen
    require(
        max(classes) < context.class_count,
        f"the prior has class {max(classes)}, but the model has {context.class_count} classes: "
        "fit the prior for this model",
    )
    require(
        context.target in classes,
        f"the prior was fitted to fewer than {MIN_CLASS_IMAGES} images of class {context.target}: "
        "fit it to more images, or use another method",
    )
    base_variance = _RELATIVE_NOISE_VARIANCE * compute_within_class_variance(classes)
    gaussian = classes[context.target].to(context.device)
    posterior_scale = math.sqrt(max(1 - alpha**2, 1e-8))
    noise_variance = torch.full_like(
        gaussian.mean, base_variance * posterior_scale**2 / max(alpha**2, 1e-20)
    )
    posterior = GaussianPosterior(
        gaussian,
        noise_variance if frozen is None else noise_variance.masked_fill(frozen.flatten(), 0),
    )
    # A class with few images has a lower rank, but a search needs one rank for all targets.
    rank_deficit = (
        max(other.covariance.rank for other in classes.values()) - gaussian.covariance.rank
    )
    factor = torch.nn.functional.pad(posterior.covariance.factor, (0, rank_deficit))
    covariance = Covariance(
        factor / posterior_scale, posterior.covariance.diagonal / posterior_scale**2
    )
    space = create_class_space(context.prior.shape)
    return Geometry(
        space,
        covariance,
        posterior.compute_mean,
        posterior_scale,
        is_class_conditional=True,
        headroom=context.options.headroom,
    )
