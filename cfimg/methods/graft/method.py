"""Select a graft for each reference, and refine it until it is valid."""

import torch
from torch import Tensor

from cfimg.methods.graft.features import extract_features
from cfimg.methods.graft.index import DonorIndex, open_index
from cfimg.methods.graft.matting import upsample_map
from cfimg.methods.graft.parts import PART_COUNT, PatchMaps
from cfimg.methods.graft.selection import GraftSelector
from cfimg.options.methods import AdamOptions
from cfimg.search.adam import refine_pixels
from cfimg.search.problem import Problem, Solution

# All constants in this package were tuned on training images of Cats vs Dogs.
# Grafts start near the decision boundary. Steps of one 8-bit level are invisible, and take most
# across it with fewer gradients than a search for the nearest valid image needs.
_SIGN_STEP_COUNT, _REFINE_OPTIONS = 4, AdamOptions(steps=8)


def run_graft(problem: Problem) -> Solution:
    """Return each row's best graft, refined to validity. `centers` are the unrefined grafts."""
    assert problem.data is not None
    if DonorIndex not in problem.cache:
        problem.cache[DonorIndex] = open_index(problem.data, problem.model, problem.show_progress)
    index: DonorIndex = problem.cache[DonorIndex]
    images, count = problem.references.clone(), problem.options.count
    extras = {
        "donor": torch.full_like(problem.targets, -1),
        "mask": torch.zeros_like(images[:, :1]),
        "parts": images.new_zeros((len(images), PART_COUNT), dtype=torch.bool),
        "part_map": torch.zeros_like(images[:, :1], dtype=torch.uint8),
    }
    for first_row in range(0, len(images), count):
        row_problem = problem.select(slice(first_row, first_row + 1))
        reference = row_problem.references
        maps = index.part_model.segment_images(reference, *extract_features(reference))
        extras["part_map"][first_row : first_row + count] = _label_pixels(maps, reference)
        grafts = GraftSelector(row_problem, maps, index).select_grafts()
        for row, graft in enumerate(grafts, first_row):
            images[row], extras["mask"][row] = graft.image[0], graft.mask[0]
            extras["donor"][row], extras["parts"][row] = graft.donor, graft.parts > 0
        problem.update_progress(count)
    return _refine_grafts(problem, images, extras)


def _label_pixels(maps: PatchMaps, reference: Tensor) -> Tensor:
    """Return [1, 1, H, W]: 0 for the background, and k + 1 for part k."""
    labels = upsample_map(maps.parts, reference).argmax(1, keepdim=True) + 1
    return labels * (upsample_map(maps.foreground, reference) > 0.5)


def _refine_grafts(problem: Problem, grafts: Tensor, extras: dict[str, Tensor]) -> Solution:
    """Refine each graft until it is valid. Rows without a donor keep their reference."""
    images, donor_indices = grafts.clone(), extras["donor"]
    step_counts, has_donor = torch.zeros_like(donor_indices), donor_indices >= 0
    is_differentiable = problem.model.is_differentiable
    outputs = problem.model.compute_outputs(images)
    for step in range((_SIGN_STEP_COUNT + 1) * is_differentiable):
        indices = (has_donor & ~problem.objective.is_valid(outputs)).nonzero()[:, 0]
        if not len(indices):
            break
        pending = problem.select(indices)
        if step < _SIGN_STEP_COUNT:
            gradient = pending.compute_gradient(images[indices])[1]
            refined = Solution(pending.quantize(images[indices] + gradient.sign() / 255), 1)
        else:
            refined = refine_pixels(pending, grafts[indices], _REFINE_OPTIONS)
        images[indices] = refined.images
        outputs[indices] = problem.model.compute_outputs(refined.images)
        step_counts[indices] += refined.step_counts
    cause = "after its gradient steps" if is_differentiable else "with no gradient to refine it"
    reasons = [
        f"{cause}: raise donors, or lower the confidence"
        if is_grafted
        else "and data has no further image of the target class: add some"
        for is_grafted in has_donor.tolist()
    ]
    assert problem.data is not None
    donor_images = problem.data.select(donor_indices.clamp_min(0).cpu()).images.to(
        donor_indices.device
    )
    extras = extras | {"stored_donors": donor_images * has_donor.view(-1, 1, 1, 1)}
    return Solution(images, step_counts, reasons, outputs=outputs, centers=grafts, extras=extras)
