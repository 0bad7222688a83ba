"""Guided diffusion: add noise and a guidance term to the image, then denoise it, repeatedly.

Guidance δ is added before the denoiser D, and changes its output by D(y + δ) − D(y) ≈ Jδ. By
Tweedie's formula σ²J is the covariance of images near y. So guidance along the classifier gradient
is the paper's step Σ∇ with a local Σ, without a backward pass through D. Points are in [−1, 1].
"""

import math

import torch
from torch import Tensor

from cfimg.errors import require
from cfimg.methods.diffusion_schedule import SamplingSchedule, compute_noise_scale, select_schedule
from cfimg.models.calling import copy_to_device
from cfimg.models.denoiser import Denoiser
from cfimg.options.methods import AdamOptions
from cfimg.search.adam import refine_pixels
from cfimg.search.augmentation import AffineAugmentation, gaussian_blur
from cfimg.search.problem import Problem, Solution
from cfimg.search.rng import PerSampleGenerator

_MAX_ATTEMPTS = 3  # each retry continues an invalid image, with twice the classifier guidance
_INITIAL_SIGMA = 1.35  # the noise level at which the reference is filtered as the target class
_GUIDANCE_RAMP = 4.0  # the margin deficit, in log-odds, below which classifier guidance ramps down
# The RMS change at which `proximity_weight` applies unscaled, and the limit of the scaled weight.
_NOMINAL_RMS_CHANGE, _MAX_PROXIMITY_WEIGHT = 0.45, 0.6
_CHROMA_WEIGHT = 0.1  # at weight 1, the gradient's chroma causes red and green artifacts
_DETAIL_SIGMA, _CHANGE_SIGMA = 1.0, 1.5  # in pixels: the high-pass cutoff; the change map's blur
_DETAIL_FRACTIONS = (1.0, 0.6, 0.3, 0.0)  # tried in order, until the image is valid


def run_diffusion(problem: Problem) -> Solution:
    """Run guided sampling with retries, then refine the images that are still invalid."""
    denoiser = copy_to_device(problem.prior["denoiser"], problem.model.device)
    options = problem.options
    require(
        denoiser.classes <= problem.class_count,
        f"the denoiser has {denoiser.classes} classes, but the model has "
        f"{problem.class_count}: fit the denoiser for this model",
    )
    schedule, points = (
        select_schedule(denoiser, options.steps),
        _compute_initial_points(problem, denoiser),
    )
    centers = (points + 1) / 2 if denoiser.classes else None  # the result of the prior alone
    images, step_counts = problem.references.clone(), torch.zeros_like(problem.targets)
    indices = torch.arange(len(images), device=images.device)
    for attempt in range(_MAX_ATTEMPTS):
        subproblem = problem.select(indices)
        points = _run_guided_sampling(
            subproblem, denoiser, points, schedule, options.headroom, attempt
        )
        images[indices], is_invalid = _restore_detail(subproblem, points, schedule.detail_threshold)
        step_counts[indices] += schedule.gradient_count
        invalid = is_invalid.nonzero()[:, 0]
        indices, points = indices[invalid], points[invalid]
        if not len(indices):
            return Solution(images, step_counts, centers=centers)
    refined = refine_pixels(problem.select(indices), images[indices], AdamOptions())
    images[indices] = refined.images
    step_counts[indices] = step_counts[indices] + refined.step_counts
    reason = "after every sampling attempt: lower the confidence, or freeze fewer pixels"
    return Solution(images, step_counts, reason, centers=centers)


def _compute_initial_points(problem: Problem, denoiser: Denoiser) -> Tensor:
    """Return the reference after the target's Wiener filter, or unchanged without classes."""
    references = 2 * problem.references - 1
    if denoiser.wiener is None or not denoiser.classes:
        return references
    sigma = torch.full_like(references[:, 0, 0, 0], compute_noise_scale(denoiser) * _INITIAL_SIGMA)
    filtered = denoiser.wiener(references, sigma, problem.prior_classes).clamp(-1, 1)
    return _replace_frozen(problem, filtered, references)


def _run_guided_sampling(
    problem: Problem,
    denoiser: Denoiser,
    points: Tensor,
    schedule: SamplingSchedule,
    headroom: float,
    attempt: int,
) -> Tensor:
    """Iterate x ← D(x + σε + a∇ + b(reference − x) + c(W_target − W_all)x), and return x.

    a, b and c are `classifier_guidance_scale`, `proximity_weight` and `cfg_scale`. As the margin
    nears its target, a ramps down and b ramps up, so they balance near the decision boundary. The
    proximity term is the gradient of the unsquared distance, so b is larger for a nearer image.
    W is the denoiser's Wiener filter, which gives classifier-free guidance at almost no cost.
    """
    references, targets, retry_scale = (
        2 * problem.references - 1,
        problem.prior_classes,
        2.0**attempt,
    )
    generator = PerSampleGenerator(
        problem.references, problem.sample_indices, problem.seed, attempt
    )
    target_margin, ones = max(problem.threshold, 1) + headroom, torch.ones_like(points[:, 0, 0, 0])
    gradient = cfg_direction = predicted_noise = torch.zeros_like(points)
    margins, batch_size = ones.view(-1, 1, 1, 1) * target_margin, problem.model.batch_size
    for step, parameters in enumerate(schedule.iterate_parameters()):
        if (schedule.steps - 1 - step) % schedule.gradient_interval == 0:
            detailed = points + _compute_detail_residual(
                points, references, schedule.detail_threshold
            )
            margins, gradient = _compute_guidance_gradient(
                problem, (detailed.clamp(-1, 1) + 1) / 2, schedule, generator
            )
            gradient = gradient * ((target_margin - margins) / _GUIDANCE_RAMP).clamp(0, 1)
            if denoiser.wiener is not None and denoiser.classes:
                cfg_direction = denoiser.wiener(points, ones, targets) - denoiser.wiener(
                    points, ones
                )
        residual = references - points
        proximity_weight = (
            parameters.proximity_weight / retry_scale * _NOMINAL_RMS_CHANGE / _compute_rms(residual)
        ).clamp_max(_MAX_PROXIMITY_WEIGHT)
        guidance = (
            retry_scale * parameters.classifier_guidance_scale * gradient
            + proximity_weight * (margins / target_margin).clamp(0, 1) * residual
        )
        guidance = _replace_frozen(problem, guidance + parameters.cfg_scale * cfg_direction, 0)
        resample_ratio = parameters.noise_resample_ratio if step else 1.0
        noise = math.sqrt(
            1 - resample_ratio**2
        ) * predicted_noise + resample_ratio * generator.sample_normal(*points.shape[1:])
        noisy = points + parameters.sigma * noise
        batches = zip(
            (noisy + guidance).split(batch_size),
            (parameters.sigma * ones).split(batch_size),
            targets.split(batch_size),
            strict=True,
        )
        points = torch.cat([denoiser(*batch) for batch in batches]).clamp(-1, 1)
        points = _replace_frozen(problem, points, references)
        # Half of the guidance that the denoiser removed carries over to the next step.
        predicted_noise = (noisy + guidance / 2 - points) / parameters.sigma
        problem.update_progress(len(points) / schedule.steps * (attempt == 0))
    return points


def _compute_guidance_gradient(
    problem: Problem, images: Tensor, schedule: SamplingSchedule, generator: PerSampleGenerator
) -> tuple[Tensor, Tensor]:
    """Return the margin [N, 1, 1, 1] and its unit-RMS gradient, averaged over augmentations."""
    margins, gradients = [], []
    for _ in range(schedule.augmentation_count or 1):
        augmentation = (
            AffineAugmentation(images, generator.sample_uniform(3))
            if schedule.augmentation_count
            else None
        )
        log_odds, image_gradient = problem.compute_gradient(
            augmentation(images) if augmentation else images
        )
        margins.append(log_odds)
        gradients.append(
            augmentation.apply_transpose(image_gradient) if augmentation else image_gradient
        )
    gradient = torch.stack(gradients).sum(0)
    if gradient.shape[1] == 3:
        gradient = gradient.mean(1, keepdim=True).lerp(gradient, _CHROMA_WEIGHT)
    gradient = (
        gaussian_blur(gradient, schedule.gradient_blur_sigma)
        if schedule.gradient_blur_sigma
        else gradient
    )
    gradient = _replace_frozen(problem, gradient, 0)
    return torch.stack(margins).mean(0).nan_to_num(0.0).view(-1, 1, 1, 1), gradient / _compute_rms(
        gradient
    )


def _compute_detail_residual(points: Tensor, references: Tensor, threshold: float) -> Tensor:
    """Return the residual that restores high frequencies where the coarse change is small."""
    residual = references - points
    coarse = gaussian_blur(residual, _DETAIL_SIGMA)
    change = gaussian_blur(coarse.square().mean(1, keepdim=True), _CHANGE_SIGMA) / threshold**2
    # Without the clamp, black regions get a halo.
    fine = (residual - coarse).clamp(residual.clamp_max(0), residual.clamp_min(0))
    return fine / (1 + change.square())


def _restore_detail(problem: Problem, points: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Return quantized images with the most detail that keeps them valid, and `is_invalid` [N]."""
    detail = _compute_detail_residual(points, 2 * problem.references - 1, threshold)
    images = torch.empty_like(points)
    is_invalid = torch.ones_like(problem.targets, dtype=torch.bool)
    for fraction in _DETAIL_FRACTIONS:
        if not len(indices := is_invalid.nonzero()[:, 0]):
            break
        subproblem = problem.select(indices)
        candidates = (points[indices] + fraction * detail[indices] + 1) / 2
        images[indices] = subproblem.quantize(candidates)
        is_invalid[indices] = ~(subproblem.compute_log_odds(images[indices]) >= problem.threshold)
    return images, is_invalid


def _replace_frozen(problem: Problem, values: Tensor, frozen_values: Tensor | float) -> Tensor:
    frozen = problem.constraints.frozen
    return values if frozen is None else torch.where(frozen, frozen_values, values)


def _compute_rms(images: Tensor) -> Tensor:
    return images.square().mean((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-12)
