"""The options of the built-in prior components. None values are inferred from the data."""

from dataclasses import dataclass

from cfimg.errors import require
from cfimg.options.fields import Options, option
from cfimg.options.training import MAX_BATCH_SIZE, MAX_EPOCHS


@dataclass(frozen=True)
class PriorOptions(Options):
    """How the Gaussian N(μ, UUᵀ + D) is fitted."""

    rank: int | None = option(None, "columns of U; by default 64 to 256", ge=1, le=2**16)
    floor: float = option(0.05, "variance added to every coordinate", gt=0)
    iterations: int = option(3, "passes of subspace iteration over the data", ge=1, le=100)
    per_channel: bool = option(False, "fit each color channel separately at this rank (App. I)")


@dataclass(frozen=True)
class DenoiserOptions(Options):
    """How the denoiser is trained, or where it comes from."""

    steps: int | None = option(
        None, "training steps; by default 40 √images, up to 5,000 or 20,000", ge=1, le=10**8
    )
    epochs: int | None = option(
        None, "training epochs, instead of steps; 0 skips the denoiser", ge=0, le=MAX_EPOCHS
    )
    batch_size: int | None = option(None, "images per step; 32, or 128", ge=1, le=MAX_BATCH_SIZE)
    lr: float = option(0.01, "Muon's peak learning rate", gt=0)
    large: bool | None = option(
        None, "the larger network and budget; by default on a GPU, from 5,000 images"
    )
    pretrained: str | None = option(
        None, "a diffusers model's hub name or directory; skips training"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not (self.steps and self.epochs),
            f"steps and epochs are mutually exclusive, got {self.steps} and {self.epochs}",
        )
        require(
            not self.pretrained or self.get_non_default_names() == ["pretrained"],
            f"pretrained={self.pretrained!r} disables training: remove the other denoiser options",
        )


@dataclass(frozen=True)
class VAEOptions(Options):
    """How the VAE is built and trained."""

    epochs: int | None = option(
        None,
        "training epochs; with no --vae option there is no VAE",
        ge=0,
        le=MAX_EPOCHS,
    )
    latent: int | None = option(None, "latent dimension; by default 16 to 128", ge=1, le=4096)
    beta: float = option(1.0, "weight of the KL term", gt=0)
    lr: float = option(3e-3, "AdamW's peak learning rate, on a one-cycle schedule", gt=0)
    batch_size: int = option(64, "images per step", ge=1, le=MAX_BATCH_SIZE)
