"""Pretrained models on full-size images, with default settings and no training."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch

import cfimg
from benchmarks.common import ROOT, describe_hardware, measure_time
from benchmarks.speed.cases import RESNET, VIT
from benchmarks.speed.overheads import run_python
from cfimg.data.image_files import list_image_files
from cfimg.report.tables import format_markdown_table

_TARGETS_PER_IMAGE = 3


def evaluate_validity(model: str, image_paths: list[Path]) -> dict[str, str]:
    result = cfimg.explain(model, image_paths * _TARGETS_PER_IMAGE, "random")
    full_size_valid = torch.tensor([full_size.valid for full_size in result.full_size()])
    rms = result.change.square().mean((1, 2, 3)).sqrt()
    return {
        "model": model,
        "valid": f"{result.valid.sum()}/{len(result)}",
        "at full size": f"{full_size_valid.sum()}/{len(result)}",
        "largest RMS": f"{rms.max():.3f}",
    }


def time_readme_command(image_path: Path) -> float:
    """Return the median seconds of the README's command, after one run to fetch the weights."""
    command = (ROOT / "generate.py", "--model", "timm/resnet50.a1_in1k", "--target", "tabby")
    with tempfile.TemporaryDirectory() as directory:
        run_command = partial(
            run_python, *command, "--images", image_path.resolve(), directory=directory
        )
        run_command()
        return measure_time(run_command, repeats=3)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="directory of images")
    parser.add_argument("--models", nargs="*", default=[RESNET, VIT])
    parser.add_argument("--untimed", action="store_true", help="skip the command's timing")
    arguments = parser.parse_args()
    image_paths = list_image_files(arguments.directory)
    print(describe_hardware("auto"))
    if not arguments.untimed:
        print(f"One image with ResNet-50: {time_readme_command(image_paths[0]):.1f} s")
    for model in arguments.models:
        print(format_markdown_table([evaluate_validity(model, image_paths)]), flush=True)


if __name__ == "__main__":
    main()
