"""A model factory, images and command lines that keep a command's test short."""

from pathlib import Path

import numpy as np
from conftest import save_image

MODEL_SOURCE = """
import torch

class Brightness(torch.nn.Module):
    def forward(self, images):
        score = (images.mean((1, 2, 3)) - 0.5) * 60
        return torch.stack([-score, score], 1)

def make():
    return Brightness()
"""
METHOD_SOURCE = "def method(model, references, targets):\n    return 1 - references\n"
MODEL_FLAGS = ("--model", "net.py:make", "--size", 8, "--crop", "none", "--normalise", "none")
MODEL_OPTIONS = {"size": 8, "crop": "none", "normalise": "none"}
FAST_FLAGS = ("--evidence", "false", "--probes", 0, "--rows", 1)
GENERATE = ("generate", *MODEL_FLAGS, *FAST_FLAGS)
TRAIN = ("train", "--classifier.architecture", "mlp", "--classifier.epochs", 1)
TRAIN += ("--oracle.architecture", "none", "--denoiser.epochs", 0, "--prior.rank", 2)


def create_pixels(brightness, seed=0, shape=(8, 8)):
    return (brightness + np.random.default_rng(seed).integers(40, size=shape)).astype("u1")


def write_model_and_image():
    """Write net.py, mine.py and the dark image inputs/a.png."""
    Path("net.py").write_text(MODEL_SOURCE)
    Path("mine.py").write_text(METHOD_SOURCE)
    save_image("inputs/a.png", create_pixels(40))


def write_classes(directory, count, names=("dark", "light")):
    for name, brightness in zip(names, (40, 180), strict=True):
        for index in range(count):
            save_image(f"{directory}/{name}/{index}.png", create_pixels(brightness, index))


def read_files(directory):
    """Return the content of each file below `directory`, except cfimg's internal state."""
    paths = (p for p in Path(directory).rglob("*") if p.is_file() and ".cfimg" not in p.parts)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
