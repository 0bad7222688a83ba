"""Conversion of what earlier releases stored to the current format."""

import csv
from pathlib import Path
from typing import Any

# The columns of results.csv that name a file.
PATH_COLUMNS: tuple[str, ...] = ("reference", "counterfactual", "evidence", "full_size")
PATH_COLUMNS += ("donor_image", "mask", "part_map")
RESULT_FILES = ("config.yaml", "grid.png", "report.html", "results.csv")
# The names that 0.3.0 stored, and their replacements.
_RENAMED_METRICS = {
    "told_apart": "c2st_accuracy",
    "new_view": "augmented_validity",
    "moved": "changed_pixel_fraction",
    "pulled": "prior_only_flip",
}
_RENAMED_FLAGS = {
    "oracle said so before": "oracle predicts the target for the input",
    "prior alone": "prior-only flip",
    "fragile": "not robust to augmentation",
}


def migrate_checkpoint_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a format-1 checkpoint.json with the keys that were added later."""
    return {"runner_up": {}} | manifest


def migrate_metric_name(key: str) -> str:
    """Return the current key for a stored NAME or METHOD/NAME."""
    method, separator, name = key.rpartition("/")
    return method + separator + _RENAMED_METRICS.get(name, name)


def migrate_result_row(row: dict[str, Any]) -> dict[str, Any]:
    """Return a parsed row of results.csv with the current columns, flags and method names."""
    row = {migrate_metric_name(column): value for column, value in row.items()}
    row = {"search": None, "already": row.get("source") == row.get("target")} | row
    if row.get("flags"):
        row["flags"] = "; ".join(_RENAMED_FLAGS.get(f, f) for f in row["flags"].split("; "))
    if row.get("robust") or row["search"] == "robust":  # up to 0.3.0 a search, of method wachter
        row |= {"method": "robust", "search": None}
    return row


def migrate_trial_record(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a sweep's trial.json with the current metric names and rows."""
    metrics = {migrate_metric_name(key): value for key, value in fields["measures"].items()}
    return fields | {"measures": metrics, "rows": list(map(migrate_result_row, fields["rows"]))}


def list_results_without_manifest(directory: Path) -> set[str]:
    """Return the files that a directory's results.csv names, if cfimg wrote it.

    Such a directory is from 0.2.0, or was copied without its hidden files.
    """
    try:
        with (directory / "results.csv").open(encoding="utf-8-sig", newline="") as table:
            rows = [row for row in csv.DictReader(table) if row.get("counterfactual")]
    except (OSError, ValueError, csv.Error):
        return set()
    names = {row[column] for row in rows for column in PATH_COLUMNS if row.get(column)}
    return names and {*names, *RESULT_FILES}
