"""A plot of metric against cost for the trials of a sweep."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cfimg.report.figures import use_figure_style

Point = tuple[float, float, str]  # cost, metric, label


def draw_tradeoff(series: Mapping[str, Sequence[Point]], cost: str, metric: str) -> Figure:
    """Draw one line per series, and label the points whose labels do not overlap."""
    with use_figure_style():
        figure = Figure((5.6, 4), 200, layout="constrained")
        axes = figure.add_subplot(xlabel=cost, ylabel=metric)
        axes.margins(0.12)
        axes.grid(linewidth=0.3)
        lines = []
        for points in series.values():
            costs, values, labels = zip(*points, strict=True)
            # unordered trials are not connected
            style = "o" if labels[0].startswith("trial") else "o-"
            lines += axes.plot(costs, values, style, markersize=3.5, linewidth=0.8)
        axes.autoscale_view()
        label_positions: list[tuple[float, float]] = []
        for line, points in zip(lines, series.values(), strict=True):
            for x, y, label in (points[-1], *points[:-1]):
                if _reserve_label_position(axes, x, y, label_positions):
                    color = line.get_color()
                    axes.annotate(
                        label, (x, y), (4, -8), textcoords="offset points", size=6, c=color
                    )
        if any(series):
            axes.legend(lines, list(series), fontsize=7)
    return figure


def _reserve_label_position(
    axes: Axes, x: float, y: float, label_positions: list[tuple[float, float]]
) -> bool:
    """Append (x, y), in axes coordinates, unless a label is near. Return whether it was added."""
    x, y = axes.transLimits.transform((x, y))
    if any(
        abs(x - other_x) < 0.11 and abs(y - other_y) < 0.04 for other_x, other_y in label_positions
    ):
        return False
    label_positions.append((x, y))
    return True
