"""A method that consists of a geometry, which defines the distance, and a search."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cfimg.models.adapter import ModelAdapter
from cfimg.priors.prior import Prior
from cfimg.registry import GeometrySpec, SearchSpec
from cfimg.search.geometry import Geometry
from cfimg.search.problem import Problem, Solution


@dataclass(frozen=True)
class MethodContext:
    """The inputs from which a geometry is built, common to all of its references.

    Attributes:
        prior: Contains every part that the method declared. Its tensors are on the CPU.
        options: An instance of the method's options class.
        device: The device for the geometry's tensors.
        frozen: bool, shaped like one input, true for values that must not change; or None.
        target: The target class, for a geometry registered with `is_class_conditional`.
        class_count: The model's number of classes.
        model: The explained model.
    """

    prior: Prior
    options: Any
    device: torch.device
    frozen: Tensor | None = None
    target: int = 0
    class_count: int = 2
    model: ModelAdapter | None = None


def search_geometry(
    spec: GeometrySpec, search: SearchSpec, search_options: Any, problem: Problem
) -> Solution:
    """Run a search under the geometry of `spec`. With the first three bound, this is a `Method`."""
    geometry = _get_geometry(spec, problem)
    search_problem = problem.with_geometry(geometry)
    solution, center = search.load()(search_problem, search_options), search_problem.center

    def compute_distance(images: Tensor) -> Tensor:
        points = solution.points if images is solution.images else None  # else they were trimmed
        return geometry.compute_distance(
            geometry.space.encode(images) if points is None else points, center
        )

    centers = search_problem.decode(center, quantize=False)[0]
    return replace(solution, centers=centers, compute_distance=compute_distance)


def _get_geometry(spec: GeometrySpec, problem: Problem) -> Geometry:
    """Return the problem's geometry. Geometries are cached by target, for the latest mask."""
    mask = None if problem.frozen is None else problem.frozen.cpu().numpy().tobytes()
    if Geometry not in problem.cache or problem.cache[Geometry][0] != mask:
        problem.cache[Geometry] = mask, {}
    geometries, model = problem.cache[Geometry][1], problem.model
    targets = problem.prior_classes.cpu() if spec.is_class_conditional else torch.zeros(1).long()
    classes, sizes = targets.unique_consecutive(return_counts=True)
    for target in set(class_list := classes.tolist()) - geometries.keys():
        arguments = (model.device, problem.frozen, target, problem.class_count, model)
        geometries[target] = spec.load()(MethodContext(problem.prior, problem.options, *arguments))
    return Geometry.concatenate_rows(
        [geometries[target] for target in class_list], sizes.to(model.device)
    )
