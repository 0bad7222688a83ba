"""Parse flags and YAML files into an options dataclass.

Every value arrives as text and is converted by its field's type, so `1e-3` is a number and a class
named `no` or `007` remains a string.
"""

import argparse
import ast
import dataclasses
import os
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from cfimg.cli.schema import add_registry_options
from cfimg.errors import CfimgError, require
from cfimg.options.fields import require_known
from cfimg.options.tracking import get_agent_trial_id
from cfimg.registry import METHODS, SEARCHES
from cfimg.runtime.files import get_bundled_path
from cfimg.runtime.imports import import_by_name
from cfimg.runtime.outputs import RUN_HEADER_PREFIX
from cfimg.runtime.text import normalize_keyword
from cfimg.runtime.yaml_files import read_yaml

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LeafFields = dict[str, tuple[dataclasses.Field[Any], Any]]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CfimgError(f"{message}: see --help")


def parse_options[Options](
    options_class: type[Options], program: str, arguments: Sequence[str]
) -> Options:
    """Return the parsed options. Flags override each --config, and later configs earlier ones."""
    # Import plugins first, since they add options.
    plugin_parser = _Parser(add_help=False, allow_abbrev=False)
    plugin_parser.add_argument("--config", action="append", default=[])
    plugin_parser.add_argument("--plugins", action="extend", nargs="+")
    early_arguments = plugin_parser.parse_known_args(arguments)[0]
    values: dict[str, Any] = {}
    inherited: set[str] = set()
    for path in map(find_config, early_arguments.config):
        config = _read_config(path)
        values |= config
        inherited = inherited | {*config} if _is_cfimg_config(path) else inherited - {*config}
    plugins = early_arguments.plugins or values.get("plugins", [])
    for plugin in _convert_value("plugins", plugins, list[str]):
        import_by_name(plugin)
    defaults = add_registry_options(options_class)()
    fields = get_leaf_fields(defaults)
    parser = _create_parser(fields, program, options_class.__doc__)
    flags = dict(_flatten_dict(vars(parser.parse_args(arguments))))
    flags.pop("config", None)
    values |= flags | dict.fromkeys(_find_agent_nulls(flags), "null")
    require_known(values, fields)
    values = {key: _convert_field(key, text, fields[key][0]) for key, text in values.items()}
    return _replace_nested(defaults, values | {"inherited": sorted(inherited - {*flags})})


def _find_agent_nulls(flags: dict[str, Any]) -> list[str]:
    """Return the flags that a W&B agent set to null, which it writes as `None`.

    The agent's parameter file distinguishes null from the string "None", which can be a class name.
    """
    if not get_agent_trial_id():
        return []
    path = Path(os.environ.get("WANDB_SWEEP_PARAM_PATH", ""))
    parameters = dict(_flatten_dict(read_yaml(path))) if path.is_file() else {}
    return [
        key
        for key, value in flags.items()
        if value in ("None", ["None"]) and parameters.get(f"{key}.value") != "None"
    ]


def _is_cfimg_config(config: Path) -> bool:
    """Return whether cfimg bundled or saved `config`. Its unused options then raise no error."""
    is_bundled = config.resolve().parent == get_bundled_path("configs").resolve()
    return is_bundled or config.read_bytes().startswith(RUN_HEADER_PREFIX.encode())


def _create_parser(fields: _LeafFields, program: str, description: str | None) -> _Parser:
    operands = [f" {key.upper()}" for key, (f, _) in fields.items() if "positional" in f.metadata]
    parser = _Parser(
        program,
        usage=f"%(prog)s{''.join(operands)} [--config FILE] [--OPTION VALUE ...]",
        description=description,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config",
        action="append",
        metavar="FILE",
        help="a YAML file of these options, or a bundled config's name; flags override it",
    )
    for key, (field, default) in fields.items():
        _add_flag(parser, key, field, default)
    for group in {key.partition(".")[0] for key in fields if "." in key}:
        parser.add_argument(f"--{group}", type=_parse_literal, help=argparse.SUPPRESS)
    return parser


def find_config(name: str, subdirectory: str = "configs") -> Path:
    """Return `name` if it is a file, else the config of that name in a bundled directory."""
    directory = get_bundled_path(subdirectory)
    stem = name.removeprefix(f"{subdirectory}/").removesuffix(".yaml").replace("-", "_")
    for path in (Path(name), directory / f"{stem}.yaml"):
        if path.is_file():
            return path
    names = ", ".join(sorted(config.stem for config in directory.glob("*.yaml")))
    raise CfimgError(f"config must be a YAML file or one of {names}, got {name!r}")


def _read_config(path: Path) -> dict[str, Any]:
    """Return the values of a YAML file, by dotted key."""
    tree = read_yaml(path, as_text=True) or {}
    require(isinstance(tree, dict), f"{path} must be a mapping of `option: value` lines")
    return dict(_flatten_dict(tree))


def _parse_literal(text: str) -> Any:
    """Parse a Python list or dict literal, as a W&B agent writes it. Values become strings."""

    def to_strings(value: Any) -> Any:
        if isinstance(value, dict):
            return {str(key): to_strings(item) for key, item in value.items()}
        return [str(item) for item in value] if isinstance(value, list) else str(value)

    try:
        return to_strings(ast.literal_eval(text))
    except (ValueError, SyntaxError):
        return text


def _flatten_dict(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = prefix + name.replace("-", "_")
        if isinstance(value, dict):
            yield from _flatten_dict(value, f"{key}.")
        else:
            yield key, value


def get_leaf_fields(options: Any, prefix: str = "") -> _LeafFields:
    """Return each leaf field and its value, by dotted key."""
    fields: _LeafFields = {}
    for field in options.get_fields().values():
        value = getattr(options, field.name)
        if dataclasses.is_dataclass(value):
            fields |= get_leaf_fields(value, f"{prefix}{field.name}.")
        else:
            fields[prefix + field.name] = (field, value)
    return fields


def _replace_nested(options: Any, values: dict[str, Any], prefix: str = "") -> Any:
    changes = {}
    for field in dataclasses.fields(options):
        key, value = prefix + field.name, getattr(options, field.name)
        if dataclasses.is_dataclass(value):
            value = _replace_nested(value, values, f"{key}.")
        changes[field.name] = values.get(key, value)
    try:
        return dataclasses.replace(options, **changes)
    except CfimgError as error:
        raise CfimgError(f"{prefix}{error}") from None


def _add_flag(parser: _Parser, key: str, field: dataclasses.Field[Any], default: Any) -> None:
    settings: dict[str, Any] = {"metavar": field.name.upper()}
    if "positional" in field.metadata:
        parser.add_argument(key, help=field.metadata["help"], **settings)
        return
    if field.type in (bool, bool | None):
        settings = {"nargs": "?", "const": "true", "metavar": "BOOL"}
    elif typing.get_origin(field.type) is list:
        settings |= {"nargs": "+", "action": "extend"}
        default = " ".join(map(str, default)) or None
    text = field.metadata["help"].replace("%", "%%")
    text += "" if default is None else f" (default: {default})"
    text = text.replace("{methods}", ", ".join(METHODS)).replace("{searches}", ", ".join(SEARCHES))
    if "choices" in field.metadata:
        text = f"{', '.join(map(str, field.metadata['choices']))}: {text}"
    flag = f"--{key.replace('_', '-')}"
    parser.add_argument(flag, dest=key, help=text, **settings)
    if flag != f"--{key}":  # the spelling of config files and sweep agents
        parser.add_argument(f"--{key}", dest=key, help=argparse.SUPPRESS, **settings)


def _convert_field(key: str, text: Any, field: dataclasses.Field[Any]) -> Any:
    if isinstance(text, str) and normalize_keyword(text) in field.metadata.get("choices", ()):
        text = normalize_keyword(text)
    return _convert_value(key, text, field.type)


def _convert_value(key: str, value: Any, value_type: Any) -> Any:
    type_arguments = typing.get_args(value_type)
    if typing.get_origin(value_type) is list:
        items = value if isinstance(value, list) else [value]
        if items in (["null"], ["~"]):
            return []
        if len(items) == 1 and isinstance(literal := _parse_literal(str(items[0])), list):
            items = literal
        return [_convert_value(key, item, type_arguments[0]) for item in items]
    require(isinstance(value, str), f"{key} must be a single value, got {value}")
    if type(None) in type_arguments:
        # "None" is how a sweep agent writes null, but it can also be a class name.
        if value in ("", "null", "~") or (value == "None" and type_arguments[0] is not str):
            return None
        value_type = type_arguments[0]
    require(value.strip(), f"{key} is empty: set a value or remove it")
    try:
        return _BOOLEANS[normalize_keyword(value)] if value_type is bool else value_type(value)
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "an integer", float: "a number"}[value_type]
        raise CfimgError(f"{key} must be {expected}, got {value!r}") from None
