"""The options that describe a model without a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cfimg.errors import CfimgError, require
from cfimg.options.fields import Options, option
from cfimg.options.training import (
    CROP_FRACTION_RANGE,
    INTERPOLATIONS,
    require_normalization,
    require_size_and_crop,
)

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TASKS = ("multiclass", "binary", "multilabel", "regression")
OUTPUT_TYPES = ("logits", "probabilities")


@dataclass(frozen=True)
class ModelOptions(Options):
    """A model's input preprocessing and output format. A named model supplies defaults.

    In Python `normalise` may also be `(mean, std)`, a dict with those keys, True for "own" or False
    for "none"; `size` and `crop` may be numbers, and `output` an index.
    """

    normalise: str | None = option(
        None,
        "input normalization: ImageNet's, none ([0, 1] pixels), or from the model's metadata",
        choices=("imagenet", "none", "own"),
    )
    mean: list[float] = option([], "alternatively, means to subtract from [0, 1] pixels")
    std: list[float] = option([], "standard deviations to divide by, with --mean", gt=0)
    size: list[int] = option([], "the model's input height and width", ge=4)
    crop: str | None = option(None, "center crop fraction, or none to stretch")
    interpolation: str | None = option(
        None, "by default the model's, or bicubic", choices=INTERPOLATIONS
    )
    classes: list[str] = option([], "class names in output order, or a .txt with one per line")
    output: str | None = option(
        None, "the key or index of the scores, if there are several outputs"
    )
    task: str | None = option(
        None, "by default from the model's metadata or outputs", choices=TASKS
    )
    output_type: str | None = option(
        None, "by default from the metadata or the range of the outputs", choices=OUTPUT_TYPES
    )
    finding: str | None = option(
        None, "of a multi-label or multi-output model, the output to explain: name or index"
    )

    class_groups: list[str] = option(
        [],
        "sum the probabilities of classes, as NAME=CLASS,CLASS or NAME=FIRST-LAST; the rest are "
        "other",
    )

    def __post_init__(self) -> None:
        for name, value in self._coerce_values().items():
            object.__setattr__(self, name, value)
        super().__post_init__()
        require(
            not (self.normalise and (self.mean or self.std)),
            f"normalise={self.normalise!r} conflicts with mean and std: set one or the other",
        )
        require(
            bool(self.mean) == bool(self.std),
            f"mean and std must both be set, to one value or three, got {self.mean} and {self.std}",
        )
        require_normalization(self.mean, self.std)
        require_size_and_crop(self.size, self.crop, CROP_FRACTION_RANGE)

    def _coerce_values(self) -> dict[str, Any]:
        """Return the values that Python accepts in several forms, in their declared types."""
        normalization: Any = self.normalise
        mean, std = self.mean, self.std
        if isinstance(normalization, bool):
            normalization = "own" if normalization else "none"
        elif normalization is not None and not isinstance(normalization, str) and not (mean or std):
            try:
                mean, std = (
                    (normalization["mean"], normalization["std"])
                    if isinstance(normalization, Mapping)
                    else normalization
                )
            except (KeyError, TypeError, ValueError):
                raise CfimgError(
                    f"normalise must be (mean, std), imagenet, none or own, got {normalization!r}"
                ) from None
            normalization = None
        return {
            "normalise": normalization,
            "mean": _to_list("mean", mean, float),
            "std": _to_list("std", std, float),
            "size": _to_list("size", self.size, int),
            "classes": _to_list("classes", self.classes, str),
            "crop": None if self.crop is None else str(self.crop or "none"),
            "output": None if self.output is None else str(self.output),
        }


def _to_list(name: str, value: Any, item_type: type) -> list[Any]:
    """Convert a scalar, sequence, array or index mapping to a list of `item_type`."""
    if hasattr(value, "reshape"):
        value = value.reshape(-1).tolist()
    elif isinstance(value, Mapping):  # from index to name
        require(
            set(value) == set(range(len(value))),
            f"{name} must be a list, or a dict with keys 0 to {len(value) - 1}",
        )
        value = [value[index] for index in range(len(value))]
    try:
        return list(
            map(item_type, [value] if isinstance(value, str | Path | int | float) else value)
        )
    except (TypeError, ValueError, OverflowError):
        raise CfimgError(f"{name} must be a single value or a list, got {value!r}") from None
