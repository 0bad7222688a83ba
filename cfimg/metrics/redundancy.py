"""Redundancy: the changed units (pixels or columns) that can each be reverted with no effect."""

import torch
from torch import Tensor

from cfimg.models.adapter import ModelAdapter
from cfimg.record import Record
from cfimg.runtime.devices import move_tensors

# A unit must be probed if this multiple of its first-order effect reaches the margin.
_EFFECT_SAFETY_FACTOR = 4


def compute_redundancy(classifier: ModelAdapter, result: Record, probes: int, seed: int) -> Tensor:
    """Return [N]: how many changed units can each be reverted with the target still predicted.

    If a row has at most `probes` changed units, all are tested. Otherwise units with a negligible
    first-order effect on the margin count as redundant, and a seeded sample estimates the rest.
    """
    images, references = result.images.cpu(), result.references.cpu()
    objective = result.objective.without_threshold().to(images.device)
    units, probes = result.domain.units, max(probes, result.domain.min_probe_count)

    def sum_by_unit(values: Tensor) -> Tensor:
        sums = torch.zeros(len(values), int(units.max()) + 1)
        return sums.index_add_(1, units, values.flatten(1))

    is_changed = sum_by_unit((images != references).float()) > 0
    is_candidate, is_estimated = is_changed.clone(), is_changed.sum(1) > probes
    if classifier.is_differentiable and is_estimated.any():
        device, selected_objective = classifier.device, objective.select(is_estimated)
        score = selected_objective.to(device).score_batch
        evaluation = classifier.compute_gradient(images[is_estimated].to(device), score)
        logits, gradient = move_tensors(evaluation, "cpu")
        effects = sum_by_unit((gradient * (images - references)[is_estimated]).abs_())
        margins = selected_objective.compute_log_odds(logits)
        is_negligible = _EFFECT_SAFETY_FACTOR * effects < margins[:, None]
        # An all-zero gradient, as of a saturated model, carries no information.
        is_candidate[is_estimated] &= ~(is_negligible & effects.any(1, keepdim=True))
    candidate_counts, unit_count = is_candidate.sum(1), is_changed.shape[1]
    probes = min(probes, unit_count)
    # All rows share one random order, so that no estimate depends on the rest of the batch.
    priority = torch.rand(unit_count, generator=torch.Generator().manual_seed(seed)) + 1
    probed_units = (is_candidate * priority).topk(probes).indices
    row_probe_pairs = (torch.arange(probes) < candidate_counts[:, None]).nonzero()
    redundant_counts = torch.zeros(len(images))
    for batch in row_probe_pairs.split(classifier.batch_size):
        indices, probe_indices = batch.T
        mask = (units == probed_units[indices, probe_indices, None]).unflatten(1, images.shape[1:])
        logits = classifier.compute_outputs(torch.where(mask, references[indices], images[indices]))
        is_redundant = objective.select(indices).is_predicted(logits.cpu())
        redundant_counts.index_add_(0, indices, is_redundant.float())
    estimate = redundant_counts * candidate_counts / candidate_counts.clamp(1, probes)
    return is_changed.sum(1) - candidate_counts + estimate
