"""The k-nearest-neighbor graph of the data, and shortest paths on it."""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from cfimg.data.pixels import to_float
from cfimg.data.splits import Split
from cfimg.models.adapter import ModelAdapter
from cfimg.runtime.neighbors import find_nearest_neighbors
from cfimg.search.geometry import Geometry


@dataclass(frozen=True)
class Edges:
    """Directed edges from `tails` to `heads`, with their `lengths`. All are [E]."""

    tails: Tensor
    heads: Tensor
    lengths: Tensor

    @classmethod
    def from_nearest_neighbors(
        cls, queries: Tensor, nodes: Tensor, count: int, norm: int
    ) -> "Edges":
        lengths, heads = find_nearest_neighbors(queries, [nodes], count, norm)
        tails = torch.arange(len(queries), device=heads.device).repeat_interleave(heads.shape[1])
        return cls(tails, heads.flatten(), lengths.flatten())

    def to_undirected(self) -> "Edges":
        tails, heads = torch.cat([self.tails, self.heads]), torch.cat([self.heads, self.tails])
        return Edges(tails, heads, self.lengths.repeat(2))

    def relax_paths(
        self, costs: Tensor, endpoints: Tensor, tail_count: int
    ) -> tuple[Tensor, Tensor]:
        """Relax the edges: from each head's m shortest paths, return those of each tail.

        `costs` and `endpoints` are [n, m], with distinct endpoints. Results are [tail_count, m].
        """
        count = costs.shape[1]
        tails = self.tails.repeat_interleave(count)
        candidate_costs = (costs[self.heads] + self.lengths[:, None]).flatten()
        candidate_endpoints = endpoints[self.heads].flatten()
        best_costs = costs.new_full((count, tail_count), math.inf)
        best_endpoints = endpoints.new_zeros(count, tail_count)
        for cost, endpoint in zip(best_costs, best_endpoints, strict=True):
            cost.scatter_reduce_(0, tails, candidate_costs, "amin")
            tied_endpoints = torch.where(candidate_costs == cost[tails], candidate_endpoints, -1)
            endpoint.scatter_reduce_(0, tails, tied_endpoints, "amax")
            candidate_costs.masked_fill_(candidate_endpoints == endpoint[tails], math.inf)
        return best_costs.T.contiguous(), best_endpoints.T.contiguous()


def find_shortest_paths(edges: Edges, is_goal: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return lengths and endpoints [n, count] of each node's shortest paths to distinct goals.

    Runs Bellman-Ford from all goals at once. A length is ∞ if there is no such path.
    """
    nodes = torch.arange(len(is_goal), device=is_goal.device)
    # Zero-length self-loops preserve each node's current paths during relaxation.
    edges = Edges(
        torch.cat([edges.tails, nodes]),
        torch.cat([edges.heads, nodes]),
        torch.cat([edges.lengths, edges.lengths.new_zeros(len(nodes))]),
    )
    costs = edges.lengths.new_full((len(nodes), count), math.inf)
    endpoints = nodes.repeat(count, 1).T
    costs[is_goal, 0] = 0
    while True:
        relaxed_costs, endpoints = edges.relax_paths(costs, endpoints, len(nodes))
        if torch.equal(relaxed_costs, costs):
            return costs, endpoints
        costs = relaxed_costs


class Nodes:
    """A subset of the data, with its model outputs and its cached graph per geometry."""

    def __init__(self, data: Split, model: ModelAdapter, neighbor_count: int) -> None:
        self.images = data.images.to(model.device)
        self.neighbor_count = neighbor_count
        self._batch_size = model.batch_size
        self._edges: WeakKeyDictionary[Geometry, Edges] = WeakKeyDictionary()
        self.outputs = model.compute_outputs(self.images)

    def get_graph(self, geometry: Geometry) -> tuple[Tensor, Edges]:
        """Return the nodes in whitened coordinates [n, d], and the edges between them."""
        batches = map(geometry.space.encode, map(to_float, self.images.split(self._batch_size)))
        whitened = torch.cat([geometry.covariance.whiten(batch) for batch in batches])
        if geometry not in self._edges:
            count = self.neighbor_count + 1  # a node is its own nearest neighbor
            edges = Edges.from_nearest_neighbors(whitened, whitened, count, geometry.norm)
            self._edges[geometry] = edges.to_undirected()
        return whitened, self._edges[geometry]
