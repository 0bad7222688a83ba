"""The paper's prior: one Gaussian over the logits of all the images."""

import math
from dataclasses import replace

from cfimg.data.splits import Split
from cfimg.domains.domain import Domain
from cfimg.errors import require
from cfimg.options.parts import PriorOptions
from cfimg.priors.fitting import fit_gaussian, get_default_rank
from cfimg.priors.gaussian import Gaussian
from cfimg.priors.prior import FitContext, Part, Prior, Tensors
from cfimg.runtime.limits import check_factor_size


class PixelGaussian(Part):
    @staticmethod
    def resolve_options(
        options: PriorOptions, data: Split, domain: Domain, device: object
    ) -> PriorOptions:
        require(
            data.shape[0] > 1 or not options.per_channel,
            "per_channel has no effect on grayscale images: remove it",
        )
        dimension = math.prod(data.shape)
        rank = options.rank or get_default_rank(dimension)
        check_factor_size(dimension, min(rank, len(data) - 1))
        return replace(options, rank=rank)

    @staticmethod
    def fit(data: Split, prior: Prior, options: PriorOptions, context: FitContext) -> Tensors:
        return fit_gaussian(data, prior.domain.space.encode, options, context).to_tensors()

    @staticmethod
    def load(tensors: Tensors, domain: Domain) -> Gaussian:
        return Gaussian.from_tensors(tensors)
