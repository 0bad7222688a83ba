"""The classifiers and images that are timed."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

import cfimg
from benchmarks.speed.networks import HELD_OUT, TUNED, load_or_train
from cfimg.data.datasets import DatasetSplits, find_source, load_dataset_splits
from cfimg.data.pixels import to_float
from cfimg.models.adapter import ModelAdapter
from cfimg.models.calling import copy_to_device
from cfimg.models.networks import Network, NetworkSpec, create_timm_model
from cfimg.objectives import compute_class_probability
from cfimg.options import DataOptions
from cfimg.targets import sample_random_targets

RESNET, RESNET_50 = "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"
VIT = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"
_PRETRAINED_TITLES = {RESNET: "ResNet-18", RESNET_50: "ResNet-50", VIT: "ViT-S"}


@dataclass(frozen=True)
class BenchmarkCase:
    """A classifier on its device, with test images in a seeded order and a target for each."""

    name: str
    model: nn.Module
    prior: cfimg.Prior
    images: Tensor
    targets: Tensor
    device: torch.device
    is_held_out: bool = False
    oracle: nn.Module | None = None

    @property
    def title(self) -> str:
        return self.name + " (held out)" * self.is_held_out

    def select_first(self, count: int) -> "BenchmarkCase":
        return replace(self, images=self.images[:count], targets=self.targets[:count])

    def explain(self, **settings: Any) -> cfimg.Result:
        defaults: dict[str, Any] = {
            "prior": self.prior,
            "confidence": 0.99,  # as for the peers
            "device": str(self.device),
            "progress": False,
        }
        return cfimg.explain(self.model, self.images, self.targets, **defaults | settings)

    def is_valid(self, images: Tensor) -> Tensor:
        """Return bool [N]: p(target) ≥ 0.99 in a direct call of the model."""
        with torch.no_grad():
            logits = torch.cat(
                [self.model(batch.to(self.device)).cpu() for batch in images.split(50)]
            )
        return compute_class_probability(logits, self.targets) >= 0.99


def _create_case(
    name: str, model: nn.Module, prior: cfimg.Prior, images: Tensor, device: torch.device
) -> BenchmarkCase:
    model = copy_to_device(model.eval().requires_grad_(False), device)
    with ModelAdapter(model, prior.shape, device) as classifier:
        targets = sample_random_targets(classifier.compute_outputs(images).cpu(), 0)
    return BenchmarkCase(name, model, prior, images, targets, device)


@cache
def load_checkpoint_and_data(name: str) -> tuple[cfimg.Checkpoint, DatasetSplits]:
    checkpoint = cfimg.load(name)
    return checkpoint, checkpoint.load_data()


@cache
def load_small_case(
    kind: str, device: torch.device, data_name: str = "fashion-mnist"
) -> BenchmarkCase:
    """Return the case of a dataset's bundled "CNN" or "MLP", or one of `TUNED` or `HELD_OUT`."""
    spec = (TUNED | HELD_OUT).get(kind)
    data_name = spec.data if spec else data_name
    checkpoint, data = load_checkpoint_and_data(data_name)
    bundled_models: Any = {"CNN": checkpoint.classifier, "MLP": checkpoint.oracle}
    model = load_or_train(kind, checkpoint, data.train, device) if spec else bundled_models[kind]
    images = data.test.sample(10_000 if kind == "CNN" else 512, 0).images
    case = _create_case(f"{kind}, {data_name}", model, checkpoint.prior, images, device)
    oracle = checkpoint.classifier if kind == "MLP" else checkpoint.oracle
    return replace(case, is_held_out=kind in HELD_OUT, oracle=oracle)


def load_all_small_cases(device: torch.device) -> list[BenchmarkCase]:
    """Return the bundled classifiers, then those used for tuning, then the held-out ones."""
    bundled_cases = [
        load_small_case("CNN", device),
        load_small_case("CNN", device, "mnist"),
        load_small_case("MLP", device),
    ]
    return bundled_cases + [load_small_case(kind, device) for kind in (*TUNED, *HELD_OUT)]


@cache
def load_cats_vs_dogs(size: int) -> DatasetSplits:
    options = DataOptions("cats-vs-dogs", size=[size])
    return load_dataset_splits(options, find_source(options))


@cache
def load_pretrained_case(architecture: str, size: int, device: torch.device) -> BenchmarkCase:
    """Return an ImageNet classifier on Cats vs Dogs, with a prior fitted to 500 images."""
    options = {"img_size": size} if architecture == VIT else {}  # resamples its positions
    backbone = create_timm_model(architecture, pretrained=True, **options)
    data = load_cats_vs_dogs(size)
    mean, std = (list(backbone.pretrained_cfg[key]) for key in ("mean", "std"))
    model = Network(NetworkSpec(architecture, 3, 1000, mean, std), (3, size, size), backbone)
    prior = cfimg.fit_prior(to_float(data.train.sample(500, 0).images), rank=64)
    name = f"{_PRETRAINED_TITLES[architecture]}, {size} px"
    return _create_case(name, model, prior, data.test.sample(100, 0).images, device)
