"""An animation from reference to counterfactual and back, with a plot of p(target)."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from cfimg.data.pixels import quantize
from cfimg.report.figures import serialize_figure, use_figure_style
from cfimg.report.labels import format_method_title, format_probability
from cfimg.report.paper_figure import to_rgb_array
from cfimg.report.rows import Row, load_saved_images
from cfimg.report.tiles import truncate_name

_FRAME_COUNT, _FRAME_DURATION_MS, _ENDPOINT_DURATION_MS = 13, 90, 900
_COLUMN_WIDTH, _CURVE_HEIGHT, _TITLE_HEIGHT = 2.24, 1.0, 0.45  # inches
_DPI = 120


def render_animation(
    directory: Path,
    rows: Sequence[Row],
    compute_probability: Callable[[Tensor, Row], Tensor],
    file_format: str,
) -> bytes:
    """Return a "gif" or "webp" file with one column per row of results.csv."""
    references, counterfactuals = load_saved_images(directory, rows)
    fractions = torch.linspace(0, 1, _FRAME_COUNT)
    paths = [
        quantize(start.lerp(end, fractions.view(-1, 1, 1, 1)))
        for start, end in zip(references, counterfactuals, strict=True)
    ]
    curves = [compute_probability(*pair).cpu().numpy() for pair in zip(paths, rows, strict=True)]
    image_height = _COLUMN_WIDTH * min(2, references.shape[2] / references.shape[3])
    with use_figure_style():
        size = (_COLUMN_WIDTH + 0.4) * len(rows), _TITLE_HEIGHT + image_height + _CURVE_HEIGHT
        figure = Figure(size, _DPI, layout="constrained")
        height_ratios = image_height, _CURVE_HEIGHT / 2
        panels = figure.subplots(2, len(rows), squeeze=False, height_ratios=height_ratios)
        artists = []
        for (image_axes, curve_axes), row, curve in zip(panels.T, rows, curves, strict=True):
            class_pair = " → ".join(truncate_name(row[key]) for key in ("source", "target"))
            image_axes.set_title(f"{format_method_title(row)}\n{class_pair}", size=8)
            image_axes.set_axis_off()
            curve_axes.set(
                xlabel="fraction of the change", ylim=(-0.08, 1.08), yticks=(0, 1), xticks=(0, 1)
            )
            curve_axes.plot(fractions.numpy(), curve, c="0.6")
            image = image_axes.imshow(np.zeros((*references.shape[2:], 3)), interpolation="nearest")
            (marker,) = curve_axes.plot([], [], "o")
            artists.append((image, marker, curve_axes.set_title("p", size=8)))
    frames = []
    for index, fraction in enumerate(fractions.tolist()):
        for (image, marker, label), path, curve in zip(artists, paths, curves, strict=True):
            image.set_data(to_rgb_array(path[index]))
            marker.set_data([fraction], [curve[index]])
            label.set_text(f"p(target) = {format_probability(float(curve[index]))}")
        frames.append(Image.open(io.BytesIO(serialize_figure(figure))).convert("RGB"))
        figure.set_layout_engine("none")  # all frames keep the layout of the first
    frames[0].save(
        buffer := io.BytesIO(),
        file_format,
        save_all=True,
        append_images=[*frames[1:], *frames[-2:0:-1]],
        duration=[_ENDPOINT_DURATION_MS, *[_FRAME_DURATION_MS] * (_FRAME_COUNT - 2)] * 2,
        loop=0,
        lossless=True,
    )
    return buffer.getvalue()
