"""Loading user-supplied weights into a `Network`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from cfimg.data.pixels import Shape
from cfimg.errors import CfimgError, require
from cfimg.models.networks import Network, NetworkSpec
from cfimg.options import require_choice

# State dicts may also contain loss class weights and Inception's auxiliary heads.
_TRAINING_ONLY_PREFIXES = ("loss", "criterion", "AuxLogits.", "aux1.", "aux2.")


def load_network_with_weights(
    spec: NetworkSpec, shape: Shape, path: Path, weights_key: str | None = None
) -> Network:
    """Build the variant of `spec` that matches the weights at `path`, and load all its tensors.

    The weights determine the channel count (1 or 3) and, for two classes, the output count (1 or
    2). Keys may have a prefix, such as Lightning's `model.`. `weights_key` selects one of several
    copies of the model.
    """
    weights = {_normalize_key(key): tensor for key, tensor in read_weights(path).items()}
    spec = replace(spec, aux_logits=False)
    mismatches = []
    for channels in (3,) if 3 in (shape[0], len(spec.mean), len(spec.std)) else (1, 3):
        for outputs in (2, 1) if spec.outputs == 2 else (spec.outputs,):
            network = Network(replace(spec, channels=channels, outputs=outputs), shape)
            state = network.body.state_dict()
            expected = {_normalize_key(key): tensor for key, tensor in state.items()}
            loaded = _extract_state_dict(weights, expected, weights_key)
            shapes = {key: tensor.shape for key, tensor in loaded.items()}
            bad_keys = [key for key, tensor in expected.items() if shapes.get(key) != tensor.shape]
            bad_keys += [key for key in loaded if key not in expected and key.endswith("weight")]
            if bad_keys := [key for key in bad_keys if not key.endswith("num_batches_tracked")]:
                mismatches.append((len(bad_keys), bad_keys[0]))
                continue
            state = {key: loaded.get(_normalize_key(key), tensor) for key, tensor in state.items()}
            network.body.load_state_dict(state)
            if channels == 3 or _accepts_shape(network.eval(), shape):
                return network.eval()
    count, key = min(mismatches)
    raise CfimgError(
        f"{path} does not match {spec.architecture} with {spec.outputs} classes (tensors that "
        f"differ: {count}, such as {key}): check the architecture and --classes"
    )


def _accepts_shape(network: Network, shape: Shape) -> bool:
    try:
        network(torch.zeros(1, *shape))
    except (RuntimeError, ValueError):
        return False
    return True


def read_weights(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a safetensors, state dict or Lightning file, without running code."""
    require(path.is_file(), f"there is no file {path}: check --classifier.weights")
    stored: Any
    try:
        if path.suffix.lower() == ".safetensors":
            stored = safetensors.torch.load_file(path)
        else:
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except (UnpicklingError, SafetensorError, RuntimeError, EOFError, LookupError) as error:
        raise CfimgError(
            f"{path} is corrupt, or contains objects that could run code: "
            "save the weights alone, with torch.save(model.state_dict(), FILE)"
        ) from error
    require(isinstance(stored, dict), f"{path} contains no state dict: save model.state_dict()")
    return dict(_flatten_tensors(stored))


def _flatten_tensors(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten_tensors(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            yield f"{prefix}{key}", value


def _normalize_key(key: str) -> str:
    """Remove torch.compile's `_orig_mod.`, and the dot in `norm.1` of legacy DenseNet keys."""
    return re.sub(r"(denselayer\d+\.(?:norm|conv))\.(?=\d)", r"\1", key.replace("_orig_mod.", ""))


def _extract_state_dict(
    weights: dict[str, Tensor], expected: dict[str, Tensor], weights_key: str | None
) -> dict[str, Tensor]:
    """Return one copy of the model from `weights`, with the unprefixed keys of `expected`."""
    first_key = next(iter(expected), "")
    prefixes = [k.removesuffix(first_key) for k in weights if f".{k}".endswith(f".{first_key}")]
    # An exponential moving average may leave out the buffers.
    parameter_keys = [key for key in expected if key.endswith(("weight", "bias"))]
    complete_prefixes = (p for p in prefixes if all(p + k in weights for k in parameter_keys))
    copies = {prefix.removesuffix(".") or ".": prefix for prefix in complete_prefixes}
    if weights_key is not None and copies:
        require_choice("--classifier.weights-key", weights_key, copies)
    prefix = copies.get(weights_key or "", min([*copies.values()] or prefixes or [""], key=len))
    other_prefixes = tuple(other for other in copies.values() if other != prefix)
    pairs = ((other + key, prefix + key) for other in other_prefixes for key in parameter_keys)
    require(
        weights_key or all(torch.equal(weights[a], weights[b]) for a, b in pairs),
        f"the weights hold the model more than once, under {' and '.join(copies)}: "
        f"choose with --classifier.weights-key {max(copies, key=len, default='')}",
    )
    nested_prefixes = tuple(other for other in other_prefixes if other.startswith(prefix))
    state = {
        key.removeprefix(prefix): tensor
        for key, tensor in weights.items()
        if key.startswith(prefix) and not key.startswith(nested_prefixes)
    }
    unused_keys = {k for k in state if k not in expected and k.startswith(_TRAINING_ONLY_PREFIXES)}
    return {key: tensor for key, tensor in state.items() if key not in unused_keys}
