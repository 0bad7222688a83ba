"""Summary statistics of results, and their tables."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from cfimg.report.glossary import METRICS
from cfimg.report.labels import format_method_key, format_method_title
from cfimg.report.rows import Row, group_rows

_SCORE_FORMATS = {"balanced accuracy": ".2%", "accuracy": ".2%", "MAE": ".4g", "concordance": ".2%"}


def compute_means(rows: Sequence[Row]) -> dict[str, float]:
    """Return the mean of validity and of each metric over `rows`, invalid rows included.

    References that already have the target class are excluded.
    """
    rows = [row for row in rows if not row.get("already")]
    columns = {
        name: [row[name] for row in rows if not math.isnan(row.get(name, math.nan))]
        for name in ("valid", *METRICS)
    }
    return {name: statistics.fmean(values) for name, values in columns.items() if values}


def compute_summary_metrics(rows: Sequence[Row]) -> dict[str, float]:
    """Return the overall means and, with several methods, each one's means as METHOD/NAME."""
    groups = group_rows(format_method_key, rows)
    return compute_means(rows) | {
        f"{key}/{name}": value
        for key, method_rows in groups.items()
        if len(groups) > 1
        for name, value in compute_means(method_rows).items()
    }


def build_summary_table(rows: Sequence[Row]) -> list[dict[str, str]]:
    """Return one row of formatted means per method, by heading."""
    table = []
    for title, method_rows in group_rows(format_method_title, rows).items():
        included = [row for row in method_rows if not row["already"]]
        total = len(included)
        cells = {"method": title, "valid": f"{sum(row['valid'] for row in included)}/{total}"}
        if any(row["already"] for row in rows):
            cells["already target"] = str(len(method_rows) - total)
        if any("raw_valid" in row for row in rows):
            count = sum(row.get("raw_valid", 0) for row in included)
            cells["validity before refinement"] = f"{count}/{total}"
        if any("full_size_valid" in row for row in rows):
            count = sum(bool(row.get("full_size_valid", row["valid"])) for row in included)
            cells["validity at full size"] = f"{count}/{total}"
        values = compute_means(included)
        for name, (heading, format_spec, _) in METRICS.items():
            if any(name in row for row in rows):
                cells[heading] = format(values[name], format_spec) if name in values else ""
        table.append(cells)
    return table


def format_recall_table(metrics: Mapping[str, Mapping[str, Any]]) -> str:
    """Return a Markdown table of per-class recall and accuracy, or of MAE, by network and split."""
    columns = {
        f"{network}, {split}": {
            f"recall: {name}": value for name, value in scores.get("recall", {}).items()
        }
        | {key: scores[key] for key in _SCORE_FORMATS if key in scores}
        for network, splits in metrics.items()
        for split, scores in splits.items()
    }
    names = dict.fromkeys(name for column in columns.values() for name in column)
    return format_markdown_table(
        [
            {"": name}
            | {
                k: format(c[name], _SCORE_FORMATS.get(name, ".2%")) if name in c else ""
                for k, c in columns.items()
            }
            for name in sorted(names, key=lambda name: not name.startswith("recall"))
        ]
    )


def format_markdown_table(rows: Sequence[dict[str, str]]) -> str:
    """Return a Markdown table with padded columns. The keys of `rows` are its headings."""
    widths = {key: max(3, len(key), *(len(row[key]) for row in rows)) for key in rows[0]}
    first = next(iter(widths))
    separator = {
        key: "-" * (width - 1) + ("-" if key == first else ":") for key, width in widths.items()
    }

    def format_row(row: dict[str, str]) -> str:
        cells = (row[k].ljust(w) if k == first else row[k].rjust(w) for k, w in widths.items())
        return f"| {' | '.join(cells)} |"

    return "\n".join(map(format_row, [{key: key for key in widths}, separator, *rows]))
