"""A pixel-space diffusers model as a `Denoiser`. Requires the optional package diffusers."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cfimg.errors import CfimgError, require, summarize_error

_PREDICTION_TYPES = ("epsilon", "v_prediction", "sample")
_DOWNLOAD_PATTERNS = ["*config.json", "model_index.json", "*diffusion_pytorch_model.safetensors"]


class DiffusersDenoiser(nn.Module):
    """A UNet trained on x_t = √ᾱ_t x + √(1 − ᾱ_t) ε, which is (x + σε) / √(1 + σ²).

    It is evaluated at the timestep t with the nearest σ_t² = (1 − ᾱ_t) / ᾱ_t. Labels are ignored.
    """

    log_sigmas: Tensor
    classes, wiener = 0, None

    def __init__(self, unet: dict[str, Any], schedule: dict[str, Any]) -> None:
        """Build an untrained network from the UNet and scheduler configs."""
        super().__init__()
        try:
            import diffusers
        except ImportError:
            raise CfimgError("this denoiser needs diffusers: pip install diffusers") from None
        self.config = {"unet": unet, "schedule": schedule}
        self.prediction_type = schedule.get("prediction_type", "epsilon")
        self.unet: Any = diffusers.UNet2DModel.from_config(unet)
        self.unet.to(memory_format=torch.channels_last)
        size = unet["sample_size"]
        height, width = (size, size) if isinstance(size, int) else size
        self.shape = (self.unet.config.in_channels, height, width)
        name = str(schedule.get("_class_name", "DDPMScheduler"))
        try:  # supported β schedules differ between schedulers
            scheduler: Any = getattr(diffusers, name if name.endswith("Scheduler") else "")
            alphas = scheduler.from_config(schedule).alphas_cumprod
        except (AttributeError, NotImplementedError, ImportError) as error:
            raise CfimgError(
                f"{name} with beta_schedule={schedule.get('beta_schedule')!r} is not supported: "
                "use a model that was trained as a DDPM"
            ) from error
        self.register_buffer("log_sigmas", (1 / alphas - 1).log() / 2)

    def forward(self, noisy: Tensor, sigma: Tensor, labels: Tensor | None = None) -> Tensor:
        timestep = (sigma.log()[:, None] - self.log_sigmas).abs().argmin(1)
        sigma = sigma.view(-1, 1, 1, 1)
        scale = (1 + sigma.square()).rsqrt()
        # A model with learned variance returns it in extra channels.
        output: Tensor = self.unet(scale * noisy, timestep).sample[:, : self.shape[0]]
        if self.prediction_type == "epsilon":
            return noisy - sigma * output
        if self.prediction_type == "v_prediction":
            return scale * (scale * noisy - sigma * output)
        return output


def load_diffusers_denoiser(name: str | Path) -> DiffusersDenoiser:
    """Load from a directory or Hub ID. Only JSON and safetensors are read, so no code runs."""
    directory = Path(name).expanduser()
    directory = directory if directory.is_dir() else _download_snapshot(str(name))
    index_path = directory / "model_index.json"
    components = _read_json(index_path) if index_path.exists() else {}
    require(
        not components.keys() & {"vae", "vqvae"},
        f"{name} is a latent model: use a pixel-space one, such as google/ddpm-cifar10-32",
    )
    # The legacy layout is flat.
    unet_directory, scheduler_directory = (
        directory / n if (directory / n).is_dir() else directory for n in ("unet", "scheduler")
    )
    config = _read_json(unet_directory / "config.json")
    schedule = _read_json(scheduler_directory / "scheduler_config.json")
    require(
        config.get("_class_name") == "UNet2DModel"
        and not (config.get("num_class_embeds") or config.get("class_embed_type"))
        and config.get("sample_size"),
        f"{name} is not an unconditional UNet2DModel with a sample_size: "
        "use one, such as google/ddpm-cifar10-32",
    )
    require(
        "beta_schedule" in schedule
        and schedule.get("prediction_type", "epsilon") in _PREDICTION_TYPES,
        f"{name} has no beta_schedule, or predicts none of {', '.join(_PREDICTION_TYPES)}: "
        "use a model that was trained as a DDPM",
    )
    require(
        schedule.get("timestep_type", "discrete") == "discrete"
        and config.get("time_embedding_type") != "fourier"
        and not schedule.get("use_flow_sigmas"),
        f"{name} is conditioned on a continuous noise level (timestep_type, a Fourier embedding or "
        "flow sigmas): use a model that was trained as a DDPM, on discrete timesteps",
    )
    require(
        (unet_directory / "diffusion_pytorch_model.safetensors").is_file(),
        f"{name} has no safetensors weights: save it again with diffusers' save_pretrained",
    )
    with torch.random.fork_rng(devices=[]):  # initialization must not advance the caller's RNG
        # Keys that start with an underscore may contain a local path.
        network = DiffusersDenoiser({k: v for k, v in config.items() if k[0] != "_"}, schedule)
        # from_pretrained converts legacy parameter names.
        trained = network.unet.from_pretrained(
            unet_directory, use_safetensors=True, low_cpu_mem_usage=False
        )
    network.unet.load_state_dict(trained.state_dict())
    return network.eval().requires_grad_(False)


def _download_snapshot(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=_DOWNLOAD_PATTERNS))
    except Exception as error:  # the Hub client raises many exception types
        cause = summarize_error(error)
        raise CfimgError(
            f"cannot download {name} ({cause}): check the name and the network, or pass a directory"
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise CfimgError(
            f"cannot read {path}: pass a directory written by diffusers' save_pretrained"
        ) from error
