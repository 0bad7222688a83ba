"""Blockwise brute-force nearest-neighbor search."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import pad

from cfimg.runtime.devices import matmul_onednn

_MAX_PAIRS_PER_BLOCK = 2**22
_GROUP_SIZE = 16  # a minimum is vectorized and `topk` is not, so groups are ranked first


def find_nearest_neighbors(
    queries: Tensor, chunks: Iterable[Tensor], count: int, norm: int = 2
) -> tuple[Tensor, Tensor]:
    """Return distances and indices, each [N, ≤ count], of the nearest vectors in `chunks`."""
    center = queries.mean(0)  # subtracted to reduce floating-point cancellation
    queries, index_offset = queries - center, 0
    scores = queries.new_empty(len(queries), 0)
    indices = scores.long()
    for chunk in chunks:
        candidates = chunk - center
        if norm == 2:  # ‖c‖² − 2c·q is one product, of (−2c, ‖c‖²) and (q, 1)
            candidates = torch.cat([-2 * candidates, candidates.square().sum(1, keepdim=True)], 1)
        top_matches = [
            _find_smallest(
                matmul_onednn(candidates, pad(block, (0, 1), value=1).T)
                if norm == 2
                else torch.cdist(candidates, block, norm),
                min(count, len(chunk)),
            )
            for block in queries.split(max(64, _MAX_PAIRS_PER_BLOCK // len(chunk)))
        ]
        chunk_scores, chunk_indices = map(torch.cat, zip(*top_matches, strict=True))
        scores = torch.cat([scores, chunk_scores], 1)
        indices = torch.cat([indices, chunk_indices + index_offset], 1)
        scores, selected = scores.topk(min(count, scores.shape[1]), largest=False)
        indices, index_offset = indices.gather(1, selected), index_offset + len(chunk)
    if norm == 2:
        scores = (scores + queries.square().sum(1, keepdim=True)).clamp_min(0).sqrt()
    return scores, indices


def _find_smallest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the values and row indices, each [N, count], of each column's smallest entries."""
    group_count = len(scores) // _GROUP_SIZE
    if group_count <= count:
        return scores.T.topk(count, largest=False)
    grouped_count = group_count * _GROUP_SIZE
    minima = scores[:grouped_count].unflatten(0, (group_count, -1)).amin(1).T.contiguous()
    groups = minima.topk(count, largest=False, sorted=False).indices
    all_rows = torch.arange(len(scores), device=scores.device)
    rows = (groups[..., None] * _GROUP_SIZE + all_rows[:_GROUP_SIZE]).flatten(1)
    rows = torch.cat([rows, all_rows[grouped_count:].expand(len(rows), -1)], 1)
    values, selected = scores.T.gather(1, rows).topk(count, largest=False)
    return values, rows.gather(1, selected)
