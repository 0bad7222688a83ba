"""What W&B, reports and checkpoints receive of private paths, text and images."""

from pathlib import Path
from unittest import mock

import pytest
import torch
import wandb
import yaml
from conftest import read_results, save_image
from tiny_inputs import (
    FAST_FLAGS,
    METHOD_SOURCE,
    MODEL_FLAGS,
    MODEL_OPTIONS,
    TRAIN,
    read_files,
    write_classes,
    write_model_and_image,
)

import cfimg


@pytest.fixture
def wandb_init(monkeypatch):
    """Replace the client's entry points. `mock_calls` then holds all that would be sent."""
    init = mock.MagicMock()
    init.return_value.offline = False
    monkeypatch.setattr(wandb, "init", init)
    for name in ("Artifact", "Table"):
        monkeypatch.setattr(wandb, name, mock.MagicMock())
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    return init


def test_wandb_names_omit_user_text(cli, wandb_init, tmp_path):
    path = tmp_path / "secret/secret_file.py"
    path.parent.mkdir()
    path.write_text(METHOD_SOURCE.replace("method", "secret_method"))
    methods = ("--method", "joint", f"{path}:secret_method")
    cli("generate", *FAST_FLAGS, "--limit", 1, *methods, "--wandb.mode=offline", "--out", "secret")
    logged = str(wandb_init.return_value.mock_calls)
    assert "joint" in str(wandb_init.return_value.log.mock_calls)
    assert "secret" not in str(wandb_init.mock_calls)
    assert str(tmp_path) not in logged


@pytest.mark.parametrize("is_public", [True, False])
def test_public_media_requires_public_images(cli, wandb_init, mnist_checkpoint, is_public):
    save_image("secret.png", mnist_checkpoint.samples.images[0, 0])
    inputs = ("--limit", 1) if is_public else ("--images", "secret.png")
    wandb_flags = ("--wandb.mode", "offline", "--wandb.media", "public")
    cli(
        "generate", "--checkpoint", "mnist", "--method", "joint", *FAST_FLAGS, *inputs, *wandb_flags
    )
    assert wandb_init.return_value.log_artifact.called == is_public
    assert "secret" not in str(wandb_init.mock_calls)


def test_public_media_omits_private_denoiser(cli, wandb_init, small_mnist, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(
        4, 1, 1, block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks
    )
    unet.save_pretrained("secret/unet")
    diffusers.DDPMScheduler().save_pretrained("secret/scheduler")
    command = [argument for argument in TRAIN if argument not in ("--denoiser.epochs", 0)]
    command += ["--data", "mnist", "--size", 4, "--denoiser.pretrained", tmp_path / "secret"]
    cli(*command, "--wandb.mode", "offline", "--wandb.media", "public", "--out", "trained")
    assert wandb_init.return_value.log.called
    assert not wandb_init.return_value.log_artifact.called
    assert "secret" not in str(wandb_init.mock_calls)


def assert_no_absolute_path(directory, *expected_names):
    files = read_files(directory)
    assert {*expected_names} <= files.keys()
    for name in (name for name in files if name.endswith((".html", ".csv"))):
        assert Path.cwd().parent.name.encode() not in files[name], name


@pytest.fixture
def model_flags(tmp_path):
    write_model_and_image()
    return ("--model", f"{tmp_path}/net.py:make", *map(str, MODEL_FLAGS[2:]))


def test_generate_reports_relative_names(cli, model_flags, tmp_path):
    write_classes("set", 1)
    inputs = ("--images", tmp_path / "set", "--method", f"{tmp_path}/mine.py:method")
    cli("generate", *model_flags, *FAST_FLAGS, *inputs, "--out", tmp_path / "out")
    assert_no_absolute_path("out", "report.html", "results.csv")
    assert len({row["input"] for row in read_results(Path("out"))}) == 2


def test_save_reports_relative_names(model_flags, tmp_path):
    options = {"method": f"{tmp_path}/mine.py:method", **MODEL_OPTIONS}
    cfimg.explain(model_flags[1], tmp_path / "inputs/a.png", **options).save("out", probes=0)
    assert_no_absolute_path("out", "report.html", "results.csv")


def test_sweep_reports_relative_names(cli, model_flags, tmp_path):
    flags = [*model_flags, *map(str, FAST_FLAGS), f"--method={tmp_path}/mine.py:method"]
    spec = {"program": "generate.py", "method": "grid", "metric": {"name": "l2"}}
    spec["command"] = ["${program}", *flags, "${args}"]
    spec["parameters"] = {"images": {"values": [f"{tmp_path}/inputs", f"{tmp_path}/missing.png"]}}
    Path("sweep.yaml").write_text(yaml.safe_dump(spec))
    cli("sweep", tmp_path / "sweep.yaml", "--out", tmp_path / "out")
    assert_no_absolute_path("out", "report.html", "sweep.csv")
    assert b"missing.png" in Path("out/sweep.csv").read_bytes()


def test_audit_reports_relative_names(cli, model_flags, tmp_path):
    write_classes("set", 20)
    classes = ("--classes", "dark", "light", "--source", "dark")
    cli("audit", *model_flags, *classes, "--images", tmp_path / "set", "--out", "out")
    assert_no_absolute_path("out", "report.html", "findings.csv")


@pytest.mark.parametrize("rare_count", [1, 9])
def test_prior_omits_rare_classes(rare_count):
    labels = torch.tensor([0] * 50 + [1] * rare_count + [2] * 10)
    images = torch.rand(len(labels), 1, 8, 8)
    prior = cfimg.fit_denoiser(cfimg.fit_prior(images, labels), images, labels, steps=1)
    assert [*prior["classes"]] == [0, 2]
    means = prior["denoiser"].wiener.means.flatten(1)
    rare_mean = images[labels == 1].mean(0).flatten()
    correlations = torch.corrcoef(torch.cat([rare_mean[None], means]))[0, 1:]
    assert correlations.nan_to_num().max() < 0.7
