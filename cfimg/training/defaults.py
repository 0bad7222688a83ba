"""Default training options, inferred from the size and number of images."""

from dataclasses import replace
from typing import Any

from cfimg.data.datasets import DatasetSplits
from cfimg.data.splits import Split
from cfimg.domains.images import ImageDomain
from cfimg.options import NetworkOptions, TrainOptions
from cfimg.registry import PARTS, PartSpec
from cfimg.runtime.devices import choose_device

# (classifier, oracle). Beyond 32 pixels, pretrained features beat training from scratch.
_SMALL_ARCHITECTURES = ("cnn", "mlp")
_LARGE_ARCHITECTURES = ("timm/convnext_tiny.fb_in22k_ft_in1k", "timm/resnet50.a1_in1k")
# (architecture, input side in pixels). Each takes about 6 ms per image on two cores.
_CANDIDATE_ARCHITECTURES = {
    "classifier": ("timm/resnet18.a1_in1k", 96),
    "oracle": ("timm/efficientnet_b0.ra_in1k", 128),
}
_MIN_BACKBONE_SIDE = 16  # pixels; pretrained features are uninformative below this


def resolve_train_options(options: TrainOptions, data: DatasetSplits) -> TrainOptions:
    """Return `options` with every unset value inferred from `data`."""
    train = data.train
    primary, secondary = (
        _SMALL_ARCHITECTURES if max(train.shape[1:]) <= 32 else _LARGE_ARCHITECTURES
    )
    classifier = _resolve_network_options(
        options.classifier, primary if data.classes else "none", train
    )
    if classifier.architecture in _SMALL_ARCHITECTURES:  # then nothing needs to be downloaded
        primary, secondary = _SMALL_ARCHITECTURES
    elif str(classifier.architecture).split("/")[-1].startswith("resnet"):
        secondary = primary
    # The oracle must be trained on every possible target class.
    has_all_classes = data.classes and len(train.labels.unique()) == len(data.classes)
    oracle_architecture = primary if classifier.architecture == secondary else secondary
    return replace(
        options,
        size=list(train.shape[1:]),
        channels=train.shape[0],
        crop=options.crop or "none",
        intensity=data.preprocessing.intensity or [],
        classifier=classifier,
        oracle=_resolve_network_options(
            options.oracle, oracle_architecture if has_all_classes else "none", train
        ),
        **{
            spec.option_group: _resolve_part_options(options, spec, train)
            for spec in PARTS.values()
        },
    )


def get_candidate_architectures(
    options: TrainOptions, resolved: TrainOptions, train: Split
) -> dict[str, NetworkOptions]:
    """Return pretrained alternatives to the default networks, for small color images only."""
    if options.keep or train.shape[0] != 3 or min(train.shape[1:]) < _MIN_BACKBONE_SIDE:
        return {}
    return {
        name: _resolve_network_options(NetworkOptions(upsample=side), architecture, train)
        for name, (architecture, side) in _CANDIDATE_ARCHITECTURES.items()
        if getattr(resolved, name).architecture in _SMALL_ARCHITECTURES
        and not (
            getattr(options, name).get_non_default_names()
            or options.classifier.architecture in _SMALL_ARCHITECTURES
        )
    }


def _resolve_network_options[Options: NetworkOptions](
    options: Options, architecture: str, train: Split
) -> Options:
    options = replace(options, architecture=options.architecture or architecture)
    if options.architecture == "none" or getattr(options, "weights", None):
        return options
    count, is_large_dataset = len(train), len(train) >= 20_000
    defaults: dict[str, float] = {"epochs": 30, "batch_size": 128 if count >= 2000 else 16}
    if options.architecture in _SMALL_ARCHITECTURES:
        # Noise suppresses the low-amplitude features that make counterfactuals adversarial.
        # Half of pixel_std is 0.15 on MNIST, and preserves the content of low-contrast scans.
        pixel_std = float(train.sample(512, 0).images.float().std()) / 255
        defaults = {
            "epochs": min(60, max(5, round(480_000 / count))),
            "batch_size": 128 if is_large_dataset else 32,
            "noise": round(pixel_std * (0.45 if options.architecture == "cnn" else 1.0), 2),
            "shift": 0 if is_large_dataset else min(train.shape[1:]) // 14,
        }
    else:
        defaults["upsample"] = 160
    return replace(options, **{k: v for k, v in defaults.items() if getattr(options, k) is None})  # type: ignore[arg-type]


def _resolve_part_options(options: TrainOptions, spec: PartSpec, train: Split) -> Any:
    part, part_options, device = (
        spec.load(),
        getattr(options, spec.option_group),
        choose_device(options.device),
    )
    if not part_options.get_non_default_names() and not part.is_default(train, device):
        part_options = replace(part_options, epochs=0)
    if getattr(part_options, "epochs", None) == 0:
        unused = {*part_options.get_non_default_names(f"{spec.option_group}.")} - {
            f"{spec.option_group}.epochs"
        }
        options.raise_if_set(sorted(unused), f"with --{spec.option_group}.epochs 0")
    return part.resolve_options(part_options, train, ImageDomain(train.shape), device)


def raise_on_unused_network_options(
    options: TrainOptions, resolved: TrainOptions, reused_config: dict[str, Any] | None
) -> None:
    """Raise if an option has no effect with a network's architecture, weights or --keep."""
    for name in ("classifier", "oracle"):
        user_options, network = getattr(options, name), getattr(resolved, name)
        weight_options = user_options.get_fields().keys() - NetworkOptions.get_fields()
        if reused_config is not None:
            used = {
                key
                for key in user_options.get_fields()
                if reused_config[name].get(key) == getattr(user_options, key)
            }
            reason = "with --keep"
        elif getattr(user_options, "weights", None):
            used, reason = {"architecture", *weight_options}, "with pretrained weights"
        elif network.architecture == "none":
            used, reason = {"architecture"}, f"where there is no {name}"
        else:
            is_small = network.architecture in _SMALL_ARCHITECTURES
            inapplicable = {"upsample", "per_class"} if is_small else {"noise", "shift"}
            used = NetworkOptions.get_fields().keys() - inapplicable
            reason = f"in training {network.architecture}"
        options.raise_if_set(
            (f"{name}.{key}" for key in user_options.get_non_default_names() if key not in used),
            reason,
        )
