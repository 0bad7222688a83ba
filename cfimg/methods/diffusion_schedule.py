"""The per-step parameters of the diffusion method."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cfimg.models.denoiser import Denoiser

Knots = tuple[float, ...]  # values at evenly spaced times, from the first step to the last
# The RMS distance between class means and the overall mean at which the noise scale reaches 1.
_FULL_NOISE_SEPARATION, _MIN_NOISE_SCALE = 0.2, 0.3


class SamplingParameters(NamedTuple):
    sigma: float
    classifier_guidance_scale: float
    proximity_weight: float
    cfg_scale: float
    noise_resample_ratio: float


@dataclass(frozen=True)
class SamplingSchedule:
    """The sampling parameters, for pixels in [−1, 1].

    Attributes:
        sigma: The noise level. It and `classifier_guidance_scale` are interpolated geometrically.
        classifier_guidance_scale: The RMS of the gradient term, while the margin is below target.
        proximity_weight: The fraction of (reference − x) added once the margin is at its target.
        cfg_scale: The weight of the target's Wiener estimate minus the unconditional one.
        noise_resample_ratio: The weight of new noise; the rest is the last step's predicted noise.
        gradient_interval: The number of steps per gradient update.
        augmentation_count: The number of augmentations over which a gradient is averaged.
        gradient_blur_sigma: In pixels.
        detail_threshold: The coarse change up to which the reference's fine detail is restored.
    """

    steps: int
    sigma: Knots
    classifier_guidance_scale: Knots
    proximity_weight: Knots = (0.0,)
    cfg_scale: Knots = (0.0,)
    noise_resample_ratio: Knots = (0.9, 0.9, 0.6)
    gradient_interval: int = 1
    augmentation_count: int = 0
    gradient_blur_sigma: float = 0.0
    detail_threshold: float = 0.35

    @property
    def gradient_count(self) -> int:
        return -(-self.steps // self.gradient_interval) * (self.augmentation_count or 1)

    def iterate_parameters(self) -> Iterator[SamplingParameters]:
        def interpolate_knots(knots: Sequence[float] | np.ndarray) -> np.ndarray:
            # A single step uses the last knot, so that no noise remains.
            return np.interp(
                np.linspace(1, 0, self.steps)[::-1], np.linspace(0, 1, len(knots)), knots
            )

        sigma, guidance_scale = (
            np.exp(interpolate_knots(np.log(knots)))
            for knots in (self.sigma, self.classifier_guidance_scale)
        )
        columns = (
            sigma,
            guidance_scale,
            interpolate_knots(self.proximity_weight),
            interpolate_knots(self.cfg_scale),
            interpolate_knots(self.noise_resample_ratio),
        )
        return (SamplingParameters(*row) for row in np.stack(columns, 1).tolist())


# Tuned on validation images of Fashion-MNIST, and checked on those of MNIST and BreastMNIST.
_CONDITIONAL_SCHEDULE = SamplingSchedule(
    steps=20,
    sigma=(1.1, 0.74, 0.37, 0.12),
    classifier_guidance_scale=(0.2, 0.075, 0.011),
    proximity_weight=(0.45, 0.215, 0.0),
    cfg_scale=(1.6, 0.6, 0.0),
    gradient_interval=2,
)
# Tuned on validation images of Cats vs Dogs, with google/ddpm-cifar10-32.
_UNCONDITIONAL_SCHEDULE = SamplingSchedule(
    steps=8,
    sigma=(0.55, 0.38, 0.22, 0.06),
    classifier_guidance_scale=(0.13, 0.08, 0.02),
    augmentation_count=3,
    gradient_blur_sigma=0.5,
    detail_threshold=0.2,
)


def select_schedule(denoiser: Denoiser, steps: int | None) -> SamplingSchedule:
    schedule = _CONDITIONAL_SCHEDULE if denoiser.classes else _UNCONDITIONAL_SCHEDULE
    scale = compute_noise_scale(denoiser)
    sigma, guidance_scale = (
        tuple(scale * knot for knot in knots)
        for knots in (schedule.sigma, schedule.classifier_guidance_scale)
    )
    return replace(
        schedule,
        steps=steps or schedule.steps,
        sigma=sigma,
        classifier_guidance_scale=guidance_scale,
    )


def compute_noise_scale(denoiser: Denoiser) -> float:
    """Return 1 if the classes differ in shape, and less if they are similar (medical images).

    Similar classes need less noise to change class, which preserves more of the reference.
    """
    if denoiser.wiener is None or not denoiser.classes:
        return 1.0
    means = denoiser.wiener.means
    return float(
        ((means[:-1] - means[-1]).square().mean().sqrt() / _FULL_NOISE_SEPARATION).clamp(
            _MIN_NOISE_SCALE, 1
        )
    )
