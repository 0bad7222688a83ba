"""Figures 1 and 4: the graphical models, and their exact posteriors for a linear model."""

import string
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, Ellipse, FancyArrowPatch, Patch

from cfimg.linear import LinearModel, Normal, joint_prior, regularised_prior, wachter_prior
from cfimg.report.figures import use_figure_style

_GREEN, _GRAY = "#1b7837", "#4c6a92"
_NODES = {"x": (0, 1), "x′": (1, 1), "y": (0, 0), "y′": (1, 0)}
# Each model's title, and its edge between x and x′ as (from, to, arrow style).
_DIAGRAMS = {
    "wachter": ("Wachter et al.", ("x", "x′", "-|>")),
    "regularised": ("Regularised", ("x′", "x", "-|>")),
    "joint": ("Joint prior", ("x", "x′", "-")),
}
_PRIORS = {
    "wachter": lambda x, _, panel: wachter_prior(x, panel["gamma"]),
    "regularised": lambda x, data, panel: regularised_prior(x, data, panel["gamma"]),
    "joint": lambda x, data, panel: joint_prior(x, data, panel["alpha"]),
}
_SYMBOLS = {"precision": "L", "gamma": "γ", "alpha": "α"}


def draw_posteriors(config: dict[str, Any]) -> Figure:
    """Draw the panels in row-major order. A panel without `data` shows the graphical model."""
    panels, column_count = config["panels"], config["columns"]
    row_count = -(-len(panels) // column_count)
    with use_figure_style():
        figure = Figure((2.1 * column_count, 2.3 * row_count + 0.4), dpi=250, layout="constrained")
        for index, panel in enumerate(panels):
            axes = figure.add_subplot(row_count, column_count, index + 1)
            title = (
                _draw_panel(axes, config, panel) if "data" in panel else _draw_diagram(axes, panel)
            )
            axes.set_title(f"({string.ascii_lowercase[index]}) {title}", size=8.5)
        handles = [
            Line2D([], [], color="black", marker="o", ls="", ms=4, label="reference x"),
            Line2D([], [], color="black", lw=1, label=f"Ax′ + b = {config['target'][0]:g}"),
            Patch(color=_GREEN, alpha=0.45, lw=0, label="counterfactuals (1, 2, 3 σ)"),
            Patch(fill=False, ec=_GRAY, ls="--", lw=0.7, label="data (1, 2, 3 σ)"),
        ]
        figure.legend(
            handles=handles, loc="outside lower center", ncols=4, frameon=False, fontsize=7.5
        )
    return figure


def compute_panel_posterior(config: dict[str, Any], panel: dict[str, Any]) -> Normal:
    data = Normal(**config["data"][panel["data"]])
    prior = _PRIORS[panel["model"]](config["reference"], data, panel)
    model = LinearModel(config["weights"], config["bias"], panel["precision"])
    return model.posterior(prior, config["target"])


def _draw_panel(axes: Axes, config: dict[str, Any], panel: dict[str, Any]) -> str:
    _draw_ellipses(axes, compute_panel_posterior(config, panel), color=_GREEN, alpha=0.25, lw=0)
    data = Normal(**config["data"][panel["data"]])
    _draw_ellipses(axes, data, fill=False, ec=_GRAY, ls="--", lw=0.6)
    normal = np.array(config["weights"][0], dtype=float)
    line_point = normal * (config["target"][0] - config["bias"][0]) / (normal @ normal)
    axes.axline(tuple(line_point), line_point + np.array([-normal[1], normal[0]]), c="black", lw=1)
    axes.plot(*config["reference"], "o", color="black", ms=4)
    axes.set(xlim=config["limits"], ylim=config["limits"], aspect="equal")
    axes.locator_params(nbins=6, steps=[5, 10])
    axes.set_xlabel("x₁", labelpad=0)
    axes.set_ylabel("x₂", labelpad=-4)
    axes.tick_params(labelsize=7, length=2, width=0.6)
    return ", ".join(
        f"{symbol} = {panel[key]:g}" for key, symbol in _SYMBOLS.items() if key in panel
    )


def _draw_ellipses(axes: Axes, normal: Normal, **style: Any) -> None:
    variances, directions = np.linalg.eigh(normal.covariance)
    width, height = 2 * np.sqrt(variances.clip(0))
    angle = np.degrees(np.arctan2(directions[1, 0], directions[0, 0]))
    for std in (3, 2, 1):
        axes.add_patch(Ellipse(tuple(normal.mean), std * width, std * height, angle=angle, **style))


def _draw_diagram(axes: Axes, panel: dict[str, Any]) -> str:
    """Draw the graphical model, with observed nodes shaded, and return its title."""
    title, edge = _DIAGRAMS[panel["model"]]
    circles = {}
    for name, center in _NODES.items():
        fill_color = "white" if name == "x′" else "0.85"
        circles[name] = axes.add_patch(Circle(center, 0.24, fc=fill_color, ec="black", lw=0.9))
        axes.text(*center, name, ha="center", va="center", size=12, style="italic")
    for start, end, style in (edge, ("x", "y", "-|>"), ("x′", "y′", "-|>")):
        arrow = FancyArrowPatch(
            _NODES[start], _NODES[end], arrowstyle=style, patchA=circles[start], patchB=circles[end]
        )
        arrow.set(mutation_scale=11, color="black", linewidth=0.9)
        axes.add_patch(arrow)
    axes.set(xlim=(-0.45, 1.45), ylim=(-0.45, 1.45), aspect="equal")
    axes.set_axis_off()
    return title
