"""timm's and torchvision's pretrained classifiers. Importing either library takes seconds."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from cfimg.data.preprocessing import Preprocessing
from cfimg.data.resize_crop import ResizeCropSpec
from cfimg.errors import CfimgError, require, summarize_error
from cfimg.models.contract import OutputContract
from cfimg.models.networks import create_timm_model
from cfimg.models.source import ModelSource

_LOGITS = OutputContract(output_type="logits")


@cache
def get_timm_config(architecture: str) -> dict[str, Any]:
    """Return the `pretrained_cfg` of `timm/NAME` without loading weights."""
    with torch.device("meta"), _SkipRandomInit():
        return dict(create_timm_model(architecture).pretrained_cfg)


def create_timm_source(architecture: str) -> ModelSource:
    return parse_timm_config(partial(load_timm, architecture), get_timm_config(architecture))


def parse_timm_config(load: Callable[[], nn.Module], config: dict[str, Any]) -> ModelSource:
    name = f"{config.get('architecture')}.{config.get('tag')}"
    synonyms = get_timm_synonyms(config)
    # A CLIP image tower's head projects to embeddings, which timm counts as classes.
    is_tower = not synonyms and re.search("clip|_pe_core", name) and not config.get("has_new_head")
    require(
        config["num_classes"] and not is_tower,
        f"timm's {name} returns features, not classes: give a classifier",
    )
    shape, mode = tuple(config["input_size"]), config["crop_mode"]
    fill = [round(255 * value) for value in config["mean"]] if mode == "border" else []
    framing = ResizeCropSpec.from_crop_fraction(shape[1:], config["crop_pct"], mode, fill)
    preprocessing = Preprocessing(
        shape, True, config["crop_pct"], None, config["interpolation"], framing, legacy=False
    )
    return ModelSource(
        load, [*config["mean"]], [*config["std"]], preprocessing, synonyms, contract=_LOGITS
    )


def get_timm_synonyms(config: dict[str, Any]) -> list[list[str]] | None:
    from timm.data import infer_imagenet_subset

    if names := config.get("label_names"):
        if isinstance(names, dict):  # by index, which JSON stores as a string
            names = [names[key] for key in sorted(names, key=int)]
        descriptions = config.get("label_descriptions") or {}
        if len(names) == config["num_classes"]:
            return [[*filter(None, [descriptions.get(name)]), str(name)] for name in names]
    subset = infer_imagenet_subset(config)
    return get_imagenet_synonyms(subset) if subset else None


def load_timm(architecture: str) -> nn.Module:
    from huggingface_hub import try_to_load_from_cache

    config, overlay = get_timm_config(architecture), {}
    if config.get("hf_hub_id") and not config.get("hf_hub_filename"):
        cached = try_to_load_from_cache(config["hf_hub_id"], "model.safetensors")
        if isinstance(cached, str):  # timm itself would query the hub first
            overlay = {"file": cached, "custom_load": False}
    with _SkipRandomInit():
        return freeze_model(
            create_timm_model(architecture, pretrained=True, pretrained_cfg_overlay=overlay)
        )


def create_torchvision_source(architecture: str) -> ModelSource:
    from torchvision import models

    name, _, tag = architecture.removeprefix("torchvision/").partition(".")
    require(
        name in models.list_models(models),
        f"torchvision has no classifier {name!r}: give a name such as torchvision/resnet18",
    )
    weights_by_tag = models.get_model_weights(name).__members__
    weights = weights_by_tag.get(tag.upper() or "DEFAULT")
    require(
        weights, f"torchvision's {name} has no weights {tag!r}: use {', '.join(weights_by_tag)}"
    )
    require(
        weights.meta.get("categories"),
        f"{architecture} returns features, not classes: give a classifier",
    )

    def load() -> nn.Module:
        try:
            with _SkipRandomInit():
                return freeze_model(models.get_model(name, weights=weights))
        except (OSError, RuntimeError) as error:
            raise CfimgError(
                f"cannot load {architecture} ({summarize_error(error)}): check the network"
            ) from error

    transform = weights.transforms()
    preprocessing = Preprocessing(
        (3, *transform.crop_size * 2),
        resize=True,
        interpolation=transform.interpolation.value,
        framing=ResizeCropSpec(transform.resize_size * 2),
        legacy=False,
    )
    return ModelSource(
        load,
        transform.mean,
        transform.std,
        preprocessing,
        get_imagenet_synonyms(),
        contract=_LOGITS,
    )


def get_imagenet_synonyms(subset: str = "imagenet-1k") -> list[list[str]]:
    """Return each class's WordNet names, followed by its WordNet ID."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    return [
        [*info.label_name_to_description(wordnet_id).split(", "), wordnet_id]
        for wordnet_id in info.label_names()
    ]


def freeze_model(model: Any) -> nn.Module:
    """Freeze `model` in place, in evaluation mode and channels-last format, and return it."""
    return model.eval().requires_grad_(False).to(memory_format=torch.channels_last)


class _SkipRandomInit(TorchFunctionMode):
    """Skips random initialization, which can take seconds, of weights that will be overwritten."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "").endswith(("uniform_", "normal_", "erfinv_")):
            return nn.init.zeros_(args[0] if args else kwargs["tensor"])
        return func(*args, **(kwargs or {}))
