"""After kill -9 or a full disk, the same command finishes with the same files."""

import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import ROOT

import cfimg
from cfimg.cli import main
from cfimg.training import loop
from cfimg.training.loss_module import LossModule

TRAIN = ["train", "--data", "stripes", "--device", "cpu", "--classifier.epochs", "4"]
TRAIN += ["--oracle.epochs", "2", "--vae.epochs", "2", "--denoiser.epochs", "2"]
SHORT_TRAIN = ["train", "--data", "stripes", "--device", "cpu", "--classifier.epochs", "2"]
SHORT_TRAIN += ["--oracle.epochs", "1", "--denoiser.epochs", "0"]
GENERATE = ["generate", "--limit", "10", "--batch-size", "1", "--rows", "1", "--method", "joint"]
GENERATE += ["--alpha", "0.5", "--target", "random", "--probes", "0"]

# Kills the process, with no clean-up, just before a file with the given name would appear.
KILL_SCRIPT = """
import os, pathlib, signal, sys
from cfimg.cli import main
replace = pathlib.Path.replace
def replace_or_kill(self, target):
    if pathlib.Path(target).match(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(self, target)
pathlib.Path.replace = replace_or_kill
main(sys.argv[2:])
"""


def read_all_files(directory):
    paths = filter(Path.is_file, Path(directory).rglob("*"))
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def run_and_kill_before_write(pattern, arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    process = subprocess.run(
        [sys.executable, "-c", KILL_SCRIPT, pattern, *arguments], env=environment, check=False
    )
    assert process.returncode == -signal.SIGKILL


@pytest.mark.slow
def test_killed_training_resumes(cli, stripes_directory):
    cli(*TRAIN, "--out", "complete")
    run_and_kill_before_write("oracle.safetensors", [*TRAIN, "--out", "resumed"])
    with pytest.raises(cfimg.CfimgError, match="has no checkpoint"):
        cfimg.load("resumed")
    stdout = cli(*TRAIN, "--out", "resumed")
    assert "oracle: resuming" in stdout
    assert "classifier 4/4" not in stdout
    assert read_all_files("resumed") == read_all_files("complete")


def test_killed_generation_resumes(cli, monkeypatch):
    cli(*GENERATE, "--out", "complete")
    run_and_kill_before_write("counterfactuals/*/00007-*", [*GENERATE, "--out", "resumed"])
    assert not Path("resumed/results.csv").exists()
    assert all(
        content == read_all_files("complete")[path]
        for path, content in read_all_files("resumed").items()
        if path.suffix == ".png"
    )
    batch_sizes, explain = [], cfimg.Explainer.explain
    monkeypatch.setattr(
        cfimg.Explainer,
        "explain",
        lambda self, x, *a, **k: (
            batch_sizes.append(len(x.images_uint8)) or explain(self, x, *a, **k)
        ),
    )
    cli(*GENERATE, "--out", "resumed")
    assert batch_sizes == [5]
    assert read_all_files("resumed") == read_all_files("complete")


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_sets_exit_status_and_training_resumes(
    cli, capsys, monkeypatch, stripes_directory, signal_number
):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    handlers = [signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT)]
    with monkeypatch.context() as patch:
        patch.setattr(
            LossModule, "on_train_batch_end", lambda *_: signal.raise_signal(signal_number)
        )
        assert main([*TRAIN, "--out", "resumed"]) == 128 + signal_number
    assert capsys.readouterr().err == "interrupted: run the same command again to resume\n"
    assert handlers == [signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT)]
    assert "classifier 4/4" not in cli(*TRAIN, "--out", "resumed")


def test_file_size_error_names_file(cli_error):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        assert "File too large: 'o/grid.png'" in cli_error(*GENERATE, "--out", "o")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(TRAIN, id="train", marks=pytest.mark.slow),
        pytest.param(SHORT_TRAIN, id="short-train"),
        pytest.param(GENERATE, id="generate"),
    ],
)
def test_run_resumes_after_full_disk_at_any_write(
    cli, capsys, monkeypatch, stripes_directory, command
):
    # Every epoch then exceeds the checkpoint interval.
    monkeypatch.setattr(
        loop, "time", SimpleNamespace(perf_counter=itertools.count(time.time(), 9).__next__)
    )
    cli(*command, "--out", "complete")
    original_fsync = os.fsync
    for write_limit in itertools.count():
        writes = iter(range(write_limit))

        def fill_disk(descriptor, writes=writes):
            if next(writes, None) is None:
                os.ftruncate(descriptor, 10)
                raise OSError(28, "No space left on device")

        out = f"resumed-{write_limit}"
        monkeypatch.setattr(os, "fsync", fill_disk)
        if main([*command, "--out", out]) == 0:
            break
        assert capsys.readouterr().err.startswith(
            f"error: [Errno 28] No space left on device: '{out}/"
        )
        monkeypatch.setattr(os, "fsync", original_fsync)
        completion_files = {"checkpoint.json", "results.csv"} & {
            path.name for path in read_all_files(out)
        }
        cli(*command, "--out", out, *(["--overwrite"] if completion_files else []))
        assert read_all_files(out) == read_all_files("complete")
    assert write_limit >= 5
