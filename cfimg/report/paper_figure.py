"""A figure of selected results from an output directory. Lengths are in inches."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from cfimg.errors import require
from cfimg.report.change_maps import compute_signed_map, create_color_scale, get_colorbar_ticks
from cfimg.report.figures import use_figure_style
from cfimg.report.labels import format_method_title
from cfimg.report.outcomes import format_value
from cfimg.report.rows import Row, group_rows, load_saved_images

_GAP, _MIN_TILE_WIDTH, _COLORBAR_HEIGHT = 0.03, 0.3, 0.42
_FONT_SIZE_RANGE = (5.0, 8.0)  # points
_MIN_CAPTION_FONT_SIZE = 4.0  # a long caption shrinks to this size, and is then truncated
_CHARACTER_WIDTH, _LINE_HEIGHT = 0.58 / 72, 1.25 / 72  # per point of font size
_DPI = 400


def draw_result_grid(directory: Path, rows: Sequence[Row], width: float, show_maps: bool) -> Figure:
    """Draw one grid row per reference and one column per counterfactual, with change maps."""
    grid_rows = [
        group_rows(format_method_title, reference_rows)
        for reference_rows in group_rows(lambda r: r["reference"], rows).values()
    ]
    counts = {
        title: max(len(grid_row.get(title, ())) for grid_row in grid_rows)
        for grid_row in grid_rows
        for title in grid_row
    }
    columns = [(title, sample) for title, count in counts.items() for sample in range(count)]
    references, counterfactuals = load_saved_images(directory, rows)
    image_pairs = {
        id(row): pair for row, *pair in zip(rows, references, counterfactuals, strict=True)
    }
    scale, tiles_per_column = create_color_scale([counterfactuals - references]), 1 + show_maps
    pitch = (width - _GAP) / (1 + tiles_per_column * len(columns))
    require(
        pitch >= _MIN_TILE_WIDTH,
        f"{len(columns)} columns do not fit in width={width}: choose fewer methods, or increase it",
    )
    tile_width = pitch - _GAP
    font_size = min(_FONT_SIZE_RANGE[1], max(_FONT_SIZE_RANGE[0], 11 * pitch))
    tile_height = tile_width * references.shape[2] / references.shape[3]
    tile_chars = int(tile_width / (_CHARACTER_WIDTH * font_size))
    titles = [title + f", sample {sample + 1}" * (counts[title] > 1) for title, sample in columns]
    headings = [_wrap_title(title, tiles_per_column * tile_chars) for title in titles]
    header_height = _LINE_HEIGHT * font_size * (max(text.count("\n") for text in headings) + 1.5)
    row_height = tile_height + 1.5 * _LINE_HEIGHT * font_size
    height = header_height + len(grid_rows) * row_height + _COLORBAR_HEIGHT * show_maps

    with use_figure_style():
        figure = Figure((width, height), _DPI)
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0), autoscale_on=False)
        axes.set_axis_off()

        def draw_tile(pixels: Any, column: int, top: float, caption: str, color: str = "k") -> None:
            left = _GAP + column * pitch
            extent = (left, left + tile_width, top + tile_height, top)
            axes.imshow(pixels, extent=extent, interpolation="none", aspect="auto")
            max_length = int(tile_chars * font_size / _MIN_CAPTION_FONT_SIZE)
            caption = caption if len(caption) <= max_length else f"{caption[: max_length - 1]}…"
            caption_size = font_size * min(1, tile_chars / len(caption))
            axes.text(
                left + tile_width / 2,
                top + tile_height + _GAP / 2,
                caption,
                ha="center",
                va="top",
                size=caption_size,
                c=color,
            )

        centers = [0.5, *(1 + tiles_per_column * (index + 0.5) for index in range(len(columns)))]
        for center, heading in zip(
            centers, ["Reference"[: tile_chars + 2], *headings], strict=True
        ):
            axes.text(
                _GAP / 2 + center * pitch,
                header_height - _GAP,
                heading,
                ha="center",
                va="bottom",
                size=font_size,
            )
        for row_index, grid_row in enumerate(grid_rows):
            top, first = header_height + row_index * row_height, next(iter(grid_row.values()))[0]
            draw_tile(to_rgb_array(image_pairs[id(first)][0]), 0, top, first["source"])
            for index, (title, sample) in enumerate(columns):
                for row in grid_row.get(title, [])[sample : sample + 1]:
                    reference, image = image_pairs[id(row)]
                    column = 1 + tiles_per_column * index
                    mark, color = ("", "k") if row["valid"] else ("✗ ", "#c1121f")
                    draw_tile(to_rgb_array(image), column, top, mark + _format_outcome(row), color)
                    if show_maps:
                        change = compute_signed_map((image - reference)[None])[0].numpy()
                        draw_tile(scale.to_rgba(change), column + 1, top, f"L2 {row['l2']:.1f}")
        if show_maps:
            box = (0.2, 0.6 * _COLORBAR_HEIGHT / height, 0.6, 0.15 * _COLORBAR_HEIGHT / height)
            colorbar = figure.colorbar(
                scale,
                figure.add_axes(box),
                orientation="horizontal",
                ticks=get_colorbar_ticks(scale),
                format="%g",
            )
            colorbar.ax.tick_params(labelsize=font_size - 1, length=2, pad=1)
            colorbar.set_label("pixel change", size=font_size - 1, labelpad=1)
    return figure


def _format_outcome(row: Row) -> str:
    return format_value(row["prediction"]) if "prediction" in row else row["target"]


def _wrap_title(title: str, line_length: int) -> str:
    """Wrap `title` without breaking a setting such as α = 0.99."""
    return textwrap.fill(title.replace(" = ", "\xa0=\xa0"), line_length).replace("\xa0", " ")


def to_rgb_array(image: Tensor) -> Any:
    """Convert `image` [C, H, W] to an RGB array [H, W, 3]."""
    return image.expand(3, -1, -1).permute(1, 2, 0).numpy()
