"""Table 1: each search with the L2 distance and with the paper's, on four tabular datasets."""

import io
import itertools
import math
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cfimg.api.explain import explain
from cfimg.data.tabular import Table, load_table
from cfimg.metrics.per_sample import measure
from cfimg.paper.table_setup import create_table_setup
from cfimg.recipes import drop_unused_options
from cfimg.report.rows import Row
from cfimg.report.tables import format_markdown_table
from cfimg.result import Result
from cfimg.runtime.devices import choose_device
from cfimg.training.job import Job
from cfimg.training.parts import fit_vae

# The paper's "l2" is below its l∞ in most rows, so it is compared with our squared l2.
_PAPER_COLUMNS = {
    "l2_squared": ("l2²", ".3f"),
    "linf": ("l∞", ".3f"),
    "ynn": ("yNN", ".3f"),
    "redundancy": ("redundancy", ".2f"),
    "diversity": ("diversity", ".3f"),
    "seconds": ("seconds", ".2g"),
}


def compute_records(config: dict[str, Any], device: str) -> list[Row]:
    tables = {name: load_table(name) for name in config["tables"]}  # fails early if one is missing
    return [record for item in tables.items() for record in _evaluate_table(*item, config, device)]


def _evaluate_table(name: str, table: Table, config: dict[str, Any], device: str) -> Iterator[Row]:
    seed = config["seed"]
    with redirect_stdout(io.StringIO()):
        setup = create_table_setup(table, config["classifier"], Job(choose_device(device), seed))
        prior = fit_vae(setup.prior, setup.train, seed=seed, device=device, batch_size=256)
    common_options = {key: config[key] for key in ("seed", "confidence", "nodes")}
    common_options |= {"device": device, "progress": False}

    def explain_rows(references: Any, spec: dict[str, Any], settings: dict[str, Any]) -> Result:
        method_options = {key: spec[key] for key in spec.keys() - {"tune", "against"}}
        options = drop_unused_options(common_options | method_options | settings)
        return explain(setup.model, references, 1, prior=prior, data=setup.train, **options)

    def compute_tuning_cost(spec: dict[str, Any], settings: dict[str, Any]) -> tuple[float, float]:
        """Order grid points by validation l2 at `validity`, or else by their validity."""
        result = explain_rows(setup.validation[: config["tuning_references"]], spec, settings)
        validity_deficit = max(0, config["validity"] - float(result.valid.double().mean()))
        return validity_deficit, float(result.change.norm(dim=1).mean())

    ynn, paper_rows = {}, config["tables"][name]
    for (title, spec), paper_row in zip(config["rows"].items(), paper_rows, strict=True):
        grid = itertools.product(*(config["grids"][key] for key in spec["tune"]))
        candidates = (dict(zip(spec["tune"], values, strict=True)) for values in grid)
        settings = min(candidates, key=partial(compute_tuning_cost, spec))
        references = setup.test[: config["counterfactuals"] // spec.get("count", 1)]
        start = time.perf_counter()
        result = explain_rows(references, spec, settings)
        seconds = (time.perf_counter() - start) / len(result)
        metrics = measure(result, setup.model, data=setup.train)
        metrics["l2_squared"] = metrics["l2"].square()
        means = {key: float(values.mean()) for key, values in metrics.items()}
        means["seconds"] = seconds
        ynn[title] = metrics["ynn"].view(len(references), -1).mean(1)
        baseline = spec.get("against")
        record = {
            "table": name,
            "method": title,
            "counterfactuals": len(result),
            "valid": float(result.valid.float().mean()),
            **{key: means.get(key) for key in ("l2", *_PAPER_COLUMNS)},
            **{f"paper_{k}": value for k, value in zip(_PAPER_COLUMNS, paper_row, strict=True)},
            **(_compute_ynn_increase(ynn[title] - ynn[baseline]) if baseline else {}),
            "settings": ", ".join(f"{key} {value}" for key, value in settings.items()),
            "accuracy": setup.scores["accuracy"],
            "balanced_accuracy": setup.scores["balanced accuracy"],
        }
        print(f"{name}, {title}: {record['valid']:.1%} valid, yNN {record['ynn']:.3f}", flush=True)
        yield record


def _compute_ynn_increase(differences: Tensor) -> Row:
    """Return the mean of the paired yNN `differences`, and its standard error."""
    std, mean = torch.std_mean(differences)
    return {"ynn_rise": float(mean), "ynn_rise_error": float(std) / math.sqrt(len(differences))}


def summarize_ynn_changes(records: list[Row]) -> str:
    pairs = [(row["ynn_rise"], row["ynn_rise_error"]) for row in records if "ynn_rise" in row]
    return (
        f"With the paper's distance, yNN rises in {sum(mean > 0 for mean, _ in pairs)} of "
        f"{len(pairs)} pairs. It rises by more than two standard errors in "
        f"{sum(mean > 2 * error for mean, error in pairs)}, and falls by that much in "
        f"{sum(mean < -2 * error for mean, error in pairs)}."
    )


def format_markdown(records: list[Row]) -> str:
    parts = [
        "# Table 1",
        summarize_ynn_changes(records),
        "The paper's values are in brackets. Its l2 seems to be squared, so it is beside our l2². "
        "Seconds are per counterfactual, and the paper's are from another machine.",
    ]
    for name, group in itertools.groupby(records, lambda record: record["table"]):
        table_records = list(group)
        parts += [
            f"## {name}",
            f"The classifier's test accuracy is {table_records[0]['accuracy']:.1%}, "
            f"and {table_records[0]['balanced_accuracy']:.1%} balanced.",
            format_markdown_table([_format_record(record) for record in table_records]),
        ]
    return "\n\n".join(parts) + "\n"


def _format_record(record: Row) -> dict[str, str]:
    cells = {"method": record["method"], "n": str(record["counterfactuals"])}
    cells |= {"valid": f"{record['valid']:.1%}", "l2": f"{record['l2']:.3f}"}
    for key, (heading, format_spec) in _PAPER_COLUMNS.items():
        value, paper_value = record[key], record[f"paper_{key}"]
        cells[heading] = "" if value is None else format(value, format_spec)
        cells[heading] += "" if paper_value is None else f" ({paper_value:g})"
    return cells | {"settings": record["settings"]}
