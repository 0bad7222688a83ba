"""Parsing cells of a multi-label table, which may be uncertain or blank, as in CheXpert."""

from cfimg.data.spreadsheets import normalize_number
from cfimg.errors import CfimgError, require
from cfimg.options import DataOptions
from cfimg.runtime.text import normalize_keyword

_BOOLEAN_VALUES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_POLICIES = {"positive": True, "negative": False, "skip": None}
_POLICY_OPTIONS = {"-1": "uncertain", "−1": "uncertain", "": "blank", "nan": "blank", "na": "blank"}


def parse_finding(cell: str, location: str, options: DataOptions) -> bool | None:
    """Return whether the image has the finding, or None to skip it. `location` is for errors."""
    text = normalize_keyword(normalize_number(cell))
    if text in _BOOLEAN_VALUES:
        return _BOOLEAN_VALUES[text]
    if text not in _POLICY_OPTIONS:
        raise CfimgError(f"{location} is {cell!r}: use 1, 0, -1 for uncertain, or an empty cell")
    policy = getattr(options, name := _POLICY_OPTIONS[text])
    require(
        policy,
        f"{location} is {repr(cell) if cell else 'empty'}: choose a policy for {name} labels with "
        f"--{name} {', '.join(_POLICIES)}",
    )
    return _POLICIES[policy]
