"""A checkpoint's classifier: a named architecture with its input normalization."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cfimg.data.pixels import Shape, format_shape
from cfimg.data.preprocessing import Preprocessing
from cfimg.errors import CfimgError, require, summarize_error
from cfimg.models.contract import OutputContract
from cfimg.options.training import INCEPTION_ARCHITECTURES
from cfimg.runtime.imports import import_by_name


@dataclass(frozen=True)
class NetworkSpec:
    """The arguments from which a `Network` is rebuilt.

    Attributes:
        architecture: cnn, mlp, timm/NAME, torchvision/NAME or module:factory.
        channels, outputs: The body's input channel and output counts. Gray images are repeated.
        mean, std: One value, or one per channel.
        input_size: (H, W) to which images are upsampled, or None.
        finding: The index of the selected output of a multi-label model, or None.
        transform_input, aux_logits: Arguments of torchvision's Inception and GoogLeNet. The first
            rescales the normalized input; the second adds heads that only training uses.
        label_mean, label_std: For regression, they convert the body's output to the labels' unit.
    """

    architecture: str
    channels: int
    outputs: int
    mean: list[float]
    std: list[float]
    input_size: list[int] | None = None
    finding: int | None = None
    transform_input: bool = False
    aux_logits: bool = True
    label_mean: float = 0.0
    label_std: float | None = None

    @property
    def uses_factory(self) -> bool:
        return (
            not self.architecture.startswith(("timm/", "torchvision/")) and ":" in self.architecture
        )


class Network(nn.Module):
    """Maps images [N, C, H, W] in [0, 1] to class scores [N, K], including normalization."""

    mean: Tensor
    std: Tensor
    # Set by the checkpoint, so that the classifier alone can load files, resolve class names and
    # locate its training images.
    preprocessing: Preprocessing | None = None
    synonyms: list[list[str]] | None = None
    checkpoint: Any = None
    accuracy: float | None = None  # on validation images: see `get_validation_score`

    def __init__(self, spec: NetworkSpec, shape: Shape, body: nn.Module | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.shape = tuple(shape)
        self.register_buffer(
            "mean", torch.tensor(spec.mean).float().view(-1, 1, 1), persistent=False
        )
        self.register_buffer("std", torch.tensor(spec.std).float().view(-1, 1, 1), persistent=False)
        self.body = _build_body(spec, shape) if body is None else body
        # Twice as fast on a CPU, but a custom module may call view() on the activations.
        if not spec.uses_factory:
            self.to(memory_format=torch.channels_last)

    @property
    def output_contract(self) -> OutputContract:
        if self.spec.label_std is not None:
            return OutputContract("regression")
        is_binary = self.spec.outputs == 1 or self.spec.finding is not None
        output_type = None if self.spec.uses_factory else "logits"
        return OutputContract("binary" if is_binary else None, output_type)

    def preprocess_images(self, images: Tensor) -> Tensor:
        """Return `images` normalized and resized for `body`."""
        require(images.shape[1:] == self.shape, f"the classifier takes {format_shape(self.shape)}")
        images = (images.expand(-1, self.spec.channels, -1, -1) - self.mean) / self.std
        if self.spec.input_size is None:
            return images
        return nn.functional.interpolate(images, self.spec.input_size, mode="bilinear")

    def forward(self, images: Tensor) -> Tensor:
        scores = self.body(self.preprocess_images(images))
        if self.spec.label_std is not None:
            return self.spec.label_mean + self.spec.label_std * scores
        return scores if self.spec.finding is None else scores[:, self.spec.finding, None]


def get_validation_score(metrics: dict[str, Any]) -> float | None:
    """Return a network's balanced accuracy or, for regression, its concordance."""
    scores = metrics.get("validation", {})
    return scores.get("balanced accuracy", scores.get("concordance"))


def create_timm_model(architecture: str, **options: Any) -> Any:
    """Create `timm/NAME` from timm's registry. Hub addresses and local paths are rejected."""
    import timm  # takes seconds

    name = architecture.removeprefix("timm/")
    require(
        ":" not in name and timm.is_model(name),
        f"timm has no model {name!r}: give a name such as timm/resnet18.a1_in1k",
    )
    try:
        return timm.create_model(name, **options)
    except Exception as error:  # the hub's client raises many exception types
        raise CfimgError(
            f"cannot load {architecture} ({summarize_error(error)}): check the name and the "
            "network, or use the architecture cnn or mlp"
        ) from error


def _build_body(spec: NetworkSpec, shape: Shape) -> nn.Module:
    name = spec.architecture
    if name in ("cnn", "mlp"):
        return (_build_cnn if name == "cnn" else _build_mlp)(shape, spec.outputs)
    if name.startswith("timm/"):
        return create_timm_model(name, num_classes=spec.outputs, in_chans=spec.channels)
    if name.startswith("torchvision/"):
        from torchvision import models  # takes seconds

        name = name.removeprefix("torchvision/")
        require(
            name in models.list_models(models),
            f"torchvision has no classifier {name!r}: give a name such as torchvision/resnet18",
        )
        arguments: dict[str, int] = {"num_classes": spec.outputs}
        if spec.architecture in INCEPTION_ARCHITECTURES:
            arguments |= {"transform_input": spec.transform_input, "aux_logits": spec.aux_logits}
            arguments["init_weights"] = False  # takes seconds, and weights are always loaded
        elif name.startswith("vit_"):
            arguments["image_size"] = (spec.input_size or shape)[-1]
        try:
            return models.get_model(name, **arguments)
        except AssertionError as error:
            raise CfimgError(
                f"{spec.architecture} cannot take {format_shape(shape)} ({error}): check --size"
            ) from error
    require(
        spec.uses_factory,
        f"unknown architecture {name!r}: use timm/NAME, torchvision/NAME or module:factory",
    )
    return call_factory(name)


def call_factory(name: str) -> nn.Module:
    try:
        model = import_by_name(name)()
    except TypeError as error:
        raise CfimgError(
            f"cannot call {name} ({error}): specify a factory without required arguments"
        ) from error
    require(
        isinstance(model, nn.Module), f"{name} must return an nn.Module, got {type(model).__name__}"
    )
    return model


def _build_conv_block(in_channels: int, out_channels: int, pool: bool) -> nn.Sequential:
    # Pooling first leaves a quarter of the work for the two layers after it.
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class _Flatten(nn.Module):
    """Keeps the gradient channels-last: a mixed layout slows the ReLU before it tenfold."""

    def forward(self, activations: Tensor) -> Tensor:
        if activations.requires_grad:
            activations.register_hook(lambda g: g.contiguous(memory_format=torch.channels_last))
        return activations.flatten(1)


def compute_halved_sizes(shape: Shape) -> list[tuple[int, int]]:
    """Return (H, W) and its successive halvings, until the longer side is at most 8 pixels."""
    sizes = [(shape[1], shape[2])]
    while len(sizes) < 2 or max(sizes[-1]) > 8:
        sizes.append((math.ceil(sizes[-1][0] / 2), math.ceil(sizes[-1][1] / 2)))
    return sizes


def _build_cnn(shape: Shape, output_count: int) -> nn.Module:
    sizes = compute_halved_sizes(shape)
    widths = [shape[0], 32, *[64] * (len(sizes) - 2)]
    return nn.Sequential(
        *(_build_conv_block(widths[i], widths[i + 1], pool=True) for i in range(len(sizes) - 1)),
        _build_conv_block(widths[-1], 64, pool=False),
        _Flatten(),
        nn.Dropout(0.3),
        nn.Linear(64 * math.prod(sizes[-1]), 96),
        nn.ReLU(inplace=True),
        nn.Linear(96, output_count),
    )


def _build_mlp(shape: Shape, output_count: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(shape), 384),
        nn.ReLU(inplace=True),
        nn.Linear(384, 192),
        nn.ReLU(inplace=True),
        nn.Linear(192, output_count),
    )
