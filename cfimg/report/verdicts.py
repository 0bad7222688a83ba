"""The verdict on each method of a run, computed from its rows and images."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cfimg.metrics.perturbation_consistency import compute_consistency
from cfimg.metrics.verdict import Verdict, format_flags, is_oracle_reliable
from cfimg.report.glossary import INTERVAL_NOTE
from cfimg.report.labels import format_method_title
from cfimg.report.rows import Row, group_rows

# Per method, for the perturbation consistency.
_MAX_COMPARED_IMAGES, _MAX_COMPARED_PIXELS = 400, 2**22

ImageLoader = Callable[[Sequence[Row]], tuple[Tensor, Tensor]]  # (references, counterfactuals)


def get_compared_count(shape: Sequence[int]) -> int:
    """Return how many of a method's images of shape (C, H, W) a verdict compares."""
    return min(_MAX_COMPARED_IMAGES, _MAX_COMPARED_PIXELS // (shape[1] * shape[2]))


@dataclass(frozen=True)
class Evaluator:
    """Computes verdicts and flags. An unknown `oracle_accuracy` is measured on the references."""

    class_count: int
    oracle_accuracy: float | None = None
    audit_command: str = "cfimg.audit(model, images, labels)"

    def compute_verdicts(
        self, rows: Sequence[Row], load_images: ImageLoader, loadable_rows: Sequence[Row]
    ) -> dict[str, Verdict]:
        """Return the verdicts by method title. `load_images` accepts only `loadable_rows`."""
        loadable_ids = set(map(id, loadable_rows))
        by_title, accuracy = {}, self._compute_oracle_accuracy(rows)
        for title, method_rows in group_rows(format_method_title, rows).items():
            valid_rows = [row for row in method_rows if row["valid"] and not row["already"]]
            inliers = (row for row in valid_rows if not row.get("is_outlier"))
            groups = group_rows(lambda row: row["reference"], inliers)
            first_rows = [group[0] for group in groups.values()]
            consistency = None
            if compared := [row for row in first_rows if id(row) in loadable_ids]:
                compared = compared[: get_compared_count(load_images(compared[:1])[0].shape[1:])]
                names = [*map(_get_direction, compared)]
                targets = torch.tensor([*map(names.index, names)])
                consistency = compute_consistency(*load_images(compared), targets)
            verdict = Verdict.from_rows(
                first_rows, consistency, accuracy, self.class_count, self.audit_command
            )
            outlier_count = len({row["reference"] for row in valid_rows}) - len(groups)
            verdict = replace(verdict, outlier_count=outlier_count)
            if self.oracle_accuracy is not None:
                verdict = replace(verdict, oracle_split="validation images")
            by_title[title] = verdict
        return by_title

    def add_flags(self, rows: Sequence[Row]) -> list[Row]:
        """Return the rows with a `flags` column."""
        accuracy = self._compute_oracle_accuracy(rows)
        uses_oracle = accuracy is not None and is_oracle_reliable(accuracy, self.class_count)
        return [
            row | {"flags": "" if row["already"] else format_flags(row, uses_oracle)}
            for row in rows
        ]

    def _compute_oracle_accuracy(self, rows: Sequence[Row]) -> float | None:
        rows = [row for row in rows if "oracle_right" in row]
        if self.oracle_accuracy is not None or not rows:
            return self.oracle_accuracy
        classes = group_rows(lambda row: row.get("label") or row["source"], rows).values()
        return statistics.fmean(
            statistics.fmean(row["oracle_right"] for row in class_rows) for class_rows in classes
        )


def _get_direction(row: Row) -> str | bool:
    """Return the target class or, for regression, whether the prediction increases."""
    return row["prediction"] > row["reference_prediction"] if "prediction" in row else row["target"]


def build_verdict_table(verdicts: dict[str, Verdict]) -> list[dict[str, str]]:
    return [{"method": title} | verdict.format_statistics() for title, verdict in verdicts.items()]


def format_verdicts(verdicts: dict[str, Verdict]) -> list[str]:
    """Return the lines that are printed below the verdict table."""
    summaries = (f"{title}: {verdict.format_summary()}" for title, verdict in verdicts.items())
    return [INTERVAL_NOTE, *summaries]
