"""Helpers for the benchmarks."""

import os
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from cfimg.checkpoints import Checkpoint
from cfimg.data.pixels import to_float
from cfimg.data.splits import Split
from cfimg.metrics.per_sample import measure
from cfimg.objectives import compute_class_probability
from cfimg.outliers import find_nearest_images
from cfimg.result import Result
from cfimg.runtime.devices import choose_device
from cfimg.targets import sample_random_targets

ROOT = Path(__file__).parents[1]
CFIMG_ARGUMENTS = ("-c", "from cfimg.cli import main; raise SystemExit(main())")  # for python


def sample_other_targets(checkpoint: Checkpoint, images: Tensor) -> Tensor:
    """Return a seeded random class for each image, other than the predicted one."""
    return sample_random_targets(
        torch.cat([checkpoint.model(to_float(b)) for b in images.split(32)]), 0
    )


def compute_oracle_agreement(checkpoint: Checkpoint, result: Result) -> Tensor:
    """Return [N]: 1 where the checkpoint's oracle predicts the target."""
    return measure(result, checkpoint.model, oracle=checkpoint.oracle, probes=0)["oracle"]


def find_nearest_confident(
    checkpoint: Checkpoint, train: Split, images: Tensor, targets: Tensor
) -> Tensor:
    """Return, for each image, the nearest training image with p(target) ≥ 0.99."""
    neighbors, pending, rank = images.clone(), torch.arange(len(images)), 0
    if train.shape[1] <= 32:  # cheap enough to classify them all
        logits = torch.cat(
            [checkpoint.model(to_float(chunk.images)) for chunk in train.get_chunks(128)]
        )
        for target in targets.unique():
            candidates = train.select(logits.softmax(1)[:, target] >= 0.99)
            indices = find_nearest_images(images[targets == target], candidates, 1)[1][:, 0]
            neighbors[targets == target] = candidates.select(indices).images
        return neighbors
    order = find_nearest_images(images, train, len(train))[1]
    while len(pending):
        neighbors[pending] = train.select(order[pending, rank]).images
        logits = torch.cat(
            [checkpoint.model(to_float(batch)) for batch in neighbors[pending].split(8)]
        )
        pending, rank = (
            pending[compute_class_probability(logits, targets[pending]) < 0.99],
            rank + 1,
        )
    return neighbors


def format_mean_l2(change: Tensor) -> str:
    return f"{change.flatten(1).norm(dim=1).mean():.2f}"


def measure_time[Value](function: Callable[[], Value], repeats: int = 1) -> tuple[Value, float]:
    """Return the value of `function`, and its median wall time in seconds."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        value = function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return value, statistics.median(seconds)


def describe_hardware(device_name: str) -> str:
    device = choose_device(device_name)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return f"{name}, {os.cpu_count()} cores, torch {torch.__version__}"
