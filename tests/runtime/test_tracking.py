"""W&B, through the real client: offline runs read back, and uploads to a server on loopback."""

import io
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import wandb
import yaml
from conftest import ROOT, read_results, save_image
from PIL import Image
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
from wandb.sdk.lib.config_util import save_config_file_from_dict
from wandb_server import run_server

import cfimg
from cfimg import checkpoints
from cfimg.cli.parsing import parse_options
from cfimg.options import GenerateOptions, TrainOptions
from cfimg.sweep.plan import read_plan

GENERATE = ("generate", "--limit", 3, "--method", "joint", "--rows", 1, "--out", "o")
FAST_TRAINING = ("--classifier.epochs", 3, "--oracle.epochs", 1, "--vae.epochs", 1, "--out", "ck")
FAST_TRAINING += ("--denoiser.epochs", 1)
OFFLINE = ("--wandb.mode", "offline")
SWEEP_PATHS = sorted((ROOT / "configs/sweeps").iterdir())


@pytest.fixture(autouse=True)
def isolate_wandb_directories(tmp_path, monkeypatch):
    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home" / name))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield
    wandb.teardown()


@pytest.fixture
def server(monkeypatch):
    with run_server() as running:
        monkeypatch.setenv("WANDB_BASE_URL", running.url)
        monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
        yield running


@pytest.fixture
def trained_checkpoint(cli, small_mnist, tmp_path_factory):
    """The checkpoint `ck`, trained on `small_mnist` once per session and then copied."""
    cached = tmp_path_factory.getbasetemp() / "tracking-checkpoint"
    if not cached.exists():
        cli("train", "--config", "mnist", *FAST_TRAINING)
        assert not list(Path().glob("wandb*"))
        shutil.copytree("ck", cached)
    shutil.copytree(cached, "ck", dirs_exist_ok=True)


class OfflineRun:
    """An offline run, parsed with wandb's inspector."""

    def __init__(self, directory=None):
        (self.directory,) = [directory] if directory else Path("wandb").glob("offline-run-*")
        (file,) = self.directory.glob("*.wandb")
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file]
        lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
        self.records = list(map(json.loads, lines))
        self.history = [record["item"] for record in self.get_records("history")]
        self.config = {
            k: v for record in self.get_records("config") for k, v in record["update"].items()
        }

    def get_records(self, kind):
        return [record[kind] for record in self.records if record["type"] == kind]

    def get_history(self, name):
        return [point[name] for point in self.history if name in point]


def test_logging_is_disabled_by_default(cli, trained_checkpoint):
    cli(*GENERATE, "--wandb.media", "all")
    assert not list(Path().glob("wandb*"))


def test_generate_logs_config_metrics_and_images(cli):
    cli(*GENERATE, *OFFLINE, "--wandb.media", "public")
    run, rows = OfflineRun(), read_results(Path("o"))
    assert run.config["method"] == "joint"
    assert run.config["checkpoint"] == "fashion-mnist"
    assert run.get_history("l2") == [pytest.approx(statistics.fmean(float(r["l2"]) for r in rows))]
    assert run.get_history("joint-0.3/valid") == [1]
    assert run.get_history("chunks/images") == [3]
    assert "wandb" not in yaml.safe_load(Path("o/config.yaml").read_bytes())

    (file,) = run.directory.glob("run-*/counterfactuals.table.json")
    table = json.loads(file.read_bytes())
    assert len(table["data"]) == len(rows)
    first = dict(zip(table["columns"], table["data"][0], strict=True))
    for column in ("reference", "counterfactual", "change"):
        logged = np.array(Image.open(file.parent / first[column]["path"]))
        assert logged.std() > 10
        if column != "change":
            assert (logged[..., 0] == np.array(Image.open(Path("o", rows[0][column])))).all()


@pytest.mark.slow
def test_moved_offline_run_syncs_metrics_and_checkpoint(cli, monkeypatch, small_mnist, server):
    monkeypatch.setenv("WANDB_MODE", "offline")
    cli("train", "--config", "mnist", *FAST_TRAINING, "--check.method", "joint")
    run, checkpoint = OfflineRun(), cfimg.load("ck")
    assert not server.requests
    assert run.get_history("classifier/epoch") == [1, 2, 3]
    assert run.get_history("classifier/loss")[-1] < run.get_history("classifier/loss")[0]
    assert len(run.get_history("vae/loss")) == 1
    accuracy = checkpoint.metrics["classifier"]["test"]["accuracy"]
    assert run.get_history("classifier/test_accuracy") == [accuracy]
    assert run.config["prior"]["rank"] == 64

    wandb.teardown()
    Path("elsewhere").mkdir()
    copy = shutil.move(run.directory, "elsewhere")
    shutil.rmtree("wandb-home")
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_MODE"}
    sync = [sys.executable, "-m", "wandb", "sync", "."]
    subprocess.run(sync, cwd=copy, env=environment, check=True, timeout=60)
    for path in filter(Path.is_file, Path("ck").iterdir()):
        assert server.uploads[path.name] == path.read_bytes()
    images = [content for name, content in server.uploads.items() if name.endswith(".png")]
    assert len(images) > 8
    assert all(np.array(Image.open(io.BytesIO(content))).max() > 100 for content in images)
    assert b"classifier/loss" in b"".join(server.requests)


def test_private_images_and_names_are_not_uploaded_with_bundled_config(
    cli, stripes_directory, server, monkeypatch
):
    Path("stripes/down/secret-broken.png").touch()
    stripes_directory.rename("secret-scans")
    online = ["--wandb.mode", "online", "--wandb.media", "public"]
    monkeypatch.setattr(sys, "argv", ["secret.py", "--data", "secret-scans"])
    cli("train", "--config", "mnist", "--data", "secret-scans", *FAST_TRAINING, *online)
    save_image("secret-patient.png", np.zeros((28, 28), "u1"))
    cli("generate", "--images", "secret-patient.png", "--out", "secret-out", *online)
    sent = b"".join([*server.requests, *server.uploads.values()])
    assert b"classifier/loss" in sent
    assert b"joint-0.3/l2" in sent
    assert b"secret" not in sent
    assert str(Path.cwd()).encode() not in sent
    assert "CreateArtifact" not in server.operations
    assert not [name for name in server.uploads if name.endswith((".png", ".safetensors"))]


@pytest.mark.parametrize(
    "command",
    [
        ("train", "--config", "mnist", "--keep", "own", "--denoiser.epochs", 0, "--out", "new"),
        (*GENERATE, "--checkpoint", "own", "--steps", 3, "--wandb.media", "public"),
    ],
    ids=lambda command: command[0],
)
def test_private_weights_are_not_logged_with_public_images(cli, trained_checkpoint, command):
    checkpoint = cfimg.load("ck")
    checkpoint.config["classifier"]["weights"] = "mine.pt"
    checkpoints.save(checkpoint, "own")
    cli(*command, *OFFLINE)
    run = OfflineRun()
    assert run.history
    assert not run.get_records("artifact")


def test_user_text_is_redacted_in_every_option(cli, stripes_directory):
    files = sorted(stripes_directory.rglob("*.png"))
    rows = [f"{path.relative_to(stripes_directory)},secret-{path.parent.name}" for path in files]
    Path("stripes/t.csv").write_text("\n".join(["secret_file,secret_label", *rows]))
    columns = ["--columns.file", "secret_file", "--columns.label", "secret_label"]
    cli(
        "train", "--data", "stripes", *columns, "--finding", "secret-down", *FAST_TRAINING, *OFFLINE
    )
    cli(*GENERATE, "--checkpoint", "ck", "--target", "secret-down", *OFFLINE)
    runs = list(map(OfflineRun, Path("wandb").glob("offline-run-*")))
    assert {run.config.get("finding") or run.config["target"] for run in runs} == {"(private)"}
    assert all("secret" not in json.dumps(run.records) for run in runs)


def test_media_all_logs_private_images(cli):
    save_image("mine.png", np.full((28, 28), 200, "u1"))
    cli(*GENERATE, "--images", "mine.png", *OFFLINE, "--wandb.media", "all")
    assert OfflineRun().config["images"] == "mine.png"
    assert list(Path("wandb").rglob("*.png"))


@pytest.mark.parametrize("command", [GENERATE, ("train",), ("sweep", "alpha")], ids=lambda c: c[0])
def test_missing_login_raises_before_writing_files(cli_error, command):
    assert "W&B has no login" in cli_error(*command, "--wandb.mode", "online")
    assert not {path.name for path in Path().iterdir()} - {"wandb-home", "wandb"}


def test_logging_failure_preserves_results(monkeypatch, capsys):
    def raise_error(*arguments, **options):
        raise RuntimeError("the service has gone")

    for method in ("log", "log_artifact"):
        monkeypatch.setattr(wandb.Run, method, raise_error)
    assert cfimg.cli.main([*map(str, GENERATE), *OFFLINE, "--wandb.media", "all"]) == 0
    assert "W&B logging failed: the service has gone" in capsys.readouterr().err
    assert len(read_results(Path("o"))) == 6


def test_local_sweep_logs_one_grouped_run_per_trial(cli):
    Path("s.yaml").write_text(
        "{program: generate.py, method: grid, project: mine, parameters: "
        "{alpha: {values: [0.2, 0.6]}, method: {value: joint}, limit: {value: 1}}}"
    )
    cli("sweep", "s.yaml", *OFFLINE)
    runs = sorted(
        map(OfflineRun, Path("wandb").glob("offline-run-*")), key=lambda r: r.config["alpha"]
    )
    assert [run.config["alpha"] for run in runs] == [0.2, 0.6]
    run_records = [run.get_records("run")[0] for run in runs]
    assert run_records[0]["run_group"] == run_records[1]["run_group"] != ""
    assert run_records[0]["project"] == "mine"
    assert all(len(run.get_history("oracle")) == 1 for run in runs)


def build_agent_command(spec, values):
    """Return the command line of `wandb agent`, using wandb's argument builder."""
    macros = create_sweep_command_args({"args": {k: {"value": v} for k, v in values.items()}})
    macros |= {"env": [], "interpreter": [sys.executable], "program": [ROOT / spec["program"]]}
    return [w for part in spec["command"] for w in macros.get(part.strip("${}"), [part])]


@pytest.mark.parametrize("path", SWEEP_PATHS, ids=lambda path: path.stem)
def test_bundled_sweeps_parse_agent_arguments(path):
    spec, plan = yaml.safe_load(path.read_bytes()), read_plan(path, None, 0)
    options_class = GenerateOptions if plan.command == "generate" else TrainOptions
    for trial in plan.trials:
        assert build_agent_command(spec, trial.values)[2:] == plan.get_arguments(trial)
        parse_options(options_class, "", plan.get_arguments(trial))


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, marks=() if path.stem in ("alpha", "prior_rank") else pytest.mark.slow)
        for path in SWEEP_PATHS
    ],
    ids=lambda path: path.stem,
)
def test_bundled_sweeps_run_with_agent_arguments(cli, path, small_mnist, monkeypatch):
    spec, plan = yaml.safe_load(path.read_bytes()), read_plan(path, None, 0)
    # The later flags replace Fashion-MNIST with a small dataset.
    cli("train", "--config", "mnist", "--samples", 0, *FAST_TRAINING)
    small_run_flags = {
        "alpha": ["--checkpoint=ck", "--limit=4"],
        "classifier": ["--data=mnist"],
    }.get(path.stem, ["--data=mnist", "--keep=ck", "--check.images=4", "--vae.epochs=1"])
    if plan.command == "train":
        small_run_flags.append("--denoiser.epochs=0")
    values = plan.trials[0].values
    parameters = "wandb/sweep-abc/config-run1.yaml"
    save_config_file_from_dict(parameters, {k: {"value": v} for k, v in values.items()})
    agent = {"SWEEP_ID": "abc", "RUN_ID": "run1", "SWEEP_PARAM_PATH": parameters, "MODE": "offline"}
    for name, value in agent.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    cli(plan.command, *build_agent_command(spec, values)[2:], *small_run_flags)

    assert list(Path("out/sweeps/abc/run1").iterdir())
    (metric,) = OfflineRun().get_history(spec["metric"]["name"])
    assert 0 <= metric <= 1


def test_agent_enables_logging_and_uses_one_directory_per_trial(cli, server, monkeypatch):
    spec = {"program": "generate.py", "command": ["${interpreter}", "${program}", "${args}"]}
    values = {"alpha": [0.5, 0.6], "method": "joint", "limit": 1, "steps": None, "flips": False}
    command = build_agent_command(spec, values | {"out": "o"})
    monkeypatch.setenv("WANDB_SWEEP_ID", "abc")
    for run in ("one", "two"):
        monkeypatch.setenv("WANDB_RUN_ID", run)
        cli("generate", *command[2:])
        wandb.teardown()  # the client reads WANDB_RUN_ID once per setup
        assert [row["alpha"] for row in read_results(Path("o/abc", run))] == ["0.5", "0.6"]
    assert b"joint-0.5/oracle" in b"".join(server.requests)


def test_nested_parameters_parse_from_dict():
    options = parse_options(TrainOptions, "", ["--classifier={'lr': 1e-05, 'epochs': None}"])
    assert (options.classifier.lr, options.classifier.epochs) == (1e-5, None)
