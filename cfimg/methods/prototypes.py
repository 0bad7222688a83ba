"""Typical points of each class, from which the default search starts."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from cfimg.methods.geometric import MethodContext
from cfimg.priors.classes import compute_class_separation, create_class_space
from cfimg.priors.gaussian import Gaussian
from cfimg.search.geometry import Geometry

# Below this (pets, medical scans), a class mean is not a typical image and would mislead a search.
_MIN_CLASS_SEPARATION = 0.1
# Classes differ most along the first principal axes, where few samples suffice.
_AXIS_COUNT, _SAMPLE_SCALE = 12, 1.35
_MIN_SAMPLES, _SAMPLES_PER_CLASS = 64, 6
_MIN_NONLINEARITY = 0.1  # small networks have 0.4 or more
_MAX_MULTIPLICATIONS, _MAX_CLASSES = 2**33, 200  # over all samples; beyond these it costs too much


def with_prototypes(
    geometry: Geometry, context: MethodContext, distribution: Gaussian | None
) -> Geometry:
    """Set `class_prototypes` to the prior's class means or, if it has no labels, to the model's.

    Args:
        distribution: That of the data, in the geometry's space.
    """
    classes = context.prior.classes
    if classes and compute_class_separation(classes) > _MIN_CLASS_SEPARATION:
        return replace(geometry, class_prototypes=partial(_encode_class_means, geometry, context))
    if classes or not distribution:
        return geometry
    means = _estimate_class_means(geometry, context, distribution)
    return geometry if means is None else replace(geometry, class_prototypes=means.__getitem__)


def _encode_class_means(geometry: Geometry, context: MethodContext, targets: Tensor) -> Tensor:
    """Return the mean of each of `targets`, [N, d]. A class that the prior lacks gets NaN."""
    prior = context.prior
    labels, label_indices = targets.cpu().unique(return_inverse=True)
    unknown = torch.full((math.prod(prior.shape),), math.nan)
    means = [prior.classes[k].mean if k in prior.classes else unknown for k in labels.tolist()]
    points = torch.stack(means).to(context.device)
    return geometry.space.encode(create_class_space(prior.shape).decode_with_vjp(points)[0])[
        label_indices
    ]


def _estimate_class_means(
    geometry: Geometry, context: MethodContext, distribution: Gaussian
) -> Tensor | None:
    """Return Σᵢ p(k | zᵢ) zᵢ / Σᵢ p(k | zᵢ), [K, d], over quasi-random samples zᵢ = μ ± vᵢ.

    The result is None if the classes are not separated, or if the model is nearly linear, since
    one step from the center then solves the problem.
    """
    model, count = context.model, max(_MIN_SAMPLES, _SAMPLES_PER_CLASS * context.class_count)
    if (
        model is None
        or model.contract.is_regression
        or not context.prior.domain.has_pixels
        or context.class_count > _MAX_CLASSES
        or count * model.workload.multiplication_count > _MAX_MULTIPLICATIONS
    ):
        return None
    factor = distribution.covariance.factor
    axes = factor[:, factor.norm(dim=0).argsort(descending=True)[:_AXIS_COUNT]]
    quantiles = SobolEngine(axes.shape[1]).fast_forward(1).draw(count // 2)
    offsets = _SAMPLE_SCALE * torch.special.ndtri(quantiles) @ axes.T
    points = (distribution.mean + torch.cat([offsets, -offsets])).to(context.device)
    logits = model.without_groups().compute_outputs(geometry.space.decode_with_vjp(points)[0])
    means = logits.log_softmax(1).softmax(0).T @ points
    separation = means.var(0, correction=0).sum() / distribution.covariance.compute_trace()
    positive, negative = (logits - logits.mean(1, keepdim=True)).chunk(2)
    nonlinearity = (positive + negative).std(0).norm() / (positive - negative).std(0).norm()
    is_useful = (separation > _MIN_CLASS_SEPARATION) & (nonlinearity > _MIN_NONLINEARITY)
    return means if is_useful else None
