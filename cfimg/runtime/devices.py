"""Device selection, RNG state, memory and matrix products."""

import ctypes
import platform
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import cast

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from cfimg.errors import require

_MAX_MMAP_THRESHOLD = 2**25  # bytes; glibc always uses mmap for larger blocks
_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD = -3, -1  # from malloc.h


def configure_malloc() -> None:
    """Make glibc retain 256 MB of freed memory. It is process-wide, so only the CLI calls it.

    Otherwise activations are returned to the OS after every batch, and a search loses up to a third
    of its time to page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 8 * _MAX_MMAP_THRESHOLD)


def raise_mmap_threshold() -> None:
    """Free one large block, so that glibc raises its dynamic mmap threshold without `mallopt`."""
    torch.empty(_MAX_MMAP_THRESHOLD - 2**16, dtype=torch.uint8)


def resolve_model_device(name: str | torch.device) -> torch.device:
    """Return the classifier's device for `name`: "auto", "cpu", "cuda", "cuda:N" or "mps"."""
    name = str(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    require(
        re.fullmatch(r"cpu|(cuda|mps)(:\d+)?", name),
        f"device must be auto, cpu, cuda, cuda:N or mps, got {name!r}",
    )
    device = torch.device(name)
    if device.type == "cpu":
        return device
    require(
        (device.index or 0) < getattr(torch, device.type).device_count(),
        f"no device {name} is available: use cpu",
    )
    default_index = torch.cuda.current_device() if device.type == "cuda" else 0
    return torch.device(device.type, default_index if device.index is None else device.index)


def choose_device(name: str | torch.device) -> torch.device:
    """Return the device for cfimg's tensors: the model's, or the CPU for MPS (no float64)."""
    device = resolve_model_device(name)
    return torch.device("cpu") if device.type == "mps" else device


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the generators of the CPU and `device`. `torch.manual_seed` would seed every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def get_rng_state(device: torch.device) -> torch.Tensor:
    """Return the state of the default generator of `device`."""
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def fork_rng_state(device: torch.device) -> AbstractContextManager[None]:
    """Return a context manager that restores the generators of the CPU and `device` on exit."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def get_free_memory(device: torch.device) -> int:
    """Return the GPU's free bytes, including those that torch has reserved but not allocated."""
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def move_tensors[Tree](tree: Tree, device: torch.device | str) -> Tree:
    """Return nested lists, tuples and dicts with their tensors on `device`.

    Each copy from a GPU waits for it, so the tensors are packed into one.
    """
    leaves, structure = tree_flatten(tree)
    indices = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    packed = [i for i in indices if leaves[i].is_cuda and torch.device(device).type == "cpu"]
    if packed:
        parts = [leaves[i].contiguous().view(-1).view(torch.uint8) for i in packed]
        for i, part in zip(packed, torch.cat(parts).cpu().split([*map(len, parts)]), strict=True):
            leaves[i] = part.clone().view(leaves[i].dtype).view(leaves[i].shape)
    for i in indices:
        leaves[i] = leaves[i].to(device)
    return cast(Tree, tree_unflatten(leaves, structure))


def matmul_onednn(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return `left @ right`, optimized for large float32 matrices.

    On a CPU it runs as a 1 × 1 convolution in oneDNN. `@` uses MKL, which is half as fast on AMD
    processors.
    """
    if not left.is_cpu or left.dtype != torch.float32 or left.numel() * right.shape[1] < 10**8:
        return left @ right
    pixels = left.contiguous()[None, :, None].permute(0, 3, 1, 2)
    if right.T.is_contiguous():
        return torch.nn.functional.conv2d(pixels, right.T[:, :, None, None])[0, :, :, 0].T
    return torch.nn.functional.conv_transpose2d(pixels, right[:, :, None, None])[0, :, :, 0].T


class OomRetryBatcher:
    """Runs a function on batches, and halves `batch_size` when the device runs out of memory."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size

    def map_batches[Value](self, function: Callable[[slice], Value], row_count: int) -> list[Value]:
        values, start = [], 0
        while start < row_count:
            batch = slice(start, min(row_count, start + self.batch_size))
            try:
                values.append(function(batch))
            except torch.OutOfMemoryError:
                if batch.stop - start == 1:
                    raise
                self.batch_size = (batch.stop - start) // 2
            else:
                start = batch.stop
        return values
