"""Restoring a sweep's literal values, where YAML parses `no` as false and `010` as 8."""

import re
import typing
from typing import Any

from cfimg.options import GenerateOptions, TrainOptions

_OPTIONS_BY_COMMAND = {"generate": GenerateOptions, "train": TrainOptions}


def restore_literals(
    command: str, name: str, spec: dict[str, Any], literal_spec: dict[str, Any]
) -> dict[str, Any]:
    """Return a parameter's `spec`, taking each value that YAML misparses from `literal_spec`."""
    field_type: Any = _OPTIONS_BY_COMMAND[command]
    for part in name.split("."):
        field_type = _get_field_type(field_type, part)
    keys = spec.keys() & {"value", "values"}
    return spec | {key: _restore_value(spec[key], literal_spec[key], field_type) for key in keys}


def _get_field_type(options_class: Any, name: str) -> Any:
    field = getattr(options_class, "__dataclass_fields__", {}).get(name.replace("-", "_"))
    return field and field.type


def _restore_value(value: Any, literal: Any, field_type: Any) -> Any:
    if isinstance(value, list):
        return [_restore_value(*pair, field_type) for pair in zip(value, literal, strict=True)]
    if isinstance(value, dict):
        return {
            key: _restore_value(value[key], literal[key], _get_field_type(field_type, key))
            for key in value
        }
    if value is None or (isinstance(value, int | float) and str(value) == literal):
        return value
    if str in (field_type, *typing.get_args(field_type)):
        return literal
    return int(literal) if re.fullmatch(r"0\d+", str(literal)) else value  # decimal, not octal
