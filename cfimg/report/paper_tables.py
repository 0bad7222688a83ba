"""The summary of a run as a LaTeX or Markdown table, with 95% confidence intervals."""

import math
import re
import statistics
from collections.abc import Sequence

from cfimg.metrics.proportion import Z_95, Proportion
from cfimg.report.glossary import METRICS, get_heading
from cfimg.report.labels import format_method_title
from cfimg.report.rows import Row, group_rows
from cfimg.report.tables import format_markdown_table

_BINARY_METRICS = ("valid", "is_outlier", "oracle", "augmented_validity")
_SET_METRICS = ("c2st_accuracy", "fid")
_LATEX_ESCAPES = str.maketrans(
    {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": "$<$", ">": "$>$", "|": "$|$", "–": "--", "±": r"$\pm$", "α": r"$\alpha$"}
    | {"∞": r"$\infty$", "[": "{[}", **{symbol: rf"\{symbol}" for symbol in "&%$#_{}"}}
)


def build_interval_table(rows: Sequence[Row]) -> list[dict[str, str]]:
    """Return one row per method. A reference counts once, as its samples are not independent."""
    rows = [row for row in rows if not row["already"]]
    names = [n for n in ("valid", *METRICS) if n != "distance" and any(n in row for row in rows)]
    table = []
    for title, method_rows in group_rows(format_method_title, rows).items():
        groups = group_rows(lambda row: row["reference"], method_rows).values()
        cells = {"method": title, "n": str(len(groups))}
        for name in names:
            values = [statistics.fmean(r.get(name, math.nan) for r in group) for group in groups]
            cells[get_heading(name)] = _format_cell(name, [v for v in values if not math.isnan(v)])
        table.append(cells)
    return table


def _format_cell(name: str, values: list[float]) -> str:
    if not values:
        return ""
    if name in _BINARY_METRICS:
        return f"{Proportion(sum(values), len(values)):.1}"
    mean, format_spec = statistics.fmean(values), METRICS[name].format_spec
    if len(values) < 2 or name in _SET_METRICS:
        return format(mean, format_spec)
    half_width = Z_95 * statistics.stdev(values) / math.sqrt(len(values))
    return f"{mean:{format_spec}} ± {half_width:{format_spec}}"


def format_as_markdown(table: Sequence[dict[str, str]]) -> str:
    escaped = [row | {"method": re.sub(r"([\\|*_`<\[])", r"\\\1", row["method"])} for row in table]
    return format_markdown_table(escaped) + "\n"


def format_as_latex(table: Sequence[dict[str, str]]) -> str:
    """Return a `tabular` environment, which requires the booktabs package."""
    header, *body = (
        " & ".join(cell.translate(_LATEX_ESCAPES) for cell in cells) + r" \\"
        for cells in (table[0], *(row.values() for row in table))
    )
    begin = rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}"
    lines = [begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"
