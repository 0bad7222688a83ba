"""Select the parts and the donor of one reference, by the classifier's response."""

from collections.abc import Iterator, Sequence
from itertools import batched, islice
from typing import NamedTuple

import torch
from torch import Tensor

from cfimg.data.pixels import to_float
from cfimg.methods.graft.alignment import DonorAligner, warp_image
from cfimg.methods.graft.blending import Layer, composite_layers
from cfimg.methods.graft.index import DonorIndex
from cfimg.methods.graft.matting import compute_smoothstep, estimate_alpha, upsample_map
from cfimg.methods.graft.parts import PART_COUNT, PatchMaps, group_parts, select_region
from cfimg.search.problem import Problem

_SHORTLIST_SIZE, _EXTRA_COMPOSITES, _BATCH_SIZE = 200, 2, 2
_DUPLICATE_RMS = 2 / 255  # a donor within this RMS difference is the reference itself
_MAX_OVERHANG = 0.08  # how far a graft may extend past the donor's border, into its reflection
_MIN_GROWTH = 1.5  # of the area, between successive sets of parts
# In log-odds: the deficit that refinement closes with an invisible change, and the deficit at
# which further donors for the same parts are not evaluated.
_REFINABLE_DEFICIT, _MAX_DEFICIT = 2.0, 5.0
# Weights in log-odds, of the alignment cost, the mask's area fraction and the donor's own deficit.
_ALIGNMENT_WEIGHT, _AREA_WEIGHT, _DONOR_DEFICIT_WEIGHT = 6.0, 6.0, 0.25
_SALIENCY_WEIGHT = 4.0  # of a unit's fraction of the saliency; it decides where gains are noise


class Graft(NamedTuple):
    """One candidate: image [1, C, H, W], mask [1, 1, H, W], and `parts` [K] that are 0 or 1.

    `penalty` is for its size and its artifacts, in log-odds.
    """

    image: Tensor
    mask: Tensor
    parts: Tensor
    donor: int
    penalty: float
    log_odds: float = -torch.inf


class GraftSelector:
    """Composites and evaluates grafts for a `problem` of one row, whose patch maps are `maps`."""

    def __init__(self, problem: Problem, maps: PatchMaps, index: DonorIndex) -> None:
        self._problem, self._maps, self._index = problem, maps, index
        reference, options = problem.references, problem.options
        self._donor_count = options.donors + options.count - 1
        self._indices = index.find_nearest(
            maps, int(problem.targets), max(_SHORTLIST_SIZE, 2 * self._donor_count)
        )
        self._donor_maps = index.load_maps(self._indices, reference.device)
        # The matte may miss thin structures, which must be removed with the rest of their part.
        certain = compute_smoothstep(upsample_map(maps.foreground, reference), 0.85, 1.0)
        self._alpha = estimate_alpha(reference, maps.foreground).maximum(certain)
        self._cutouts: dict[int, Tensor | None] = {}

    def select_grafts(self) -> list[Graft]:
        """Return the grafts of up to `count` distinct donors, best first.

        Sets of parts are tried from the smallest, until one is valid or nearly so.
        """
        if not len(self._indices):
            return []
        problem, count = self._problem, self._problem.options.count
        height, width = problem.references.shape[2:]
        aligner = DonorAligner(self._maps, self._donor_maps, width / height)
        goal = problem.threshold - _REFINABLE_DEFICIT * problem.model.is_differentiable
        grafts: list[Graft] = []
        for parts in self._propose_part_sets(aligner):
            best_log_odds = -torch.inf
            for batch in batched(self._create_grafts(aligner, parts), _BATCH_SIZE + count - 1):
                evaluated = self._evaluate_grafts(batch)
                grafts += evaluated
                best_log_odds = max(best_log_odds, *(graft.log_odds for graft in evaluated))
                if best_log_odds < problem.threshold - _MAX_DEFICIT or self._is_done(grafts, goal):
                    break
            if self._is_done(grafts, goal):
                break
        by_donor: dict[int, Graft] = {}
        for graft in sorted(grafts, key=lambda graft: self._compute_loss(graft, goal)):
            by_donor.setdefault(graft.donor, graft)
        return [*by_donor.values()][:count]

    def _compute_loss(self, graft: Graft, goal: float) -> tuple[bool, float]:
        """Return the sort key. A graft that is far from valid comes last."""
        problem = self._problem
        limit = problem.threshold - _MAX_DEFICIT if problem.model.is_differentiable else goal
        if graft.log_odds < limit:
            return True, graft.penalty / 2 - graft.log_odds
        excess = graft.log_odds - problem.threshold
        return False, graft.penalty - min(excess, excess / 2, problem.options.headroom / 2)

    def _is_done(self, grafts: list[Graft], goal: float) -> bool:
        donors = {graft.donor for graft in grafts if graft.log_odds >= goal}
        return len(donors) >= self._problem.options.count

    def _propose_part_sets(self, aligner: DonorAligner) -> list[Tensor]:
        """Return nested sets of parts [K], which add units in order of gain / √area.

        A unit's gain is the log-odds when it alone is pasted from the best donor, minus the lowest
        such value. See `group_parts` for the units.
        """
        reference = self._problem.references
        units = group_parts(PatchMaps.from_stacked(self._donor_maps))
        if not (best := next(self._rank_donors(aligner, units.sum(0)), None)):
            return []
        donor = self._warp_donor(best[0], best[1], units.sum(0))
        regions = torch.einsum("uk,nkyx->unyx", units, self._maps.parts)
        masks = compute_smoothstep(upsample_map(regions, reference), 0.2, 0.6)
        log_odds = self._compute_log_odds(reference.lerp(donor.image, masks))
        areas = regions.mean((1, 2, 3))
        saliencies = (regions * self._maps.saliency).sum((1, 2, 3))
        gains = log_odds - log_odds.min() + _SALIENCY_WEIGHT * saliencies / saliencies.sum()
        rates = gains / (areas + 0.05).sqrt()
        order = rates.argsort(descending=True, stable=True)
        # Sets between the core and the whole object mix the bodies of two objects, so skip them.
        has_core = len(units) < PART_COUNT
        order = order[: order.tolist().index(0) + 1 if has_core else -1]
        sets, min_area, set_areas = [], 0.0, areas[order].cumsum(0).tolist()
        for parts, area in zip(units[order].cumsum(0), set_areas, strict=True):
            if (area > min_area or (has_core and parts @ units[0])) and not parts.all():
                sets.append(parts)
                min_area = _MIN_GROWTH * area
        return [*sets, units.sum(0)]

    def _rank_donors(
        self, aligner: DonorAligner, parts: Tensor
    ) -> Iterator[tuple[int, Tensor, float]]:
        """Yield each donor's index in the shortlist, its transform and its cost, best first."""
        costs, transforms = aligner.align_parts(parts)
        costs = _ALIGNMENT_WEIGHT * costs.cpu()
        deficits = (self._problem.threshold - self._index.log_odds[self._indices]).clamp(0, 10)
        costs += _DONOR_DEFICIT_WEIGHT * deficits
        for row in costs.argsort(stable=True).tolist():
            if self._load_cutout(row) is not None:
                yield row, transforms[row], float(costs[row])

    def _load_cutout(self, row: int) -> Tensor | None:
        """Return a donor's image and alpha [1, C + 1, H, W], or None if it is the reference."""
        if row not in self._cutouts:
            reference, data = self._problem.references, self._problem.data
            assert data is not None
            image = to_float(data.select(self._indices[row, None]).images.to(reference.device))
            foreground = PatchMaps.from_stacked(self._donor_maps[row, None]).foreground
            is_duplicate = (image - reference).square().mean() <= _DUPLICATE_RMS**2
            self._cutouts[row] = (
                None if is_duplicate else torch.cat([image, estimate_alpha(image, foreground)], 1)
            )
        return self._cutouts[row]

    def _warp_donor(self, row: int, transform: Tensor, parts: Tensor) -> Layer:
        cutout, maps = self._load_cutout(row), PatchMaps.from_stacked(self._donor_maps[row, None])
        assert cutout is not None
        region = upsample_map(select_region(maps, parts), cutout)
        warped, overhang = warp_image(torch.cat([cutout, region], 1), transform)
        masks = warped[:, -2:] * compute_smoothstep(overhang, _MAX_OVERHANG, 0)
        return Layer(warped[:, :-2], *masks.split(1, 1))

    def _create_grafts(self, aligner: DonorAligner, parts: Tensor) -> list[Graft]:
        """Return the `donors` grafts of `parts` with the lowest penalties, not yet evaluated."""
        problem, image = self._problem, self._problem.references
        reference = Layer(image, self._alpha, upsample_map(select_region(self._maps, parts), image))
        frozen, grafts = problem.constraints.frozen, []
        ranked = islice(self._rank_donors(aligner, parts), self._donor_count + _EXTRA_COMPOSITES)
        for row, transform, cost in ranked:
            image, mask, penalty = composite_layers(
                reference, self._warp_donor(row, transform, parts)
            )
            mask = mask if frozen is None else mask * ~frozen.all(0)
            penalty += cost + _AREA_WEIGHT * float(mask.mean())
            grafts.append(
                Graft(problem.quantize(image), mask, parts, int(self._indices[row]), penalty)
            )
        return sorted(grafts, key=lambda graft: graft.penalty)[: self._donor_count]

    def _evaluate_grafts(self, grafts: Sequence[Graft]) -> list[Graft]:
        log_odds = self._compute_log_odds(torch.cat([graft.image for graft in grafts])).tolist()
        return [
            graft._replace(log_odds=value) for graft, value in zip(grafts, log_odds, strict=True)
        ]

    def _compute_log_odds(self, images: Tensor) -> Tensor:
        logits = self._problem.gradient_model.compute_outputs(images)
        objective = self._problem.objective.select(self._problem.indices.new_zeros(len(logits)))
        return objective.compute_log_odds(logits).nan_to_num(-1e3, 1e3, -1e3)
