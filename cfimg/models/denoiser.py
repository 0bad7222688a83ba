"""A denoiser: the Wiener filter of a Gaussian, plus a correction from a small U-Net.

Throughout, pixels are in [−1, 1], and a noisy image is x + σε with ε standard normal.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from cfimg.data.pixels import Shape

_PATCH_SIZE = 2  # 2 × 2 input patches cost a quarter as much as pixels
_EMBEDDING_DIM, _FREQUENCY_COUNT = 64, 8  # for the noise level and label embedding
_PSEUDOCOUNT = 10  # weight of the pooled Gaussian, in images per class
_VARIANCE_FLOOR = 1e-4  # about the variance of 6-bit quantization noise


class Denoiser(Protocol):
    """D(x + σε, σ, label) ≈ E[x | x + σε, label].

    Attributes:
        shape: (C, H, W).
        classes: Number of class labels; 0 for an unconditional model.
        wiener: The linear component, or None.
    """

    shape: Shape
    classes: int

    @property
    def wiener(self) -> "Wiener | None": ...

    def __call__(self, noisy: Tensor, sigma: Tensor, labels: Tensor | None = None) -> Tensor:
        """Denoise `noisy` [N, C, H, W], given `sigma` [N] and `labels` [N] (−1: unconditional)."""


@dataclass(frozen=True)
class DenoiserSpec:
    """The architecture of a `WienerUNet`. Field names are keys in stored checkpoints.

    Attributes:
        widths: Channel count per U-Net level; each level halves the resolution.
        depth: Residual blocks per level, in each of the encoder and the decoder.
        rank: Rank of the Wiener filter's basis.
    """

    shape: Shape
    classes: int
    widths: tuple[int, ...]
    depth: int
    rank: int


def compute_output_scale(sigma: Tensor) -> Tensor:
    """Return the Wiener filter's approximate RMS error, which scales the correction and loss."""
    return 0.25 * sigma / (sigma.square() + 0.3**2).sqrt()


class Wiener(nn.Module):
    """E[x | x + σε] under one Gaussian per class, plus a pooled Gaussian at the last index.

    All use the pooled principal axes V = `basis` [d, r], rotated per class by R [r, r]:
    Σ = VR diag(λ) (VR)ᵀ + ρ(I − VVᵀ), with eigenvalues λ = `powers` and residual variance
    ρ = `rests`. A class thus stores r² covariance values at any image size.
    """

    means: Tensor
    basis: Tensor
    rotations: Tensor
    powers: Tensor
    rests: Tensor

    def __init__(self, dimension: int, class_count: int, rank: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(class_count + 1, dimension))
        self.register_buffer("basis", torch.zeros(dimension, rank))
        self.register_buffer("rotations", torch.zeros(class_count + 1, rank, rank))
        self.register_buffer("powers", torch.ones(class_count + 1, rank))
        self.register_buffer("rests", torch.ones(class_count + 1, 1))

    @torch.no_grad()
    def fit(self, images: Tensor, labels: Tensor, seed: int = 0) -> None:
        """Fit to `images` [N, C, H, W] in [−1, 1] and `labels` [N] (−1: unlabeled)."""
        vectors, (dimension, rank) = images.flatten(1), self.basis.shape
        mean = vectors.mean(0)
        vectors = vectors - mean
        basis = torch.randn(dimension, rank, generator=torch.Generator().manual_seed(seed)).to(
            vectors
        )
        for _ in range(4):  # subspace iteration; the U-Net corrects the remaining error
            basis = torch.linalg.qr(vectors.T @ (vectors @ basis)).Q
        self.basis.copy_(basis)
        pooled_covariance = (vectors @ basis).T @ (vectors @ basis) / len(vectors)
        total_variance = vectors.square().sum() / len(vectors)
        for label in range(len(self.means)):
            # Empty at the last index, which gives the pooled Gaussian.
            class_vectors = vectors[labels == label]
            count = len(class_vectors) + _PSEUDOCOUNT
            self.means[label] = mean + class_vectors.sum(0) / count
            class_vectors = class_vectors - class_vectors.sum(0) / count
            covariance = (
                (class_vectors @ basis).T @ (class_vectors @ basis)
                + _PSEUDOCOUNT * pooled_covariance
            ) / count
            residual_variance = (
                class_vectors.square().sum() + _PSEUDOCOUNT * total_variance
            ) / count - covariance.trace()
            eigenvalues, self.rotations[label] = torch.linalg.eigh(covariance)
            self.powers[label] = eigenvalues.clamp_min(_VARIANCE_FLOOR)
            self.rests[label] = (residual_variance / max(1, dimension - rank)).clamp_min(
                _VARIANCE_FLOOR
            )

    def get_gaussian_indices(self, labels: Tensor | None, images: Tensor) -> Tensor:
        """Return each image's Gaussian index [N]: the pooled one for a missing or unknown label."""
        pooled_index = len(self.means) - 1
        if labels is None:
            return torch.full((len(images),), pooled_index, device=images.device)
        return labels.masked_fill((labels < 0) | (labels > pooled_index), pooled_index)

    def forward(self, noisy: Tensor, sigma: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return μ + Σ(Σ + σ²I)⁻¹(y − μ), [N, C, H, W]."""
        indices, variance = self.get_gaussian_indices(labels, noisy), sigma[:, None].square()
        mean = self.means[indices]
        eigenvalues = self.powers[indices]
        residual_variance = self.rests[indices]
        rotation = self.rotations[-1] if labels is None else self.rotations.index_select(0, indices)
        offsets = noisy.flatten(1) - mean
        residual_gain = residual_variance / (residual_variance + variance)
        coefficients = (offsets @ self.basis)[:, None] @ rotation
        gain = eigenvalues / (eigenvalues + variance) - residual_gain
        coefficients = coefficients * gain[:, None] @ rotation.mT
        return torch.addmm(mean + residual_gain * offsets, coefficients[:, 0], self.basis.T).view(
            noisy.shape
        )


class _ResidualBlock(nn.Module):
    """Two convolutions with FiLM conditioning between them, initialized to the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.second = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.film = nn.Linear(_EMBEDDING_DIM, 2 * width)
        nn.init.zeros_(self.second.weight)

    def forward(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.film(embedding)[..., None, None].chunk(2, 1)
        inner = torch.addcmul(shift, self.first(hidden), 1 + scale)
        return hidden + self.second(functional.silu(inner))


class _UNetLevel(nn.Module):
    """One U-Net resolution, which recursively contains the coarser ones."""

    def __init__(self, widths: tuple[int, ...], depth: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(_ResidualBlock(widths[0]) for _ in range(depth))
        self.up = nn.ModuleList(_ResidualBlock(widths[0]) for _ in range(depth))
        self.inner = None
        if len(widths) > 1:
            self.narrow = nn.Conv2d(widths[0], widths[1], 2, stride=2)
            self.inner = _UNetLevel(widths[1:], depth)
            self.widen = nn.Conv2d(widths[1], widths[0], 1)

    def forward(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        for block in self.down:
            hidden = block(hidden, embedding)
        if self.inner is not None:
            coarse = self.widen(self.inner(self.narrow(_pad_to_even(hidden)), embedding))
            coarse = functional.interpolate(coarse, scale_factor=2)
            hidden = hidden + coarse[..., : hidden.shape[2], : hidden.shape[3]]
        for block in self.up:
            hidden = block(hidden, embedding)
        return hidden


def _pad_to_even(images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    odd = height % 2 or width % 2
    return functional.pad(images, (0, width % 2, 0, height % 2)) if odd else images


class WienerUNet(nn.Module):
    """D(y, σ, label) = w + output_scale(σ) · UNet(w, (y − w) / σ, μ), for the Wiener estimate w.

    At initialization it equals the Wiener filter. The output may exceed [−1, 1]; see
    `compute_denoising_loss`. Submodule names are keys in stored checkpoints.
    """

    def __init__(self, spec: DenoiserSpec) -> None:
        super().__init__()
        self.spec, self.classes = spec, spec.classes
        self.shape: Shape = tuple(spec.shape)
        patch_channels, width = spec.shape[0] * _PATCH_SIZE**2, spec.widths[0]
        self.wiener = Wiener(math.prod(spec.shape), spec.classes, spec.rank)
        self.label = nn.Embedding(spec.classes + 1, _EMBEDDING_DIM)
        self.level = nn.Sequential(
            nn.Linear(2 * _FREQUENCY_COUNT, _EMBEDDING_DIM),
            nn.SiLU(),
            nn.Linear(_EMBEDDING_DIM, _EMBEDDING_DIM),
        )
        self.enter = nn.Conv2d(3 * patch_channels, width, 3, padding=1)
        self.body = _UNetLevel(spec.widths, spec.depth)
        self.leave = nn.Conv2d(width, patch_channels, 3, padding=1)
        for parameter in self.leave.parameters():
            nn.init.zeros_(parameter)
        self.to(memory_format=torch.channels_last)

    def forward(self, noisy: Tensor, sigma: Tensor, labels: Tensor | None = None) -> Tensor:
        labels = self.wiener.get_gaussian_indices(labels, noisy)
        wiener_estimate = self.wiener(noisy, sigma, labels)
        angles = sigma.log()[:, None] * torch.linspace(
            0.25, 4, _FREQUENCY_COUNT, device=sigma.device
        )
        embedding = self.level(torch.cat([angles.sin(), angles.cos()], 1)) + self.label(labels)
        sigma = sigma.view(-1, 1, 1, 1)
        mean = self.wiener.means[labels].view(noisy.shape)
        inputs = torch.cat([2 * wiener_estimate, (noisy - wiener_estimate) / sigma, mean], 1)
        inputs = functional.pixel_unshuffle(_pad_to_even(inputs), _PATCH_SIZE)
        hidden = self.enter(inputs.contiguous(memory_format=torch.channels_last))
        hidden = self.body(hidden, functional.silu(embedding))
        correction = functional.pixel_shuffle(self.leave(hidden), _PATCH_SIZE)
        return (
            wiener_estimate
            + compute_output_scale(sigma) * correction[..., : noisy.shape[2], : noisy.shape[3]]
        )
