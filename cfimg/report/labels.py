"""Method titles, keys and number formats that figures and tables share."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cfimg.models.networks import Network
from cfimg.recipes import get_method_name
from cfimg.registry import METHODS, SEARCHES, Capability, get_option_labels
from cfimg.runtime.path_names import shorten_path

_MAX_KEY_LENGTH = 100


def format_method_title(settings: Mapping[str, Any]) -> str:
    """Return a title such as "Joint prior, α = 0.99", from settings or a row of results.csv."""
    if "title" in settings:
        return str(settings["title"])
    name = get_method_name(settings["method"])
    title = (name in METHODS and METHODS[name].title) or name
    labels = [template.format(value) for template, value in _get_labeled_values(settings)]
    variant = f"; {settings['variant']}" if settings.get("variant") else ""
    return ", ".join([title, *labels]) + variant


def format_method_key(settings: Mapping[str, Any]) -> str:
    """Return a key such as "joint-0.99", which names a directory or a logged metric."""
    if "counterfactual" in settings:  # a saved row, whose method may be unregistered
        return Path(settings["counterfactual"]).parent.name
    values = (str(value) for _, value in _get_labeled_values(settings))
    stem = "-".join([get_method_name(settings["method"]), *values])
    # The variant keeps keys distinct, so it is never truncated.
    key = "-".join(filter(None, [stem[:_MAX_KEY_LENGTH], settings.get("variant")]))
    return re.sub(r"[^\w.-]+", "_", key).strip(".") or "_"


def describe_method(settings: Mapping[str, Any]) -> str:
    """Return one sentence each for the method, its search and trimming, where available."""
    specs = [METHODS.get(get_method_name(settings["method"])), SEARCHES.get(settings["search"])]
    sentences = [spec.description for spec in specs if spec and spec.description]
    if settings.get("trim"):
        sentences.append("The change is trimmed to the region that the classifier needs.")
    return " ".join(sentences)


def serialize_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a result's settings as JSON values."""
    settings = {**settings, "method": get_method_name(settings["method"])}
    return json.loads(json.dumps(settings, default=str))


def has_prior_shift(settings: Mapping[str, Any]) -> bool:
    """Return whether the method's center is a posterior mean rather than the reference."""
    method = METHODS.get(get_method_name(settings["method"]))
    return Capability.POSTERIOR in getattr(method, "provides", ())


def _get_labeled_values(settings: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return (format template, value) for each setting that appears in the title."""
    pairs = [
        (label, settings[k])
        for k, label in get_option_labels().items()
        if settings.get(k) is not None
    ]
    return [*pairs, ("{}", "trimmed")] if settings.get("trim") else pairs


def get_model_metadata(model: Any) -> dict[str, str]:
    """Return the report's header fields. A checkpoint's classifier adds its data and accuracy."""
    metadata = {"Model": type(model).__name__}
    if isinstance(model, Network):
        metadata["Model"] = shorten_path(model.spec.architecture)
        if model.checkpoint is not None:
            metadata["Trained on"] = Path(model.checkpoint.config["data"]).name
        if model.accuracy is not None:
            kind = "balanced" if model.spec.label_std is None else "concordance"
            metadata["Accuracy"] = f"{model.accuracy:.1%}, {kind}, on validation images"
    return metadata


def format_probability(value: float) -> str:
    """Return three decimals, rounded down so that an invalid row never appears to be valid."""
    return "NaN" if math.isnan(value) else f"{math.floor(value * 1000) / 1000:.3f}"
