"""Data directories, atomic writes, file locks and file hashes."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

PARTIAL_SUFFIX = ".cfimg-partial"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def get_bundled_path(name: str) -> Path:
    """Return the `configs` or `checkpoints` directory, in a wheel or in a checkout."""
    bundled = _PACKAGE_DIRECTORY / "bundled"
    return (bundled if bundled.is_dir() else _PACKAGE_DIRECTORY.parent) / name


def _get_user_cache() -> Path:
    from platformdirs import user_cache_path  # `make gpu` runs on hosts without it

    return user_cache_path("cfimg")


def get_data_root() -> Path:
    """Return the dataset directory: `$CFIMG_DATA`, or the user's cache directory."""
    return Path(os.environ.get("CFIMG_DATA") or _get_user_cache()).expanduser()


def get_cache_root() -> Path:
    """Return the decoded-image directory: `$CFIMG_CACHE`, or one in the user's cache."""
    return Path(os.environ.get("CFIMG_CACHE") or _get_user_cache() / "decoded").expanduser()


@contextmanager
def open_atomically(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Yield a temporary file, and rename it to `path` on success. `sync` calls fsync first.

    The caller must hold a lock that excludes other writers of `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = get_partial_path(path)
    try:
        with partial.open("wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:  # a failed write has no filename
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def get_partial_path(path: Path) -> Path:
    """Return the temporary path used to write `path`. It remains if the process is killed."""
    return path.with_name(f".{path.name}{PARTIAL_SUFFIX}")


def write_atomically(path: Path, content: bytes, sync: bool = True) -> None:
    with open_atomically(path, sync) as file:
        file.write(content)


def lock_file(path: Path, wait: bool = True) -> AbstractContextManager[object]:
    """Return a lock that is released at process exit. Without `wait`, it may raise TimeoutError."""
    from filelock import FileLock  # its import would slow every command's start

    return FileLock(path, timeout=-1 if wait else 0)


def get_file_signature(path: Path) -> tuple[str, int, int, int]:
    """Return (path, size, mtime, ctime), which changes whenever the file's content does."""
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def hash_json(*values: Any) -> str:
    """Return a 12-digit hexadecimal hash of JSON-serializable `values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def hash_files(paths: Iterable[Path]) -> str:
    """Return a hash of the files' contents, in order. An unreadable file counts as empty."""
    combined = hashlib.sha256()
    for path in paths:
        with suppress(OSError), path.open("rb") as file:
            combined.update(hashlib.file_digest(file, "sha256").digest())
        combined.update(b"/")
    return combined.hexdigest()[:12]


def read_json_if_intact(path: Path) -> Any:
    """Return a cached JSON value, or None if the file is missing, empty or truncated."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
