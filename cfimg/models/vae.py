"""Variational autoencoders: a convolutional one for images, and a dense one for a table."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from cfimg.data.pixels import Shape
from cfimg.models.networks import compute_halved_sizes


class VAE(nn.Module):
    """Strided convolutions halve the image down to 8 pixels or fewer; the decoder mirrors them."""

    def __init__(self, shape: Shape, latent_size: int) -> None:
        super().__init__()
        self.shape = shape
        self.latent = latent_size
        sizes = compute_halved_sizes(shape)
        widths = [shape[0], *(min(24 * 2**level, 96) for level in range(len(sizes) - 1))]
        bottleneck_shape = (widths[-1], *sizes[-1])
        hidden_size = max(96, 2 * latent_size)
        encoder_layers: list[nn.Module] = []
        decoder_layers: list[nn.Module] = []
        for in_channels, out_channels in pairwise(widths):
            encoder_layers += [
                nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1),
                nn.SiLU(),
            ]
            decoder_layers = [
                nn.SiLU(),
                nn.ConvTranspose2d(out_channels, in_channels, 4, stride=2, padding=1),
                *decoder_layers,
            ]
        self.encoder = nn.Sequential(
            *encoder_layers,
            nn.Flatten(),
            nn.Linear(math.prod(bottleneck_shape), hidden_size),
            nn.SiLU(),
            nn.Linear(hidden_size, 2 * latent_size),
        )
        self.decoder = nn.Sequential(
            nn.Linear(latent_size, hidden_size),
            nn.SiLU(),
            nn.Linear(hidden_size, math.prod(bottleneck_shape)),
            nn.Unflatten(1, bottleneck_shape),
            *decoder_layers,
        )
        self.to(memory_format=torch.channels_last)

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior mean and log-variance, each [N, latent_size]."""
        return _split_posterior(self.encoder(2 * images - 1))

    def decode(self, latents: Tensor) -> Tensor:
        """Return pixel logits [N, C, H, W], cropped because upsampling rounds an odd side up."""
        return self.decoder(latents)[..., : self.shape[1], : self.shape[2]]

    def compute_reconstruction_loss(self, logits: Tensor, images: Tensor) -> Tensor:
        """Return the summed Bernoulli cross-entropy, in nats."""
        return nn.functional.binary_cross_entropy_with_logits(logits, images, reduction="sum")


class RowVAE(nn.Module):
    """An MLP VAE for tabular features [N, d], standardized by `mean` and `std` [d]."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Tensor, std: Tensor, latent_size: int) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("std", std.clamp_min(0.01))
        self.encoder = _create_mlp(len(mean), 2 * latent_size)
        self.decoder = _create_mlp(latent_size, len(mean))

    def encode(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return _split_posterior(self.encoder((features - self.mean) / self.std))

    def decode(self, latents: Tensor) -> Tensor:
        """Return feature logits [N, d]."""
        return self.decoder(latents) + self.mean.logit(0.01)

    def compute_reconstruction_loss(self, logits: Tensor, features: Tensor) -> Tensor:
        """Return a Gaussian loss with σ = std / 2; cross-entropy ignores low-variance features."""
        return 2 * ((logits.sigmoid() - features) / self.std).square().sum()


def _create_mlp(in_features: int, out_features: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(in_features, 64),
        nn.SiLU(),
        nn.Linear(64, 64),
        nn.SiLU(),
        nn.Linear(64, out_features),
    )


def _split_posterior(outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_variance = outputs.chunk(2, dim=1)
    return mean, log_variance.clamp(-12, 4)
