"""Distances to the training images, and the outlier test that is based on them."""

import math
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from cfimg.data.pixels import to_float
from cfimg.data.splits import Split
from cfimg.priors.fitting import get_rows_per_chunk
from cfimg.runtime.neighbors import find_nearest_neighbors

MIN_OUTLIER_IMAGES = 100
_QUANTILE = 0.99
# Images that set the cutoff: as many as fit a budget of multiplications, within these limits.
_MULTIPLICATION_BUDGET, _MIN_QUERIES, _MAX_QUERIES = 2**33, 300, 2000
_MAX_COPIES = 8  # of one image, which are not its neighbors
_COPY_TOLERANCE = 0.5 / 255  # RMS difference; above the float32 error of a distance

_cutoffs: WeakKeyDictionary[Split, float] = WeakKeyDictionary()


def find_nearest_images(
    images: Tensor, data: Split, count: int, device: torch.device | None = None
) -> tuple[Tensor, Tensor]:
    """Return the L2 distances and indices of the nearest images, each [N, ≤ count] on `device`."""
    chunks = data.get_chunks(get_rows_per_chunk(math.prod(data.shape)) // 4)
    return find_nearest_neighbors(
        to_float(images.to(device)).flatten(1),
        (to_float(chunk.images.to(device)).flatten(1) for chunk in chunks),
        count,
    )


def flag_outliers(
    images: Tensor, data: Split, device: torch.device, distances: Tensor | None = None
) -> Tensor | None:
    """Return bool [N] on the CPU: whether an image is further from `data` than 99% of real ones.

    The distance is the L2 to the nearest image of `data`, and for a real image to the nearest other
    one. The result is None if `data` has fewer than `MIN_OUTLIER_IMAGES` images.

    Args:
        distances: [N]. Those of `images`, if they are known.
    """
    if len(data) < MIN_OUTLIER_IMAGES:
        return None
    if data not in _cutoffs:
        _cutoffs[data] = _compute_cutoff(data, device)
    if distances is None:
        distances = find_nearest_images(images, data, 1, device)[0][:, 0].cpu()
    return distances > _cutoffs[data]


def _compute_cutoff(data: Split, device: torch.device) -> float:
    dimension = math.prod(data.shape)
    count = min(_MAX_QUERIES, max(_MIN_QUERIES, _MULTIPLICATION_BUDGET // (len(data) * dimension)))
    queries = data.sample(count, seed=0).images
    distances = find_nearest_images(queries, data, _MAX_COPIES + 1, device)[0]
    is_copy = distances < _COPY_TOLERANCE * math.sqrt(dimension)
    return float(distances.where(~is_copy, distances[:, -1:]).amin(1).quantile(_QUANTILE))
