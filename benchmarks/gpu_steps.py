"""The steps of `make gpu`. They use the shipped samples, and download nothing.

Each takes a device and the number of images in a large job, and returns a one-line summary. Where
pretrained weights would be needed, seeded random ones are used, and the step measures time only.
"""

import contextlib
import csv
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import cfimg
from benchmarks.common import ROOT, measure_time
from cfimg import cli
from cfimg.methods.graft import features
from cfimg.models.networks import create_timm_model
from cfimg.runtime.devices import move_tensors
from cfimg.runtime.torch_state import strict_float32_mode

_MIN_LARGE_JOB = 1000  # images; a smaller job only checks that each step runs


def count_repeats(image_count: int) -> int:
    return 3 if image_count >= _MIN_LARGE_JOB else 1


def run_step(name: str, device: str, image_count: int) -> str:
    """Run a step in a temporary working directory, which is also its data root and cache."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        roots = {"CFIMG_DATA": f"{directory}/data", "CFIMG_CACHE": f"{directory}/cache"}
        with mock.patch.dict(os.environ, roots):
            return STEPS[name](device, image_count)


def repeat_samples(checkpoint: cfimg.Checkpoint, image_count: int) -> tuple[Tensor, Tensor]:
    """Return uint8 images and labels: the shipped samples, repeated to `image_count`."""
    indices = torch.arange(image_count) % len(checkpoint.samples)
    return checkpoint.samples.images[indices], checkpoint.samples.labels[indices]


def revalidate_on_cpu(model: nn.Module, images: Tensor, targets: Tensor, is_valid: Tensor) -> str:
    """Summarize validity. Raise if a plain CPU call of the model rejects a valid image."""
    probabilities = torch.cat([model(batch).softmax(1) for batch in images.split(256)])
    is_confirmed = probabilities.gather(1, targets[:, None])[:, 0] >= 0.99
    if mismatch_count := int((is_valid & ~is_confirmed).sum()):
        raise RuntimeError(f"{mismatch_count} valid results are invalid on the CPU")
    return f"{int(is_valid.sum()):,} of {len(images):,} valid, confirmed on the CPU"


def create_random_network(architecture: str) -> nn.Module:
    """Return a timm network with seeded random weights and calibrated batch normalization."""
    torch.manual_seed(0)
    network = create_timm_model(architecture).requires_grad_(False)
    images = nn.functional.interpolate(torch.randn(16, 3, 6, 6), 96)
    torch.optim.swa_utils.update_bn([images], network)
    return network.eval()


def run_command(*arguments: object) -> None:
    if status := cli.main([str(argument) for argument in arguments]):
        raise RuntimeError(f"cfimg {arguments[0]} exited with status {status}")


def run_cuda_tests(device: str, image_count: int) -> str:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "--numprocesses", "6"]
    process = subprocess.run(
        [*command, "--tb=short", "tests/runtime/test_devices.py"],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "2"},
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise RuntimeError(process.stdout + process.stderr)
    return process.stdout.splitlines()[-1]


def time_method(method: str, device: str, image_count: int) -> str:
    checkpoint = cfimg.load("fashion-mnist")
    images = repeat_samples(checkpoint, image_count)[0].to(device)
    explain = partial(
        cfimg.explain, checkpoint.model, images, "random", prior=checkpoint.prior, method=method
    )
    repeats = count_repeats(image_count)
    result, seconds = measure_time(partial(explain, device=device, progress=False), repeats)
    columns = move_tensors((result.images, result.target, result.valid), "cpu")
    validity = revalidate_on_cpu(checkpoint.model, *columns)
    return f"{image_count / seconds:,.0f} images/s in {result.settings['precision']}; {validity}"


def time_graft(device: str, image_count: int) -> str:
    checkpoint, reference_count = cfimg.load("fashion-mnist"), max(1, image_count // 100)
    images, labels = repeat_samples(checkpoint, reference_count)
    donors = checkpoint.samples.sample(max(8, image_count // 50), seed=0)
    targets = donors.labels[torch.arange(len(labels)) % len(donors)]
    explain = partial(cfimg.explain, checkpoint.model, images, targets, method="graft", data=donors)
    repeats = count_repeats(image_count)
    with mock.patch.object(features, "load_timm", create_random_network):
        seconds = measure_time(partial(explain, device=device, progress=False), repeats)[1]
    return f"{reference_count / seconds:,.1f} images/s; random backbone, time only"


def time_resnet(device: str, image_count: int) -> str:
    """Compare wachter's scheduled steps with 100 plain gradient steps, the least that DDN takes."""
    is_large_job = image_count >= _MIN_LARGE_JOB
    model = create_random_network("timm/resnet50" if is_large_job else "timm/test_resnet").to(
        device
    )
    side, options = (224, {}) if is_large_job else (32, {"steps": 1})
    images = torch.rand(max(1, image_count // 80), 3, side, side).to(device)
    explain = partial(
        cfimg.explain,
        model,
        images,
        method="wachter",
        extra_steps=0,
        normalise="imagenet",
        device=device,
        progress=False,
    )

    def run_plain_steps(step_count: int) -> None:
        with strict_float32_mode(images.device), torch.enable_grad():
            for _ in range(step_count):
                inputs = images.detach().requires_grad_()
                torch.autograd.grad(model(inputs)[:, 0].sum(), inputs)

    run_plain_steps(1)  # warm-up
    baseline_seconds = measure_time(partial(run_plain_steps, 100 if is_large_job else 1))[1]
    float32_seconds, seconds = (
        measure_time(partial(explain, precision=name, **options), count_repeats(image_count))[1]
        for name in ("float32", "auto")
    )
    return (
        f"{baseline_seconds / float32_seconds:.1f}× 100 plain steps in float32; "
        f"{len(images) / seconds:,.1f} images/s by default; random weights, time only"
    )


def run_generate(checkpoint_name: str, *arguments: object) -> str:
    """Run the command, and revalidate the PNGs that it wrote."""
    run_command("generate", "--checkpoint", checkpoint_name, *arguments, "--out", "results")
    with Path("results/results.csv").open(encoding="utf-8-sig") as file:
        records = list(csv.DictReader(file))
    checkpoint = cfimg.load(checkpoint_name)
    pixels = [np.array(Image.open(f"results/{record['counterfactual']}")) for record in records]
    return revalidate_on_cpu(
        checkpoint.model,
        torch.from_numpy(np.stack(pixels))[:, None] / 255,
        torch.tensor([checkpoint.classes.index(record["target"]) for record in records]),
        torch.tensor([record["valid"] == "True" for record in records]),
    )


def generate_defaults(device: str, image_count: int) -> str:
    limit = max(1, min(200, image_count // 50))
    return run_generate("fashion-mnist", "--limit", limit, "--device", device)


def train_and_audit(device: str, image_count: int) -> str:
    """Train on the sneakers and trousers among the samples, then explain and audit the result."""
    images, labels = repeat_samples(cfimg.load("fashion-mnist"), max(400, image_count))
    is_selected = (labels == 1) | (labels == 7)
    np.savez("images.npz", images=images[is_selected].numpy(), labels=labels[is_selected].numpy())
    budgets: tuple[object, ...] = (
        "--classifier.epochs",
        4,
        "--oracle.epochs",
        1,
        "--vae.epochs",
        1,
    )
    budgets += ("--denoiser.steps", max(2, image_count // 50))
    run_command("train", "--data", "images.npz", *budgets, "--device", device, "--out", "trained")
    run_command("audit", "--checkpoint", "trained", "--device", device, "--out", "audit")
    return run_generate(
        "trained", "--limit", max(1, min(100, image_count // 100)), "--device", device
    )


STEPS: dict[str, Callable[[str, int], str]] = {
    **{
        f"explain, {method}": partial(time_method, method)
        for method in ("joint", "wachter", "class", "diffusion")
    },
    "explain, graft": time_graft,
    "explain, wachter, ResNet-50": time_resnet,
    "generate, default methods": generate_defaults,
    "train, audit, generate": train_and_audit,
    "CUDA tests": run_cuda_tests,
}
