"""The train command, on a few images."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from conftest import create_stripes, load_splits, read_png, read_results, save_image
from torch import nn

import cfimg
from cfimg.data.splits import Split
from cfimg.models.workload import Workload
from cfimg.options import NetworkOptions
from cfimg.registry import METHODS
from cfimg.training.batches import create_batch_loader
from cfimg.training.classifier import ClassifierModule
from cfimg.training.job import Job
from cfimg.training.loop import fit_module

FAST_FLAGS = (
    "--classifier.epochs",
    6,
    "--oracle.epochs",
    2,
    "--denoiser.epochs",
    0,
    "--out",
    "trained",
)


def test_default_training_supports_all_methods_and_metrics(cli, stripes_directory):
    stdout = cli("train", "--data", stripes_directory, "--out", "trained")
    assert "recall: across" in stdout
    checkpoint = cfimg.load("trained")
    assert (checkpoint.classes, checkpoint.shape) == (["across", "down"], (1, 12, 16))
    assert checkpoint.metrics["classifier"]["validation"]["recall"] == {"across": 1, "down": 1}
    assert not len(checkpoint.samples)  # sharing a checkpoint must not disclose images
    assert len(list(stripes_directory.rglob("*"))) == 62
    assert {*checkpoint.prior} == {"gaussian", "deviations", "classes", "denoiser", "calibration"}

    save_image("new/large.jpg", create_stripes("across", 99).repeat(3, 0).repeat(3, 1))
    cli(
        "generate",
        "--checkpoint",
        "trained",
        "--images",
        "new",
        "--target",
        "down",
        "--method",
        *(name for name, method in METHODS.items() if {*method.parts} <= {*checkpoint.prior}),
        "--out",
        "o",
    )
    rows = read_results(Path("o"))
    assert {(row["source"], row["valid"]) for row in rows} == {("across", "True")}
    assert {"oracle", "ynn", "implausibility", "redundancy"} <= set(rows[0])

    cli("generate", "--checkpoint", "trained", "--limit", 2, "--out", "held-out")
    for row in read_results(Path("held-out")):
        reference = read_png(Path("held-out", row["reference"]))
        assert (checkpoint.load_data().validation.images / 255 == reference).flatten(1).all(1).any()


def test_metrics_and_prior_match_direct_computation(cli, small_mnist):
    cli("train", "--config", "mnist", *FAST_FLAGS, "--prior.rank", 8)

    checkpoint, data = cfimg.load("trained"), load_splits("mnist", validation=0.08)
    correct = checkpoint.classifier(data.test.images / 255).argmax(1) == data.test.labels
    scores = checkpoint.metrics["classifier"]["test"]
    assert scores["accuracy"] == pytest.approx(correct.float().mean().item())
    assert scores["recall"]["1"] == pytest.approx(
        correct[data.test.labels == 1].float().mean().item()
    )
    assert scores["accuracy"] > 0.5
    expected_prior = cfimg.fit_prior(data.train.images, rank=8)  # training images only
    vectors = torch.randn(3, 784)
    torch.testing.assert_close(
        checkpoint.prior.gaussian.covariance.multiply(vectors),
        expected_prior.gaussian.covariance.multiply(vectors),
        rtol=1e-3,
        atol=1e-2,
    )


def test_retraining_is_deterministic_and_requires_overwrite(cli, cli_error, stripes_directory):
    arguments = ("train", "--data", stripes_directory, *FAST_FLAGS, "--device", "cpu")
    cli(*arguments)
    expected_names = {path.name for path in Path("trained").iterdir()}
    assert "--overwrite" in cli_error(*arguments)
    cli(*arguments, "--overwrite")
    assert {
        path.name for path in Path("trained").iterdir()
    } == expected_names  # names contain checksums


def test_unlabeled_images_train_prior_only(cli, cli_error, stripes_directory):
    cli("train", "--data", stripes_directory / "down", *FAST_FLAGS[4:])
    checkpoint = cfimg.load("trained")
    assert (checkpoint.classifier, checkpoint.oracle, checkpoint.prior.shape) == (
        None,
        None,
        (1, 12, 16),
    )
    assert "a prior alone" in cli_error("generate", "--checkpoint", "trained")


def test_realism_is_unchecked_without_oracle_or_data(cli, cli_error, stripes_directory):
    cli(
        "train",
        "--data",
        stripes_directory,
        *FAST_FLAGS[4:],
        "--oracle.architecture",
        "none",
        "--samples",
        2,
    )
    shutil.rmtree(stripes_directory)
    assert "plausibility is unchecked" in cli("generate", "--checkpoint", "trained")
    assert "needs the part 'vae'" in cli_error(
        "generate", "--checkpoint", "trained", "--method", "vae"
    )


def test_keep_reuses_classifier_only_for_same_data(cli, cli_error, stripes_directory):
    cli("train", "--data", stripes_directory, *FAST_FLAGS)
    keep_command = ("train", "--data", stripes_directory, "--keep", "trained", "--vae.epochs", 1)
    keep_command += ("--denoiser.epochs", 1)
    assert "classifier 1/" not in cli(*keep_command, "--out", "more")
    assert (
        next(Path("trained").glob("classifier-*")).name
        == next(Path("more").glob("classifier-*")).name
    )
    assert cfimg.load("more").prior.vae is not None
    assert "other images" in cli_error(*keep_command, "--seed", 1, "--out", "other")


def test_large_images_use_frozen_backbone(cli, monkeypatch):
    monkeypatch.setattr(Workload, "gains_from_bfloat16", lambda *_: True)
    create_model = timm.create_model
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda name, pretrained=False, **options: create_model("test_resnet", **options),
    )
    for orientation in ("across", "down"):
        for index in range(12):
            save_image(
                f"large/{orientation}/{index}.png", create_stripes(orientation, index, (40, 48))
            )
    fast_flags = ("--classifier.per-class", 8, "--denoiser.epochs", 0)
    cli("train", "--data", "large", *fast_flags, "--out", "trained")
    checkpoint = cfimg.load("trained")
    assert list(checkpoint.prior.classes) == [0, 1]
    assert checkpoint.classifier.spec.architecture.startswith("timm/")
    assert checkpoint.classifier.spec.architecture != checkpoint.oracle.spec.architecture
    assert checkpoint.classifier.spec.input_size == [133, 160]
    assert checkpoint.defaults == {
        "method": "class"
    }  # too few validation images to evaluate robust
    cli(
        "generate",
        "--checkpoint",
        "trained",
        "--limit",
        1,
        "--steps",
        2,
        "--extra-steps",
        0,
        "--out",
        "o",
    )
    assert [row["robust"] for row in read_results(Path("o"))] == ["", "", "", ""]
    train = checkpoint.load_data().train
    assert torch.equal(checkpoint.classifier(train.images / 255).argmax(1), train.labels)


def test_early_stopping_restores_best_epoch():
    features, labels = torch.tensor([[1.0], [-1.0]]).repeat(8, 1), torch.tensor([0, 1]).repeat(8)
    network = nn.Linear(1, 2, bias=False)
    network.weight.data = torch.tensor([[-0.3], [0.3]])
    module = ClassifierModule(network, labels.bincount(), NetworkOptions(lr=0.05, patience=2))
    # The validation labels are inverted, so the first epoch is the best.
    train, validation = (
        Split.from_tensors(features, labels),
        Split.from_tensors(features, 1 - labels),
    )
    fit_module(
        Job(torch.device("cpu"), 0),
        "net",
        module,
        40,
        create_batch_loader(train, 4),
        create_batch_loader(validation, 4),
    )
    assert module.trainer.current_epoch == 23
    assert torch.equal(network(features).argmax(1), 1 - labels)


def test_fit_vae_fits_autoencoder_and_latent_gaussian(mnist_checkpoint):
    images = mnist_checkpoint.samples.images
    prior = cfimg.fit_vae(cfimg.fit_prior(images), images, epochs=25, latent=8)
    latents = prior.vae.encode(images / 255)[0]
    error = (prior.vae.decode(latents).sigmoid() - images / 255).square().mean()
    assert error < (images / 255).var(0).mean()
    expected = np.cov(latents.numpy().T) + 0.01 * np.eye(8)
    np.testing.assert_allclose(prior.latent.covariance.multiply(torch.eye(8)), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--classifier.lr 1e30", "diverged: lower --classifier.lr"),
        ("--classifier.epochs 0", "classifier.epochs must be in [1, 100000], got 0"),
        ("--classifier.architecture tree", "unknown architecture"),
        ("--classifier.architecture timm/hf-hub:someone/model", "timm has no model"),
        ("--out stripes/down/0.png/x", "cannot write"),
        ("--size 5000", "past the limit of 262,144 pixels"),
        ("--data nowhere", "nowhere is no folder, .npz file or data set"),
    ],
)
def test_invalid_arguments_fail_without_checkpoint(
    cli_error, stripes_directory, arguments, message
):
    assert message in cli_error(
        "train", "--data", stripes_directory, *FAST_FLAGS, *arguments.split()
    )
    assert not list(Path().rglob("checkpoint.json"))
