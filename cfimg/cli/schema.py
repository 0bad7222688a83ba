"""Extend a command's options with those of registered methods, searches and prior components."""

from dataclasses import field, make_dataclass
from typing import Any, get_args, get_type_hints

from cfimg.options import GenerateOptions, TrainOptions, option
from cfimg.registry import METHODS, PARTS, SEARCHES, get_option_fields


def add_registry_options(options_class: Any) -> Any:
    """Return a subclass with the registry's fields. Method and search options default to unset."""
    new_fields: list[Any] = []
    if options_class is TrainOptions:
        new_fields = [
            (spec.option_group, spec.options, field(default_factory=spec.options))
            for spec in PARTS.values()
        ]
    if options_class is GenerateOptions:
        new_fields = [_create_field(name, owners) for name, owners in get_option_fields().items()]
    return make_dataclass(options_class.__name__, new_fields, bases=(options_class,), frozen=True)


def _create_field(name: str, owners: dict[str, Any]) -> tuple[str, Any, Any]:
    """Return (name, type, field) without constraints: the selected owner validates the value."""
    owner, owner_field = next(iter(owners.items()))
    hint = get_type_hints((METHODS.get(owner) or SEARCHES[owner]).options)[name]
    value_type = (get_args(hint) or [hint])[0]
    defaults = {declaration.default for declaration in owners.values()} - {None}
    help_text = f"{', '.join(owners)}: {owner_field.metadata['help']}"
    help_text += f" (default: {defaults.pop()})" if len(defaults) == 1 else ""
    is_method_parameter = owner in METHODS and name != METHODS[owner].enabling_option
    if is_method_parameter and "label" in owner_field.metadata:
        return name, list[value_type], option([], help_text)  # type: ignore[valid-type]
    return name, value_type | None, option(None, help_text)
