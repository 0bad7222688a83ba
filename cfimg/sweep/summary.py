"""The CSV, the plot and the report that compare a sweep's trials."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cfimg.migrations import PATH_COLUMNS
from cfimg.report.figures import serialize_figure
from cfimg.report.glossary import METRICS, get_heading
from cfimg.report.page import Overview, render_page
from cfimg.report.rows import Row, serialize_csv
from cfimg.report.tradeoff import draw_tradeoff
from cfimg.runtime.path_names import strip_directories
from cfimg.sweep.directory import SweepDirectory, TrialRecord, format_trial_directory
from cfimg.sweep.plan import SweepPlan, format_value


def write_summary(plan: SweepPlan, directory: SweepDirectory) -> list[TrialRecord]:
    """Write the comparison of all ended trials, of any shard, and return their records."""
    with directory.acquire_named_lock("summary"):
        directory.check_writable()  # another shard may have written these files meanwhile
        records = [r for trial in plan.trials if (r := directory.load_record(trial.number))]
        if not records:
            return []
        names = list(dict.fromkeys(name for record in records for name in record.measures))
        metric = next((name for name in (plan.metric, "oracle", *names) if name in names), None)
        metric, notes = metric or "", []
        if names and plan.metric not in (None, metric):
            notes.append(f"No trial has the metric {plan.metric}: choose from {', '.join(names)}.")
            print(notes[0])
        cost = "l2" if "l2" in names and metric != "l2" else "seconds"
        series = _build_series(plan, records, cost, metric)
        plot = serialize_figure(draw_tradeoff(series, get_heading(cost), get_heading(metric)))
        displayed_names = [name for name in names if name in ("valid", *METRICS, metric)]
        overview = replace(_build_overview(plan, records, displayed_names), notes=notes, plot=plot)
        page = render_page(directory.path, overview, _collect_result_rows(plan, records))
        rows = [
            _build_trial_row(plan, r, names) | {"folder": format_trial_directory(r.number)}
            for r in records
        ]
        table = serialize_csv(rows)
        directory.write_files({"tradeoff.png": plot, "report.html": page, "sweep.csv": table})
    return records


def _build_overview(
    plan: SweepPlan, records: Sequence[TrialRecord], metric_names: Sequence[str]
) -> Overview:
    metric = plan.metric or ""
    scored = [r for r in records if math.isfinite(r.measures.get(metric, math.nan))]
    select_best, goal = (min, "minimize") if plan.minimizes else (max, "maximize")
    best = select_best(scored, key=lambda r: r.measures[metric], default=None)
    failed_count = sum(bool(record.error) for record in records)
    finished_count, trial_count = len(records) - failed_count, len(plan.trials)
    metadata = {"Goal": f"{goal} {get_heading(metric)}" if metric else "none is set"}
    if best:
        metadata["Best"] = f"trial {best.number}: {plan.trials[best.number].format_title()}"
    metadata["Trials"] = f"{finished_count} finished and {failed_count} failed, of {trial_count}"
    statuses = ["failed" if record.error else "best" * (record is best) for record in records]
    summary = []
    for record, status in zip(records, statuses, strict=True):
        row = _build_trial_row(plan, record, metric_names) | {"status": status or "finished"}
        summary.append(dict(_format_cell(key, row[key], key in metric_names) for key in row))
    return Overview(f"Sweep {plan.name}", summary, metadata, row_classes=statuses)


def _format_cell(name: str, value: Any, is_metric: bool) -> tuple[str, str]:
    """Return (heading, text). A metric has the same heading and precision as in other tables."""
    heading, format_spec = name, {"seconds": ".1f"}.get(name, "")
    if is_metric and name in METRICS:
        heading, format_spec, _ = METRICS[name]
    elif is_metric:
        format_spec = ".1%" if name == "valid" else ".4f"
    if value is None:
        return heading, ""
    return heading, format(value, format_spec) if format_spec else format_value(value)


def _build_trial_row(plan: SweepPlan, record: TrialRecord, metric_names: Sequence[str]) -> Row:
    return {
        "trial": record.number,
        **plan.trials[record.number].varied_values,
        **{name: record.measures.get(name) for name in metric_names},
        "seconds": record.seconds,
        "status": "failed" if record.error else "finished",
        "error": strip_directories(record.error),
    }


def _build_series(
    plan: SweepPlan, records: Sequence[TrialRecord], cost: str, metric: str
) -> dict[str, list[tuple[float, float, str]]]:
    """Return a curve over the numeric parameter with the most values, per setting of the others."""
    configs = [trial.varied_values for trial in plan.trials]
    value_counts = {name: len({str(c[name]) for c in configs}) for name in configs[0]}
    numeric_names = [n for n in value_counts if all(type(c[n]) in (int, float) for c in configs)]
    numeric_names.sort(key=lambda name: -value_counts[name])
    # Grouping by a random sweep's continuous parameters would give one series per trial.
    curve_names = numeric_names[:1] + [n for n in numeric_names[1:] if value_counts[n] > 4]
    group_names = [name for name in value_counts if name not in curve_names]
    series: dict[str, list[tuple[float, float, str]]] = {}
    for record in sorted(records, key=lambda r: [configs[r.number][n] for n in curve_names]):
        values = record.measures | {"seconds": record.seconds or 0}
        trial = plan.trials[record.number]
        if metric in values and cost in values:
            label = f"trial {trial.number}" if curve_names[1:] else trial.format_title(curve_names)
            point = values[cost], values[metric], label
            series.setdefault(trial.format_title(group_names), []).append(point)
    return series


def _collect_result_rows(plan: SweepPlan, records: Sequence[TrialRecord]) -> list[Row]:
    """Return every trial's rows. `variant` omits the method and α, which have their own filters."""
    names = [name for name in plan.trials[0].varied_values if name not in ("method", "alpha")]
    return [
        row
        | {column: f"{record.place}/{row[column]}" for column in PATH_COLUMNS if column in row}
        | {"variant": plan.trials[record.number].format_title(names)}
        for record in records
        for row in record.rows
    ]
