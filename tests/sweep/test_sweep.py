"""Local sweeps."""

import csv
import math
import random
import statistics
from pathlib import Path

import pytest
import yaml
from conftest import read_png, read_results
from hypothesis import given
from hypothesis import strategies as st

from cfimg import Explainer, checkpoints
from cfimg.cli import main, runs
from cfimg.sweep.distributions import sample_value

FAST_COMMAND = ["${program}", "--limit=2", "--rows=1", "--probes=0", "--method=joint", "${args}"]


def write_sweep(parameters, **overrides):
    spec = {
        "program": "generate.py",
        "method": "grid",
        "command": FAST_COMMAND,
        "parameters": parameters,
    }
    Path("s.yaml").write_text(yaml.safe_dump(spec | {"metric": {"name": "l2"}} | overrides))


def read_sweep(directory="o"):
    with Path(directory, "sweep.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(k) or function(*a, **k))
    return calls


def test_grid_loads_checkpoint_once_and_matches_standalone_runs(cli, monkeypatch):
    write_sweep({"alpha": {"values": [0.2, 0.9]}, "confidence": {"values": [0.9, 0.99]}})
    loads = count_calls(monkeypatch, checkpoints, "load")
    cli("sweep", "s.yaml", "--out", "o")
    assert len(loads) == 1
    table = read_sweep()
    assert [(row["alpha"], row["confidence"]) for row in table] == [
        (alpha, confidence) for alpha in ("0.2", "0.9") for confidence in ("0.9", "0.99")
    ]
    cli("generate", *FAST_COMMAND[1:-1], "--alpha", 0.9, "--confidence", 0.9, "--out", "standalone")
    standalone_rows = read_results(Path("standalone"))
    assert read_results(Path("o", table[2]["folder"])) == standalone_rows
    assert float(table[2]["l2"]) == pytest.approx(
        statistics.fmean(float(r["l2"]) for r in standalone_rows)
    )
    assert read_png("o/tradeoff.png").std() > 0.02
    assert Path("o/report.html").is_file()


def test_failed_trial_is_recorded_and_interrupted_sweep_resumes(cli, monkeypatch):
    write_sweep({"alpha": {"values": [0.1, 7, 0.3, 0.4, 0.5]}})
    original_explain, errors = (
        Explainer.explain,
        {0.3: MemoryError("out of memory"), 0.5: KeyboardInterrupt()},
    )
    attempted_alphas = []

    def explain_or_raise(explainer, *arguments, **options):
        attempted_alphas.append(alpha := explainer.config.get_settings()["alpha"])
        if alpha in errors:
            raise errors.pop(alpha)
        return original_explain(explainer, *arguments, **options)

    monkeypatch.setattr(Explainer, "explain", explain_or_raise)
    assert main(["sweep", "s.yaml", "--out", "o"]) == 130
    assert Path("o/trials/0002/log.txt").read_text() == "MemoryError: out of memory"
    assert "4 of 5 trials are finished, and 1 failed" in cli("sweep", "s.yaml", "--out", "o")
    assert attempted_alphas == [0.1, 0.3, 0.4, 0.5, 0.3, 0.5]
    failed = read_sweep()[1]
    assert (failed["status"], failed["l2"]) == ("failed", "")
    assert "alpha must be in [0, 1], got 7" in failed["error"]


@pytest.mark.parametrize("shards", [("0/2", "1/2"), ("1/2", "2/2")])
def test_shards_run_each_trial_once(cli, monkeypatch, shards):
    write_sweep({"alpha": {"min": 0.1, "max": 0.9}}, method="random", run_cap=3)
    calls, original_explain = [], Explainer.explain
    monkeypatch.setattr(
        Explainer,
        "explain",
        lambda e, *a, **k: calls.append(e.config.get_settings()) or original_explain(e, *a, **k),
    )
    for shard in shards:
        cli("sweep", "s.yaml", "--out", "o", "--shard", shard)
    assert sorted(call["alpha"] for call in calls) == sorted(
        float(r["alpha"]) for r in read_sweep()
    )
    cli("sweep", "s.yaml", "--out", "o", "--count", 4)
    assert len({call["alpha"] for call in calls}) == len(calls) == len(read_sweep()) == 4


def test_changed_sweep_or_checkpoint_raises(cli, cli_error, fashion_checkpoint, mnist_checkpoint):
    checkpoints.save(fashion_checkpoint, "ck")
    write_sweep({"alpha": {"values": [0.1, 0.2]}, "checkpoint": {"value": "ck"}})
    cli("sweep", "s.yaml", "--out", "o")
    original_table = read_sweep()
    checkpoints.save(mnist_checkpoint, "ck", overwrite=True)
    assert "have changed since trial 0" in cli_error("sweep", "s.yaml", "--out", "o")
    write_sweep({"alpha": {"values": [0.3]}})
    assert "from another run" in cli_error("sweep", "s.yaml", "--out", "o")
    assert read_sweep() == original_table
    cli("sweep", "s.yaml", "--out", "o", "--overwrite")
    assert [row["alpha"] for row in read_sweep()] == ["0.3"]
    assert [path.name for path in Path("o/trials").iterdir()] == ["0000"]


def test_training_sweep_loads_images_once(cli, monkeypatch, stripes_directory):
    fixed_flags = "--data=stripes --classifier.epochs=2 --oracle.epochs=1"
    fixed_flags += " --denoiser.epochs=0 --check.images=2"
    write_sweep(
        {"prior": {"parameters": {"rank": {"values": [2, 5]}}}},
        command=["cfimg", "train", *fixed_flags.split(), "${args}"],
    )
    reads = [
        count_calls(monkeypatch, owner, "load_dataset_splits")
        for owner in (runs, checkpoints.checkpoint)
    ]
    cli("sweep", "s.yaml", "--out", "o")
    assert sum(map(len, reads)) == 1
    for row in read_sweep():
        factor = checkpoints.load(Path("o", row["folder"])).prior.gaussian.covariance.factor
        assert factor.shape[1] == int(row["prior.rank"])
        assert row["oracle"]
        assert row["classifier/validation_accuracy"]


def test_sweep_raises_if_every_trial_fails(cli_error):
    write_sweep({"target": {"values": ["=Hat", "Cap"]}})
    assert "every trial failed" in cli_error("sweep", "s.yaml", "--out", "o")
    assert read_sweep()[0]["target"] == "'=Hat"


@pytest.mark.parametrize(
    ("parameters", "overrides", "message"),
    [
        ({"alpha": {"values": [0.5]}}, {"method": "bayes"}, "use grid or random"),
        ({"alpha": {"values": [0.5]}}, {"method": "random"}, "pass --count"),
        ({"alpha": {"min": 0.1, "max": 0.5}}, {}, "alpha is continuous"),
        ({"alpha": {"values": []}}, {}, "must be a non-empty list, got []"),
        ({"alpha": 0.5}, {}, "not a valid sweep file"),
        ({"alhpa": {"values": [0.5]}}, {}, "--alhpa"),
        ({"seed": {"min": 0, "max": 10**9}}, {}, "exceed the limit"),
        ({"seed": {"value": 1}}, {"program": "other.py"}, "neither generate.py nor train.py"),
        ({"seed": {"value": 1}}, {"command": ["${program}", "${args_json}"]}, "as ${args}"),
        ({}, {}, "not a sweep file"),
    ],
)
def test_invalid_sweep_file_raises_and_writes_nothing(cli_error, parameters, overrides, message):
    write_sweep(parameters, **overrides)
    assert message in cli_error("sweep", "s.yaml", "--out", "o")
    assert not Path("o").exists()


@given(st.floats(1e-6, 1), st.floats(2, 1e4), st.integers(0, 999))
def test_log_uniform_parameterizations_are_equivalent(low, ratio, seed):
    specs = [
        {"distribution": "log_uniform_values", "min": str(low), "max": low * ratio},
        {"distribution": "log_uniform", "min": math.log(low), "max": math.log(low * ratio)},
    ]
    for spec in specs:
        generator = random.Random(seed)
        quantiles = [math.log(sample_value("x", spec, generator) / low, ratio) for _ in range(400)]
        assert 0 <= min(quantiles) < 0.05 < 0.95 < max(quantiles) <= 1
        assert statistics.fmean(quantiles) == pytest.approx(0.5, abs=0.07)
