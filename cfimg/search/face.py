"""FACE (Poyiadzi et al.): the training example with the shortest path in a k-NN graph."""

from functools import partial

import torch
from torch import Tensor

from cfimg.data.pixels import to_float
from cfimg.options.methods import FaceOptions
from cfimg.runtime.limits import check_element_count
from cfimg.search.paths import Edges, Nodes, find_shortest_paths
from cfimg.search.problem import SearchProblem, Solution

_EXTRA_ENDPOINTS = 7  # an endpoint may become invalid once the frozen values are restored
_PATH_COPIES = 8  # temporary copies of the per-edge paths during relaxation
_FAILURE_REASON = "and too few paths lead to data of that confidence: lower it, or raise neighbours"


def run_face(problem: SearchProblem, options: FaceOptions) -> Solution:
    """Return the endpoints of the shortest paths from the center to valid nodes.

    Edges connect each node to its nearest neighbors under the method's distance. Sample j is the
    jth endpoint that remains valid with the reference's frozen values restored. If a reference has
    too few of those, every node is re-evaluated with its frozen values.
    """
    assert problem.data is not None
    edge_count = 2 * min(options.nodes, len(problem.data)) * options.neighbours
    check_element_count(_PATH_COPIES * edge_count * options.count, "count, nodes or neighbours")
    if Nodes not in problem.cache:
        subset = problem.data.sample(options.nodes, problem.seed)
        problem.cache[Nodes] = Nodes(subset, problem.model, options.neighbours)
    nodes, frozen = problem.cache[Nodes], problem.constraints.frozen
    has_frozen = frozen is not None and bool(frozen.any())
    endpoints, graph = torch.empty_like(problem.targets), nodes.get_graph(problem.geometry)
    find_endpoints = partial(_find_endpoints, nodes, graph)
    for target in problem.targets.unique():
        has_target, count = problem.targets == target, options.count + _EXTRA_ENDPOINTS * has_frozen
        endpoints[has_target] = find_endpoints(problem.select(has_target), nodes.outputs, count)
    is_incomplete = has_frozen & (endpoints.view(-1, options.count) < 0).any(1)
    for index in is_incomplete.nonzero()[:, 0].tolist():
        indices = slice(index * options.count, (index + 1) * options.count)
        subproblem = problem.select(indices)
        constrain = partial(_apply_constraints, subproblem.select(slice(1)))
        batches = map(constrain, nodes.images.split(problem.model.batch_size))
        logits = torch.cat([problem.model.compute_outputs(batch) for batch in batches])
        endpoints[indices] = find_endpoints(subproblem, logits, options.count)
    problem.update_progress(len(endpoints))

    images = _apply_constraints(problem, nodes.images[endpoints])
    images[endpoints < 0] = problem.references[endpoints < 0]
    return Solution(images, failure_reasons=_FAILURE_REASON)


def _apply_constraints(problem: SearchProblem, images: Tensor) -> Tensor:
    references = problem.references.expand_as(images)
    return problem.constraints.apply(to_float(images), references, round_values=True)[0]


def _find_endpoints(
    nodes: Nodes, graph: tuple[Tensor, Edges], problem: SearchProblem, logits: Tensor, count: int
) -> Tensor:
    """Return each row's node index among the `count` nearest endpoints, or −1. One target only."""
    geometry, (whitened_nodes, edges) = problem.geometry, graph
    objective = problem.objective.select(problem.indices.new_zeros(len(whitened_nodes)))
    is_goal = objective.compute_log_odds(logits) >= problem.threshold
    centers = geometry.covariance.whiten(problem.center)
    entry_edges = Edges.from_nearest_neighbors(
        centers, whitened_nodes, nodes.neighbor_count, geometry.norm
    )
    node_costs, node_endpoints = find_shortest_paths(edges, is_goal, count)
    costs, endpoints = entry_edges.relax_paths(node_costs, node_endpoints, len(centers))
    candidates = (_apply_constraints(problem, nodes.images[column]) for column in endpoints.T)
    margins = torch.stack([problem.compute_log_odds(images) for images in candidates], 1)
    is_usable = costs.isfinite() & (margins >= problem.threshold)
    is_selected = is_usable & (is_usable.cumsum(1) == problem.sample_indices[:, None] + 1)
    return torch.where(is_selected, endpoints, -1).amax(1)
