"""The paper's optimizer (App. G.1), used as the baseline."""

from dataclasses import replace

import torch
from torch import Tensor

from cfimg.domains.spaces import LogitSpace
from cfimg.options.methods import PaperAdamOptions
from cfimg.search.problem import SearchProblem, Solution

STEPS = 1000
LEARNING_RATE = 0.05


def run_paper_adam(problem: SearchProblem, options: PaperAdamOptions) -> Solution:
    """Minimize (z − m)ᵀΣ⁻¹(z − m) − γ log p(target) with plain Adam, starting at the reference.

    γ is `options.loss_weight`. The last iterate is returned, valid or not. The paper never
    optimizes in pixel space, so its Wachter baseline uses L2 between pixel logits.
    """
    geometry = problem.geometry
    if geometry.is_box_constrained:
        space = LogitSpace(problem.references.shape[1:])
        problem = problem.with_geometry(
            replace(geometry, space=space), space.encode(problem.references)
        )
    # The fused optimizer reads a strided view, such as a VAE's mean, in the wrong order.
    points = problem.geometry.space.encode(problem.references).contiguous()
    steps = options.steps or STEPS

    def compute_loss(logits: Tensor, batch: slice) -> Tensor:
        return options.loss_weight * problem.objective.select(batch).compute_loss(logits)

    optimizer = torch.optim.Adam([points], LEARNING_RATE, fused=True)
    for _ in range(steps):
        images, vjp = problem.decode(points, quantize=False)
        _, gradient = problem.gradient_model.compute_gradient(images, compute_loss)
        gradient = vjp(gradient).nan_to_num_(0.0, 0.0, 0.0)
        points.grad = gradient.add_(geometry.covariance.solve(points - problem.center), alpha=2)
        optimizer.step()
        problem.update_progress(len(points) / steps)

    images, _ = problem.decode(points)
    if geometry.is_box_constrained:
        points = geometry.space.encode(problem.decode(points, quantize=False)[0])
    reason = f"after {steps} steps at a fixed loss weight: raise loss_weight, or use search adam"
    return Solution(images, steps, reason, points)
