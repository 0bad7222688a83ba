"""Loading a caller's model, references and prior, for `explain`, `score` and `audit`."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from cfimg.data.image_inputs import ImageBatch, is_path_or_pil_image, load_images
from cfimg.data.pixels import format_shape
from cfimg.data.splits import Split
from cfimg.domains.columns import is_dataframe
from cfimg.domains.images import ImageDomain
from cfimg.errors import CfimgError, require
from cfimg.models.loading import LoadedModel, load_model
from cfimg.models.networks import Network
from cfimg.options.models import ModelOptions
from cfimg.priors.prior import Prior
from cfimg.registry import PARTS, MethodSpec, find_spec


@dataclass(frozen=True)
class Inputs:
    """The loaded arguments of one call.

    Attributes:
        prior: Has the domain of the references, and may have no parts.
        raw: The references as the caller passed them.
    """

    model: LoadedModel
    references: ImageBatch
    prior: Prior
    raw: Any


def load_inputs(
    model: Any,
    raw: Any,
    prior: Prior | None,
    options: ModelOptions,
    uses_prior: bool,
    is_cropped: bool = False,
    start: int = 0,
) -> Inputs:
    """Load the model, and then the references through its preprocessing."""
    model = load_model(model, options, is_path_or_pil_image(raw) or bool(options.size))
    if prior is not None and not prior.domain.has_pixels:
        require(
            not (options.mean or options.normalise or options.size),
            "normalise and size are for images: omit them for a table",
        )
        return Inputs(model, prior.domain.load_inputs(raw, None), prior, raw)
    require(
        not is_dataframe(raw), "a DataFrame needs prior=cfimg.fit_table(frame), for its encoding"
    )
    channel_count = get_channel_count(model, prior)
    references = load_images(raw, model.preprocessing, channel_count, is_cropped, start)
    shape = tuple(references.images_uint8.shape[1:])
    if prior is None or (not uses_prior and prior.shape != shape):
        prior = Prior(ImageDomain(shape))
    require(
        prior.shape == shape,
        f"the images are {format_shape(shape)} but the prior is for {format_shape(prior.shape)}: "
        "resize them, or fit a prior to images of this shape",
    )
    return Inputs(model, references, prior, raw)


def get_channel_count(model: LoadedModel, prior: Prior | None) -> int | None:
    """Return the number of input channels, if the prior or the model determines it."""
    if (source := prior if prior is not None else model.preprocessing) is not None:
        return source.shape[0]
    layers = model.module.modules() if isinstance(model.module, nn.Module) else ()
    first = next((layer.in_channels for layer in layers if isinstance(layer, nn.Conv2d)), None)
    return first if first in (1, 3) else None


def require_parts(prior: Prior, method: MethodSpec, has_data: bool) -> None:
    """Raise if the prior lacks a part of the method that cannot be fitted on demand."""
    for part in (find_spec("part", PARTS, name) for name in method.parts if name not in prior):
        if not (part.fit_on_demand and has_data):
            require(len(prior), f"method {method.name!r} needs prior=, from fit_prior or load")
            raise CfimgError(
                f"method {method.name!r} needs the part {part.name!r}, which the prior lacks: "
                f"{part.error_hint}"
            )


def prepare_prior(prior: Prior, method: MethodSpec, data: Split | None) -> Prior:
    """Return the prior, with the method's on-demand parts fitted to any training images."""
    require_parts(prior, method, data is not None)
    for part in (PARTS[name] for name in method.parts if name in PARTS):
        if part.fit_on_demand and data is not None and prior.domain.has_pixels:
            prior = prior.with_part(part.name, part.load().fit(data))
    return prior


def get_checkpoint(model: Any) -> Any:
    """Return the checkpoint that `model` was loaded from, without its weights, or None."""
    return model.checkpoint if isinstance(model, Network) else None


def load_training_images(data: Split | None, checkpoint: Any) -> Split | None:
    """Return `data` or else the checkpoint's training images, if they are on this machine."""
    try:
        return data or (checkpoint and checkpoint.load_data(download=False).train)
    except (CfimgError, OSError):
        return None
