"""Time and memory of fitting the prior and of explaining a large image. Linux only."""

import argparse
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import cfimg
from benchmarks.common import describe_hardware
from cfimg.runtime.files import get_data_root


def read_memory(process: int | str, field: str) -> float:
    """Return GB. `field` RssAnon is the heap without mapped files; VmHWM is the resident peak."""
    match = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(match[1]) * 1024 / 1e9 if match else 0.0


def poll_peak_memory(process: int | str, field: str, is_running: Callable[[], bool]) -> float:
    peak = 0.0
    while is_running():
        peak = max(peak, read_memory(process, field))
        time.sleep(0.02)
    return peak


def benchmark_prior_fit(directory: Path) -> None:
    """Fit random 64 × 64 × 3 images in a memory-mapped file, as in train.py's cache."""
    images = np.memmap(directory / "images", np.uint8, "w+", shape=(100_000, 3, 64, 64))
    for block in np.split(images, 100):
        block[:] = np.random.default_rng().integers(256, size=block.shape, dtype=np.uint8)
    for count in (10_000, 100_000):
        thread, start = (
            threading.Thread(target=cfimg.fit_prior, args=(images[:count],)),
            time.perf_counter(),
        )
        thread.start()
        heap = poll_peak_memory("self", "RssAnon", thread.is_alive)
        print(
            f"{count:,} images, rank 256: {time.perf_counter() - start:.1f} s, heap {heap:.2f} GB"
        )


def benchmark_large_image(directory: Path) -> None:
    image_directory = get_data_root() / "cats-vs-dogs/test/dog"
    model = "--classifier.architecture timm/resnet18.a1_in1k --classifier.weights pretrained"
    commands = [
        [
            "train",
            "--data",
            image_directory,
            *model.split(),
            "--vae.epochs",
            "0",
            "--out",
            directory / "imagenet",
        ],
        [
            "generate",
            "--checkpoint",
            directory / "imagenet",
            "--images",
            min(image_directory.iterdir()),
            "--target",
            "tabby",
            "--out",
            directory / "out",
        ],
    ]
    for command in commands:
        start = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, f"{command[0]}.py", *map(str, command[1:])]
        ) as process:
            peak = poll_peak_memory(process.pid, "VmHWM", lambda: process.poll() is None)
        print(
            f"224 × 224 × 3, {command[0]}: {time.perf_counter() - start:.0f} s, peak {peak:.2f} GB"
        )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(describe_hardware("auto"), flush=True)
    with tempfile.TemporaryDirectory() as directory:
        benchmark_prior_fit(Path(directory))
        benchmark_large_image(Path(directory))


if __name__ == "__main__":
    main()
