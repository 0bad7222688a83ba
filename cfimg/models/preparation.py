"""A faster model for gradient steps. Its calls are intercepted, so it is not copied or changed."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_RELU_FUNCTIONS = {functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_}
_RELU_FUNCTIONS |= {torch.ops.aten.relu.default, torch.ops.aten.relu_.default}  # torch.export
_SOFTPLUS_THRESHOLD = 20.0  # torch's default, above which the derivative is 1

Layer = tuple[Tensor, Tensor | None]  # weight and bias


class ModelTrace(TorchFunctionMode):
    """Records the convolutions, linear layers, batch normalizations and ReLUs of a forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Layer, Tensor]] = []  # with the output
        self._normalizations: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the input
        self._use_counts: Counter[int] = Counter()
        self._relu_scales: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _RELU_FUNCTIONS and args:
            self._relu_scales.append(args[0].float().std(correction=0))
        result = func(*args, **kwargs)
        if _has_parameters(func, args):
            self._calls.append(((args[1], args[2]), result))
            self._use_counts[id(result)] = 0  # a freed tensor may have had this id
            self._normalizations.pop(id(result), None)
        if func is functional.batch_norm and not kwargs["training"]:
            self._normalizations[id(args[0])] = _to_scale_and_shift(*args[1:], **kwargs)
        if result is None or (
            isinstance(result, Tensor | tuple | list) and type(result) is not torch.Size
        ):
            for argument in (*args, *kwargs.values()):
                self._use_counts.update(
                    map(id, argument if type(argument) in (list, tuple) else [argument])
                )
        return result

    def get_relu_scales(self) -> list[float]:
        """Return the standard deviation of each ReLU's input, in call order."""
        return torch.stack(self._relu_scales).tolist() if self._relu_scales else []

    def get_weights(self) -> list[Tensor]:
        return [weight for (weight, _), _ in self._calls]

    def create_layers(self, dtype: torch.dtype) -> tuple[dict[int, Layer], set[int]]:
        """Return new layers by the id of their old weight, and the ids of the folded ones.

        A batch normalization y ↦ sy + t is folded if nothing else reads the convolution's output y.
        """
        layers, folded_ids = {}, set()
        for (weight, bias), output in self._calls:
            if self._use_counts[key := id(weight)] > 1 or (
                weight.ndim == 2 and weight.dtype == dtype
            ):
                continue
            if weight.ndim == 4:
                if id(output) in self._normalizations and self._use_counts[id(output)] == 1:
                    scale, shift = self._normalizations[id(output)]
                    weight = weight * scale.view(-1, 1, 1, 1)
                    bias = shift if bias is None else shift + scale * bias
                    folded_ids.add(key)
                weight = weight.to(memory_format=torch.channels_last)
            layers[key] = (
                weight.detach().to(dtype),
                bias if bias is None else bias.detach().to(dtype),
            )
        return layers, folded_ids


class PreparedModel:
    """The replacements for one model's calls, which apply inside `with prepared.activate():`.

    Convolutions are channels-last and include their batch normalization, and weights are stored in
    `dtype`. In float32 the outputs differ from the model's by rounding alone.
    """

    def __init__(self, trace: ModelTrace, dtype: torch.dtype) -> None:
        self.layers, self.folded_ids = trace.create_layers(dtype)
        self.relu_scales = trace.get_relu_scales()
        self._weights = trace.get_weights()  # referenced, so that their ids stay unique

    def activate(self, smoothing: float = 0.0) -> TorchFunctionMode:
        """Return the context of one forward pass.

        With `smoothing` w > 0, a ReLU's derivative is sigmoid(x / (w · std x)), where std x is
        fixed for each layer. Such a gradient stays accurate over a longer step.
        """
        return _PreparedMode(self, smoothing)


class _PreparedMode(TorchFunctionMode):
    def __init__(self, model: PreparedModel, smoothing: float) -> None:
        super().__init__()
        self._model = model
        self._relu_widths = (smoothing * scale for scale in model.relu_scales)
        self._folded_output: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _RELU_FUNCTIONS and args and (width := next(self._relu_widths, 0)) > 0:
            return _SmoothedRelu.apply(args[0], width)
        if func is functional.batch_norm and args[0] is self._folded_output:
            return args[0]
        if func is Tensor.view and not isinstance(args[-1], torch.dtype) and not kwargs:
            return args[0].reshape(*args[1:])  # channels-last activations have no flat view
        if _has_parameters(func, args) and (key := id(args[1])) in self._model.layers:
            result = func(args[0], *self._model.layers[key], *args[3:], **kwargs or {})
            self._folded_output = result if key in self._model.folded_ids else None
            return result
        return func(*args, **kwargs or {})


class _SmoothedRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, width: float) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.width = width
        return inputs.relu()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        compute_vjp = torch.ops.aten.softplus_backward  # gradient · sigmoid(βx), in one kernel
        return compute_vjp(gradient, *ctx.saved_tensors, 1 / ctx.width, _SOFTPLUS_THRESHOLD), None


def _has_parameters(func: Callable[..., Any], args: Any) -> bool:
    """Return whether the call is a convolution or a linear layer whose weight is not computed."""
    is_layer = func is torch.conv2d or func is functional.linear
    return is_layer and len(args) > 2 and type(args[1]) is nn.Parameter


def _to_scale_and_shift(
    mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, **_: Any
) -> tuple[Tensor, Tensor]:
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - scale * mean
