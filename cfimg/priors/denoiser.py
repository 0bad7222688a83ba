"""The denoiser component: network size, training budget, loss and serialization."""

import json
import math
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cfimg.data.pixels import format_shape, to_float
from cfimg.data.splits import Split
from cfimg.domains.domain import Domain
from cfimg.domains.images import ImageDomain
from cfimg.errors import require
from cfimg.models.denoiser import Denoiser, DenoiserSpec, WienerUNet, compute_output_scale
from cfimg.models.diffusers import DiffusersDenoiser, load_diffusers_denoiser
from cfimg.options.parts import DenoiserOptions
from cfimg.priors.muon import create_muon_and_scheduler
from cfimg.priors.prior import FitContext, Part, Prior, Tensors
from cfimg.runtime.torch_state import use_default_tensor_type


class _Preset(NamedTuple):
    widths: tuple[int, ...]
    depth: int
    batch_size: int
    max_default_steps: int


_SMALL_PRESET = _Preset((32, 48, 64), 1, 32, 5000)  # at 28 px, under five minutes on two cores
_LARGE_PRESET = _Preset((64, 128, 192), 2, 128, 20_000)
_MIN_IMAGES_FOR_LARGE = 5000  # the large network memorizes smaller sets
_MAX_CPU_IMAGE_SIDE = 32  # larger images take too long to train on a CPU
_STEPS_PER_SQRT_IMAGE_COUNT = 40  # limits the epochs on a small dataset, to avoid memorization
_COARSEST_LEVEL_SIDE = 4  # about the side of the U-Net's last level
_MAX_RANK, _MIN_IMAGES_PER_RANK = 128, 4  # with fewer images, the eigenvectors memorize them
_MAX_ROTATION_ELEMENTS = 2**18  # summed over classes; 1 MB
_MAX_GAUSSIAN_FIT_ELEMENTS = 2**25  # 128 MB of images
_LOG_SIGMA_MEAN_STD = (-1.0, 1.1)  # concentrates training on the noise levels used for editing
_SIGMA_RANGE = (0.01, 10.0)
_LABEL_DROPOUT = 0.1  # trains the unconditional model too
_CONFIG_KEY = "config"  # key of the uint8 tensor that holds the network's JSON config


class LearnedDenoiser(Part):
    @staticmethod
    def is_default(data: Split, device: torch.device) -> bool:
        return device.type == "cuda" or max(data.shape[1:]) <= _MAX_CPU_IMAGE_SIDE

    @staticmethod
    def resolve_options(
        options: DenoiserOptions, data: Split, domain: Domain, device: torch.device
    ) -> DenoiserOptions:
        require(domain.has_pixels, "a denoiser requires images: use method joint for a table")
        if options.pretrained or options.epochs == 0:
            return options
        is_large_job = device.type == "cuda" and len(data) >= _MIN_IMAGES_FOR_LARGE
        large = is_large_job if options.large is None else options.large
        preset = _LARGE_PRESET if large else _SMALL_PRESET
        batch_size = min(options.batch_size or preset.batch_size, len(data))
        default_steps = min(
            preset.max_default_steps, round(_STEPS_PER_SQRT_IMAGE_COUNT * math.sqrt(len(data)))
        )
        steps = options.steps or (None if options.epochs else default_steps)
        return replace(options, large=large, batch_size=batch_size, steps=steps)

    @staticmethod
    def fit(data: Split, prior: Prior, options: DenoiserOptions, context: FitContext) -> Tensors:
        if options.pretrained:
            return load_denoiser(options.pretrained, prior).tensors["denoiser"]
        if options.epochs == 0:
            return {}
        network = WienerUNet(_create_spec(data, _LARGE_PRESET if options.large else _SMALL_PRESET))
        subset = data.sample(
            max(64, _MAX_GAUSSIAN_FIT_ELEMENTS // math.prod(data.shape)), context.seed
        )
        network.wiener.fit(2 * to_float(subset.images) - 1, subset.labels, context.seed)

        def compute_loss(images: Tensor, labels: Tensor) -> Tensor:
            return compute_denoising_loss(network, images, labels)

        def create_optimizer(step_count: int) -> Any:
            conv_weights = [p for p in network.body.parameters() if p.ndim == 4]
            return create_muon_and_scheduler(network, conv_weights, options.lr, step_count)

        context.train_module("denoiser", network, compute_loss, data, options, create_optimizer)
        return _serialize_network(network, asdict(network.spec))

    @staticmethod
    def load(tensors: Tensors, domain: Domain) -> Denoiser:
        config = json.loads(tensors[_CONFIG_KEY].numpy().tobytes())
        network: Any = (
            DiffusersDenoiser(**config) if "unet" in config else WienerUNet(DenoiserSpec(**config))
        )
        network.load_state_dict(
            {key: tensor for key, tensor in tensors.items() if key != _CONFIG_KEY}
        )
        return network.eval().requires_grad_(False)


@use_default_tensor_type()
def load_denoiser(name: str, prior: Prior | None = None) -> Prior:
    """Return a prior whose denoiser is a pixel-space diffusers model.

    Args:
        name: Hugging Face Hub ID or local directory. Only JSON and safetensors files are read.
        prior: Prior whose other components are retained. Its image shape must match the model's.
    """
    network = load_diffusers_denoiser(name)
    prior = Prior(ImageDomain(network.shape)) if prior is None else prior
    require(
        prior.shape == network.shape,
        f"{name} is for {format_shape(network.shape)} images, got {format_shape(prior.shape)}: "
        "set the image size and channels to match",
    )
    prior = prior.with_part("denoiser", _serialize_network(network, network.config))
    prior.loaded["denoiser"] = network
    return prior


def compute_denoising_loss(network: Denoiser, images: Tensor, labels: Tensor) -> Tensor:
    """Return the mean of ((D(x + σε) − x) / output_scale(σ))².

    `images` are in [0, 1]; a label of −1 means unlabeled. Overshoot at a black or white pixel is
    not penalized, so that saturated backgrounds are exact after clamping.
    """
    clean = 2 * images - 1
    sigma = (
        _LOG_SIGMA_MEAN_STD[0]
        + _LOG_SIGMA_MEAN_STD[1] * torch.randn(len(clean), device=clean.device)
    ).exp()
    sigma = sigma.clamp(*_SIGMA_RANGE)
    labels = labels.masked_fill(torch.rand_like(sigma) < _LABEL_DROPOUT, -1)
    broadcast_sigma = sigma.view(-1, 1, 1, 1)
    error = network(clean + broadcast_sigma * torch.randn_like(clean), sigma, labels) - clean
    error = error.masked_fill((clean.abs() == 1) & (error * clean > 0), 0)
    return (error / compute_output_scale(broadcast_sigma)).square().mean()


def _create_spec(data: Split, preset: _Preset) -> DenoiserSpec:
    class_count = int(data.labels.max()) + 1
    resolution_count = max(2, math.ceil(math.log2(max(data.shape[1:]) / _COARSEST_LEVEL_SIDE)))
    widths = (*preset.widths, *[preset.widths[-1]] * resolution_count)[:resolution_count]
    rank_limits = (
        math.prod(data.shape),
        len(data) // _MIN_IMAGES_PER_RANK,
        math.isqrt(_MAX_ROTATION_ELEMENTS // (class_count + 1)),
    )
    return DenoiserSpec(
        data.shape, class_count, widths, preset.depth, max(1, min(_MAX_RANK, *rank_limits))
    )


def _serialize_network(network: nn.Module, config: dict[str, Any]) -> Tensors:
    config_bytes = bytearray(json.dumps(config).encode())
    return network.state_dict() | {_CONFIG_KEY: torch.frombuffer(config_bytes, dtype=torch.uint8)}
