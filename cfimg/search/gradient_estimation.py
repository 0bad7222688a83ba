"""Gradient estimation for models that are not differentiable."""

from collections.abc import Callable

import torch
from torch import Tensor

from cfimg.search.augmentation import gaussian_blur_relative
from cfimg.search.rng import PerSampleGenerator

_PROBE_COUNT, _PROBE_SIZE = 8, 0.3
_PROBE_SIGMA = 0.1  # as a fraction of the image side


def estimate_gradient_spsa(
    compute_margins: Callable[[Tensor], Tensor], masks: Tensor, generator: PerSampleGenerator
) -> Tensor:
    """Return an SPSA estimate [N, 1, H, W] of the gradient of `compute_margins`, up to scale."""
    gradient = torch.zeros_like(masks)
    for _ in range(_PROBE_COUNT):
        probe = (
            _PROBE_SIZE
            * gaussian_blur_relative(generator.sample_normal(*masks.shape[1:]), _PROBE_SIGMA).sign()
        )
        positive, negative = (
            compute_margins((masks + delta).clamp(0, 1)) for delta in (probe, -probe)
        )
        gradient += (positive - negative).nan_to_num(0.0, 0.0, 0.0).view(-1, 1, 1, 1) * probe
    return gradient
