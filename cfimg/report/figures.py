"""The common matplotlib style, and figure serialization."""

import io
from functools import partial
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from cfimg.report.glyphs import apply_font_fallback

_STYLE: Any = {
    "font.size": 8,
    "axes.linewidth": 0.6,
    "text.parse_math": False,  # a class name such as "$5" is not math
    "text.usetex": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "cfimg",
}


def use_figure_style() -> Any:
    """Return a context manager that applies the common rcParams."""
    return rc_context(_STYLE)


def create_notebook_figure(size: tuple[float, float], dpi: int) -> Figure:
    """Return a figure of `size` inches that a notebook displays without pyplot."""
    figure = Figure(size, dpi)  # W&B recognizes a figure by its class's module, so no subclass
    vars(figure)["_repr_png_"] = partial(_render_for_notebook, figure)
    return figure


def _render_for_notebook(figure: Figure) -> tuple[bytes, dict[str, int]]:
    return serialize_figure(figure), {"width": round(figure.bbox.width / 2)}


def serialize_figure(figure: Figure, file_format: str = "png", comment: str | None = None) -> bytes:
    """Return `figure` as deterministic PNG, PDF or SVG bytes."""
    buffer = io.BytesIO()
    metadata = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}.get(
        file_format, {"Comment": comment}
    )
    with use_figure_style():
        apply_font_fallback(figure).savefig(buffer, format=file_format, metadata=metadata)
    return buffer.getvalue()
