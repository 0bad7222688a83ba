"""Table 1's command and its downloads, with synthetic tables from a loopback server."""

import csv
import hashlib
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import yaml
from conftest import ROOT

import cfimg
from cfimg.data import tabular

CONFIG = yaml.safe_load((ROOT / "configs/figures/table1.yaml").read_bytes())


@pytest.fixture
def server_directory(monkeypatch):
    """Return the directory of a loopback server that replaces all three hosts."""
    Path("server_directory").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=Path("server_directory").resolve())
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(tabular, "SHA256", {})
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda _: None))  # no backoff
        for host in ("CARLA", "UCI", "LUCAS"):
            monkeypatch.setattr(tabular, host, f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield Path("server_directory")
        server.shutdown()


def serve_adult(directory):
    random = np.random.default_rng(0)
    hours = random.integers(10, 60, 600)
    rows = pd.DataFrame({"hours": hours, "pay": hours + random.normal(0, 4, 600).round()})
    rows = rows.assign(sex=random.choice(["F", "M"], 600), income=(rows["pay"] > 38).astype(int))
    rows.to_csv(directory / "adult.csv", index=False)
    rows.sample(150, random_state=0).to_csv(directory / "adult_test.csv", index=False)
    return rows


def test_carla_test_rows_are_matched_despite_duplicates(server_directory):
    assert serve_adult(server_directory).duplicated().any()
    table, published = cfimg.load_table("adult"), pd.read_csv(server_directory / "adult_test.csv")
    test_rows = table.rows.assign(income=table.labels)[table.test]
    assert sorted(test_rows.to_numpy().tolist()) == sorted(published.to_numpy().tolist())


def test_uci_archives_are_read_and_checked(server_directory, monkeypatch):
    arff = (
        "% rice\n@RELATION Rice\n\n@DATA\n"
        + "1,2,3,4,0.5,6,0.7,Cammeo\n2,2,3,4,0.5,6,0.7,Osmancik\n" * 4
    )
    german = "A11 6 A34 " + "1 " * 17 + "2\n"
    for name, member, text in (
        ("545/rice+cammeo+and+osmancik.zip", "Rice_Cammeo_Osmancik.arff", arff),
        ("144/statlog+german+credit+data.zip", "german.data", german),
    ):
        (server_directory / name).parent.mkdir()
        with zipfile.ZipFile(server_directory / name, "w") as archive:
            archive.writestr(member, text)
    rice = cfimg.load_table("rice")
    assert (rice.labels.tolist(), rice.test.sum(), rice.rows.shape) == ([0, 1] * 4, 2, (8, 7))
    wrong_checksums = {"statlog+german+credit+data.zip": hashlib.sha256(b"").hexdigest()}
    with monkeypatch.context() as patch:
        patch.setattr(tabular, "SHA256", wrong_checksums)
        with pytest.raises(cfimg.CfimgError, match="does not match its checksum"):
            cfimg.load_table("german-credit")
    assert cfimg.load_table("german-credit").rows["credit_history"].tolist() == ["A34"]


def test_failed_download_reports_url(server_directory, cli_error):
    line = cli_error("generate", "--figure", "table1")
    assert "/adult.csv" in line
    assert "save the file as" in line
    assert not Path("figures").exists()


def test_command_writes_all_methods_with_paper_values(server_directory, cli, cli_error):
    serve_adult(server_directory)
    config = CONFIG | {"tables": {"adult": CONFIG["tables"]["adult"]}, "counterfactuals": 60}
    config["grids"] = {
        "alpha": [0.1, 0.9],
        "diversity_weight": [1],
        "neighbours": [1, 20],
        "draws": [16],
    }
    config["classifier"] = config["classifier"] | {"batch_size": 32}
    Path("small.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    command = ("generate", "--figure", "table1", "--figure-config", "small.yaml", "--out", "o")

    output = cli(*command)

    with Path("o/table1.csv").open(newline="") as file:
        rows = {row["method"]: row for row in csv.DictReader(file)}
    assert list(rows) == list(CONFIG["rows"])
    for row in rows.values():
        assert (row["counterfactuals"], row["valid"]) == ("60", "1.0")
        assert float(row["linf"]) <= float(row["l2"]) <= float(row["l2_squared"]) ** 0.5
    assert rows["FACE"]["settings"] == "neighbours 20"  # with 1, the graph is disconnected
    assert rows["Wachter (Ours)"]["settings"] == "alpha 0.9"
    assert rows["DiCE"]["paper_diversity"] == "0.101"
    increase_count = sum(
        float(rows[name]["ynn"]) > float(rows[name.removesuffix(" (Ours)")]["ynn"]) for name in rows
    )
    assert f"rises in {increase_count} of 4 pairs" in output
    assert "(0.058)" in Path("o/table1.md").read_text("utf-8")
    assert "--overwrite" in cli_error(*command, "--seed", 1)


def test_paper_ynn_increases_in_all_pairs():
    ynn = np.array([[row[2] for row in rows[:8]] for rows in CONFIG["tables"].values()])
    assert (ynn[:, 1::2] > ynn[:, ::2]).sum() == 16
