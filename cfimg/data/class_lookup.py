"""Finding a class by any of its names."""

import difflib
from collections.abc import Sequence

from cfimg.errors import CfimgError, require

Names = Sequence[str | Sequence[str]]  # for each class its name, or all its names


def find_matching_classes(name: str, names: Names) -> list[int]:
    """Return the indices of classes named `name`, or else of matches ignoring case and spacing."""
    synonyms, key = list(enumerate(_to_synonyms(names))), _normalize_name(name)
    exact_matches = [i for i, aliases in synonyms if aliases[0] == name]
    return exact_matches or [i for i, aliases in synonyms if key in map(_normalize_name, aliases)]


def get_class_index(name: str, names: Names) -> int:
    """Return the index of the class with the name or index `name`, or raise with suggestions."""
    synonyms, matches = _to_synonyms(names), find_matching_classes(name, names)
    if len(matches) == 1:
        return matches[0]
    require(
        not matches,
        f"{name!r} could be {' or '.join(repr(synonyms[i][0]) for i in matches)}: specify one",
    )
    if name.isascii() and name.isdecimal() and int(name) < len(synonyms):
        return int(name)
    key, all_names = _normalize_name(name), [aliases[0] for aliases in synonyms]
    name_by_alias = {_normalize_name(a): aliases[0] for aliases in synonyms for a in aliases}
    close_matches = difflib.get_close_matches(key, name_by_alias, cutoff=0.75)
    close_matches += [alias for alias in name_by_alias if key in alias.split()]
    suggestions = [*dict.fromkeys(name_by_alias[alias] for alias in close_matches)] or all_names
    suggestion_text = ", ".join(suggestions[:12]) + (", ..." if len(suggestions) > 12 else "")
    prefix = "the nearest are" if close_matches else "use one of"
    raise CfimgError(
        f"unknown class {name!r}: {prefix} {suggestion_text}; "
        f"or give an index from 0 to {len(synonyms) - 1}"
    )


def _to_synonyms(names: Names) -> list[Sequence[str]]:
    return [[aliases] if isinstance(aliases, str) else aliases for aliases in names]


def _normalize_name(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())
