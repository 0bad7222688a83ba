"""Per-coordinate scales of Wachter's L1 distance."""

import math

import torch
from torch import Tensor

from cfimg.data.pixels import to_float
from cfimg.data.splits import Split
from cfimg.domains.domain import Domain
from cfimg.priors.prior import Part, Tensors

_MIN_FALLBACK_DEVIATION = 0.01
_MAX_SAMPLE_ELEMENTS = 2**23  # bounds the time and memory of the medians


class Deviations(Part):
    @staticmethod
    def fit(data: Split, *_: object) -> Tensors:
        stride = math.ceil(len(data) / max(64, _MAX_SAMPLE_ELEMENTS // math.prod(data.shape)))
        return {
            "deviations": compute_median_absolute_deviation(
                data.select(slice(None, None, stride)).images
            )
        }

    @staticmethod
    def load(tensors: Tensors, domain: Domain) -> Tensor:
        return tensors["deviations"]


def compute_median_absolute_deviation(inputs: Tensor) -> Tensor:
    """Return the median absolute deviation [d] of uint8 or float `inputs` [N, ...].

    A deviation of 0, as in a black background, would freeze the coordinate. It is replaced by max(σ
    / 1.4826, 0.01); σ / 1.4826 is the median absolute deviation of a Gaussian.
    """
    values = to_float(inputs).flatten(1).T.contiguous()
    deviations = (values - values.median(1, keepdim=True).values).abs_().median(1).values
    fallback = (values.std(1, correction=0) / 1.4826).clamp_min(_MIN_FALLBACK_DEVIATION)
    return torch.where(deviations > 0, deviations, fallback)
