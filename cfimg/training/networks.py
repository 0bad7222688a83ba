"""Training a network from scratch, or a linear head on a frozen pretrained backbone."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cfimg.data.datasets import DatasetSplits
from cfimg.data.pixels import to_float
from cfimg.data.splits import Split, sample_per_class
from cfimg.errors import require
from cfimg.models.adapter import ModelAdapter
from cfimg.models.contract import OutputContract
from cfimg.models.networks import Network, NetworkSpec, create_timm_model
from cfimg.options import NetworkOptions
from cfimg.training.batches import create_batch_loader
from cfimg.training.classifier import ClassifierModule, RegressorModule
from cfimg.training.evaluation import compute_logits
from cfimg.training.job import Job
from cfimg.training.loop import fit_module

_FEATURE_CONTRACT = OutputContract("multiclass", "logits")  # so that they are returned unchanged


def create_untrained_network(
    name: str, options: NetworkOptions, data: DatasetSplits, seed: int
) -> Network:
    """Return the network to train, after downloading any backbone weights."""
    architecture, shape, class_count = (
        str(options.architecture),
        data.train.shape,
        len(data.classes),
    )
    require(
        architecture in ("cnn", "mlp") or architecture.startswith("timm/"),
        f"unknown architecture {architecture!r} to train: use cnn, mlp or timm/NAME, "
        "or give --classifier.weights",
    )
    require(
        class_count >= 2 and len(data.train.labels.unique()) == class_count,
        f"training the {name} needs images of two or more classes, and of every class in "
        f"--classes: add them, or pass --{name}.architecture none",
    )
    class_count = class_count if data.train.values is None else 1
    torch.manual_seed(seed)
    if not architecture.startswith("timm/"):
        std, mean = torch.std_mean(to_float(data.train.sample(512, seed).images), dim=(0, 2, 3))
        spec = NetworkSpec(
            architecture, shape[0], class_count, mean.tolist(), std.clamp_min(1e-3).tolist()
        )
        return Network(spec, shape)
    body = create_timm_model(architecture, pretrained=True, num_classes=class_count)
    require(
        isinstance(body.get_classifier(), nn.Linear),
        f"{architecture} does not end in one linear layer: choose another, such as timm/resnet50",
    )
    config = body.pretrained_cfg
    scale = (options.upsample or 0) / max(shape[1:])
    size = [max(32, round(side * max(1, scale))) for side in shape[1:]]
    if config.get("fixed_input_size"):
        size = list(config["input_size"][1:])
    input_size = None if tuple(size) == shape[1:] else size
    return Network(
        NetworkSpec(
            architecture, 3, class_count, list(config["mean"]), list(config["std"]), input_size
        ),
        shape,
        body,
    )


def train_network(
    name: str,
    network: Network,
    options: NetworkOptions,
    data: DatasetSplits,
    job: Job,
    baseline_accuracy: float = 0.0,
) -> Network:
    """Return the trained network. For `baseline_accuracy`, see `ClassifierModule`."""
    label_std, label_mean = map(float, torch.std_mean(data.train.targets.double()))
    is_regression = data.train.values is not None

    def with_targets(split: Split) -> Split:
        return (
            replace(split, labels=(split.targets - label_mean) / label_std)
            if is_regression
            else split
        )

    def fit(module: nn.Module, train: Split, validation: Split) -> dict[str, Tensor]:
        assert options.batch_size
        assert options.epochs
        counts = train.labels.bincount(minlength=len(data.classes))
        fit_module(
            job,
            name,
            RegressorModule(module, label_std, options)
            if is_regression
            else ClassifierModule(module, counts, options, baseline_accuracy),
            options.epochs,
            create_batch_loader(with_targets(train), options.batch_size, job.seed, job.distributed),
            create_batch_loader(with_targets(validation), 128) if len(validation) else None,
        )
        return module.state_dict()

    def fit_head(head: nn.Linear) -> dict[str, Tensor]:
        indices = _select_head_indices(options, data.train, job)
        train = _extract_features("training", network, data.train.select(indices), job)
        validation = _extract_features("validation", network, data.validation, job)
        std, mean = torch.std_mean(train.storage, dim=0)
        std += 0.1 * std.mean() + 1e-8  # avoids amplifying near-constant features
        train.storage.sub_(mean).div_(std)
        validation.storage.sub_(mean).div_(std)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        fit(head, train, validation)
        weight = head.weight.detach() / std  # so that the head reads raw features
        return {"weight": weight, "bias": head.bias.detach() - weight @ mean}

    if network.spec.architecture.startswith("timm/"):
        body: Any = network.body
        body.get_classifier().load_state_dict(
            job.run_cached(name, partial(fit_head, body.get_classifier()))
        )
    else:
        network.load_state_dict(
            job.run_cached(name, partial(fit, network, data.train, data.validation))
        )
    if is_regression:
        network.spec = replace(network.spec, label_mean=label_mean, label_std=label_std)
    return network.eval().requires_grad_(False)


def predict_training_labels(
    network: Network, training_options: NetworkOptions | None, train: Split, job: Job
) -> Tensor:
    """Return the predicted class of each training image.

    A newly trained head reuses its cached features; images outside its subset keep their labels.
    """
    if training_options and network.spec.architecture.startswith("timm/"):
        body: Any = network.body
        indices = _select_head_indices(training_options, train, job)
        features = _extract_features("training", network, train.select(indices), job)
        return train.labels.index_put((indices,), body.get_classifier()(features.storage).argmax(1))

    def predict_chunk(chunk: Split) -> dict[str, Tensor]:
        return {"classes": compute_logits(network, chunk, job.device).argmax(1)}

    tasks = (
        (f"predictions {i}", partial(predict_chunk, chunk))
        for i, chunk in enumerate(train.get_chunks(4000))
    )
    return torch.cat([part["classes"] for part in job.run_cached_sharded(tasks)])


def _select_head_indices(options: NetworkOptions, train: Split, job: Job) -> Tensor:
    return sample_per_class(train.labels, options.per_class or len(train), job.seed).sort().values


class _Backbone(nn.Module):
    """Returns the pre-logit features of a timm network."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network: Any = network

    def forward(self, images: Tensor) -> Tensor:
        body = self.network.body
        return body.forward_head(
            body.forward_features(self.network.preprocess_images(images)), pre_logits=True
        )


def _extract_features(name: str, network: Network, split: Split, job: Job) -> Split:
    """Return a split of float32 features [N, F], computed in bfloat16 if that is faster."""
    spec = network.spec
    name = f"{spec.architecture.removeprefix('timm/')} {spec.input_size} {name} {len(split)}"
    with ModelAdapter(
        _Backbone(network), split.shape, job.device, _FEATURE_CONTRACT
    ) as float32_backbone:
        backbone = float32_backbone.prepare("auto", len(split))

        def extract_chunk(chunk: Split) -> dict[str, Tensor]:
            return {"features": backbone.compute_outputs(chunk.images).cpu()}

        tasks = (
            (f"{name} {i}", partial(extract_chunk, chunk))
            for i, chunk in enumerate(split.get_chunks(512))
        )
        parts = [part["features"] for part in job.run_cached_sharded(tasks)]
    features = Split.from_tensors(
        torch.cat([torch.empty(0, float32_backbone.class_count), *parts]), split.labels
    )
    return features if split.values is None else replace(features, values=split.targets)
