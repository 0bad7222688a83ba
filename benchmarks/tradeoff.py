"""Oracle agreement against L2 for every method as α varies, drawn as figures/tradeoff.png."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import cfimg
from benchmarks.common import compute_oracle_agreement, find_nearest_confident, sample_other_targets
from cfimg.metrics.proportion import Proportion
from cfimg.report.figures import serialize_figure, use_figure_style
from cfimg.report.labels import format_method_title

# Each method's color, marker and values of α.
CURVES: dict[str, tuple[str, str, list[float | None]]] = {
    "wachter": ("#555555", "s", [None]),
    "joint": ("#0072b2", "o", [0.0, 0.3, 0.99]),
    "vae": ("#d55e00", "D", [None]),
    "class": ("#009e73", "^", [0.0, 0.6, 0.8, 0.9, 0.95, 0.99]),
    "diffusion": ("#cc79a7", "P", [None]),
}
_ZOOM_THRESHOLD = 66  # oracle agreement in %, above which the upper panels apply


def draw_curves(panels: list[Axes], name: str, image_count: int) -> None:
    checkpoint = cfimg.load(name)
    data = checkpoint.load_data()
    images = data.test.sample(image_count, seed=0).images
    targets = sample_other_targets(checkpoint, images)

    def plot_curve(results: list[cfimg.Result], label: str, color: str, marker: str) -> None:
        l2 = [float(result.change.flatten(1).norm(dim=1).mean()) for result in results]
        proportions = [
            Proportion.from_outcomes(compute_oracle_agreement(checkpoint, result).tolist())
            for result in results
        ]
        percentages = 100 * np.array([proportion.value for proportion in proportions])
        errors = abs(
            100 * np.array([proportion.interval for proportion in proportions]).T - percentages
        )
        for axes in panels:
            style = f"{marker}{'-' * (len(results) > 1)}"
            axes.errorbar(
                l2,
                percentages,
                errors,
                fmt=style,
                c=color,
                ms=5,
                lw=1.2,
                elinewidth=0.6,
                label=label,
            )
        for result, x, y in zip(results, l2, percentages, strict=True):
            if (alpha := result.settings["alpha"]) is not None:
                axes, is_above = (
                    panels[int(y < _ZOOM_THRESHOLD)],
                    result.settings["method"] == "class",
                )
                offset, alignment = ((-4, 4), "right") if is_above else ((7, -2), "left")
                axes.annotate(
                    f"{alpha:g}",
                    (x, y),
                    offset,
                    textcoords="offset points",
                    ha=alignment,
                    c=color,
                    size=7,
                )

    for method, (color, marker, alphas) in CURVES.items():
        options: dict[str, Any] = {"prior": checkpoint.prior, "method": method}
        results = [
            cfimg.explain(checkpoint.model, images, targets, alpha=a, **options) for a in alphas
        ]
        plot_curve(
            results, format_method_title(results[0].settings | {"alpha": None}), color, marker
        )
    nearest = find_nearest_confident(checkpoint, data.train, images, targets)
    plot_curve(
        [cfimg.score(checkpoint.model, images, nearest, targets)],
        "Nearest training image",
        "k",
        "*",
    )
    for axes, limits in zip(panels, ((_ZOOM_THRESHOLD, 103), (-5, _ZOOM_THRESHOLD)), strict=True):
        axes.set(xlim=(0, 11), ylim=limits)
        axes.grid(color="0.92", lw=0.5)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].spines.bottom.set_linestyle(":")
    panels[1].set_xlabel("mean L2 from the reference")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("figures/tradeoff.png"))
    arguments = parser.parse_args()
    with use_figure_style():
        figure = Figure((8, 4.6), dpi=220, layout="constrained")
        figure.get_layout_engine().set(h_pad=0.04, hspace=0)  # type: ignore[union-attr, call-arg]
        panels = figure.subplots(2, 2, sharex=True, sharey="row", height_ratios=(2.2, 1))
        for column, title in zip(panels.T, ("Fashion-MNIST", "MNIST"), strict=True):
            draw_curves(list(column), title.lower(), arguments.images)
            column[0].set_title(title, weight="bold")
        figure.supylabel("oracle agreement, % (enlarged above the dotted line)", size=8)
        note = "Numbers are α. Bars are 95% intervals."
        handles = panels[0, 0].get_legend_handles_labels()
        figure.legend(*handles, loc="outside lower center", ncols=6, frameon=False, title=note)
    arguments.out.write_bytes(serialize_figure(figure))
    arguments.out.with_suffix(".pdf").write_bytes(serialize_figure(figure, "pdf"))


if __name__ == "__main__":
    main()
