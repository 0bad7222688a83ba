"""Growing Spheres (Laugel et al.), which in a VAE's latent space is C-CHVAE (Pawelczyk et al.)."""

import math

import torch
from torch import Tensor

from cfimg.options.methods import SpheresOptions
from cfimg.runtime.limits import check_element_count
from cfimg.search.problem import SearchProblem, Solution

_MIN_RADIUS, _MAX_RADIUS = 2**-10, 2**5  # relative to the norm of a standard normal sample
_COARSE_GROWTH, _FINE_GROWTH = 4.0, 1.1  # the radius ratio of consecutive layers, in each pass
_MAX_BATCH_ELEMENTS = 2**21


def run_growing_spheres(problem: SearchProblem, options: SpheresOptions) -> Solution:
    """Sample layers of growing radius around the center, and return the nearest valid point.

    Radii are in the method's distance. The first pass quadruples the radius to find the scale. The
    second starts at a quarter of that radius, and grows it by 10% per layer.
    """
    check_element_count(options.count * options.draws * problem.center.shape[1], "count and draws")
    search = _SphereSearch(problem, options)
    typical_norm = problem.center.shape[1] ** (1 / problem.geometry.norm)
    min_radius, max_radius = _MIN_RADIUS * typical_norm, _MAX_RADIUS * typical_norm
    search.grow_layers(torch.full_like(search.distance, min_radius), _COARSE_GROWTH, max_radius)
    coarse_radius = torch.where(search.distance.isfinite(), search.distance, typical_norm)
    search.grow_layers(coarse_radius / _COARSE_GROWTH, _FINE_GROWTH, max_radius)
    reason = "in every sampled layer: raise draws, lower the confidence, or use another method"
    return Solution(search.images, 0, reason, search.points)


class _SphereSearch:
    def __init__(self, problem: SearchProblem, options: SpheresOptions) -> None:
        self.problem, self.layer_size, self.count = problem, options.draws, options.count
        self.points, self.images = problem.center.clone(), problem.decode(problem.center)[0].clone()
        self.margin = problem.compute_log_odds(self.images)
        # A valid center is sample 0, and the other samples are searched around it.
        is_solved = (self.margin >= problem.threshold) & (problem.sample_indices == 0)
        self.distance = torch.where(is_solved, 0, math.inf)

    def grow_layers(self, inner_radius: Tensor, growth: float, max_radius: float) -> None:
        """Grow each row's radius from `inner_radius` until it exceeds a valid point's distance."""
        generator = torch.Generator().manual_seed(self.problem.seed)
        batch_size = max(1, _MAX_BATCH_ELEMENTS // (self.layer_size * self.points.shape[1]))
        remaining_count = len(inner_radius)
        while len(indices := (inner_radius < self.distance.clamp_max(max_radius)).nonzero()[:, 0]):
            self.problem.update_progress((remaining_count - len(indices)) / 2)
            # All references use the same offsets, so results do not depend on the batch.
            layer = self._sample_layer(generator, growth).to(inner_radius.device)
            for batch in indices.split(batch_size):
                unit_offsets = layer[self.problem.sample_indices[batch]]
                self._update_best(batch, inner_radius[batch, None, None] * unit_offsets)
            inner_radius, remaining_count = inner_radius * growth, len(indices)

    def _sample_layer(self, generator: torch.Generator, growth: float) -> Tensor:
        """Return offsets [count, draws, d] with uniform directions and norms from 1 to `growth`."""
        geometry, shape = self.problem.geometry, (self.count, self.layer_size, self.points.shape[1])
        directions = torch.randn(shape, generator=generator)
        if geometry.norm == 1:
            directions = directions.sign() * torch.empty(shape).exponential_(generator=generator)
        if geometry.is_box_constrained and self.problem.constraints.frozen is not None:
            directions.masked_fill_(self.problem.constraints.frozen.flatten().cpu(), 0)
        lengths = torch.linspace(1, growth, self.layer_size)[:, None]
        return directions * lengths / directions.norm(geometry.norm, dim=2, keepdim=True)

    def _update_best(self, indices: Tensor, offsets: Tensor) -> None:
        """Record the nearest valid of `offsets` [N, draws, d] or, if none, the most confident."""
        candidates = self.problem.select(indices.repeat_interleave(self.layer_size))
        offsets = offsets.flatten(0, 1)
        points = candidates.to_points(offsets)
        images = candidates.decode(points)[0]
        margins = candidates.compute_log_odds(images).view(len(indices), -1)
        is_valid = margins >= candidates.threshold
        best = torch.where(is_valid, math.inf, margins.nan_to_num(-math.inf)).argmax(1)
        best += self.layer_size * torch.arange(len(indices), device=indices.device)
        margins, is_valid = margins.flatten()[best], is_valid.flatten()[best]
        distance = offsets[best].norm(candidates.geometry.norm, dim=1).where(is_valid, math.inf)
        is_better = torch.where(
            distance.isfinite() | self.distance[indices].isfinite(),
            distance < self.distance[indices],
            margins > self.margin[indices],
        )
        indices, best = indices[is_better], best[is_better]
        self.points[indices], self.images[indices] = points[best], images[best]
        self.distance[indices], self.margin[indices] = distance[is_better], margins[is_better]
