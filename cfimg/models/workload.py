"""Operation counts of a model, which determine its batch size and the use of bfloat16."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cfimg.data.pixels import Shape
from cfimg.runtime.devices import get_free_memory, has_bfloat16

_CACHED_PIXELS = 2**16 + 2**15
_MIN_WEIGHT_REUSE = 1000  # multiplications per weight and call that amortize fetching it
_BYTES_PER_OUTPUT = 40  # upper bound for normalization, activation and gradients


class Workload(TorchFunctionMode):
    """Counts multiplications, outputs and weights of convolutions and linear layers, per image.

    Unlike timings, counts give the same batch size and precision in every run.
    """

    def __init__(self, image_count: int, shape: Shape) -> None:
        super().__init__()
        self._image_count, self._shape = image_count, shape
        self.multiplication_count = self.output_count = self.weight_count = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.conv2d, torch.nn.functional.linear) and len(args) > 1:
            outputs = result.numel() // self._image_count
            self.output_count += outputs
            self.multiplication_count += outputs * math.prod(args[1].shape[1:])
            self.weight_count += args[1].numel()
        return result

    def estimate_batch_size(self, device: torch.device) -> int:
        """Return the batch size that fits in half the free GPU memory, or in the CPU cache."""
        value_count = math.prod(self._shape)
        footprint = _BYTES_PER_OUTPUT * (2 * value_count + (self.output_count or 64 * value_count))
        if device.type == "cuda":
            # A power of two, so that small changes in free memory do not change the results.
            return min(2**14, 2 ** int(math.log2(max(1, get_free_memory(device) / 2 / footprint))))
        cache_size = min(
            _CACHED_PIXELS // math.prod(self._shape[1:]), 2**23 // max(1, self.output_count)
        )
        amortized_size = min(
            _MIN_WEIGHT_REUSE * self.weight_count // max(1, self.multiplication_count),
            2**30 // footprint,
        )
        return max(1, min(max(cache_size, amortized_size), 2**14, 2**21 // value_count))

    def gains_from_bfloat16(self, device: torch.device, image_count: int) -> bool:
        """Return whether bfloat16 is faster. False for small batches or thin layers (MobileNet)."""
        is_dense = device.type == "cuda" or self.multiplication_count >= 100 * self.output_count
        return (
            has_bfloat16(device) and is_dense and self.multiplication_count * image_count >= 10**8
        )
