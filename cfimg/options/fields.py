"""Option fields: their defaults, help texts and constraints."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, Self

from cfimg.errors import CfimgError, require

DEVICE_HELP = "cpu, cuda, cuda:N or mps; auto selects CUDA if available"
MAX_SEED = 2**53  # JSON represents integers exactly up to this value


def option(default: Any, help: str, **metadata: Any) -> Any:
    """Return a field of an `Options` dataclass, which defines a flag, a YAML key and validation.

    Args:
        default: The default value.
        help: The text that --help shows.
        **metadata: Any of the following. Constraints apply to each item of a list.
            choices: The allowed values.
            ge, gt, le, lt: Numeric bounds (≥, >, ≤, <).
            label: A format string such as "α = {:g}". The option then appears in titles and
                results.csv, and generate.py accepts several values if it belongs to a method.
            compared: The values that generate.py runs by default, instead of `default` alone.
            positional: Whether it is a positional argument instead of a flag.
    """
    require_known(metadata, ("choices", "ge", "gt", "le", "lt", "label", "compared", "positional"))
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata={"help": help, **metadata})
    return field(default=default, metadata={"help": help, **metadata})


@dataclass(frozen=True)
class Options:
    """A frozen dataclass of `option` fields, validated on construction."""

    def __post_init__(self) -> None:
        for name, option_field in self.get_fields().items():
            value = getattr(self, name)
            for item in value if isinstance(value, list) else [] if value is None else [value]:
                _validate_value(name, item, option_field.metadata)

    @classmethod
    def get_fields(cls) -> dict[str, Field[Any]]:
        return {f.name: f for f in fields(cls) if f.compare}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Create an instance from `values`, ignoring unknown keys and None values."""
        return cls(**{k: values[k] for k in cls.get_fields() if values.get(k) is not None})

    @classmethod
    def from_dict_strict(cls, values: Mapping[str, Any]) -> Self:
        """Like `from_dict`, but raise on an unknown key."""
        require_known(values, cls.get_fields())
        return cls.from_dict(values)

    def as_config(self) -> dict[str, Any]:
        """Return the values as a nested dict for YAML or JSON. Empty groups are omitted."""
        values = {name: getattr(self, name) for name in self.get_fields()}
        tree = {k: v.as_config() if isinstance(v, Options) else v for k, v in values.items()}
        return {name: value for name, value in tree.items() if value != {}}

    def get_non_default_names(self, prefix: str = "") -> list[str]:
        """Return the names of the options that differ from their defaults."""
        defaults = {
            name: f.default_factory() if callable(f.default_factory) else f.default
            for name, f in self.get_fields().items()
        }
        return [prefix + name for name in defaults if getattr(self, name) != defaults[name]]


@dataclass(frozen=True)
class CommandOptions(Options):
    """`inherited` lists the dotted names of options set by a bundled or saved config."""

    inherited: list[str] = field(default_factory=list, compare=False, kw_only=True)

    def raise_if_set(self, names: Iterable[str], reason: str) -> None:
        """Raise if the user set any of `names`, which have no effect. Skip inherited options."""
        for name in (name for name in names if name not in self.inherited):
            raise CfimgError(f"--{name.replace('_', '-')} has no effect {reason}: remove it")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    choice_list = ", ".join(map(str, choices))
    require(value in choices, f"{name} {value!r} is unknown: use one of {choice_list}")


def require_known(names: Iterable[str], known: Collection[str]) -> None:
    for name in (name for name in names if name not in known):
        matches = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {matches[0]}?" if matches else f"use one of {', '.join(known)}"
        raise CfimgError(f"unknown option {name!r}: {hint}")


def _validate_value(name: str, value: Any, metadata: Mapping[str, Any]) -> None:
    if "choices" in metadata:
        require_choice(name, value, metadata["choices"])
    if metadata.keys() & {"ge", "gt", "le", "lt"}:
        ge, gt = metadata.get("ge", -math.inf), metadata.get("gt", -math.inf)
        le, lt = metadata.get("le", math.inf), metadata.get("lt", math.inf)
        lower, upper = f"[{ge}" if ge > gt else f"({gt}", f"{le}]" if le < lt else f"{lt})"
        require(
            not isinstance(value, str) and ge <= value <= le and gt < value < lt,
            f"{name} must be in {lower}, {upper}, got {value!r}",
        )
