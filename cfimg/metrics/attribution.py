"""Attribution maps: integrated gradients from each reference to its counterfactual."""

import torch
from torch import Tensor

from cfimg.errors import CfimgError
from cfimg.models.adapter import MARGIN_TOLERANCE, ZERO_GRADIENT_MESSAGE, ModelAdapter
from cfimg.models.black_box import Model
from cfimg.objectives import Objective
from cfimg.record import Record
from cfimg.runtime.devices import move_tensors
from cfimg.runtime.torch_state import use_default_tensor_type

_INITIAL_INTERVAL_COUNT, _MAX_INTERVAL_COUNT = 16, 2048
_COMPLETENESS_TOLERANCE = 0.01


class ZeroGradientError(CfimgError):
    """The log-odds change along a path on which their gradient is zero."""


@use_default_tensor_type()
def evidence(result: Record, model: Model) -> Tensor:
    """Return attribution maps [N, H, W]: integrated gradients of the target's log-odds.

    A pixel's attribution is its change times its mean gradient along the straight path from the
    reference to the counterfactual, summed over channels. Nothing is rescaled: each path's number
    of intervals is doubled, up to 2,048, until its map sums to the log-odds gain within 1%. For a
    regression model it sums to the distance gained toward the range, in the output's unit.
    Args:
        result: N counterfactual images.
        model: The differentiable classifier whose output is attributed.
    """
    result.domain.require_images("an attribution map")
    with result.get_adapter(model) as adapter:
        classifier, device = adapter.prepare("float32", len(result)), adapter.device
        start, end = result.references.to(device), result.images.to(device)
        objective = result.objective.without_threshold().to(device)
        start_log_odds, end_log_odds = (
            objective.compute_log_odds(classifier.compute_outputs(x)) for x in (start, end)
        )
        gain, change = end_log_odds - start_log_odds, end - start
        active = result.change.flatten(1).any(1).nonzero()[:, 0].cpu()

        def average_active(positions: Tensor) -> Tensor:
            rows = active.to(device)
            paths = start[rows], change[rows], objective.select(rows)
            return _average_over_path(classifier, *paths, positions.to(device))

        # With the trapezoid rule, each doubling reuses all earlier points.
        interval_count = _INITIAL_INTERVAL_COUNT
        interior = average_active(torch.arange(1, interval_count) / interval_count)
        estimates = interior.lerp(average_active(torch.tensor([0.0, 1.0])), 1 / interval_count)
        maps = torch.zeros(start[:, 0].shape)
        maps[active], gain, scales = move_tensors((estimates, gain, objective.scales), "cpu")
        if (~maps.flatten(1).any(1) & (gain.abs() > MARGIN_TOLERANCE)).any():
            raise ZeroGradientError(
                f"cannot compute an attribution map, since {ZERO_GRADIENT_MESSAGE}"
            )
        while interval_count < _MAX_INTERVAL_COUNT:
            error = (maps[active].sum((1, 2)) - gain[active]).abs()
            if not len(active := active[error > _COMPLETENESS_TOLERANCE * gain[active].abs()]):
                break
            midpoints = (torch.arange(interval_count) + 0.5) / interval_count
            maps[active] = (maps[active] + average_active(midpoints).cpu()) / 2
            interval_count *= 2
    return (maps * scales[:, None, None]).to(result.valid.device)


def _average_over_path(
    classifier: ModelAdapter, start: Tensor, change: Tensor, objective: Objective, positions: Tensor
) -> Tensor:
    """Return change × gradient, [N, H, W], averaged over `positions` in [0, 1] on each path."""
    gradient_sum, position_count = torch.zeros_like(change), len(positions)
    point_count, batch_size = len(start) * position_count, classifier.batch_size
    for offset in range(0, point_count, batch_size):
        flat_indices = torch.arange(
            offset, min(offset + batch_size, point_count), device=start.device
        )
        indices = flat_indices // position_count
        fractions = positions[flat_indices % position_count].view(-1, 1, 1, 1)
        points = torch.addcmul(start[indices], fractions, change[indices])
        _, gradient = classifier.compute_gradient(points, objective.select(indices).score_batch)
        gradient_sum.index_add_(0, indices, gradient)
    return (gradient_sum * change).sum(1) / position_count
