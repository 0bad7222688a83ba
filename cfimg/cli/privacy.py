"""The allow-list of what W&B may receive without `--wandb.media all`."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from cfimg.checkpoints import Checkpoint
from cfimg.cli.parsing import get_leaf_fields
from cfimg.data.datasets import is_public
from cfimg.options import GenerateOptions, TrainOptions
from cfimg.registry import BUILT_IN_SPECS

_PUBLIC_DENOISERS = ("google/ddpm-cifar10-32",)
_KEYWORDS = ("fashion-mnist", "mnist", "cnn", "mlp", "none", "pretrained", "random", "correct")
_NUMBER = r"\d*\.?\d+(e[-+]\d+)?"
# A device, a crop fraction, or a name from timm's or torchvision's own registry.
_PUBLIC_PATTERNS = {
    "device": r"cpu|(cuda|mps)(:\d+)?",
    "crop": _NUMBER,
    "architecture": r"(timm|torchvision)/[\w.]+",
    "model": r"(timm|torchvision)/[\w.]+",
}


@dataclass(frozen=True)
class Privacy:
    """The strings that are known to be public. All others are private.

    Attributes:
        public_values: Option values that are public in this run, by option name.
        is_public_run: Whether all of the run's images, weights and code are public.
    """

    public_values: Mapping[str, Collection[str]]
    is_public_run: bool = False

    @classmethod
    def for_training(cls, config: Mapping[str, Any], *reused_configs: Mapping[str, Any]) -> Self:
        """`reused_configs` are the configs of checkpoints whose networks the run copies."""
        denoisers = [name for name in _PUBLIC_DENOISERS if not Path(name).exists()]
        values = {"data": [config["data"]] * is_public(config["data"]), "pretrained": denoisers}
        are_reused_public = all(cls.for_training(reused).is_public_run for reused in reused_configs)
        ignored = ("out", "keep", "wandb")  # the checkpoint stores none of these
        return cls(values, are_reused_public and cls(values)._is_public_config(config, ignored))

    @classmethod
    def for_generation(cls, config: Mapping[str, Any], checkpoint: Checkpoint | None) -> Self:
        if checkpoint is None or not cls.for_training(checkpoint.config).is_public_run:
            return cls({})
        indices = map(str, range(len(checkpoint.classes)))
        values = dict.fromkeys(("target", "source"), (*checkpoint.classes, *indices))
        return cls(values, cls(values)._is_public_config(config, ("out", "checkpoint")))

    def is_public_value(self, name: str, text: str) -> bool:
        """Return whether `text`, as the value of the option `name`, is public."""
        if name in ("images", "frozen", "plugins", "labels", "classes"):
            return False
        return (
            text in _collect_public_tokens()
            or text in self.public_values.get(name, ())
            or bool(re.fullmatch(_PUBLIC_PATTERNS.get(name, "(?!)"), text))
        )

    def is_public_name(self, name: str) -> bool:
        """Return whether `name` is a built-in option, network, prior component or method."""
        stem = re.sub(rf"(-({_NUMBER}|trimmed))+$|^pretrained ", "", name)
        return stem in _collect_public_tokens()

    def _is_public_config(self, config: Mapping[str, Any], ignored: Collection[str]) -> bool:
        options = {name: value for name, value in config.items() if name not in ignored}
        return all(self.is_public_value(name, text) for name, text in _find_strings(options))


def _find_strings(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from _find_strings(value)
        else:
            items = value if isinstance(value, list) else [value]
            yield from ((name, item) for item in items if isinstance(item, str))


@cache
def _collect_public_tokens() -> frozenset[str]:
    """Return the names and choices of built-in options, methods, searches and components."""
    tokens = {*_KEYWORDS, "chunks"}
    for spec in BUILT_IN_SPECS:
        tokens |= {spec.name, getattr(spec, "option_group", spec.name)}
    for options in (GenerateOptions, TrainOptions, *(spec.options for spec in BUILT_IN_SPECS)):
        for key, (field, _) in get_leaf_fields(options()).items():
            tokens |= {*key.split("."), *map(str, field.metadata.get("choices", ()))}
    return frozenset(tokens)
