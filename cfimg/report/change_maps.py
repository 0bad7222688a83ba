"""Pixel changes as signed maps."""

from collections.abc import Iterable

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import FuncNorm
from torch import Tensor

CHANGE_COLORMAP, ATTRIBUTION_COLORMAP = "RdBu_r", "PRGn"


def compute_signed_map(change: Tensor) -> Tensor:
    """Reduce `change` [N, C, H, W] to [N, H, W]: the channel RMS, signed as the channel sum.

    Opposite changes in two channels do not cancel. For grayscale the result is `change` itself.
    """
    magnitude = change.square().mean(1).sqrt()
    return torch.where(change.sum(1) < 0, -magnitude, magnitude)


def create_color_scale(
    changes: Iterable[Tensor], colormap_name: str = CHANGE_COLORMAP
) -> ScalarMappable:
    """Return one diverging color scale for all `changes`, up to their maximum magnitude.

    The scale is a signed square root, so that Wachter's low-amplitude noise stays visible next to a
    change ten times as large.
    """
    limit = max(1 / 255, *(float(compute_signed_map(change).abs().max()) for change in changes))
    sqrt_and_inverse = (lambda v: np.sign(v) * np.sqrt(np.abs(v)), lambda v: v * np.abs(v))
    return ScalarMappable(FuncNorm(sqrt_and_inverse, -limit, limit), colormaps[colormap_name])


def get_colorbar_ticks(scale: ScalarMappable) -> list[float]:
    """Return zero and three round values on each side, about evenly spaced along the bar."""
    round_values = [digit / 10**power for power in range(-2, 6) for digit in (8, 6, 5, 4, 3, 2, 1)]
    limit = scale.get_clim()[1]
    ticks = [max(v for v in round_values if v <= limit * fraction) for fraction in (0.12, 0.45, 1)]
    return sorted([0, *ticks, *(-tick for tick in ticks)])
