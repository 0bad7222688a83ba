"""Time and memory of the operations that scale with dataset size: graft's index, the audit."""

import argparse
import os
import resource
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import cfimg
from benchmarks.common import describe_hardware, measure_time
from benchmarks.cues import CUES, train_cue_model
from benchmarks.quality import train_extra_oracle
from cfimg.data.datasets import DatasetSplits, find_source, load_dataset_splits
from cfimg.data.splits import Split
from cfimg.options import DataOptions

_DONOR_COUNT, _AUDIT_IMAGE_COUNT, _GRAFT_COUNT = 4000, 2000, 100


def load_pets_and_model(side: int) -> tuple[DatasetSplits, nn.Module]:
    """Return Cats vs Dogs at `side` pixels, and a ResNet-18 with a head trained on it."""
    options = DataOptions("cats-vs-dogs", size=[side], validation=0.05)
    data = load_dataset_splits(options, find_source(options))
    return data, train_extra_oracle("timm/resnet18.a1_in1k", data, side)


def print_row(title: str, seconds: float, detail: str = "") -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"| {title} | {seconds:.1f} s | {peak:.2f} GB | {detail} |", flush=True)


def time_grafts(model: nn.Module, donors: Split, images: Tensor, figure_path: Path | None) -> None:
    with tempfile.TemporaryDirectory() as os.environ["CFIMG_CACHE"]:
        seconds = measure_time(
            lambda: cfimg.explain(model, images[:1], method="graft", data=donors)
        )[1]
        print_row(f"index {len(donors):,} images, and one graft", seconds)
        result, seconds = measure_time(
            lambda: cfimg.explain(model, images, method="graft", data=donors)
        )
    del os.environ["CFIMG_CACHE"]
    detail = f"{len(images) / seconds:.1f} a second, {result.valid.float().mean():.0%} valid"
    print_row(f"{len(images)} grafts", seconds, detail)
    if figure_path:
        result.plot(16).savefig(figure_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument(
        "--donors", type=int, default=_DONOR_COUNT, help="repeated if above the dataset size"
    )
    parser.add_argument("--grafts", type=int, default=_GRAFT_COUNT)
    parser.add_argument("--audit", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--figure", type=Path, help="path of a grid of the first grafts")
    arguments = parser.parse_args()
    data, model = load_pets_and_model(arguments.side)
    print(f"{describe_hardware('auto')}\n\n| work | time | peak so far | |\n|---|--:|--:|---|")
    donors = data.train.sample(arguments.donors, 0)
    donors = donors.select(torch.arange(arguments.donors) % len(donors))
    time_grafts(model, donors, data.test.sample(arguments.grafts, 0).images, arguments.figure)
    if arguments.audit:
        cue_model, subset = (
            train_cue_model(CUES["report"][0], 0, True),
            data.train.sample(_AUDIT_IMAGE_COUNT, 1),
        )
        fashion = cfimg.load("fashion-mnist")
        fashion_samples = fashion.load_data().test.sample(_AUDIT_IMAGE_COUNT, 0)
        for title, audited_model, images, labels in (
            ("a small CNN, 2 classes", cue_model.model, cue_model.images, cue_model.labels),
            (
                "a small CNN, 10 classes",
                fashion.model,
                fashion_samples.images,
                fashion_samples.labels,
            ),
            ("the ResNet-18", model, subset.images, subset.labels),
            ("the ResNet-18, full dataset", model, data.train.images, data.train.labels),
        ):
            seconds = measure_time(partial(cfimg.audit, audited_model, images, labels))[1]
            print_row(f"audit {title}, {len(images):,} images", seconds)


if __name__ == "__main__":
    main()
