"""Loading and validating a classifier that has pretrained weights."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from cfimg.data.class_lookup import get_class_index
from cfimg.data.datasets import DatasetSplits
from cfimg.data.sources import get_finding_classes
from cfimg.errors import require
from cfimg.models.networks import Network, NetworkSpec
from cfimg.models.pretrained import get_timm_config, get_timm_synonyms, load_timm
from cfimg.models.source import get_display_names
from cfimg.models.weights import load_network_with_weights
from cfimg.options import TrainOptions
from cfimg.options.models import IMAGENET_MEAN, IMAGENET_STD
from cfimg.options.training import INCEPTION_ARCHITECTURES, ClassifierOptions
from cfimg.training.evaluation import evaluate_classifier


def with_pretrained_settings(options: TrainOptions) -> TrainOptions:
    """Return `options` with timm's normalization, size, crop, interpolation and class names."""
    classifier_options = options.classifier
    if classifier_options.weights != "pretrained":
        return options
    require(
        str(classifier_options.architecture).startswith("timm/"),
        "--classifier.weights pretrained requires timm/NAME, got "
        f"{classifier_options.architecture!r}: give a weights file instead",
    )
    config = get_timm_config(str(classifier_options.architecture))
    classes = options.classes or get_display_names(get_timm_synonyms(config) or [])
    require(
        len(classes) == config["num_classes"] > 0,
        f"{classifier_options.architecture} has {config['num_classes']} classes: "
        "name them all with --classes",
    )
    classifier_options = replace(
        classifier_options,
        mean=classifier_options.mean or list(config["mean"]),
        std=classifier_options.std or list(config["std"]),
    )
    options = replace(
        options,
        classes=classes,
        size=options.size or list(config["input_size"][1:]),
        classifier=classifier_options,
    )
    if options.crop == "none":
        return options
    mode = options.crop_mode or config["crop_mode"]
    mean_color = [round(255 * value) for value in classifier_options.mean]
    return replace(
        options,
        crop=options.crop or str(config["crop_pct"]),
        crop_mode=mode,
        fill=options.fill or (mean_color if mode == "border" else []),
        interpolation=options.interpolation or config["interpolation"],
    )


def get_pretrained_classes(options: TrainOptions) -> list[str]:
    return options.classes if options.finding is None else get_finding_classes(options.finding)


def _transforms_input(classifier_options: ClassifierOptions) -> bool:
    """Return `transform_input`. torchvision sets it for ImageNet weights and their fine-tunes."""
    if classifier_options.transform_input is not None:
        return classifier_options.transform_input
    statistics = (*classifier_options.mean, *classifier_options.std)
    is_imagenet = len(statistics) == 6 and np.allclose(
        statistics, IMAGENET_MEAN + IMAGENET_STD, atol=0.005
    )
    print(
        f"Built with transform_input={is_imagenet}; --classifier.transform-input sets it",
        flush=True,
    )
    return is_imagenet


def load_pretrained_network(
    options: TrainOptions, data: DatasetSplits, device: torch.device
) -> Network:
    """Load the classifier. If the data have labels, raise when its accuracy is near chance."""
    classifier_options, shape = options.classifier, data.train.shape
    finding = None if options.finding is None else get_class_index(options.finding, options.classes)
    spec = NetworkSpec(
        str(classifier_options.architecture),
        3,
        len(options.classes),
        classifier_options.mean,
        classifier_options.std,
        finding=finding,
    )
    if spec.architecture in INCEPTION_ARCHITECTURES:
        spec = replace(spec, transform_input=_transforms_input(classifier_options))
    if classifier_options.weights == "pretrained":
        network = Network(spec, shape, load_timm(spec.architecture))
    else:
        network = load_network_with_weights(
            spec,
            shape,
            Path(str(classifier_options.weights)).expanduser(),
            classifier_options.weights_key,
        )
    network.eval().requires_grad_(False)

    classes = get_pretrained_classes(options)
    sample = data.train.sample(1000 if data.classes else 2, options.seed)
    metrics = evaluate_classifier(network, sample, classes, device)
    if data.classes:
        balanced_accuracy, chance = metrics["balanced accuracy"], 1 / len(classes)
        print(
            f"The pretrained classifier on {len(sample)} training images: accuracy "
            f"{metrics['accuracy']:.1%}, balanced {balanced_accuracy:.1%}",
            flush=True,
        )
        min_accuracy = (
            chance + 0.2 * (1 - chance)
            if classifier_options.min_accuracy is None
            else classifier_options.min_accuracy
        )
        require(
            balanced_accuracy >= min_accuracy,
            f"a balanced accuracy of {balanced_accuracy:.1%} is near chance ({chance:.1%}): "
            "check the order of --classes, the mean, std, size and crop, "
            "or set --classifier.min-accuracy 0",
        )
    return network
