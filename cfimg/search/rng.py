"""Random numbers that are seeded per image, and therefore independent of the batch."""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

from cfimg.runtime.devices import move_tensors


class PerSampleGenerator:
    """One random stream per image, seeded by `seeds`, its pixels and `sample_indices` [N].

    Values are generated on the CPU, so that they are identical on every device.
    """

    def __init__(self, images: Tensor, sample_indices: Tensor, *seeds: int) -> None:
        pixels = (images * 255).round().to(torch.uint8).contiguous()
        pixels, sample_indices = move_tensors((pixels, sample_indices), "cpu")
        keys = zip(map(zlib.crc32, pixels.numpy()), sample_indices.tolist(), strict=True)
        self._streams = [np.random.default_rng([*seeds, *key]) for key in keys]
        self._device = images.device

    def sample_normal(self, *shape: int) -> Tensor:
        """Return standard normal samples [N, *shape]."""
        samples = [stream.standard_normal(shape, np.float32) for stream in self._streams]
        return torch.from_numpy(np.stack(samples)).to(self._device)

    def sample_uniform(self, *shape: int) -> Tensor:
        """Return uniform samples in [−1, 1], [N, *shape]."""
        return (self.sample_normal(*shape) / math.sqrt(2)).erf()
