"""A grid of references, counterfactuals and change maps."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from torch import Tensor

from cfimg.record import Record
from cfimg.report import tiles
from cfimg.report.change_maps import ATTRIBUTION_COLORMAP, create_color_scale
from cfimg.report.figures import use_figure_style
from cfimg.report.glyphs import apply_font_fallback
from cfimg.report.labels import format_method_title, has_prior_shift
from cfimg.report.tiles import (
    CAPTION_LINE_HEIGHT,
    COLORBAR_HEIGHT,
    GAP,
    MARGIN,
    TILE_WIDTH,
    Canvas,
    Tile,
)

_GROUP_GAP, _HEADER_HEIGHT = 40, 130  # pixels


def draw_grid(
    results: Sequence[Record],
    row_count: int = 8,
    *,
    decompose: bool = False,
    attribution_maps: Sequence[Tensor] = (),
) -> Figure:
    """Draw one row for each of the first `row_count` references, which all results share.

    All change maps use one color scale. `decompose` adds the two terms of the change: the prior
    shift and the classifier-driven shift. `attribution_maps` has one tensor [N, H, W] per result,
    drawn on a separate scale.
    """
    first, row_count = results[0], min(row_count, len(results[0]))
    changes = [_get_change_terms(result, row_count, decompose) for result in results]
    scale = create_color_scale(change for terms in changes for change in terms.values())
    groups: list[tuple[str, dict[str, list[Tile]]]] = [
        ("Reference", {"": tiles.create_reference_tiles(first, row_count)})
    ]
    for result, terms in zip(results, changes, strict=True):
        columns = {"counterfactual": tiles.create_counterfactual_tiles(result, row_count)}
        columns |= {
            title: tiles.create_change_tiles(change, scale) for title, change in terms.items()
        }
        groups.append((format_method_title(result.settings), columns))
    colorbars = [(scale, tiles.get_change_label(first))]
    if attribution_maps:
        attribution_scale = create_color_scale(
            (maps[:row_count, None] for maps in attribution_maps), ATTRIBUTION_COLORMAP
        )
        unit = "log-odds" if first.prediction is None else "output units"
        colorbars.append((attribution_scale, f"attribution to the target ({unit} per pixel)"))
        for (_, columns), maps in zip(groups[1:], attribution_maps, strict=True):
            columns["attribution"] = tiles.create_attribution_tiles(
                maps[:row_count], attribution_scale
            )

    row_height = tiles.get_tile_height(first) + 2 * CAPTION_LINE_HEIGHT + 28
    group_widths = [len(columns) * (TILE_WIDTH + GAP) - GAP for _, columns in groups]
    width = sum(group_widths) + _GROUP_GAP * (len(groups) - 1) + 2 * MARGIN
    height = _HEADER_HEIGHT + row_count * row_height + len(colorbars) * COLORBAR_HEIGHT
    with use_figure_style():
        canvas = Canvas(width, height, tiles.get_tile_height(first))
        left, draw_text = MARGIN, canvas.axes.text
        for (title, columns), group_width in zip(groups, group_widths, strict=True):
            draw_text(left + group_width / 2, 58, title, ha="center", size=9, weight="bold")
            canvas.axes.hlines(76, left, left + group_width, color="0.2", linewidth=0.6)
            for heading, column in columns.items():
                center = left + TILE_WIDTH / 2
                draw_text(center, _HEADER_HEIGHT - 16, heading, ha="center", size=7, color="0.3")
                for index, tile in enumerate(column):
                    canvas.draw_tile(tile, left, _HEADER_HEIGHT + index * row_height)
                left += TILE_WIDTH + GAP
            left += _GROUP_GAP - GAP
        for index, colorbar in enumerate(reversed(colorbars)):
            canvas.add_colorbar(*colorbar, index)
    return apply_font_fallback(canvas.figure)


def draw_traversal(results: Sequence[Record]) -> Figure:
    """Draw one row per reference, and one column of counterfactuals per result."""
    first, row_count = results[0], len(results[0])
    columns = [tiles.create_reference_tiles(first, row_count)]
    columns += [tiles.create_counterfactual_tiles(result, row_count) for result in results]
    row_height, top = tiles.get_tile_height(first) + 2 * CAPTION_LINE_HEIGHT + 28, 90
    width = len(columns) * (TILE_WIDTH + GAP) + _GROUP_GAP + 2 * MARGIN
    with use_figure_style():
        canvas = Canvas(width, top + row_count * row_height, tiles.get_tile_height(first))
        title = format_method_title(first.settings)
        canvas.axes.text(width / 2, 58, title, ha="center", size=9, weight="bold")
        for column_index, column in enumerate(columns):
            left = MARGIN + column_index * (TILE_WIDTH + GAP) + _GROUP_GAP * (column_index > 0)
            for index, tile in enumerate(column):
                canvas.draw_tile(tile, left, top + index * row_height)
    return apply_font_fallback(canvas.figure)


def _get_change_terms(result: Record, row_count: int, decompose: bool) -> dict[str, Tensor]:
    terms = {"change": result.change}
    if decompose and has_prior_shift(result.settings):
        terms |= {"prior shift": result.pull, "classifier-driven shift": result.move}
    return {heading: term[:row_count] for heading, term in terms.items()}
