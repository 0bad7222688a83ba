"""Downloading a public file."""

import sys
from pathlib import Path

from cfimg.errors import CfimgError

_RETRY_COUNT = 3


def download_file(url: str, path: Path, sha256: str | None) -> None:
    """Download `url` to `path` and verify `sha256`, unless a matching file exists."""
    import pooch  # imported lazily to keep startup fast

    pooch.get_logger().setLevel("WARNING")
    registry, urls = {path.name: sha256}, {path.name: url}
    fetcher = pooch.Pooch(path.parent, "", registry, urls, retry_if_failed=_RETRY_COUNT)
    hint = f"run the command again, or save the file as {path}"
    try:
        fetcher.fetch(path.name, progressbar=sys.stderr.isatty())
    except ValueError as error:
        raise CfimgError(f"{url} does not match its checksum: {hint}") from error
    except OSError as error:
        raise CfimgError(f"cannot download {url} ({error}): {hint}") from error
