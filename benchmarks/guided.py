"""Baseline: classifier-guided diffusion (DiME, ACE, MaskDiME) with 60 ancestral steps."""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from cfimg.models.adapter import ModelAdapter
from cfimg.models.denoiser import Denoiser
from cfimg.objectives import compute_class_log_odds
from cfimg.search.augmentation import gaussian_blur
from cfimg.search.rng import PerSampleGenerator

STEP_COUNT = 60
_RETRY_SCALES = (1.0, 3.0, 9.0)  # guidance multipliers: the first run, then retries of failures
_BETAS = (0.1, 20.0)  # DDPM's linear schedule, in continuous time


@dataclass(frozen=True)
class GuidanceConfig:
    """Hyperparameters, tuned on validation images.

    Attributes:
        start_sigma: The σ to which the reference is noised.
        scale: Weight of the cross-entropy.
        l1_weight: Weight of the L1 distance to the reference.
        mask_fraction: Fraction of pixels that may change, by largest accumulated gradient.
        max_shift: Maximum RMS of the classifier's shift, relative to that of the step's noise. The
            gradient spans orders of magnitude, and overshoots without clipping.
    """

    start_sigma: float
    scale: float
    l1_weight: float
    mask_fraction: float
    max_shift: float


# The best of 21 settings on validation images of Fashion-MNIST, and of 4 more on those of MNIST.
TUNED = {
    "fashion-mnist": GuidanceConfig(
        start_sigma=8, scale=3000, l1_weight=0.06, mask_fraction=1.0, max_shift=0.15
    ),
    "mnist": GuidanceConfig(
        start_sigma=8, scale=1000, l1_weight=0.1, mask_fraction=1.0, max_shift=0.3
    ),
}


@torch.no_grad()
def run_guided_sampling(
    classifier: ModelAdapter,
    denoiser: Denoiser,
    references: Tensor,
    targets: Tensor,
    guidance: GuidanceConfig,
    confidence: float = 0.99,
    seed: int = 0,
    retry_scales: tuple[float, ...] = _RETRY_SCALES,
) -> tuple[Tensor, Tensor]:
    """Return quantized images [N, C, H, W], and step counts [N]. A step takes one gradient.

    A class-conditional denoiser receives the target, as in the `diffusion` method.
    """
    images, step_counts = references.clone(), torch.zeros_like(targets)
    pending = torch.arange(len(targets), device=targets.device)
    for attempt, retry_scale in enumerate(retry_scales):
        noise = PerSampleGenerator(references[pending], 0 * pending, seed, attempt).sample_normal(
            STEP_COUNT + 1, *references.shape[1:]
        )
        noise = noise.transpose(0, 1)
        images[pending] = _run_sampling(
            classifier,
            denoiser,
            2 * references[pending] - 1,
            targets[pending],
            guidance,
            retry_scale,
            noise,
        )
        step_counts[pending] += STEP_COUNT
        log_odds = compute_class_log_odds(
            classifier.compute_outputs(images[pending]), targets[pending]
        )
        if not len(pending := pending[log_odds < math.log(confidence / (1 - confidence))]):
            break
    return images, step_counts


def _run_sampling(
    classifier: ModelAdapter,
    denoiser: Denoiser,
    references: Tensor,
    targets: Tensor,
    guidance: GuidanceConfig,
    retry_scale: float,
    noise: Tensor,
) -> Tensor:
    noisy, gradient_sum = (
        references + guidance.start_sigma * noise[0],
        torch.zeros_like(references[:, :1]),
    )
    for (sigma, next_sigma), step_noise in zip(
        pairwise(_compute_sigmas(guidance.start_sigma)), noise[1:], strict=True
    ):
        clean = denoiser(noisy, torch.full_like(noisy[:, 0, 0, 0], sigma), targets).clamp(-1, 1)
        gradient = (
            classifier.compute_gradient(
                (clean + 1) / 2,
                lambda logits, batch: _compute_log_probability(logits, targets[batch]),
            )[1]
            / 2
        )
        gradient_sum += gradient.abs().mean(1, keepdim=True)
        saliency = gaussian_blur(
            gradient_sum, references.shape[2] / 28
        )  # these methods dilate their masks
        threshold = saliency.flatten(1).quantile(1 - guidance.mask_fraction, dim=1)
        is_editable = saliency >= threshold.view(-1, 1, 1, 1)
        variance_ratio = (next_sigma / sigma) ** 2
        noise_std = next_sigma * math.sqrt(1 - variance_ratio)
        max_norm = retry_scale**0.5 * guidance.max_shift * math.sqrt(references[0].numel())
        shift = (noise_std * retry_scale * guidance.scale * gradient).renorm(2, 0, max_norm)
        shift = shift - noise_std * guidance.l1_weight * (clean - references).sign()
        noisy = clean.lerp(noisy, variance_ratio) + noise_std * (shift + step_noise)
        noisy = noisy.where(is_editable, references + next_sigma * step_noise)
    return ((noisy + 1) * 127.5).round() / 255


def _compute_log_probability(logits: Tensor, targets: Tensor) -> Tensor:
    return -functional.cross_entropy(logits, targets, reduction="none")


def _compute_sigmas(start_sigma: float) -> list[float]:
    """Return σ down to 0, uniform in DDPM's time t: log(1 + σ²) = β₀t + (β₁ − β₀)t² / 2."""
    beta_min, beta_range = _BETAS[0], _BETAS[1] - _BETAS[0]
    start_time = (
        math.sqrt(beta_min**2 + 2 * beta_range * math.log1p(start_sigma**2)) - beta_min
    ) / beta_range
    times = (start_time * step / STEP_COUNT for step in range(STEP_COUNT, -1, -1))
    return [math.sqrt(math.expm1(beta_min * t + beta_range * t**2 / 2)) for t in times]
