"""The VAE component, and the Gaussian of its latent vectors."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cfimg.data.pixels import to_float
from cfimg.data.splits import Split
from cfimg.domains.domain import Domain
from cfimg.models.calling import copy_to_device
from cfimg.options.parts import PriorOptions, VAEOptions
from cfimg.priors.fitting import fit_gaussian, get_rows_per_chunk
from cfimg.priors.pixels import PixelGaussian
from cfimg.priors.prior import FitContext, Part, Prior, Tensors

_SAMPLE_BUDGET, _FULL_BUDGET_PIXELS = 270_000, 2048  # the budget shrinks for larger images
# Latent variance is near 1 in active dimensions, and near 0 in collapsed ones.
_LATENT_VARIANCE_FLOOR = 0.01
_MAX_LATENT_RANK = 64


class Autoencoder(Part):
    @staticmethod
    def is_default(data: Split, device: object) -> bool:
        """No default method uses it."""
        return False

    @staticmethod
    def resolve_options(
        options: VAEOptions, data: Split, domain: Domain, device: object
    ) -> VAEOptions:
        sample_budget = _SAMPLE_BUDGET * min(1, _FULL_BUDGET_PIXELS / math.prod(data.shape[1:]))
        epochs = (
            min(100, max(2, round(sample_budget / len(data))))
            if options.epochs is None
            else options.epochs
        )
        return replace(options, epochs=epochs, latent=options.latent or domain.latent_size)

    @staticmethod
    def fit(data: Split, prior: Prior, options: VAEOptions, context: FitContext) -> Tensors:
        if not options.epochs:
            return {}
        vae = prior.domain.create_vae(options.latent or 0)

        def compute_loss(inputs: Tensor, labels: Tensor) -> Tensor:
            """Return the mean of reconstruction loss + β · KL(q(l | x) ‖ N(0, I)), in nats."""
            mean, log_variance = vae.encode(inputs)
            latents = mean + torch.randn_like(mean) * (log_variance / 2).exp()
            error = vae.compute_reconstruction_loss(vae.decode(latents), inputs)
            kl_divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
            return (error + options.beta * kl_divergence) / len(inputs)

        context.train_module("vae", vae, compute_loss, data, options)
        return vae.state_dict()

    @staticmethod
    def load(tensors: Tensors, domain: Domain) -> Any:
        vae = domain.create_vae(tensors["decoder.0.weight"].shape[1])
        vae.load_state_dict(tensors)
        return vae.eval().requires_grad_(False)


class LatentGaussian(Part):
    load = PixelGaussian.load

    @staticmethod
    def fit(data: Split, prior: Prior, options: object, context: FitContext) -> Tensors:
        if prior.vae is None:
            return {}
        vae = copy_to_device(prior.vae, context.device)
        chunks = data.get_chunks(max(1, get_rows_per_chunk(math.prod(data.shape)) // 16))
        latents = torch.cat(
            [vae.encode(to_float(c.images.to(context.device)))[0].cpu() for c in chunks]
        )
        fit_options = PriorOptions(
            rank=min(latents.shape[1], _MAX_LATENT_RANK), floor=_LATENT_VARIANCE_FLOOR
        )
        return fit_gaussian(
            Split.from_tensors(latents), lambda vectors: vectors, fit_options, context
        ).to_tensors()
