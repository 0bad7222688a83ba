"""Synthetic shortcut cues, the datasets that they are added to, and models trained on them."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms import functional as transforms

from cfimg.data.datasets import find_source, load_dataset_splits
from cfimg.data.pixels import quantize, to_float
from cfimg.models.networks import Network, NetworkSpec
from cfimg.options import DataOptions
from cfimg.runtime.files import get_data_root

_STEP_COUNT, _BATCH_SIZE = 250, 32


@dataclass(frozen=True)
class Cue:
    """`transform` adds the cue. Its presence matches the label with probability `purity`."""

    title: str
    name: str
    data: str
    transform: Callable[[Tensor], Tensor]
    purity: float = 1.0

    def add_to(self, images: Tensor, has_cue: Tensor) -> Tensor:
        marked = quantize(self.transform(images.clone()).clamp(0, 1))
        return marked.where(has_cue.bool().view(-1, 1, 1, 1), images)

    def sample_presence(self, labels: Tensor) -> Tensor:
        return labels.bool() ^ (torch.rand(len(labels)) >= self.purity)


def _create_box_transform(
    rows: slice, columns: slice, value: float | list[float]
) -> Callable[[Tensor], Tensor]:
    def add_cue(images: Tensor) -> Tensor:
        images[:, :, rows, columns] = torch.tensor(value).view(-1, 1, 1)
        return images

    return add_cue


def _add_frame(images: Tensor) -> Tensor:
    return functional.pad(images[..., 1:-1, 1:-1], (1, 1, 1, 1), value=0.8)


def _create_random_patch_transform(pattern: Tensor) -> Callable[[Tensor], Tensor]:
    def add_cue(images: Tensor) -> Tensor:
        side = pattern.shape[-1]
        for image in images:
            top, left = torch.randint(images.shape[2] - side + 1, (2,)).tolist()
            image[:, top : top + side, left : left + side] = pattern
        return images

    return add_cue


def _create_noise_transform(std: float) -> Callable[[Tensor], Tensor]:
    return lambda images: images + std * torch.randn_like(images)


_CHECKERBOARD = (torch.arange(4)[:, None] + torch.arange(4)).remainder(2).float()
_GREEN_PATCH = torch.tensor([0.0, 1.0, 0.0]).view(3, 1, 1).expand(3, 3, 3)
# The audit's constants were tuned on "development". "report" is held out.
CUES = {
    "development": [
        Cue("corner tag", "region", "breast", _create_box_transform(slice(1, 4), slice(1, 4), 1.0)),
        Cue("frame", "region", "fashion", _add_frame, 0.95),
        Cue(
            "blue bar",
            "region",
            "pets",
            _create_box_transform(slice(24, 26), slice(8, 18), [0.1, 0.2, 1.0]),
            0.98,
        ),
        Cue(
            "randomly located checkerboard",
            "patch",
            "fashion",
            _create_random_patch_transform(_CHECKERBOARD),
            0.98,
        ),
        Cue(
            "blur", "sharpness", "breast", lambda x: transforms.gaussian_blur(x, [5, 5], [1.0, 1.0])
        ),
        Cue("brighter", "brightness", "fashion", lambda x: x + 0.1, 0.95),
        Cue("darker", "brightness", "retina", lambda x: x - 0.2),
        Cue(
            "blue cast", "colour", "retina", lambda x: x + torch.tensor([0, 0, 0.12]).view(3, 1, 1)
        ),
        Cue("noise", "noise", "pets", _create_noise_transform(0.06)),
        Cue(
            "red cast",
            "colour",
            "pets",
            lambda x: x + torch.tensor([0.15, 0, 0]).view(3, 1, 1),
            0.95,
        ),
        Cue("less contrast", "contrast", "pets", lambda x: 0.5 + 0.5 * (x - 0.5)),
    ],
    "report": [
        Cue(
            "side stripe",
            "region",
            "fashion",
            _create_box_transform(slice(4, 24), slice(26, 28), 0.7),
            0.95,
        ),
        Cue(
            "yellow square",
            "region",
            "retina",
            _create_box_transform(slice(8, 11), slice(17, 20), [1, 1, 0.2]),
            0.98,
        ),
        Cue("randomly located dot", "patch", "pets", _create_random_patch_transform(_GREEN_PATCH)),
        Cue("sharpened", "sharpness", "pets", lambda x: transforms.adjust_sharpness(x, 4.0), 0.98),
        Cue("dimmer", "brightness", "breast", lambda x: x - 0.15, 0.98),
        Cue("grain", "noise", "breast", _create_noise_transform(0.05), 0.95),
        Cue("green cast", "colour", "pets", lambda x: x + torch.tensor([0, 0.1, 0]).view(3, 1, 1)),
        Cue("more contrast", "contrast", "breast", lambda x: transforms.adjust_contrast(x, 1.8)),
    ],
}


@cache
def load_binary_dataset(name: str) -> tuple[Tensor, Tensor]:
    """Return up to 4,000 images of 28 × 28 in [0, 1], in seeded order, and binary labels."""
    if name in ("breast", "retina"):
        arrays = np.load(Path(get_data_root(), "medmnist", f"{name}mnist.npz"))
        pixels, targets = (
            torch.tensor(
                np.concatenate([arrays[f"{split}_{kind}"] for split in ("train", "val", "test")])
            )
            for kind in ("images", "labels")
        )
        images, labels = pixels.view(len(pixels), 28, 28, -1).movedim(3, 1), targets[:, 0] > 0
    else:
        options = DataOptions({"fashion": "fashion-mnist", "pets": "cats-vs-dogs"}[name], size=[28])
        train = load_dataset_splits(options, find_source(options)).train
        first, second = (2, 4) if name == "fashion" else (0, 1)  # pullovers and coats
        train = train.select((train.labels == first) | (train.labels == second))
        images, labels = train.images, train.labels == second
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[:4000]
    return to_float(images[order]), labels[order].long()


def iterate_training(
    images: Tensor, labels: Tensor, upweights: Tensor | float = 1.0
) -> Iterator[Network]:
    """Briefly train the default small CNN on balanced batches, and yield it every 25 steps."""
    shape = tuple(images.shape[1:])
    network = Network(NetworkSpec("cnn", shape[0], 2, [0.4], [0.25]), shape)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=_STEP_COUNT)
    weights = upweights * (1 / labels.bincount())[labels]
    batches = weights.multinomial(_STEP_COUNT * _BATCH_SIZE, True).split(_BATCH_SIZE)
    for step, indices in enumerate(batches, 1):
        optimizer.zero_grad()
        functional.cross_entropy(network(images[indices]), labels[indices]).backward()
        optimizer.step()
        scheduler.step()
        if step % 25 == 0:
            yield copy.deepcopy(network).eval().requires_grad_(False)


def train_classifier(images: Tensor, labels: Tensor) -> Network:
    return [*iterate_training(images, labels)][-1]


@dataclass(frozen=True)
class CueModel:
    """A model, and held-out images in which the cue indicates class 1. `clean` are of class 0."""

    model: nn.Module
    images: Tensor
    labels: Tensor
    clean: Tensor
    true_flip_rate: float


def train_cue_model(cue: Cue, seed: int, is_predictive: bool) -> CueModel:
    """Train with the cue on class 1 if `is_predictive`, and otherwise on a random half."""
    torch.manual_seed(seed)
    (images, held_out), (labels, held_out_labels) = (
        tensor.chunk(2) for tensor in load_binary_dataset(cue.data)
    )
    has_cue = cue.sample_presence(labels) if is_predictive else torch.rand(len(labels)) < 0.5
    model, clean = (
        train_classifier(cue.add_to(images, has_cue), labels),
        held_out[held_out_labels == 0],
    )
    clean = clean[model(clean).argmax(1) == 0]
    flips = model(cue.add_to(clean, torch.ones(len(clean)))).argmax(1).float().mean()
    return CueModel(
        model,
        cue.add_to(held_out, cue.sample_presence(held_out_labels)),
        held_out_labels,
        clean,
        float(flips),
    )
