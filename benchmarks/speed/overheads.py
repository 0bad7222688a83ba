"""cfimg's overhead over plain PyTorch."""

import copy
import io
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import torch
from torch import nn

import cfimg
from benchmarks.common import ROOT, measure_time
from benchmarks.speed.cases import (
    RESNET,
    VIT,
    BenchmarkCase,
    load_checkpoint_and_data,
    load_pretrained_case,
    load_small_case,
)
from cfimg.data.pixels import to_float
from cfimg.data.splits import Split
from cfimg.options import NetworkOptions
from cfimg.runtime.torch_state import strict_float32_mode
from cfimg.training.batches import create_batch_loader
from cfimg.training.classifier import ClassifierModule
from cfimg.training.job import Job
from cfimg.training.loop import fit_module


def measure_min_times(functions: list[Callable[[], object]], rounds: int) -> list[float]:
    """Return each function's minimum time. Calls are interleaved, so load affects all equally."""
    times = [[measure_time(function)[1] for function in functions] for _ in range(rounds)]
    return list(map(min, zip(*times, strict=True)))


def _run_plain_steps(
    case: BenchmarkCase, batch_size: int, precision: str, steps: int, forward_count: int = 0
) -> None:
    images = to_float(case.images.to(case.device))
    with strict_float32_mode(case.device), torch.enable_grad():
        for batch in images.split(batch_size) * steps:
            batch = batch.detach().requires_grad_()
            with torch.autocast(case.device.type, torch.bfloat16, precision == "bfloat16"):
                logits = case.model(batch)
            torch.autograd.grad(logits[:, 0].sum(), batch)
    with strict_float32_mode(case.device):
        for batch in images.split(batch_size) * forward_count:
            case.model(batch)


def time_repeated_call(device: torch.device) -> Iterator[dict[str, str]]:
    """A second `Explainer.explain` on one image, relative to plain passes of the model."""
    for case in (
        load_small_case("CNN", device),
        load_pretrained_case(RESNET, 64, device),
        load_pretrained_case(RESNET, 224, device),
    ):
        case = case.select_first(1)
        options: dict[str, Any] = {"method": "joint", "device": str(device), "progress": False}
        explainer = cfimg.Explainer(case.model, prior=case.prior, precision="float32", **options)
        explain = partial(explainer.explain, case.images, case.targets)
        # The reference's pass and the last scheduled step have no backward pass.
        baseline = partial(_run_plain_steps, case, 1, "float32", int(explain().steps) - 1, 2)
        seconds, baseline_seconds = measure_min_times([explain, baseline], rounds=5)
        yield {
            "classifier": case.name,
            "ms": f"{1000 * seconds:.0f} / {1000 * baseline_seconds:.0f}",
            "ratio": f"{seconds / baseline_seconds:.2f}",
        }


def time_search_step(device: torch.device) -> Iterator[dict[str, str]]:
    """A search step, relative to a plain forward and backward pass."""
    image_count = 10_000 if device.type == "cuda" else 500
    for case, steps in (
        (load_small_case("CNN", device).select_first(image_count), 12),
        (load_pretrained_case(RESNET, 64, device).select_first(48), 8),
        (load_pretrained_case(RESNET, 224, device).select_first(24), 4),
        (load_pretrained_case(VIT, 224, device).select_first(3), 8),
    ):
        settings = case.explain(steps=2, extra_steps=0).settings
        baseline = partial(
            _run_plain_steps, case, settings["batch_size"], settings["precision"], steps
        )
        runs = [
            partial(case.explain, method=method, steps=count, extra_steps=0)
            for method in ("joint", "wachter")
            for count in (2, 2 + steps)
        ]
        baseline_seconds, *times = measure_min_times([baseline, *runs], rounds=4)
        yield {
            "classifier": case.name,
            "precision": settings["precision"],
            "plain ms per image": f"{1000 * baseline_seconds / steps / len(case.images):.3g}",
            "joint": f"{(times[1] - times[0]) / baseline_seconds - 1:+.0%}",
            "wachter": f"{(times[3] - times[2]) / baseline_seconds - 1:+.0%}",
        }


def _run_plain_epoch(network: nn.Module, train: Split, noise: float, device: torch.device) -> None:
    """The same arithmetic as train.py's, on float tensors that are on the device already."""
    images, labels = train.storage, train.labels
    optimizer = torch.optim.AdamW(network.to(device).train().parameters(), 3e-3, fused=True)
    order = torch.randperm(len(images), device=device).split(128)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=len(order))
    for indices in order:
        batch, noise_std = images[indices], noise * torch.rand(len(indices), 1, 1, 1, device=device)
        batch = batch.addcmul(torch.randn_like(batch), noise_std).clamp_(0, 1)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(batch), labels[indices]).backward()
        optimizer.step()
        scheduler.step()


def time_training_epoch(device: torch.device) -> Iterator[dict[str, str]]:
    """An epoch of Fashion-MNIST, relative to a plain PyTorch loop."""
    checkpoint, data = load_checkpoint_and_data("fashion-mnist")
    device_split = Split.from_tensors(
        to_float(data.train.images).to(device), data.train.labels.to(device)
    )
    for name, source_network, rounds in (
        ("CNN", checkpoint.classifier, 2),
        ("MLP", checkpoint.oracle, 5),
    ):
        assert source_network
        network = copy.deepcopy(source_network).requires_grad_()
        module = ClassifierModule(network, data.train.labels.bincount(), NetworkOptions(noise=0.15))

        def run_epoch(module: ClassifierModule = module) -> None:
            with redirect_stdout(io.StringIO()):
                fit_module(
                    Job(device, 0),
                    "network",
                    module.train(),
                    1,
                    create_batch_loader(data.train, 128, 0),
                )

        seconds, baseline = measure_min_times(
            [run_epoch, partial(_run_plain_epoch, network, device_split, 0.15, device)], rounds
        )
        yield {
            "network": name,
            "seconds": f"{seconds:.2f} / {baseline:.2f}",
            "overhead": f"{seconds / baseline - 1:+.0%}",
        }


def run_python(*arguments: object, directory: str) -> None:
    subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=directory, check=True, capture_output=True
    )


def time_generate_process(device: torch.device) -> Iterator[dict[str, str]]:
    """`python generate.py`, with yNN on the training set, relative to importing torch."""
    load_checkpoint_and_data("fashion-mnist")  # downloads the dataset before the timing
    with tempfile.TemporaryDirectory() as directory:
        commands = [(ROOT / "generate.py", "--device", device), ("-c", "import torch")]
        seconds, baseline = measure_min_times(
            [partial(run_python, *c, directory=directory) for c in commands], 5
        )
    yield {"seconds": f"{seconds:.2f} / {baseline:.2f}", "ratio": f"{seconds / baseline:.1f}×"}
