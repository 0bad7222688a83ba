"""Building, writing and reading the rows of results.csv."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cfimg.data.pixels import to_float
from cfimg.errors import require
from cfimg.migrations import migrate_metric_name, migrate_result_row
from cfimg.record import Record
from cfimg.registry import get_option_labels
from cfimg.report.glossary import METRICS
from cfimg.report.labels import format_method_key, format_method_title, serialize_settings
from cfimg.report.outcomes import (
    format_label_changes,
    format_labels,
    format_sources,
    format_targets,
)
from cfimg.report.parts import format_parts
from cfimg.runtime.path_names import shorten_paths

Row = dict[str, Any]
_REGRESSION_COLUMNS = ("target_min", "target_max", "reference_prediction", "prediction")


def build_result_rows(result: Record, metrics: dict[str, Tensor]) -> Iterator[Row]:
    settings, tensors = serialize_settings(result.settings), {"probability": result.probability}
    if result.prediction is not None and result.reference_prediction is not None:
        values = (*result.target.T, result.reference_prediction, result.prediction)
        tensors = dict(zip(_REGRESSION_COLUMNS, values, strict=True))
    tensors |= {"distance": result.distance, **metrics}
    # NumPy's `str` gives the shortest decimal that round-trips a float32.
    columns: dict[str, list[Any]] = {
        key: [float(str(v)) for v in values.cpu().numpy()] for key, values in tensors.items()
    }
    if "is_outlier" in columns:
        columns["is_outlier"] = [*map(bool, columns["is_outlier"])]
    if label_changes := format_label_changes(result):
        columns["other_labels"] = label_changes
    if parts := format_parts(result):
        columns["parts"] = parts
    raw_valid, labels = result.raw_valid, format_labels(result)
    sources, targets = format_sources(result), format_targets(result)
    thresholds = result.objective.describe_thresholds()
    donors, donor_names = result.donor, result.donor_names or {}
    donor_names = dict(zip(donor_names, shorten_paths([*donor_names.values()]), strict=True))
    input_names = shorten_paths(result.names)
    setting_columns = {key: settings.get(key) for key in ("method", *get_option_labels(), "search")}
    setting_columns |= {key: settings[key] for key in ("trim", "variant") if settings.get(key)}
    valid, already, step_counts = (
        result.valid.tolist(),
        result.already.tolist(),
        result.steps.tolist(),
    )
    for index, reference_index in enumerate(result.index.tolist()):
        yield {
            "input": input_names[reference_index],
            **setting_columns,
            **({"label": labels[index]} if labels else {}),
            "source": sources[index],
            "target": targets[index],
            "threshold": thresholds[index],
            "valid": valid[index],
            "already": already[index],
            **({} if raw_valid is None else {"raw_valid": bool(raw_valid[index])}),
            **{name: values[index] for name, values in columns.items()},
            **({} if donors is None else {"donor": donor_names.get(int(donors[index]), "")}),
            "steps": step_counts[index],
            "reason": result.reason[index],
        }


def group_rows(key: Callable[[Row], Any], rows: Iterable[Row]) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def load_saved_images(directory: Path, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
    """Return the rows' references and counterfactuals, each [N, C, H, W] in [0, 1]."""

    def read_column(column: str) -> Tensor:
        files = (io.BytesIO((directory / row[column]).read_bytes()) for row in rows)
        pixels = np.stack([np.atleast_3d(np.asarray(Image.open(file))) for file in files])
        return to_float(torch.from_numpy(pixels).permute(0, 3, 1, 2))

    return read_column("reference"), read_column("counterfactual")


def serialize_csv(rows: Sequence[Row], columns: Sequence[str] = ()) -> bytes:
    table = io.StringIO()
    writer = csv.DictWriter(table, [*dict.fromkeys([*columns, *(k for row in rows for k in row)])])
    writer.writerow({key: _escape_formula(key) for key in writer.fieldnames})
    writer.writerows(
        {k: _escape_formula(v) if isinstance(v, str) else v for k, v in row.items()} for row in rows
    )
    # Without a byte-order mark, Excel reads UTF-8 in the local code page.
    text = table.getvalue()
    return text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace")


def read_rows(directory: Path) -> list[Row]:
    """Return the rows of a directory's results.csv, parsed and in the current format."""
    path = directory / "results.csv"
    numeric_columns = {*METRICS, "probability", *_REGRESSION_COLUMNS, *get_option_labels()}
    require(path.is_file(), f"{path} does not exist: pass a directory that generate.py finished")

    def parse_cell(column: str, cell: str) -> Any:
        if column in ("valid", "already", "trim", "is_outlier"):
            return cell.lower() == "true"
        if migrate_metric_name(column) in numeric_columns:
            return float(cell)
        return cell[1:] if _escape_formula(cell[1:]) == cell else cell

    try:
        with path.open(encoding="utf-8-sig", newline="") as table:
            rows = [
                {column: parse_cell(column, cell) for column, cell in row.items() if cell}
                for row in csv.DictReader(table)
            ]
    except (ValueError, TypeError, AttributeError, csv.Error):  # surplus cells have column None
        rows = []
    required = {"input", "method", "source", "target", "valid", "l2", "reference", "counterfactual"}
    require(
        rows and all(required <= row.keys() for row in rows),
        f"{path} is malformed or lacks a required column: restore it, or run generate.py again",
    )
    rows = list(map(migrate_result_row, rows))
    return [row if "title" in row else row | {"title": _infer_title(row)} for row in rows]


def _infer_title(row: Row) -> str:
    """Return the title, which 0.3.0 did not store. An unregistered method's is its directory."""
    settings = {key: value for key, value in row.items() if key != "counterfactual"}
    return (
        format_method_title(row)
        if format_method_key(settings) == format_method_key(row)
        else format_method_key(row)
    )


def _escape_formula(cell: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate the cell as a formula."""
    is_formula = cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not cell[1:].isdecimal()
    return f"'{cell}" if is_formula else cell
