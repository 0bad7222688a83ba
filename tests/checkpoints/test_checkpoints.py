import dataclasses
import json
import os
from pathlib import Path

import pytest
import torch
from conftest import ROOT

import cfimg
from cfimg import checkpoints


@pytest.fixture
def directory(fashion_checkpoint):
    checkpoints.save(fashion_checkpoint, "saved")
    return Path("saved")


@pytest.mark.parametrize(
    ("name", "min_accuracy"), [("fashion_checkpoint", 0.92), ("mnist_checkpoint", 0.99)]
)
def test_bundled_checkpoints_have_accuracy_and_attribution(name, min_accuracy, request):
    saved = request.getfixturevalue(name)
    predicted = saved.classifier(saved.samples.images / 255).argmax(1)
    assert saved.metrics["classifier"]["test"]["accuracy"] >= min_accuracy
    assert (predicted == saved.samples.labels).float().mean() > min_accuracy - 0.04  # 200 images
    assert len(saved.samples) == 200
    assert "MNIST" in saved.attribution


def test_save_and_load_round_trip(fashion_checkpoint, directory):
    loaded = cfimg.load(directory)
    images = fashion_checkpoint.samples.images[:8] / 255
    assert torch.equal(loaded.classifier(images), fashion_checkpoint.classifier(images))
    torch.testing.assert_close(
        loaded.prior.gaussian.to_tensors(), fashion_checkpoint.prior.gaussian.to_tensors()
    )
    assert (loaded.classes, loaded.config) == (
        fashion_checkpoint.classes,
        fashion_checkpoint.config,
    )
    assert {path.suffix for path in directory.glob("[!.]*")} == {".json", ".safetensors"}


def test_replacing_checkpoint_requires_overwrite(mnist_checkpoint, fashion_checkpoint, directory):
    (directory / "notes.txt").write_text("mine")
    count = len(list(directory.iterdir()))
    with pytest.raises(cfimg.CfimgError, match="from another run"):
        checkpoints.save(mnist_checkpoint, directory)
    assert cfimg.load(directory).classes == fashion_checkpoint.classes

    checkpoints.save(mnist_checkpoint, directory, overwrite=True)
    assert cfimg.load(directory).classes == mnist_checkpoint.classes
    assert (directory / "notes.txt").read_text() == "mine"
    assert len(list(directory.iterdir())) == count


def test_failed_write_preserves_old_checkpoint(
    mnist_checkpoint, fashion_checkpoint, directory, monkeypatch
):
    for write_count in range(len(list(directory.glob("[!.]*")))):
        writes = iter(range(write_count))

        def fill_disk(descriptor, writes=writes):
            if next(writes, None) is None:
                raise OSError(28, "No space left on device")

        monkeypatch.setattr(os, "fsync", fill_disk)
        with pytest.raises(OSError, match="No space"):
            checkpoints.save(mnist_checkpoint, directory, overwrite=True)
        assert cfimg.load(directory).classes == fashion_checkpoint.classes


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[-10] ^= 1
    path.write_bytes(content)


def edit_manifest(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


@pytest.mark.parametrize(
    ("pattern", "corrupt", "message"),
    [
        ("classifier-*", flip_bit, "damaged, classifier-.* does not match its checksum"),
        ("gaussian-*", lambda path: path.write_bytes(path.read_bytes()[:999]), "checksum"),
        ("samples-*", Path.unlink, "damaged, samples-.* is missing"),
        ("*.json", Path.unlink, "has no checkpoint.json"),
        ("*.json", lambda path: path.write_text("{"), "damaged"),
        ("*.json", lambda path: path.write_text("[]"), "damaged"),
        ("*.json", edit_manifest(classes=["a", "b"]), "damaged"),
        ("*.json", edit_manifest(image_shape=[1, 29, 29]), "damaged"),
        ("*.json", edit_manifest(format_version=99), "format version 99.*upgrade cfimg"),
    ],
)
def test_corrupt_checkpoint_raises_with_cause(directory, pattern, corrupt, message):
    corrupt(next(directory.glob(pattern)))
    with pytest.raises(cfimg.CfimgError, match=message):
        cfimg.load(directory)


def test_non_ascii_class_names_round_trip(fashion_checkpoint):
    classes = ["Größe", "猫", *fashion_checkpoint.classes[2:]]
    checkpoints.save(dataclasses.replace(fashion_checkpoint, classes=classes), "saved")
    assert cfimg.load("saved").classes == classes


def test_first_release_checkpoint_loads(cli):
    """0.1.0 trained it on MNIST at 4 × 4, and computed the expected values."""
    directory = ROOT / "tests/released/format-1"
    saved, expected = cfimg.load(directory), json.loads((directory / "expected.json").read_bytes())
    images, vector, prior = (
        saved.samples.images[:2] / 255,
        torch.linspace(-1, 1, 16)[None],
        saved.prior,
    )
    actual = {
        "logits": saved.model(images),
        "gaussian": prior.gaussian.covariance.multiply(vector),
        "class 3": prior.classes[3].covariance.multiply(vector),
        "codes": prior.vae.encode(images)[0],
        "latent": prior.latent.mean,
    }
    for name, values in expected.items():
        assert actual[name].flatten().tolist() == pytest.approx(values, abs=1e-4)
    assert saved.get_data_options().size == [4, 4]
    assert "Class prior" in cli(
        "generate", "--checkpoint", directory, "--limit", 1, "--extra-steps", 0
    )
    with pytest.raises(cfimg.CfimgError, match="give data="):
        cfimg.explain(saved.model, images, prior=prior, method="wachter-l1")
