"""Selection of a method, its search and their options. This module does not import torch."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from cfimg import registry
from cfimg.errors import CfimgError, require
from cfimg.options import Options
from cfimg.registry import (
    METHODS,
    SEARCHES,
    Capability,
    GeometrySpec,
    MethodSpec,
    SearchSpec,
    find_spec,
)
from cfimg.runtime.imports import import_by_name
from cfimg.runtime.path_names import shorten_path

MethodName = str | Callable[..., Any]  # a registered name, a function, or its `module:function`


@dataclass(frozen=True)
class MethodConfig:
    """A method and its options and, for a geometry, a search and its options."""

    method: MethodSpec
    options: Options
    search: SearchSpec | None = None
    search_options: Options = field(default_factory=Options)

    @classmethod
    def from_values(
        cls, method: MethodSpec, search: SearchSpec, values: Mapping[str, Any]
    ) -> "MethodConfig":
        """Build the options from `values`. Raise if the geometry does not support the search."""
        if not isinstance(method, GeometrySpec):
            return cls(method, method.options.from_dict(values))
        for capability in method.find_missing(search):
            supported = ", ".join(
                name for name, spec in METHODS.items() if _supports_search(spec, search)
            )
            raise CfimgError(
                f"search {search.name!r} needs {capability.value}, which method {method.name!r} "
                f"does not have: use method {supported}"
            )
        return cls(
            method, method.options.from_dict(values), search, search.options.from_dict(values)
        )

    @property
    def count(self) -> int:
        """The number of counterfactuals for each reference."""
        return getattr(self.options, "count", getattr(self.search_options, "count", 1))

    @property
    def is_class_conditional(self) -> bool:
        return getattr(self.method, "is_class_conditional", False)

    @property
    def supports_mixed_targets(self) -> bool:
        return all(getattr(s, "supports_mixed_targets", False) for s in (self.method, self.search))

    def requires_capability(self, capability: Capability) -> bool:
        return any(spec and capability in spec.requires for spec in (self.method, self.search))

    def check_capability(
        self, capability: Capability, is_available: object, error_hint: str
    ) -> None:
        """Raise if the method or the search needs a capability that is not available."""
        for kind, spec in (("method", self.method), ("search", self.search)):
            if spec and capability in spec.requires and not is_available:
                raise CfimgError(f"{kind} {spec.name!r} needs {capability.value}: {error_hint}")

    def get_settings(self) -> dict[str, Any]:
        """Return the arguments of `explain` that give this config, with every labeled option."""
        method, search = self.method.function or self.method.name, self.search and self.search.name
        names = {"method": method, "search": search} | dict.fromkeys(registry.get_option_labels())
        return names | vars(self.options) | vars(self.search_options)


def select_method(
    method: MethodName | None,
    search: str | None,
    values: Mapping[str, Any],
    parts: Collection[str],
    has_data: bool = False,
) -> MethodConfig:
    """Return the config for `explain`. The default depends on `parts` and `has_data`."""
    values = filter_set_options(values)
    substitute, search_spec = _resolve_search(search, values)
    if method is not None:
        spec = find_method(method)
    elif substitute or not (parts or search):
        default = (
            registry.DEFAULT_METHOD_WITH_DATA if has_data else registry.DEFAULT_METHOD_WITHOUT_PRIOR
        )
        spec = substitute or METHODS[default]
    else:
        preferred = [METHODS[name] for name in registry.DEFAULT_METHOD_PRIORITY]
        usable = (
            m
            for m in preferred
            if {*m.parts} <= {*parts} and (not search or _supports_search(m, search_spec))
        )
        spec = next(usable, preferred[0])
    return _create_configs([spec], search, values)[0]


def select_methods_to_compare(
    methods: Collection[str],
    search: str | None,
    values: Mapping[str, Any],
    defaults: Mapping[str, Any],
    parts: Collection[str],
) -> list[MethodConfig]:
    """Return what generate.py runs: one config for each value of a method's labeled options.

    Without `methods` these are `DEFAULT_BASELINES` and the method in the checkpoint's `defaults`.
    """
    if methods:
        specs = [find_method(name) for name in dict.fromkeys(methods)]
        return _create_configs(specs, search, filter_set_options(values), expand=True)
    values = filter_set_options({**defaults, **{k: v for k, v in values.items() if v is not None}})
    substitute, search_spec = _resolve_search(search, values)
    if not parts or (substitute and substitute.name == search):
        return [select_method(None, search, values, parts)]
    checkpoint_method = METHODS.get(defaults.get("method", ""))
    if search and checkpoint_method and not isinstance(checkpoint_method, GeometrySpec):
        checkpoint_method = METHODS[registry.DEFAULT_METHOD_WITH_SEARCH]
    if checkpoint_method and checkpoint_method.enabling_option:
        checkpoint_method = None  # it runs as `substitute`, unless its option is 0
    candidates = filter(
        None, [*map(METHODS.get, registry.DEFAULT_BASELINES), checkpoint_method, substitute]
    )
    needs_graph = Capability.DATA in search_spec.requires  # a graph per target would be slow
    by_name = {
        spec.name: spec
        for spec in candidates
        if not isinstance(spec, GeometrySpec)
        or (_supports_search(spec, search_spec) and not (needs_graph and spec.is_class_conditional))
        if spec is not checkpoint_method or not search or {*spec.parts} <= {*parts}
    }
    return _create_configs([*by_name.values()], search, values, expand=True)


def _create_configs(
    specs: list[MethodSpec], search: str | None, values: Mapping[str, Any], expand: bool = False
) -> list[MethodConfig]:
    substitute, search_spec = _resolve_search(search, values)
    if substitute and substitute not in specs:
        specs = [substitute if spec.name == substitute.substitutes_for else spec for spec in specs]
    if substitute and substitute.name == search:
        for spec in (spec for spec in specs if spec is not substitute):
            raise CfimgError(
                f"search {search!r} is for method {substitute.substitutes_for}, "
                f"got method {spec.name!r}: use method {search} instead"
            )
    elif search and not any(isinstance(spec, GeometrySpec) for spec in specs):
        raise CfimgError(
            f"search has no effect, as method {specs[0].name!r} takes no search: omit it"
        )
    return [
        MethodConfig.from_values(spec, search_spec, {**values, **combination})
        for spec in specs
        for combination in (_expand_labeled_options(spec, values) if expand else [{}])
    ]


def _resolve_search(
    name: str | None, values: Mapping[str, Any]
) -> tuple[MethodSpec | None, SearchSpec]:
    """Return the method that `search=` or its enabling option selects, if any, and the search."""
    default = next(iter(SEARCHES.values()))
    for spec in (spec for spec in METHODS.values() if spec.substitutes_for):
        if name == spec.name or (name in (None, default.name) and spec.enabling_option in values):
            return spec, default
    return None, default if name is None else find_spec("search", SEARCHES, name)


def _supports_search(method: MethodSpec, search: SearchSpec) -> bool:
    return isinstance(method, GeometrySpec) and not method.find_missing(search)


def _expand_labeled_options(
    method: MethodSpec, values: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    axes = {
        name: values.get(name) or option_field.metadata.get("compared", [option_field.default])
        for name, option_field in method.options.get_fields().items()
        if "label" in option_field.metadata
    }
    lists = (
        dict.fromkeys(axis if isinstance(axis, list | tuple) else [axis]) for axis in axes.values()
    )
    return (dict(zip(axes, combination, strict=True)) for combination in itertools.product(*lists))


def filter_set_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the set options of methods and searches. An enabling option is unset at 0."""
    disabled = {
        spec.enabling_option for spec in METHODS.values() if not values.get(spec.enabling_option)
    }
    names = registry.get_option_fields().keys() - disabled
    return {k: v for k, v in values.items() if k in names and v is not None and v != []}


def find_unused_options(
    values: Mapping[str, Any], configs: Collection[MethodConfig]
) -> Iterator[tuple[str, str]]:
    """Yield each non-default option that no config takes, with the methods and searches that do."""
    used = {name for c in configs for name in (*vars(c.options), *vars(c.search_options))}
    for name, value in filter_set_options(values).items():
        owners = registry.get_option_fields()[name]
        if name not in used and any(
            value != option_field.default for option_field in owners.values()
        ):
            yield name, ", ".join(owners)


def drop_unused_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return arguments for `explain`, without the options that its method and search lack."""
    takes_search = isinstance(find_method(arguments["method"]), GeometrySpec)
    config = select_method(
        arguments["method"], arguments.get("search") if takes_search else None, arguments, ()
    )
    return {
        k: v for k, v in arguments.items() if k not in registry.get_option_fields()
    } | config.get_settings()


def select_fallback(
    config: MethodConfig, settings: Mapping[str, Any], parts: Collection[str], cause: Exception
) -> tuple[MethodConfig, str]:
    """Return the replacement for a method whose training images are missing, and a warning."""
    spec = METHODS.get(settings.get("method", ""))
    is_usable = spec is not None and {*spec.parts} <= {*parts}
    fallback = select_method(
        settings["method"] if is_usable else None, None, settings if is_usable else {}, parts
    )
    return (
        fallback,
        f"{fallback.method.name} runs in place of {config.method.name}, which has no images: "
        f"{cause}.",
    )


def get_method_name(method: MethodName) -> str:
    """Return a method's name. A function's is marked if a registered method has the same one."""
    if isinstance(method, str):
        return shorten_path(method) if ":" in method else method
    name = getattr(getattr(method, "func", method), "__name__", type(method).__name__).strip("<>")
    return f"own {name}" if name in METHODS else name


def find_method(method: MethodName) -> MethodSpec:
    """Return a registered method, or the spec of a function or of a `module:function`."""
    if isinstance(method, str) and ":" not in method:
        return find_spec("method", METHODS, method)
    function = import_by_name(method) if isinstance(method, str) else method
    require(callable(function), f"method must be a name or a function, got {method!r}")
    return MethodSpec(get_method_name(method), function, function=method)
