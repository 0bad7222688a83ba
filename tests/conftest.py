import csv
import os
import struct
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

import cfimg
from cfimg.cli import main
from cfimg.data.datasets import find_source, load_dataset_splits, resolve_dataset_path
from cfimg.methods.graft import features
from cfimg.options import DataOptions
from cfimg.training import defaults

ROOT = Path(__file__).parents[1]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Each test starts in an empty directory, with no datasets and a fixed random state."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CFIMG_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("CFIMG_CACHE", str(tmp_path / "cache"))
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    torch.manual_seed(0)


@cache
def create_untrained_backbone(name):
    import timm

    torch.manual_seed(0)
    return timm.create_model(name.removeprefix("timm/"), depth=1).requires_grad_(False).eval()


@pytest.fixture(autouse=True)
def offline_backbones(request, monkeypatch):
    """Only slow tests download backbones. Graft's only proposes regions: random weights suffice."""
    features._load_backbone.cache_clear()
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(features, "load_timm", create_untrained_backbone)
        if "backbone_is_taken" not in request.node.name:
            monkeypatch.setattr(defaults, "_CANDIDATE_ARCHITECTURES", {})


@pytest.fixture(scope="session")
def fashion_checkpoint():
    return cfimg.load("fashion-mnist")


@pytest.fixture(scope="session")
def mnist_checkpoint():
    return cfimg.load("mnist")


@pytest.fixture
def small_mnist(tmp_path, mnist_checkpoint):
    """The bundled samples as torchvision's MNIST files: 160 training and 40 test images."""
    raw_directory = tmp_path / "data/MNIST/raw"
    raw_directory.mkdir(parents=True)
    for prefix, subset in (("train", slice(160)), ("t10k", slice(160, None))):
        images, labels = (
            mnist_checkpoint.samples.images[subset].numpy(),
            mnist_checkpoint.samples.labels[subset].numpy(),
        )
        header = struct.pack(">4i", 2051, len(images), 28, 28)
        (raw_directory / f"{prefix}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        header = struct.pack(">2i", 2049, len(labels))
        (raw_directory / f"{prefix}-labels-idx1-ubyte").write_bytes(
            header + labels.astype("u1").tobytes()
        )


@pytest.fixture
def cli(capsys):
    """Run a command that must succeed, and return its stdout."""

    def run_command(*arguments):
        status = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert status == 0, captured.err
        return captured.out

    return run_command


@pytest.fixture
def cli_error(capsys):
    """Run a command that must fail with one line, and return that line."""

    def run_command(*arguments):
        assert main([str(argument) for argument in arguments]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run_command


def read_results(directory):
    with (directory / "results.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_png(path):
    """Return float32 [C, H, W], independently of cfimg's decoder."""
    with Image.open(path) as image:
        return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1) / 255


def load_splits(data, **options):
    data_options = DataOptions(data=resolve_dataset_path(str(data)), **options)
    return load_dataset_splits(data_options, find_source(data_options))


def save_image(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(np.asarray(pixels))
    image.save(path, **options)


def create_stripes(orientation, seed, shape=(12, 16)):
    """Return noisy gray stripes, "across" or "down": two easily separable classes."""
    rows, columns = np.indices(shape)
    pattern = (rows if orientation == "across" else columns) // 2 % 2
    return (60 + 120 * pattern + np.random.default_rng(seed).integers(40, size=shape)).astype("u1")


@pytest.fixture
def stripes_directory():
    """Two class directories of 30 images each."""
    for orientation in ("across", "down"):
        for index in range(30):
            save_image(f"stripes/{orientation}/{index}.png", create_stripes(orientation, index))
    return Path("stripes")
