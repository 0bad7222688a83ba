"""Recognizing split names in table cells and directory names."""

import re
from collections import defaultdict
from collections.abc import Collection

from cfimg.data.sources import SPLIT_ALIASES
from cfimg.runtime.text import normalize_keyword

_EXTENDED_ALIASES = SPLIT_ALIASES | {
    "trainval": "train",
    "holdout": "test",
    "heldout": "test",
    "eval": "test",
}
_IGNORED_SUFFIX = re.compile(r"([ _-]?(set|data|images)|1)$")
_TOKEN_BOUNDARY = re.compile(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])")


def parse_split_name(name: str) -> str | None:
    """Return the split named by a token of `name` (`Training`, `PublicTest`, `val2017`), if any."""
    keys = map(_normalize_token, [name, *_TOKEN_BOUNDARY.split(name)])
    splits = {_EXTENDED_ALIASES[key] for key in keys if key in _EXTENDED_ALIASES}
    return splits.pop() if len(splits) == 1 else None


def find_split_directories(names: Collection[str]) -> dict[str, str]:
    """Map the directory names that denote splits to their splits.

    `val` and `training_set` always do. `seg_train` does only with a `seg_test`, or if all `names`
    are splits, because `freight_train` may be a class.
    """
    splits = {name: split for name in names if (split := parse_split_name(name))}
    groups = defaultdict(list)
    for name in splits:
        tokens = filter(None, _TOKEN_BOUNDARY.split(name))
        other_tokens = tuple(token for token in tokens if not parse_split_name(token))
        groups[other_tokens if len(splits) < len(names) else ()].append(name)
    return {
        name: splits[name]
        for group in groups.values()
        for name in group
        if _normalize_token(name) in SPLIT_ALIASES
        or {splits[member] for member in group} > {"train"}
    }


def _normalize_token(token: str) -> str:
    return _IGNORED_SUFFIX.sub("", normalize_keyword(token))
