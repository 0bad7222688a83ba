"""The return type of `explain` and `score`."""

import base64
import html
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from cfimg.errors import require
from cfimg.record import Record
from cfimg.report.outcomes import format_targets, format_thresholds
from cfimg.report.parts import draw_part_maps
from cfimg.runtime.torch_state import use_default_tensor_type

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from cfimg.api.full_size import FullSizeImage
    from cfimg.metrics.verdict import Verdict

_NOTEBOOK_ROW_COUNT = 4


class Result(Record):
    """A `Record`, which documents the fields, with methods to plot, evaluate and save it."""

    def plot(self, rows: int = 8, **options: bool) -> "Figure":
        """Return a figure of the first `rows` rows. `options` are those of `cfimg.plot`."""
        from cfimg.api.saving import plot

        return plot(self, rows, **options)

    def save(self, output_directory: str | Path, **options: Any) -> Path:
        """Write the result, and return its report's path. `options` are those of `cfimg.save`."""
        from cfimg.api.saving import save

        return save(self, output_directory, **options)

    @use_default_tensor_type()
    def full_size(self) -> list["FullSizeImage"]:
        """Return each counterfactual at its original resolution, with validity evaluated again."""
        from cfimg.api.full_size import iterate_full_size_images

        return list(iterate_full_size_images(self))

    @use_default_tensor_type()
    def table(self, probes: int = 0, **options: Any) -> list[dict[str, Any]]:
        """Return the rows of results.csv, as dicts that `pandas.DataFrame` accepts.

        Args:
            probes: Changed pixels per image that the redundancy metric tests.
            options: Those of `cfimg.measure`, such as `oracle`, `data` and `labels`.
        """
        from cfimg.api.saving import create_evaluator
        from cfimg.metrics.per_sample import measure
        from cfimg.report.rows import build_result_rows

        rows = list(build_result_rows(self, measure(self, self.model, probes=probes, **options)))
        return create_evaluator(self, options.get("oracle")).add_flags(rows)

    @use_default_tensor_type()
    def verdict(self, oracle: Any = None) -> "Verdict":
        """Return whether the counterfactuals are plausible, and faithful to the classifier.

        Args:
            oracle: An independent classifier of the same classes, to evaluate plausibility.
        """
        from cfimg.api.saving import create_evaluator

        self.domain.require_images("a verdict")
        require(len(self), "verdict requires at least one row, got an empty result")
        indexed_rows = zip(self.table(oracle=oracle), self.index.tolist(), strict=True)
        rows = [row | {"row": n, "reference": index} for n, (row, index) in enumerate(indexed_rows)]

        def load_images(selected_rows: Sequence[dict[str, Any]]) -> tuple[Tensor, Tensor]:
            indices = [row["row"] for row in selected_rows]
            return self[indices].references.cpu(), self[indices].images.cpu()

        return next(
            iter(create_evaluator(self, oracle).compute_verdicts(rows, load_images, rows).values())
        )

    @property
    def threshold(self) -> str:
        """The validity criterion of the targets, and where it comes from."""
        pairs = zip(format_targets(self), self.objective.describe_thresholds(), strict=True)
        rows = ({"target": target, "threshold": threshold} for target, threshold in pairs)
        return format_thresholds(rows, self.threshold_origin)

    @property
    def part_images(self) -> Tensor | None:
        """[N, 3, H, W]: the references with `part_map` in color, striped where a part was kept."""
        return draw_part_maps(self)

    def __repr__(self) -> str:
        from cfimg.report.labels import format_method_title

        valid, already_count = self.valid[~self.already], int(self.already.sum())
        suffix = f"; {already_count} already of the target class" if already_count else ""
        return (
            f"<{format_method_title(self.settings)}: {valid.sum()} of {len(valid)} valid{suffix}>"
        )

    def _repr_html_(self) -> str:
        from cfimg.report.figures import serialize_figure

        lines = [
            repr(self)[1:-1],
            f"Valid: {self.threshold}",
            *dict.fromkeys(filter(None, self.reason[:_NOTEBOOK_ROW_COUNT])),
        ]
        text = "".join(f"<p>{html.escape(line)}</p>" for line in lines)
        if self.rows is not None or not len(self) or self.domain.shape[0] not in (1, 3):
            return text + ("" if self.rows is None else self.rows.to_html(max_rows=20))
        figure = self.plot(_NOTEBOOK_ROW_COUNT)
        png_base64, width = (
            base64.b64encode(serialize_figure(figure)).decode(),
            figure.bbox.width / 2,
        )
        return (
            f'{text}<img src="data:image/png;base64,{png_base64}" width="{width:.0f}" alt="A grid">'
        )
