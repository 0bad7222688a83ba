"""The trials and command lines of a W&B sweep file."""

import itertools
import math
import os
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cfimg.errors import CfimgError, require
from cfimg.runtime.files import hash_json
from cfimg.runtime.limits import MAX_TRIALS
from cfimg.runtime.path_names import shorten_paths
from cfimg.runtime.text import normalize_keyword
from cfimg.runtime.yaml_files import read_yaml
from cfimg.sweep.distributions import get_grid_values, sample_value
from cfimg.sweep.yaml_literals import restore_literals

_DEFAULT_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]


@dataclass(frozen=True)
class Trial:
    """`values` has every parameter by dotted name, `varied_values` those that vary by trial."""

    number: int
    values: dict[str, Any]
    varied_values: dict[str, Any]

    def format_title(self, names: Sequence[str] | None = None) -> str:
        keys = (key for key in self.varied_values if names is None or key in names)
        return ", ".join(f"{key} {format_value(self.varied_values[key])}" for key in keys)


def format_value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True)
class SweepPlan:
    """A parsed sweep file.

    Attributes:
        command: "generate" or "train".
        template: The command's arguments, in which "${args}" stands for a trial's flags.
        content_hash: Hash of all that determines trial n. It omits the count, so a sweep can grow.
        minimizes: Whether the goal is to minimize `metric`, which is W&B's default.
    """

    name: str
    command: str
    template: list[str]
    trials: list[Trial]
    metric: str | None
    project: str | None
    entity: str | None
    content_hash: str
    is_random: bool
    minimizes: bool

    def get_arguments(self, trial: Trial) -> list[str]:
        """Return the command-line arguments that a W&B agent would pass for the trial."""
        flags = [f"--{k}={'null' if v is None else v}" for k, v in trial.values.items()]
        return [arg for part in self.template for arg in (flags if part == "${args}" else [part])]


def read_plan(path: Path, count: int | None, seed: int) -> SweepPlan:
    try:
        spec = read_yaml(path)
        require(
            isinstance(spec, dict) and spec.get("parameters"),
            f"{path} is not a sweep file: it requires the keys program, method and parameters",
        )
        count = count or int(spec.get("run_cap") or 0)
        return _build_plan(spec, read_yaml(path, as_text=True), path.stem, count, seed)
    except CfimgError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise CfimgError(
            f"{path} is not a valid sweep file ({error!r}): compare it with one in configs/sweeps"
        ) from error


def _build_plan(
    spec: dict[str, Any], literal_spec: dict[str, Any], name: str, count: int, seed: int
) -> SweepPlan:
    """`spec` is the parsed YAML file, and `literal_spec` the same with every scalar a string."""
    command, template = _parse_command(literal_spec if spec.get("command") else spec)
    literals = dict(_flatten_parameters(literal_spec["parameters"]))
    parameters = {
        key: restore_literals(command, key, parameter, literals[key])
        for key, parameter in _flatten_parameters(spec["parameters"])
    }
    method = normalize_keyword(str(spec.get("method") or "missing"))
    require(
        method in ("grid", "random"),
        f"the sweep's method is {method}: use grid or random here, or run it with wandb agent",
    )
    is_random = method == "random"
    combinations: Iterator[Sequence[Any]]
    if is_random:
        generator = random.Random(seed)
        combinations = (
            [sample_value(*item, generator) for item in parameters.items()]
            for _ in itertools.count()
        )
    else:
        axes = [get_grid_values(*item) for item in parameters.items()]
        count = min(count or math.inf, math.prod(map(len, axes)))  # type: ignore[assignment]
        # `product` materializes each axis, and no trial uses a value past MAX_TRIALS.
        combinations = itertools.product(*(axis[:MAX_TRIALS] for axis in axes))
    require(count, "a random sweep requires a trial count: pass --count, or set run_cap")
    require(
        count <= MAX_TRIALS,
        f"{count:,} trials exceed the limit of {MAX_TRIALS:,}: use fewer values, or --count",
    )
    configs = [dict(zip(parameters, c, strict=True)) for c in itertools.islice(combinations, count)]
    varied_keys = [key for key in parameters if any(c[key] != configs[0][key] for c in configs)]
    labels = {key: _shorten_values([c[key] for c in configs]) for key in varied_keys or parameters}
    trials = [Trial(n, c, {key: labels[key][n] for key in labels}) for n, c in enumerate(configs)]
    metric = spec.get("metric") or {}
    return SweepPlan(
        name,
        command,
        template,
        trials,
        metric.get("name"),
        spec.get("project"),
        spec.get("entity"),
        # Stored manifests hold this hash, so a change would orphan every existing sweep.
        hash_json(command, template, method, repr(parameters), is_random and seed),
        is_random,
        normalize_keyword(str(metric.get("goal", "minimize"))) != "maximize",
    )


def _shorten_values(values: list[Any]) -> list[Any]:
    """Return one parameter's values as the summary shows them, without absolute paths."""
    texts = [text for v in values for text in (v if isinstance(v, list) else [v])]
    texts = [text for text in texts if isinstance(text, str)]
    names = dict(zip(texts, shorten_paths(texts), strict=True))

    def shorten_value(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(shorten_value, value))
        return names.get(value, value) if isinstance(value, str) else value

    return list(map(shorten_value, values))


def _flatten_parameters(
    parameters: dict[str, Any], prefix: str = ""
) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, spec in parameters.items():
        if "parameters" in spec:
            yield from _flatten_parameters(spec["parameters"], f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", spec


def _parse_command(spec: dict[str, Any]) -> tuple[str, list[str]]:
    """Return the cfimg command that the file runs, and its arguments. No other program is run."""
    tokens = [
        re.sub(r"\$\{envvar:(\w+)\}", lambda match: os.environ.get(match[1], match[1]), str(token))
        for token in spec.get("command") or _DEFAULT_COMMAND
    ]
    tokens = [str(spec.get("program")) if token == "${program}" else token for token in tokens]
    for index, token in enumerate(tokens):
        if (command := Path(token).name.removesuffix(".py")) in ("generate", "train"):
            template = tokens[index + 1 :]
            macros = [argument for argument in template if argument.startswith("${")]
            require(
                macros == ["${args}"],
                f"the sweep's command must pass the parameters once, as ${{args}}, got {macros}",
            )
            return command, template
    raise CfimgError("the sweep runs neither generate.py nor train.py: set `program` to either")
