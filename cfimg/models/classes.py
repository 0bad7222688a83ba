"""The classes that a call explains: a model's own, one finding's, or groups of them."""

import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from cfimg.data.class_lookup import find_matching_classes, get_class_index
from cfimg.data.sources import get_finding_classes
from cfimg.errors import CfimgError, require
from cfimg.models.contract import OutputContract
from cfimg.models.imagenet_groups import get_imagenet_groups
from cfimg.models.source import ModelSource, get_display_names
from cfimg.options.models import ModelOptions


def resolve_classes(
    source: ModelSource, options: ModelOptions
) -> tuple[list[list[str]] | None, OutputContract]:
    """Return the classes' names and the declared contract, with a finding's name as its index."""
    pairs = zip(get_display_names(source.synonyms or []), source.synonyms or [], strict=True)
    synonyms = [list(dict.fromkeys([name, *others])) for name, others in pairs]
    finding: Any = options.finding
    if isinstance(finding, str):
        require(
            synonyms or finding.isdecimal(),
            f"finding {finding!r} is not an index: give the model's names with classes=",
        )
        finding = get_class_index(finding, synonyms) if synonyms else int(finding)
    contract = OutputContract(options.task, options.output_type, finding, len(synonyms) or None)
    if finding is not None and 0 <= finding < len(synonyms):
        synonyms = [[name] for name in get_finding_classes(synonyms[finding][0])]
    if options.class_groups:
        synonyms, contract = group_classes(options.class_groups, synonyms, contract)
    return synonyms or None, contract.with_defaults(source.contract)


def group_classes(
    class_groups: Any, synonyms: list[list[str]], contract: OutputContract
) -> tuple[list[list[str]], OutputContract]:
    """Return the names and the contract of a model whose classes are `class_groups`."""
    groups = _parse_class_groups(class_groups, synonyms)
    names = (*groups, "other" if "other" not in groups else "ungrouped")
    return [[name] for name in names], replace(contract, class_groups=tuple(groups.values()))


def infer_class_groups(names: Iterable[Any], synonyms: list[list[str]]) -> list[str]:
    """Return all named ImageNet groups if one of `names` is such a group and not a class."""
    groups = get_imagenet_groups(synonyms)
    is_requested = any(
        isinstance(name, str)
        and name.casefold() in groups
        and not find_matching_classes(name, synonyms)
        for name in names
    )
    return [*groups] if is_requested else []


def _parse_class_groups(groups: Any, synonyms: list[list[str]]) -> dict[str, tuple[int, ...]]:
    """Return class indices by group name, from a mapping or from "NAME=MEMBER,MEMBER" strings.

    A named ImageNet group needs no members.
    """
    if not isinstance(groups, Mapping):
        items = [
            str(item).partition("=") for item in ([groups] if isinstance(groups, str) else groups)
        ]
        named = get_imagenet_groups(synonyms)
        require(
            all(members or name in named for name, _, members in items)
            and len({item[0] for item in items}) == len(items),
            f"class_groups must map distinct names to classes, such as cat=281-285, got {groups!r}",
        )
        groups = {
            name: members.split(",") if members else named[name] for name, _, members in items
        }
    parsed = {
        str(name): tuple(dict.fromkeys(_resolve_members(members, synonyms)))
        for name, members in groups.items()
    }
    for name in (name for name, members in parsed.items() if not members):
        raise CfimgError(f"class_groups[{name!r}] is empty: list its classes")
    return parsed


def _resolve_members(members: Any, synonyms: list[list[str]]) -> Iterator[int]:
    """Yield the indices of class names, class indices and inclusive ranges such as "281-285"."""
    is_collection = isinstance(members, Iterable) and not isinstance(members, str)
    for member in members if is_collection else [members]:
        if not isinstance(member, str):
            require(
                hasattr(member, "__index__"),
                f"class_groups must list class names or indices, got {member!r}",
            )
            yield operator.index(member)
        elif bounds := re.fullmatch(r"(\d{1,6})-(\d{1,6})", member):
            yield from range(int(bounds[1]), int(bounds[2]) + 1)
        else:
            require(
                synonyms or member.isdecimal(),
                f"class_groups names the class {member!r}: give the model's names with classes=",
            )
            yield get_class_index(member, synonyms) if synonyms else int(member)
