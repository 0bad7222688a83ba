"""The object parts that counterfactuals replaced. Parts have no labels, so colors name them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from cfimg.record import Record

# The Okabe-Ito palette, which color-blind readers can distinguish.
_COLORS = {
    "red": (213, 60, 0),
    "yellow": (240, 228, 66),
    "green": (0, 158, 115),
    "blue": (0, 114, 178),
    "pink": (204, 121, 167),
    "cyan": (86, 200, 233),
}
_REPLACED_OPACITY, _KEPT_OPACITY, _STRIPE_WIDTH = 0.65, 0.5, 0.015


def format_parts(result: Record) -> list[str]:
    """Return the colors of each row's replaced parts, such as "red yellow"."""
    rows = [] if result.parts is None else result.parts.tolist()
    return [" ".join(name for name, used in zip(_COLORS, row, strict=True) if used) for row in rows]


def summarize_parts(rows: Iterable[Mapping[str, Any]]) -> str:
    """Return how often each part was replaced in the valid rows with parts; "" without any."""
    by_target: dict[str, list[str]] = {}
    for row in rows:
        if row.get("parts") and row["valid"]:
            by_target.setdefault(row["target"], []).append(row["parts"])
    summaries = []
    for target, cells in sorted(by_target.items()):
        counts = Counter(" ".join(cells).split())
        rates = ", ".join(f"{name} {counts[name] / len(cells):.0%}" for name in _COLORS)
        summaries.append(f"{rates} (target {target}, n = {len(cells)})")
    return "; ".join(summaries)


def draw_part_maps(result: Record) -> Tensor | None:
    """Return gray references [N, 3, H, W] with replaced parts in solid color, others striped."""
    if result.parts is None or result.part_map is None:
        return None
    labels, gray = result.part_map[:, 0].cpu().long(), result.references.cpu().mean(1, True)
    height, width = labels.shape[1:]
    diagonal = torch.arange(height)[:, None] + torch.arange(width)
    is_stripe = diagonal // max(1, round(_STRIPE_WIDTH * width)) % 3 == 0
    part_indices = (labels - 1).clamp_min(0)
    is_replaced = result.parts.cpu().gather(1, part_indices.flatten(1)).view_as(labels)
    opacity = torch.where(is_replaced, _REPLACED_OPACITY, _KEPT_OPACITY * is_stripe) * (labels > 0)
    colors = torch.tensor([*_COLORS.values()])[part_indices].movedim(3, 1) / 255
    return gray.lerp(colors, opacity[:, None])
