"""Every method's metrics on held-out images with random targets, and two baselines."""

import argparse
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import cfimg
from benchmarks.common import (
    describe_hardware,
    find_nearest_confident,
    measure_time,
    sample_other_targets,
)
from benchmarks.guided import TUNED, run_guided_sampling
from cfimg.data.datasets import DatasetSplits
from cfimg.data.pixels import to_float
from cfimg.data.splits import Split
from cfimg.metrics.proportion import Proportion
from cfimg.models.adapter import ModelAdapter
from cfimg.models.calling import copy_to_device
from cfimg.options import NetworkOptions
from cfimg.outliers import find_nearest_images
from cfimg.report.glossary import METRICS
from cfimg.report.tables import format_markdown_table
from cfimg.runtime.devices import choose_device
from cfimg.training.job import Job
from cfimg.training.networks import create_untrained_network, train_network

# `class` and `diffusion` end about 4 log-odds above p = 0.99. This matches other methods to them.
_HIGH_CONFIDENCE = 1 / (1 + math.exp(-math.log(99) - 4))
SETTINGS: dict[str, dict[str, Any]] = {
    "wachter": {"method": "wachter"},
    "wachter-l1": {"method": "wachter-l1"},
    "paper-adam": {"method": "joint", "search": "paper-adam"},
    "joint": {"method": "joint"},
    "joint, α = 0.3": {"method": "joint", "alpha": 0.3},
    "vae": {"method": "vae"},
    "vae-joint": {"method": "vae-joint"},
    "class, no headroom": {"method": "class", "headroom": 0},
    "joint, high confidence": {"method": "joint", "confidence": _HIGH_CONFIDENCE},
    "vae-joint, high confidence": {"method": "vae-joint", "confidence": _HIGH_CONFIDENCE},
    "class": {"method": "class"},
    "diffusion": {"method": "diffusion"},
    "class, trimmed": {"method": "class", "trim": True},
    "robust": {"method": "wachter", "robust": 0.06},
    "graft": {"method": "graft"},
}
GUIDED, NEAREST = "guided", "nearest"
_DEFAULT_METHODS = [*(name for name in SETTINGS if name not in ("robust", "graft")), GUIDED]
_REPORTED_METRICS = (
    "changed_pixel_fraction",
    "augmented_validity",
    "cout",
    "c2st_accuracy",
    "fid",
    "ynn",
    "implausibility",
)
_COPY_DISTANCE_RATIO = 3  # second-nearest over nearest distance, above which a result is a copy
_ORACLE_SPLIT_SIZES, _ORACLE_IMAGE_SIZE = {"train": 1000, "validation": 200, "test": 400}, 160


def predict_classes(model: nn.Module, images: Tensor) -> Tensor:
    with ModelAdapter(model, images.shape[1:], choose_device("auto")) as classifier:
        return classifier.compute_outputs(images).argmax(1).cpu()


def train_extra_oracle(
    architecture: str, data: DatasetSplits, image_size: int = _ORACLE_IMAGE_SIZE
) -> nn.Module:
    """Train a linear head on a pretrained backbone that was not used for any tuning."""
    options = NetworkOptions(architecture, 30, batch_size=128, upsample=image_size)
    subsets = {
        name: getattr(data, name).sample(count, 0) for name, count in _ORACLE_SPLIT_SIZES.items()
    }
    data = replace(data, **subsets)
    network = create_untrained_network("oracle", options, data, 0)
    network = train_network("oracle", network, options, data, Job(choose_device("auto"), 0))
    is_correct = predict_classes(network, data.test.images) == data.test.labels
    print(f"{architecture} has a test accuracy of {is_correct.float().mean():.1%}.")
    return network


class Comparison:
    """One checkpoint, and a seeded sample of its held-out images."""

    def __init__(self, name: str, split: str, count: int, oracles: list[str]) -> None:
        self.name, self.checkpoint = Path(name).name, cfimg.load(name)
        data = self.checkpoint.load_data()
        self.train: Split = data.train
        self.samples: Split = getattr(data, split).sample(count, seed=0)
        self.targets = sample_other_targets(self.checkpoint, self.samples.images)
        assert self.checkpoint.oracle
        self.oracles: dict[str, nn.Module] = {"oracle": self.checkpoint.oracle}
        self.oracles |= {name.split("/")[-1]: train_extra_oracle(name, data) for name in oracles}
        self.neighbors = find_nearest_confident(
            self.checkpoint, self.train, self.samples.images, self.targets
        )

    def create_runner(self, name: str) -> Callable[[], cfimg.Result]:
        model, images, targets = self.checkpoint.model, self.samples.images, self.targets
        if name == NEAREST:
            return partial(cfimg.score, model, images, self.neighbors, targets, confidence=0.99)
        if name == GUIDED:
            return lambda: cfimg.score(
                model, images, self._run_guided_baseline(), targets, confidence=0.99
            )
        settings: dict[str, Any] = {"confidence": 0.99, **SETTINGS[name]}  # as for the baselines
        return partial(
            cfimg.explain, model, images, targets, prior=self.checkpoint.prior, **settings
        )

    def _run_guided_baseline(self) -> Tensor:
        device, references = choose_device("auto"), to_float(self.samples.images)
        denoiser = copy_to_device(self.checkpoint.prior["denoiser"], device)
        with ModelAdapter(self.checkpoint.model, self.checkpoint.shape, device) as classifier:
            parts = (x.to(device).split(classifier.batch_size) for x in (references, self.targets))
            batches = [
                run_guided_sampling(classifier, denoiser, images, targets, TUNED[self.name])[0]
                for images, targets in zip(*parts, strict=True)
            ]
        return torch.cat(batches).cpu()

    def compute_record(
        self, name: str, result: cfimg.Result, seconds: float, cout: bool
    ) -> dict[str, str]:
        metrics = cfimg.measure(result, self.checkpoint.model, data=self.train, probes=0, cout=cout)
        means = {key: float(values.mean()) for key, values in metrics.items()}
        means |= cfimg.realism(result, self.train)
        cells = {"method": name, "valid, %": f"{100 * result.valid.float().mean():.1f}"}
        cells["log-odds"] = f"{result.probability.double().logit().median():.1f}"
        for title, oracle in self.oracles.items():
            agrees = predict_classes(oracle, result.images) == self.targets
            is_correct = predict_classes(oracle, self.samples.images) == self.samples.labels
            cells[title] = f"{Proportion.from_outcomes(agrees.tolist()):.1}"
            cells[f"{title}, correct on reference"] = (
                f"{100 * agrees[is_correct].float().mean():.1f}"
            )
        nearest_l2 = (to_float(self.neighbors) - result.references).flatten(1).norm(dim=1).mean()
        cells |= {"L2": f"{means['l2']:.2f}", "over nearest": f"{means['l2'] / nearest_l2:.3f}"}
        cells |= {
            METRICS[k][0]: format(means[k], METRICS[k][1]) for k in _REPORTED_METRICS if k in means
        }
        result_distances, reference_distances = (
            find_nearest_images(x, self.train, 2)[0] for x in (result.images, result.references)
        )
        cells["novelty"] = (
            f"{result_distances[:, 0].median() / reference_distances[:, 0].median():.2f}"
        )
        cells["copies"] = str(
            int((_COPY_DISTANCE_RATIO * result_distances[:, 0] < result_distances[:, 1]).sum())
        )
        return cells | {
            "per second": ""
            if name == NEAREST or math.isnan(seconds)
            else f"{len(result) / seconds:.3g}"
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", nargs="+", default=["fashion-mnist", "mnist"])
    parser.add_argument(
        "--methods", nargs="+", default=_DEFAULT_METHODS, choices=[*SETTINGS, GUIDED]
    )
    parser.add_argument("--split", default="test", choices=["test", "validation"])
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument(
        "--oracles", nargs="+", default=[], help="additional oracles, by timm/ name"
    )
    parser.add_argument("--cout", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--grids", type=Path, help="directory for grids of the first results")
    arguments = parser.parse_args()
    print(
        f"{arguments.images} {arguments.split} images, random targets; {describe_hardware('auto')}"
    )
    for name in arguments.checkpoints:
        comparison = Comparison(name, arguments.split, arguments.images, arguments.oracles)
        records = []
        for method in (*arguments.methods, NEAREST):
            result, seconds = measure_time(comparison.create_runner(method))
            records.append(comparison.compute_record(method, result, seconds, arguments.cout))
            if result.donor is not None:
                unrefined = cfimg.score(
                    comparison.checkpoint.model, result.references, result.centres, result.target
                )
                records.append(
                    comparison.compute_record(
                        f"{method}, before refinement", unrefined, math.nan, arguments.cout
                    )
                )
            print(*records[-1].values(), sep=" | ", file=sys.stderr, flush=True)
            if arguments.grids:
                result[:16].plot(16).savefig(arguments.grids / f"{comparison.name}-{method}.png")
        print(f"\n{name}\n\n{format_markdown_table(records)}", flush=True)


if __name__ == "__main__":
    main()
