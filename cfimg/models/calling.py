"""Detecting a model's input device, dtype, channel count and batch size by trial calls."""

import copy
import inspect
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor, fx, nn

from cfimg.data.pixels import format_shape
from cfimg.errors import CfimgError, summarize_error
from cfimg.models.black_box import BlackBox, evaluation_mode
from cfimg.models.outputs import ModelOutputError, find_scores_entry, to_scores

_CPU = torch.device("cpu")
_COMMON_BATCH_SIZES = (4, 8, 10, 16, 32, 50, 64, 100, 128, 256)
_MAX_PROBE_VALUES = 2**18  # larger batches are too slow to try on a model that may just be broken


class ModelForwardError(CfimgError):
    """The model's forward pass raises on inputs of this shape."""


@dataclass(frozen=True)
class CallConfig:
    """A module and the input format that it requires.

    Attributes:
        module: The user's module, or a float32 copy of it on `device`.
        channel_count: Gray images are repeated to this many channels.
        fixed_batch_size: The only batch size that the module accepts, or None.
        entry: The key or index of the scores, if the module returns several values.
    """

    module: nn.Module
    device: torch.device
    channel_count: int
    dtype: torch.dtype = torch.float32
    fixed_batch_size: int | None = None
    entry: str | None = None

    def prepare_inputs(self, inputs: Tensor) -> Tensor:
        """Return a padded copy of at most one batch. A model may normalize it in place."""
        if padding := (self.fixed_batch_size or len(inputs)) - len(inputs):
            inputs = torch.cat([inputs, inputs[-1:].expand(padding, *inputs.shape[1:])])
        inputs = inputs.expand(-1, self.channel_count, *inputs.shape[2:])
        return inputs.to(self.device, self.dtype, copy=True)


def find_call_config(
    model: nn.Module, probe: Tensor, device: torch.device, batch_size: int | None, error_hint: str
) -> CallConfig:
    """Return the first configuration in which `model` returns one row of scores per input.

    Args:
        probe: Trial inputs [N, *shape].
        batch_size: The requested batch size, tried as a fixed batch size.
        error_hint: Appended to the error if no configuration works.
    """
    errors = []
    for config in _list_candidates(model, probe, device, batch_size):
        try:
            with evaluation_mode(config.module):
                inputs = config.prepare_inputs(probe[: config.fixed_batch_size])
                output = config.module(inputs)
                config = replace(config, entry=find_scores_entry(output))
                to_scores(output, config.entry, len(inputs))
                if config.fixed_batch_size is None:  # the probe's size may be the only one
                    config.module(config.prepare_inputs(probe[:1]))
            return config
        except (torch.OutOfMemoryError, ModelOutputError):
            raise
        except Exception as error:  # user code may raise any exception
            errors.append(error)
    body = getattr(model, "body", model)
    with suppress(TypeError, ValueError):  # it has no signature
        forward = body.function if isinstance(body, BlackBox) else getattr(body, "forward", body)
        if len(names := [*inspect.signature(forward).parameters]) > 1:
            error_hint += (
                f"; its forward takes ({', '.join(names[:3])}), so if it needs more than images, "
                "wrap it: lambda images: model(images, other_input)"
            )
    raise ModelForwardError(
        f"the model fails on {format_shape(probe.shape[1:])} inputs "
        f"({summarize_error(errors[0])}): {error_hint}"
    ) from errors[0]


def _list_candidates(
    model: nn.Module, probe: Tensor, device: torch.device, batch_size: int | None
) -> Iterator[CallConfig]:
    """Yield configurations, the most common first."""
    channel_counts = (1, 3) if probe.ndim == 4 and probe.shape[1] == 1 else probe.shape[1:2]
    common_sizes = (n for n in _COMMON_BATCH_SIZES if n * probe[0].numel() <= _MAX_PROBE_VALUES)
    fixed_sizes = [*_get_exported_batch_sizes(model), batch_size, len(probe), 1, *common_sizes]
    if any(isinstance(module, BlackBox) for module in model.modules()):
        # A function cannot be moved or converted, and receives CPU inputs if it accepts them.
        gpus = [torch.device("cuda")] * torch.cuda.is_available()
        devices, dtypes = [_CPU, device, *gpus], [torch.float32, torch.float64]
    else:  # a module that goes through NumPy, or creates CPU tensors, runs only on the CPU
        devices, dtypes = [device, _CPU], [torch.float32]
    get_copy = cache(partial(copy_to_device, model))
    axes = (dict.fromkeys([None, *fixed_sizes]), dtypes, dict.fromkeys(devices), channel_counts)
    for size, dtype, input_device, channel_count in itertools.product(*axes):
        yield CallConfig(get_copy(input_device), input_device, channel_count, dtype, size)


def _get_exported_batch_sizes(model: nn.Module) -> list[int]:
    graphs = (module.graph for module in model.modules() if isinstance(module, fx.GraphModule))
    values = (n.meta.get("val") for graph in graphs for n in graph.find_nodes(op="placeholder"))
    return [v.shape[0] for v in values if isinstance(v, Tensor) and isinstance(v.shape[0], int)]


def copy_to_device[Module: nn.Module](model: Module, device: torch.device) -> Module:
    """Return a float32 copy on `device` that autograd can use, or `model` if none is needed."""
    if all(
        tensor.device == device
        and not tensor.is_inference()
        and (tensor.dtype == torch.float32 or not tensor.is_floating_point())
        for tensor in itertools.chain(model.parameters(), model.buffers())
    ):
        return model
    # Pruning and weight normalization leave non-leaf tensors, on which deepcopy raises.
    attributes = (value for module in model.modules() for value in vars(module).values())
    non_leaves = [value for value in attributes if isinstance(value, Tensor) and value.grad_fn]
    try:
        with torch.inference_mode(False):
            copies = {id(tensor): tensor.detach().clone() for tensor in non_leaves}
            model = copy.deepcopy(model, copies).to(device, torch.float32)
    except (RuntimeError, TypeError) as error:
        raise CfimgError(
            f"the model cannot be copied to float32 on {device} ({summarize_error(error)}): "
            "convert it yourself, with model.to(device, torch.float32)"
        ) from error
    for module in model.modules():
        if isinstance(module, fx.GraphModule):  # its graph hard-codes tensor devices
            for node in module.graph.nodes:
                node.args, node.kwargs = fx.node.map_aggregate(
                    (node.args, node.kwargs), lambda v: device if isinstance(v, torch.device) else v
                )
            module.recompile()
    return model
