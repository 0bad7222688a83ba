"""Context managers that set torch's global state, and restore the caller's exactly."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_backends: Any = torch.backends
_FP32_KERNELS = (
    _backends.cudnn.conv,
    _backends.cudnn.rnn,
    _backends.cuda.matmul,
    _backends.mkldnn.matmul,
    _backends.mkldnn.conv,
    _backends.mkldnn.rnn,
)


@contextmanager
def use_default_tensor_type() -> Iterator[None]:
    """Create tensors in float32 on the CPU, whatever defaults the caller has set.

    It decorates every public function.
    """
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def strict_float32_mode(device: torch.device, cudnn: bool = True) -> Iterator[None]:
    """Run in deterministic IEEE float32 under `no_grad`, without autocast or inference mode."""
    with ExitStack() as stack:

        def set_temporarily(owner: Any, name: str, value: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        # TF32, the default for CUDA convolutions, is inexact enough to change validity.
        if hasattr(_backends, "_get_fp32_precision_state"):  # it also records what is inherited
            stack.callback(
                _backends._set_fp32_precision_state, _backends._get_fp32_precision_state()
            )
        else:  # torch 2.11
            for kernels in _FP32_KERNELS:
                stack.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
        # torch's legacy flags, which `cudnn.flags` reads, must match `fp32_precision`.
        with suppress(RuntimeError):  # raised if the caller's flags already conflict
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            set_temporarily(_backends.cudnn, "allow_tf32", False)
        for kernels in _FP32_KERNELS:
            kernels.fp32_precision = "ieee"
        set_temporarily(_backends.cudnn, "benchmark", False)
        if device.type == "cuda":
            set_temporarily(_backends.cudnn, "enabled", cudnn and _backends.cudnn.enabled)
            set_temporarily(torch.utils.deterministic, "fill_uninitialized_memory", False)
            if not torch.get_deterministic_debug_mode():  # setting it imports the compiler
                stack.callback(torch.set_deterministic_debug_mode, "default")
                torch.set_deterministic_debug_mode("warn")
        stack.enter_context(use_default_tensor_type())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        yield
