"""Wrapping a plain function as a module. It is differentiable if it uses only torch operations."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from cfimg.errors import require

Model = nn.Module | Callable[[Any], Any] | Any
InputConverter = Callable[[Tensor], Any]


class BlackBox(nn.Module):
    """Calls `function` on the inputs, after the optional `convert_inputs`."""

    def __init__(
        self, function: Callable[[Any], Any], convert_inputs: InputConverter | None = None
    ) -> None:
        super().__init__()
        self.function, self.convert_inputs = function, convert_inputs
        self.may_call_training_modules = True

    def forward(self, inputs: Tensor) -> Any:
        inputs = self.convert_inputs(inputs) if self.convert_inputs else inputs
        if not self.may_call_training_modules:
            return self.function(inputs)
        with _eval_mode_on_call(getattr(self.function, "__self__", None)) as modules:
            output = self.function(inputs)
        self.may_call_training_modules = bool(modules)
        return output


def as_function(model: Model) -> Callable[[Any], Any]:
    """Return an estimator's `predict_proba`, or else `model`, which must be callable."""
    function = getattr(model, "predict_proba", model)
    require(
        callable(function),
        f"model must be an nn.Module or a function, got {type(model).__name__}",
    )
    return function


def as_module(model: Model, convert_inputs: InputConverter | None = None) -> nn.Module:
    if isinstance(model, BlackBox) and convert_inputs:
        model = model.function
    elif isinstance(model, nn.Module):
        return model
    return BlackBox(as_function(model), convert_inputs)


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Switch to evaluation mode temporarily, without `eval`, which raises on exported modules.

    The mode is restored with `train`, where modules such as LeViT's attention clear a cache.
    """
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
            if isinstance(module, BlackBox):
                module.may_call_training_modules = True
        yield
    finally:
        for module, is_training in modes.items():  # parents first, as `train` is recursive
            if module.training != is_training:
                with suppress(NotImplementedError):
                    module.train(is_training)
                module.training = is_training


@contextmanager
def _eval_mode_on_call(owner: object) -> Iterator[list[nn.Module]]:
    """Switch each module to evaluation mode when it is called. Yield the switched modules."""
    thread, switched_modules = threading.get_ident(), []
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*global hooks")  # torch.compile warns about this hook

        def switch_to_eval_mode(module: nn.Module, _: object = None) -> None:
            if module.training and threading.get_ident() == thread:
                switched_modules.append(module)
                stack.enter_context(evaluation_mode(module))

        if isinstance(owner, nn.Module):  # the function is a bound method
            switch_to_eval_mode(owner)
        stack.enter_context(register_module_forward_pre_hook(switch_to_eval_mode))
        yield switched_modules
