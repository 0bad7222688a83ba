"""Per-class Gaussians, shrunk toward the pooled Gaussian for classes with few images."""

import math

import torch

from cfimg.data.pixels import Shape
from cfimg.data.splits import Split
from cfimg.domains.domain import Domain
from cfimg.domains.spaces import LogitSpace
from cfimg.options.parts import PriorOptions
from cfimg.priors.fitting import OVERSAMPLING_COLUMNS, GaussianFitter
from cfimg.priors.gaussian import Covariance, Gaussian
from cfimg.priors.prior import FitContext, Part, Prior, Tensors

_MAX_RANK, _VARIANCE_FLOOR = 48, 0.01  # tuned on MNIST and Fashion-MNIST validation images
_MAX_BASIS_ELEMENTS = 2**26  # summed over all classes, which are fitted in the same passes
_SHRINKAGE_PSEUDOCOUNT = 10  # weight of the pooled Gaussian, in images per class


def create_class_space(shape: Shape) -> LogitSpace:
    """Return a logit space with ε = 0.1. At the paper's 0.01, saturated pixels weigh 25× more."""
    return LogitSpace(shape, epsilon=0.1)


def compute_within_class_variance(classes: dict[int, Gaussian]) -> float:
    """Return the trace of the class covariance, averaged over classes."""
    return sum(gaussian.covariance.compute_trace() for gaussian in classes.values()) / len(classes)


def compute_class_separation(classes: dict[int, Gaussian]) -> float:
    """Return between-class over within-class variance (0.7 for Fashion-MNIST)."""
    means = torch.stack([gaussian.mean for gaussian in classes.values()])
    return float(means.var(0, correction=0).sum()) / compute_within_class_variance(classes)


class ClassGaussians(Part):
    """One Gaussian per label, all fitted in the same passes over the data."""

    @staticmethod
    def fit(data: Split, prior: Prior, options: object, context: FitContext) -> Tensors:
        class_labels, class_sizes = data.labels[data.labels >= 0].unique(return_counts=True)
        counts = dict(zip(class_labels.tolist(), class_sizes.tolist(), strict=True))
        max_columns = _MAX_BASIS_ELEMENTS // (math.prod(data.shape) * (len(counts) + 1))
        rank = min(_MAX_RANK, max_columns - OVERSAMPLING_COLUMNS)
        if rank <= 0 or not counts:
            return {}
        fit_options, space = (
            PriorOptions(rank=rank, floor=_VARIANCE_FLOOR),
            create_class_space(data.shape),
        )
        pooled_fitter = GaussianFitter(fit_options, context.seed, distributed=context.distributed)
        fitters = {
            label: GaussianFitter(fit_options, context.seed, distributed=context.distributed)
            for label in counts
        }
        for _ in range(pooled_fitter.pass_count):
            for images, labels in context.iterate_batches(data):
                pooled_fitter.update(points := space.encode(images))
                for label in fitters.keys() & set(labels.tolist()):
                    fitters[label].update(points[labels == label])
            for fitter in (pooled_fitter, *fitters.values()):
                fitter.update(points[:0])  # this rank's shard may have no image of the class
                fitter.finish_pass()
        pooled_gaussian = pooled_fitter.to_gaussian()
        tensors: Tensors = {}
        for label, fitter in fitters.items():
            gaussian = _shrink_to_pooled(fitter.to_gaussian(), pooled_gaussian, counts[label], rank)
            tensors |= {f"{label}.{key}": tensor for key, tensor in gaussian.to_tensors().items()}
        return tensors

    @staticmethod
    def load(tensors: Tensors, domain: Domain) -> dict[int, Gaussian]:
        class_labels = sorted({int(key.partition(".")[0]) for key in tensors})
        return {label: Gaussian.from_tensors(tensors, f"{label}.") for label in class_labels}


def _shrink_to_pooled(
    gaussian: Gaussian, pooled: Gaussian, image_count: int, rank: int
) -> Gaussian:
    """Return the Gaussian with covariance wΣ_c + (1 − w)Σ, where w = n / (n + 10).

    The factor is truncated to `rank`, and the diagonal absorbs the truncated variance.
    """
    weight = image_count / (image_count + _SHRINKAGE_PSEUDOCOUNT)
    mixture = ((gaussian.covariance, weight), (pooled.covariance, 1 - weight))
    stacked = torch.cat(
        [covariance.factor.double() * fraction**0.5 for covariance, fraction in mixture], dim=1
    )
    factor = stacked @ torch.linalg.eigh(stacked.T @ stacked).eigenvectors.flip(1)[:, :rank]
    diagonal = torch.lerp(pooled.covariance.diagonal, gaussian.covariance.diagonal, weight)
    diagonal = diagonal + (stacked.square().sum(1) - factor.square().sum(1)).clamp_min(0)
    return Gaussian(gaussian.mean, Covariance(factor.float(), diagonal.float()))
