"""Reading and validating class names."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from cfimg.data.file_index import normalize_name
from cfimg.data.sources import clean_name
from cfimg.errors import require
from cfimg.runtime.text import normalize_keyword, read_text


def read_classes(values: list[str]) -> list[str]:
    """Return the class names in `--classes`: the values, or the lines of a single .txt file."""
    if len(values) == 1 and values[0].lower().endswith(".txt"):
        path = Path(values[0]).expanduser()
        require(path.is_file(), f"there is no file {path}: check --classes")
        values = [line for line in read_text(path).splitlines() if line.strip()]
        require(values, f"{path} is empty: write one class name per line")
    names = [clean_name(name) for name in values]
    for name, count in Counter(names).items():
        require(count == 1, f"--classes has {name!r} {count} times: class names must be unique")
    return names


def require_consistent_spelling(labels: Collection[str], declared: Collection[str]) -> None:
    """Raise if undeclared labels are equivalent, such as `cat` and `Cat`, or `1` and `01`."""
    spellings: dict[str, str] = {}
    for label in sorted(labels):
        first = spellings.setdefault(normalize_name(normalize_keyword(label)), label)
        require(
            first == label or (first in declared and label in declared),
            f"the labels {first!r} and {label!r} may be one class or two: use one spelling, "
            "or list both in --classes",
        )
