"""Directories that cfimg 0.3.0 wrote, without their reports, figures and lock files.

cfimg generate --limit 2 --method joint robust --alpha 0.5 --evidence false --out results
cfimg sweep sweep.yaml --out sweep
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
from conftest import ROOT, read_results
from PIL import Image

from cfimg.migrations import migrate_result_row, migrate_trial_record
from cfimg.report.glossary import GLOSSARY
from cfimg.report.rows import read_rows

RENAMED_COLUMNS = {
    "moved": "changed_pixel_fraction",
    "new_view": "augmented_validity",
    "pulled": "prior_only_flip",
}


@pytest.fixture(autouse=True)
def released_directories(tmp_path):
    shutil.copytree(ROOT / "tests/released/0.3.0", tmp_path, dirs_exist_ok=True)


def read_markdown_table(path):
    lines = Path(path).read_text("utf-8").splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines)
    return [dict(zip(headings, cells, strict=True)) for cells in rows]


def read_report_data(path):
    page = Path(path).read_text("utf-8")
    return json.loads(page.partition('type="application/json">')[2].partition("</script>")[0])


def test_results_keep_every_value_under_its_current_name():
    rows = read_rows(Path("results"))
    assert [row["method"] for row in rows] == ["joint", "joint", "robust", "robust"]
    for row, stored in zip(rows, read_results(Path("results")), strict=True):
        assert not row.keys() & RENAMED_COLUMNS.keys()
        for column in stored.keys() - {"method", "search"}:
            assert str(row.get(RENAMED_COLUMNS.get(column, column), "")) == stored[column]


def test_export_shows_renamed_metrics(cli):
    cli("export", "results", "--out", "table.md")
    joint, robust = read_markdown_table("table.md")
    assert (joint["method"], robust["method"]) == ("Joint prior, α = 0.5", "Robust")
    assert joint["changed-pixel fraction"].startswith("56% ± ")
    assert robust["validity under augmentation"] == "100.0% (34.2–100.0)"
    cli("export", "results", "--method", "robust", "--out", "figure.png")
    assert Image.open("figure.png").width


def test_export_shows_c2st_accuracy(cli):
    # Only --realism writes this column, and it downloads a network.
    header, *lines = Path("results/results.csv").read_text().splitlines()
    lines = [f"{header},told_apart", *(f"{line},0.75" for line in lines)]
    Path("results/results.csv").write_text("\n".join(lines))
    cli("export", "results", "--out", "table.md")
    assert [row["C2ST accuracy"] for row in read_markdown_table("table.md")] == ["0.75"] * 2


def test_row_with_surplus_cells_raises(cli_error):
    path = Path("results/results.csv")
    path.write_text(path.read_text().rstrip() + ",surplus")
    assert "is malformed" in cli_error("export", "results", "--out", "table.md")


def test_results_are_replaced_only_with_overwrite(cli, cli_error):
    arguments = ("generate", "--limit", 1, "--method", "wachter", "--out", "results")
    assert "--overwrite" in cli_error(*arguments)
    cli(*arguments, "--overwrite")
    assert [path.name for path in Path("results/counterfactuals").iterdir()] == ["wachter"]


def test_stored_flags_have_glossary_entries():
    stored = ["oracle disagrees", "oracle said so before", "prior alone", "fragile"]
    flags = migrate_result_row({"flags": "; ".join(stored)})["flags"].split("; ")
    assert len(GLOSSARY.keys() & set(flags)) == len(stored)


def test_per_method_metrics_are_renamed():
    stored = {"measures": {"l2": 1, "robust/told_apart": 2, "moved/l2": 3}, "rows": []}
    expected = {"l2": 1, "robust/c2st_accuracy": 2, "moved/l2": 3}
    assert migrate_trial_record(stored)["measures"] == expected


def test_sweep_summary_includes_stored_trial(cli, cli_error):
    path = Path("sweep.yaml")
    path.write_text(path.read_text().replace("new_view", "augmented_validity"))
    stored = json.loads(Path("sweep/trials/0001/trial.json").read_text())
    assert "have changed since trial 0" in cli_error("sweep", path, "--out", "sweep")

    # This shard reruns trial 0, and summarizes it with trial 1 as 0.3.0 stored it.
    output = cli("sweep", path, "--out", "sweep", "--shard", "0/2", "--overwrite")
    assert "2 of 2 trials are finished" in output
    with Path("sweep/sweep.csv").open(newline="") as file:
        current, migrated = csv.DictReader(file)
    assert not migrated.keys() & RENAMED_COLUMNS.keys()
    for name, value in stored["measures"].items():
        column = RENAMED_COLUMNS.get(name, name)
        assert float(migrated[column]) == value
        assert current[column]
    references = read_report_data("sweep/report.html")["references"]
    values = [reference["rows"][1]["values"]["changed_pixel_fraction"] for reference in references]
    assert values == [row["moved"] for row in stored["rows"]]
