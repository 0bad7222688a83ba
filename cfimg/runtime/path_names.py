"""File names without the user's directories, for outputs that are sent to others."""

import re
from collections.abc import Sequence
from pathlib import PurePath

_DIRECTORY_PREFIX = re.compile(r"""(?<![^\s'"(\[=])(?:~|\.\.|[A-Z]:)?[/\\](?:[^\s'"/\\]+[/\\])+""")


def shorten_paths(names: Sequence[str]) -> list[str]:
    """Reduce each path outside the working directory to the fewest last components that differ.

    ["/data/cat/1.png", "/data/dog/1.png", "a/b.png"] gives ["cat/1.png", "dog/1.png", "a/b.png"].
    """
    paths = {name: PurePath(name) for name in names}
    external = {
        name: [part for part in path.parts if part not in (path.anchor, "..", "~")]
        for name, path in paths.items()
        if path.anchor or {"..", "~"} & {*path.parts}
    }
    shortened = {name: name for name in paths}
    for depth in range(1, max(map(len, external.values()), default=0) + 1):
        shortened |= {name: "/".join(parts[-depth:]) for name, parts in external.items()}
        if len(set(shortened.values())) == len(shortened):
            break
    return [shortened[name] for name in names]


def shorten_path(name: str) -> str:
    return shorten_paths([name])[0]


def strip_directories(message: str) -> str:
    """Return free text, such as an error message, with each absolute path reduced to its name."""
    return _DIRECTORY_PREFIX.sub("", message)
