"""Figures 2, 5 and 6: a column for each pair of classes, and a row for each method."""

from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from cfimg.api.explain import explain
from cfimg.checkpoints import Checkpoint
from cfimg.data.class_lookup import get_class_index
from cfimg.errors import require
from cfimg.models.adapter import ModelAdapter
from cfimg.recipes import drop_unused_options
from cfimg.registry import SEARCHES
from cfimg.report import tiles
from cfimg.report.change_maps import create_color_scale
from cfimg.report.figures import use_figure_style
from cfimg.report.labels import format_method_title
from cfimg.report.tiles import CAPTION_LINE_HEIGHT, COLORBAR_HEIGHT, GAP, MARGIN, TILE_WIDTH, Canvas
from cfimg.result import Result

_LABEL_WIDTH, _HEADER_HEIGHT = 250, 140  # in pixels


def draw_comparison_figure(config: dict[str, Any], checkpoint: Checkpoint, device: str) -> Figure:
    images, targets = choose_references(config, checkpoint)
    search = config["search"]
    step_count = config["steps"][search]
    options = {key: config[key] for key in ("search", "confidence", "seed")}
    options |= {"steps": step_count, "prior": checkpoint.prior, "device": device, "progress": False}
    results = [
        explain(checkpoint.model, images, targets, **drop_unused_options(options | row))
        for row in config["rows"]
    ]
    search_title = SEARCHES[search].title or f"the search {search}"
    note = f"{step_count:,} steps; ✗ marks p < {config['confidence']:g}"
    return _draw_results(results, f"{config['title']}, by {search_title}", note, config["maps"])


def choose_references(config: dict[str, Any], checkpoint: Checkpoint) -> tuple[Tensor, list[int]]:
    """Return, for each pair, the next correctly classified source-class image and the target."""
    candidates = checkpoint.samples if len(checkpoint.samples) else checkpoint.load_data().test
    candidates = candidates.sample(200, config["seed"])
    with ModelAdapter(checkpoint.model, checkpoint.shape, torch.device("cpu")) as classifier:
        is_available = classifier.compute_outputs(candidates.images).argmax(1) == candidates.labels
    indices, targets = [], []
    for source, target in config["pairs"]:
        source_index = get_class_index(str(source), checkpoint.classes)
        matches = (is_available & (candidates.labels == source_index)).nonzero()
        require(len(matches), f"the checkpoint has too few samples of {source}: use fewer pairs")
        indices.append(int(matches[0]))
        targets.append(get_class_index(str(target), checkpoint.classes))
        is_available[indices[-1]] = False
    return candidates.images[indices], targets


def _draw_results(results: Sequence[Result], title: str, note: str, show_maps: bool) -> Figure:
    first_result, column_count = results[0], len(results[0])
    height = tiles.get_tile_height(first_result)
    scale = create_color_scale(result.change for result in results)
    # Each strip is (label, tiles, number of caption lines).
    strips = [("Reference", tiles.create_reference_tiles(first_result, column_count), 2)]
    for result in results:
        label = format_method_title(result.settings).replace(", ", "\n")
        strips.append((label, tiles.create_counterfactual_tiles(result, column_count), 2))
        if show_maps:
            strips.append(("", tiles.create_change_tiles(result.change, scale), 1))
    strip_heights = [height + line_count * CAPTION_LINE_HEIGHT + 22 for _, _, line_count in strips]

    with use_figure_style():
        width = max(1500, _LABEL_WIDTH + column_count * (TILE_WIDTH + GAP) + MARGIN)
        total_height = _HEADER_HEIGHT + sum(strip_heights) + (COLORBAR_HEIGHT if show_maps else 0)
        canvas = Canvas(width, total_height, height)
        draw_text, top = canvas.axes.text, _HEADER_HEIGHT
        draw_text(_LABEL_WIDTH, 58, title, size=10, weight="bold")
        draw_text(_LABEL_WIDTH, 106, note, size=8, color="0.3")
        for (label, strip, _), strip_height in zip(strips, strip_heights, strict=True):
            style: dict[str, Any] = {"weight": "bold"} if label else {"color": "0.3"}
            position = _LABEL_WIDTH - 20, top + height / 2
            draw_text(*position, label or "change", ha="right", va="center", **style)
            for column, tile in enumerate(strip):
                canvas.draw_tile(tile, _LABEL_WIDTH + column * (TILE_WIDTH + GAP), top)
            top += strip_height
        if show_maps:
            canvas.add_colorbar(scale, tiles.get_change_label(first_result))
    return canvas.figure
