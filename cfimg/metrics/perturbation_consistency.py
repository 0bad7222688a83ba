"""Perturbation consistency: whether the changes of many references share a location or a type.

They do if the classifier relies on a shortcut.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cfimg.edits import global_edits

MIN_ROWS_PER_TARGET = 8
_REGION_AREA_FRACTION = 0.05
_PATCH_SIDE_FRACTION = 0.2
_EDIT_STEP = 0.2
# The bundled models, and control models trained without a cue, stay below these thresholds.
# Any large change lowers the contrast of its reference, so contrast has the highest.
_REGION_THRESHOLD, _PATCH_THRESHOLD = 0.55, 0.52
_EDIT_THRESHOLDS: dict[type[global_edits.GlobalEdit], float] = {
    global_edits.Brightness: 0.55,
    global_edits.Contrast: 0.65,
    global_edits.Sharpness: 0.35,
    global_edits.Saturation: 0.33,
}
_TINT_THRESHOLD = 0.33


class Consistency(NamedTuple):
    """`score` is a statistic divided by its threshold, so score ≥ 1 means consistent."""

    score: float
    description: str


def compute_consistency(references: Tensor, images: Tensor, targets: Tensor) -> Consistency | None:
    """Return the highest consistency of any target, for images [N, C, H, W] in [0, 1].

    Return None if no target has `MIN_ROWS_PER_TARGET` rows.
    """
    masks = (targets == target for target in targets.unique())
    candidates = [
        consistency
        for mask in masks
        if mask.sum() >= MIN_ROWS_PER_TARGET
        for consistency in _score_changes(references[mask], images[mask] - references[mask])
    ]
    return max(candidates, default=None)


def _score_changes(references: Tensor, change: Tensor) -> list[Consistency]:
    energy = _normalize_maps(change.square().sum(1))
    return [_score_region(energy), _score_patch(energy), *_score_global_edits(references, change)]


def _normalize_maps(maps: Tensor) -> Tensor:
    return maps / maps.sum((1, 2), keepdim=True).clamp_min(1e-12)


def _score_region(energy: Tensor) -> Consistency:
    """Score the energy in a common region, chosen on half of the rows and tested on the rest."""
    halves = [energy[start::2].flatten(1) for start in (0, 1)]
    pixel_count = max(1, round(_REGION_AREA_FRACTION * energy[0].numel()))
    region_energies = [
        test[:, train.mean(0).topk(pixel_count).indices].sum(1)
        for train, test in (halves, halves[::-1])
    ]
    fraction = float(torch.cat(region_energies).mean())
    return Consistency(
        fraction / _REGION_THRESHOLD,
        f"{fraction:.0%} of the squared change lies on the same "
        f"{_REGION_AREA_FRACTION:.0%} of the pixels",
    )


def _score_patch(energy: Tensor) -> Consistency:
    """Score the energy in each row's highest-energy patch.

    The patch's fraction of the changed pixels is subtracted, because a method may be sparse.
    """
    side = max(1, round(_PATCH_SIDE_FRACTION * min(energy.shape[1:])))
    patch_energy, baseline = (
        functional.avg_pool2d(maps, side, 1, divisor_override=1).flatten(1)
        for maps in (energy, _normalize_maps(energy.sign()))
    )
    max_energy, position = patch_energy.max(1, keepdim=True)
    return Consistency(
        float((max_energy - baseline.gather(1, position)).mean()) / _PATCH_THRESHOLD,
        f"{max_energy.mean():.0%} of each squared change lies in one small patch",
    )


def _score_global_edits(references: Tensor, change: Tensor) -> Iterator[Consistency]:
    """Score the mean cosine similarity between the changes and each global edit's direction."""
    directions = {
        edit: (edit().adjust_attribute(references, _EDIT_STEP) - references).flatten(1)
        for edit in _EDIT_THRESHOLDS
    }
    # Sharpening also raises the contrast, so that component is projected out.
    sharpness = directions[global_edits.Sharpness]
    contrast = functional.normalize(directions[global_edits.Contrast])
    projection = contrast * (sharpness * contrast).sum(1, keepdim=True)
    directions[global_edits.Sharpness] = sharpness - projection
    tint = (change - change.mean(1, keepdim=True)).mean((0, 2, 3), keepdim=True)
    directions[global_edits.Tint] = tint.expand_as(change).flatten(1)
    for edit, direction in directions.items():
        cosine = abs(float(torch.cosine_similarity(change.flatten(1), direction).mean()))
        yield Consistency(
            cosine / _EDIT_THRESHOLDS.get(edit, _TINT_THRESHOLD),
            f"the changes follow {edit.name}, with a mean cosine similarity of {cosine:.2f}",
        )
