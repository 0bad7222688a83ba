"""Device errors that show without a GPU, and the driver of `make gpu`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

from benchmarks import gpu
from cfimg.registry import BUILT_IN_SPECS, METHODS, SEARCHES


def test_every_feature_runs_on_simulated_cuda():
    process = subprocess.run(
        [sys.executable, ROOT / "tests/run_on_simulated_cuda.py"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    outcomes = json.loads(Path("outcomes.json").read_text())
    failures = [f"{name}: {outcome}" for name, outcome in outcomes.items() if outcome != "passed"]
    assert not failures, "\n".join(failures)
    for kind, specs in (("method", METHODS), ("search", SEARCHES)):
        expected = {f"{kind} {spec.name}" for spec in specs.values() if spec in BUILT_IN_SPECS}
        assert expected <= outcomes.keys()


def test_gpu_benchmark_continues_after_failure(monkeypatch, capsys):
    def run_in_subprocess(name, arguments, timeout):
        return (False, "FAILED: exit status 1") if name == next(iter(gpu.STEPS)) else (True, "ok")

    monkeypatch.setattr(gpu, "run_in_subprocess", run_in_subprocess)
    monkeypatch.setattr(sys, "argv", ["gpu", "--device", "cpu"])
    with pytest.raises(SystemExit) as raised:
        gpu.main()
    assert raised.value.code == 1
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:3]] for line in lines)
    assert header == ["step", "result"]
    assert [step for step, _ in rows] == [*gpu.STEPS]
    assert [result for _, result in rows] == ["FAILED: exit status 1"] + ["ok"] * (len(rows) - 1)
