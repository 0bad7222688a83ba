"""Small classifiers for 28 px grayscale images, trained on first use and then cached."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any, NamedTuple

import safetensors.torch
import torch
from timm.models import ConvNeXt, MlpMixer, VisionTransformer
from torch import Tensor, nn

from cfimg.checkpoints import Checkpoint
from cfimg.checkpoints.storage import serialize_tensors
from cfimg.data.splits import Split
from cfimg.models.networks import Network, create_timm_model
from cfimg.options import NetworkOptions
from cfimg.runtime.files import get_cache_root, write_atomically
from cfimg.training.batches import create_batch_loader
from cfimg.training.classifier import ClassifierModule
from cfimg.training.job import Job
from cfimg.training.loop import fit_module


class TrainingSpec(NamedTuple):
    """With fewer `epochs`, some classes have no image at p ≥ 0.99, not even a real one."""

    create_network: Callable[[], nn.Module]
    epochs: int
    data: str = "fashion-mnist"


def _create_cnn(widths: tuple[int, int], kernel_size: int, activation: Any, pool: Any) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, widths[0], kernel_size, padding="same"), activation(), pool(2)),
        *(nn.Conv2d(*widths, kernel_size, padding="same"), activation(), pool(2)),
        *(nn.Flatten(), nn.Linear(widths[1] * 7 * 7, 128), activation(), nn.Linear(128, 10)),
    )


def _create_resnet(name: str, **options: Any) -> nn.Module:
    return create_timm_model(f"timm/{name}", in_chans=1, num_classes=10, **options)


class _PreActivationBlock(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            *(nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)),
            *(nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)),
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


def _create_pre_activation_resnet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 2, 1), _PreActivationBlock(16)),
        *(nn.Conv2d(16, 32, 3, 2, 1), _PreActivationBlock(32)),
        *(nn.BatchNorm2d(32), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    )


class _RowTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Linear(56, 64), nn.Linear(64, 10)
        self.positions = nn.Parameter(0.02 * torch.randn(14, 64))
        layer = nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(64), enable_nested_tensor=False)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.embedding(images.reshape(-1, 14, 56)) + self.positions
        return self.head(self.encoder(tokens).mean(1))


class _RowGRU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rows, self.head = nn.GRU(28, 96, batch_first=True), nn.Linear(96, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.rows(images[:, 0])[0][:, -1])


# The search's constants were chosen on validation images with these and the shipped networks.
TUNED = {
    "plain CNN": TrainingSpec(lambda: _create_cnn((16, 32), 3, nn.ReLU, nn.MaxPool2d), 3),
    "ResNet": TrainingSpec(lambda: _create_resnet("resnet10t", channels=(32, 64, 96, 128)), 1),
    "ViT": TrainingSpec(
        lambda: VisionTransformer(28, 7, 1, 10, embed_dim=128, depth=3, num_heads=4, mlp_ratio=2), 4
    ),
}
# Not used for tuning.
HELD_OUT = {
    "LeNet": TrainingSpec(lambda: _create_cnn((6, 16), 5, nn.Tanh, nn.AvgPool2d), 4, "mnist"),
    "ReLU CNN": TrainingSpec(lambda: _create_cnn((12, 24), 5, nn.ReLU, nn.MaxPool2d), 3),
    "pre-activation ResNet": TrainingSpec(_create_pre_activation_resnet, 3),
    "transformer": TrainingSpec(_RowTransformer, 4),
    "ConvNeXt": TrainingSpec(
        lambda: ConvNeXt(
            1, 10, depths=(1, 2, 1, 1), dims=(16, 32, 64, 96), patch_size=3, ls_init_value=1
        ),
        3,
    ),
    "MLP-Mixer": TrainingSpec(
        lambda: MlpMixer(10, 28, 1, patch_size=7, num_blocks=3, embed_dim=96), 3, "mnist"
    ),
    "GRU": TrainingSpec(_RowGRU, 4),
}


def load_or_train(
    architecture: str, checkpoint: Checkpoint, train: Split, device: torch.device
) -> Network:
    """Return a network of `TUNED` or `HELD_OUT`, with the checkpoint's input normalization."""
    spec = (TUNED | HELD_OUT)[architecture]
    torch.manual_seed(0)
    model = Network(
        replace(checkpoint.model.spec, architecture=architecture),
        checkpoint.shape,
        spec.create_network(),
    )
    path = get_cache_root() / f"benchmark-{architecture}-{spec.data}-{spec.epochs}.safetensors"
    if not path.exists():
        options = NetworkOptions(weight_decay=0.01)
        module = ClassifierModule(model, train.labels.bincount(), options)
        with redirect_stdout(io.StringIO()):
            fit_module(
                Job(device, 0),
                architecture,
                module,
                spec.epochs,
                create_batch_loader(train, 128, 0),
            )
        write_atomically(path, serialize_tensors(model.state_dict()))
    model.load_state_dict(safetensors.torch.load_file(path))
    return model
