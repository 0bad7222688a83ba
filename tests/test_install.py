"""The installed package runs from an unrelated directory."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, read_results


def run_pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_finds_checkpoints_and_configs(source, tmp_path):
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_pip("wheel", ROOT, "--wheel-dir", "wheels")
        (package,) = Path("wheels").iterdir()
    run_pip("install", package, "--target", "site")

    def run_installed(*command):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)

    process = run_installed(
        sys.executable,
        "-c",
        "from cfimg.runtime.files import get_bundled_path; print(get_bundled_path('configs'))",
    )
    assert Path(process.stdout.strip()).is_relative_to(tmp_path / "site")
    assert Path(process.stdout.strip(), "mnist.yaml").is_file()
    assert Path(process.stdout.strip(), "sweeps/alpha.yaml").is_file()
    run_installed("site/bin/cfimg", "generate", "--checkpoint", "mnist", "--out", "o")
    assert {row["valid"] for row in read_results(Path("o"))} == {"True"}
    assert Path("o/report.html").is_file()


@pytest.mark.parametrize("goal", ["demo", "test"])
def test_make_reports_old_python_in_one_line(goal):
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, name)
    Path(".python-version").write_text("3.99\n")
    command = ["make", "--no-print-directory", goal, f"PYTHON={sys.executable}"]
    process = subprocess.run(command, capture_output=True, text=True)
    (line,) = process.stderr.splitlines()
    assert process.returncode
    assert "requires Python 3.99" in line
    assert not Path(".venv").exists()
