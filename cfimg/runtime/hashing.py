"""Content hashes of tensors and models, by which a run is identified."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from cfimg.runtime.devices import move_tensors


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """Return a hash of the tensors' shapes and bytes, in order."""
    combined = hashlib.sha256()
    for tensor in tensors:
        values = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        combined.update(repr(tuple(values.shape)).encode())
        combined.update(values.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return combined.hexdigest()[:12]


def hash_weights(model: torch.nn.Module) -> str:
    """Return a hash of every tensor in the model's state dict."""
    return hash_tensors(_get_weights(model))


def checksum_weights(model: torch.nn.Module) -> str:
    """Return a hash of each weight's row and column sums, which is many times faster to compute.

    It detects a change of the weights, but depends on the device and cannot identify a model.
    """
    sums = []
    for tensor in _get_weights(model):
        if tensor.ndim < 2 or not tensor.is_floating_point() or tensor.layout != torch.strided:
            sums.append(tensor)
        else:
            sums += tensor.sum([*range(1, tensor.ndim)], dtype=torch.float32), tensor.sum(0)
    return hash_tensors(move_tensors(sums, "cpu"))


def _get_weights(model: torch.nn.Module) -> list[Tensor]:
    return [value for value in tree_leaves(model.state_dict()) if isinstance(value, Tensor)]
