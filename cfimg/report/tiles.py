"""Small images with captions, positioned manually on a single `Axes`.

This renders many times faster than one `Axes` per image. Lengths are in pixels of the PNG.
"""

import textwrap
from dataclasses import dataclass

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.patches import Rectangle
from torch import Tensor

from cfimg.record import Record
from cfimg.report.change_maps import compute_signed_map, get_colorbar_ticks
from cfimg.report.figures import create_notebook_figure
from cfimg.report.outcomes import format_output, format_sources, format_targets

DPI = 250
TILE_WIDTH = 224  # 28 × 8, so that small images scale evenly
GAP, MARGIN, CAPTION_LINE_HEIGHT, COLORBAR_HEIGHT = 8, 30, 34, 170
_CHARACTER_WIDTH = 1.8  # pixels per point of font size
_FAILURE_COLOR = "#c1121f"


@dataclass(frozen=True)
class Tile:
    """An RGB image [H, W, 3] in [0, 1], with its caption."""

    pixels: np.ndarray
    caption: str
    failed: bool = False


def create_reference_tiles(result: Record, count: int) -> list[Tile]:
    result = result.select(slice(count))
    outputs = _format_outputs(result.source_probability, result.reference_prediction)
    names = format_sources(result) if result.prediction is None else ["reference"] * len(result)
    return [*map(_create_image_tile, result.references, names, outputs)]


def create_counterfactual_tiles(result: Record, count: int) -> list[Tile]:
    result = result.select(slice(count))
    outputs, failures = (
        _format_outputs(result.probability, result.prediction),
        (~result.valid).tolist(),
    )
    return [*map(_create_image_tile, result.images, format_targets(result), outputs, failures)]


def _format_outputs(probabilities: Tensor, predictions: Tensor | None) -> list[str]:
    values = [None] * len(probabilities) if predictions is None else predictions.tolist()
    return [*map(format_output, probabilities.tolist(), values)]


def create_change_tiles(changes: Tensor, scale: ScalarMappable) -> list[Tile]:
    """Return one tile for each of `changes` [N, C, H, W]."""
    return [
        Tile(scale.to_rgba(values.numpy())[..., :3], f"L2 = {change.norm():.2f}")
        for values, change in zip(compute_signed_map(changes.cpu()), changes, strict=True)
    ]


def create_attribution_tiles(maps: Tensor, scale: ScalarMappable) -> list[Tile]:
    """Return one tile for each of `maps` [N, H, W]."""
    return [
        Tile(scale.to_rgba(values.numpy())[..., :3], f"sum = {values.sum():.1f}")
        for values in maps.cpu()
    ]


def get_change_label(result: Record) -> str:
    name = "pixel change" if result.images.shape[1] == 1 else "RMS change"
    return f"{name} (1 is black to white)"


def truncate_name(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= 17 else textwrap.wrap(name, 16)[0] + "…"


def _create_image_tile(image: Tensor, name: str, output: str, failed: bool = False) -> Tile:
    marker = "✗ " if failed else ""
    caption = f"{truncate_name(name)}\n{marker}{output}"
    return Tile(image.cpu().expand(3, -1, -1).permute(1, 2, 0).numpy(), caption, failed)


def get_tile_height(result: Record) -> int:
    height, width = result.images.shape[2:]
    return round(TILE_WIDTH * min(max(height / width, 0.25), 3))


class Canvas:
    """A figure whose coordinates are pixels from the top left. Requires `use_figure_style()`."""

    def __init__(self, width: int, height: int, tile_height: int) -> None:
        self.width, self.height, self.tile_height = width, height, tile_height
        self.figure = create_notebook_figure((width / DPI, height / DPI), DPI)
        self.axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
        self.axes.set_axis_off()
        self.axes.set_autoscale_on(False)

    def draw_tile(self, tile: Tile, left: int, top: int) -> None:
        bottom = top + self.tile_height
        interpolation = "none" if tile.pixels.shape[1] <= TILE_WIDTH else "antialiased"
        extent = (left, left + TILE_WIDTH, bottom, top)
        self.axes.imshow(tile.pixels, extent=extent, interpolation=interpolation, aspect="auto")
        edge_color, line_width = (_FAILURE_COLOR, 1.8) if tile.failed else ("0.75", 0.4)
        self.axes.add_artist(
            Rectangle(
                (left, top), TILE_WIDTH, self.tile_height, fill=False, ec=edge_color, lw=line_width
            )
        )
        text_color = _FAILURE_COLOR if tile.failed else "black"
        self.axes.text(
            left + TILE_WIDTH / 2,
            bottom + 10,
            tile.caption,
            ha="center",
            va="top",
            size=7,
            c=text_color,
        )

    def add_colorbar(self, scale: ScalarMappable, label: str, index: int = 0) -> None:
        """Add a colorbar of `COLORBAR_HEIGHT` pixels. `index` counts from the bottom."""
        width_fraction, bottom = min(0.8, 900 / self.width), 122 + index * COLORBAR_HEIGHT
        axes = self.figure.add_axes(
            ((1 - width_fraction) / 2, bottom / self.height, width_fraction, 28 / self.height)
        )
        bar = self.figure.colorbar(scale, cax=axes, orientation="horizontal")
        ticks = get_colorbar_ticks(scale)
        bar.set_ticks(ticks, labels=[f"{t:+g}".replace("-", "−") if t else "0" for t in ticks])
        label += ", on a square-root scale"
        bar.set_label(label, size=min(7.5, self.width / (_CHARACTER_WIDTH * len(label))))
        axes.tick_params(labelsize=7, length=2, width=0.6)
