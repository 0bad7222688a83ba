"""The Muon optimizer, which trains the denoiser in minutes on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

_ADAM_LR_RATIO = 0.3  # relative to Muon's learning rate
_MOMENTUM, _ADAM_BETAS = 0.95, (0.9, 0.99)
_WARMUP_FRACTION, _DECAY_FRACTION = 0.02, 2 / 3  # decaying to 0 acts as weight averaging
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


def create_muon_and_scheduler(
    network: nn.Module, muon_parameters: list[nn.Parameter], lr: float, step_count: int
) -> tuple["MuonAdam", LambdaLR]:
    """Return a `MuonAdam` (Adam for all but `muon_parameters`) and a trapezoidal LR schedule."""
    adam_parameters = [
        p for p in network.parameters() if all(p is not other for other in muon_parameters)
    ]
    groups = [
        {"params": muon_parameters, "muon": True, "lr": lr},
        {"params": adam_parameters, "muon": False, "lr": _ADAM_LR_RATIO * lr},
    ]
    optimizer = MuonAdam(groups, {})

    def compute_lr_factor(step: int) -> float:
        return max(
            0,
            min(
                (step + 1) / (_WARMUP_FRACTION * step_count + 1),
                1,
                (1 - step / step_count) / _DECAY_FRACTION,
            ),
        )

    return optimizer, LambdaLR(optimizer, compute_lr_factor)


class MuonAdam(torch.optim.Optimizer):
    """Muon for parameter groups with `muon=True`, and Adam for the others.

    torch.optim.Muon accepts only matrices, and computes in bfloat16, which many CPUs must emulate.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                direction = (_compute_muon_update if group["muon"] else _compute_adam_update)(
                    parameter, self.state[parameter]
                )
                parameter.sub_(direction * group["lr"])
        return loss


def _compute_muon_update(parameter: nn.Parameter, state: dict[str, Tensor]) -> Tensor:
    """Return (MMᵀ)^(−½) M for the Nesterov momentum M, by Newton–Schulz iteration on MMᵀ."""
    assert parameter.grad is not None
    if not state:
        state["moment"] = torch.zeros_like(parameter)
    state["moment"].lerp_(parameter.grad, 1 - _MOMENTUM)
    moment = parameter.grad.lerp(state["moment"], _MOMENTUM).flatten(1)
    moment = moment / (moment.norm() + 1e-12)
    gram, (a, b, c) = moment @ moment.T, _NEWTON_SCHULZ_COEFFICIENTS
    inverse_sqrt = identity = torch.eye(len(gram), device=gram.device)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        factor = torch.addmm(a * identity + b * gram, gram, gram, alpha=c)
        inverse_sqrt, gram = factor @ inverse_sqrt, factor @ gram @ factor
    return (inverse_sqrt @ moment).view(parameter.shape)


def _compute_adam_update(parameter: nn.Parameter, state: dict[str, Tensor]) -> Tensor:
    """Return the Adam update without bias correction, since the two biases nearly cancel."""
    assert parameter.grad is not None
    if not state:
        state["moment"], state["square"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
    second_moment = state["square"].lerp_(parameter.grad.square(), 1 - _ADAM_BETAS[1])
    return state["moment"].lerp_(parameter.grad, 1 - _ADAM_BETAS[0]) / (second_moment.sqrt() + 1e-8)
