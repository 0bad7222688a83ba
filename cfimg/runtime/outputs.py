"""Output directories. cfimg replaces or deletes only files that its manifest lists.

Each job (generate, train, sweep, a figure) has a manifest in the directory's `.cfimg/`. Each line
holds a file name and a content digest, and is written before the file. A file that the user added
or edited therefore never matches, regardless of when a run was interrupted.

A run that replaces another writes to a staging directory under `.cfimg/`. The old files are deleted
only when the new ones are complete, and the new ones are then renamed into place.
"""

import hashlib
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from cfimg.errors import CfimgError, require
from cfimg.migrations import list_results_without_manifest
from cfimg.runtime.files import PARTIAL_SUFFIX, get_partial_path, lock_file, write_atomically

STATE_DIRECTORY = ".cfimg"
RUN_HEADER_PREFIX = "# run: "  # starts the config.yaml of a results directory
OUTPUT_MARKERS = {STATE_DIRECTORY, "results.csv"}  # a directory without these has no cfimg output
_RUN_KEY = ""  # the manifest entry whose digest is the run's identifier


class DirectoryLockedError(CfimgError):
    """Another process holds the lock of the output directory."""


class OutputDirectory:
    """The files of one `job` in the directory `path`. Names are relative POSIX paths.

    Args:
        run: Run identifier. Equal for two runs only if one may resume the other.
        names: Files that every run writes. They are checked for conflicts before any work.
        overwrite: Whether the files of another run may be replaced.
        inputs: Files that this run reads. Raises if the run would replace one of them.

    Attributes:
        write_directory: Destination of `write_files`: `path` or the staging directory.
    """

    def __init__(
        self,
        path: Path,
        job: str,
        run: str = "",
        names: Collection[str] = (),
        overwrite: bool = False,
        inputs: Collection[Path] = (),
    ) -> None:
        self.path, self._job, self._run = path, job, run
        self._names, self._overwrite = names, overwrite
        self._manifest = path / STATE_DIRECTORY / f"{job}.jsonl"
        self._resume_root = path / STATE_DIRECTORY / f"{job}-unfinished"
        self._staging = self.get_resume_directory("staged")
        self.write_directory = path
        self.check_writable()
        if inputs and self.is_another_run:
            self._require_inputs_survive(inputs)

    def check_writable(self) -> None:
        """Read the manifest, and raise if this run would overwrite files that it may not."""
        existing = next(p for p in (self.path, *self.path.absolute().parents) if p.exists())
        require(existing.is_dir(), f"cannot write to {self.path}: --out must be a directory")
        self._digests = self._read_manifest()
        self._require_owned(self._names)
        conflicts = [name for name in self._names if (self.path / name).exists()]
        require(
            self._overwrite or self.is_same_run or not conflicts,
            f"{self.path} holds {', '.join(conflicts)} from another run: "
            "choose another --out, or pass --overwrite",
        )

    def _require_inputs_survive(self, inputs: Collection[Path]) -> None:
        directory = self.path.resolve()
        replaced = {directory / name for name in self._digests.keys() - {_RUN_KEY}}
        for path in inputs:
            require(
                path.resolve() not in replaced,
                f"the input {path} is a result in {self.path}, which this run would replace: "
                "choose another --out",
            )

    @property
    def is_same_run(self) -> bool:
        return self._run in self._digests.get(_RUN_KEY, ())

    @property
    def is_another_run(self) -> bool:
        return bool(self._digests.get(_RUN_KEY)) and not self.is_same_run

    @property
    def file_names(self) -> list[str]:
        return sorted(self._read_manifest().keys() - {_RUN_KEY})

    def get_resume_directory(self, key: str) -> Path:
        """Return a private directory for the state that an interrupted run needs to resume."""
        return self._resume_root / self._run / key

    @contextmanager
    def acquire_lock(self, shard: str = "") -> Iterator[None]:
        """Lock the directory against other processes, except other shards of the same run."""
        lock_name = f"{self._run}-{shard}.seat" if shard else "whole.seat"
        with ExitStack() as stack:
            with self.acquire_named_lock():
                for held_name in self._find_held_locks():
                    is_sibling = shard and held_name.startswith(f"{self._run}-")
                    if held_name == lock_name or not is_sibling:
                        raise DirectoryLockedError(
                            f"another cfimg command is writing to {self.path}: "
                            "wait for it, or choose another --out"
                        )
                stack.enter_context(lock_file(self.path / STATE_DIRECTORY / lock_name))
                self.check_writable()
            yield

    def acquire_named_lock(self, name: str = "manifest") -> AbstractContextManager[object]:
        """Return a blocking lock for the processes that use this directory."""
        return lock_file(self.path / STATE_DIRECTORY / f"{name}.lock")

    def reset_for_run(self) -> Path:
        """Start or resume the run, and return `write_directory`. Nothing is deleted."""
        self._digests = self._read_manifest()
        if self._staging.is_dir() and self.is_same_run:  # interrupted during the commit
            self._commit_staged_files()
        if self.is_another_run:
            self.write_directory = self._staging
        else:
            self.clear_other_run()
        return self.write_directory

    def clear_other_run(self) -> None:
        """Delete the files of any other run, and record this run in the manifest."""
        with self.acquire_named_lock():
            self._digests = self._read_manifest()
            if not self.is_same_run:
                for path in set(self._resume_root.glob("*")) - {self._resume_root / self._run}:
                    shutil.rmtree(path, ignore_errors=True)
                self._remove_files(self._digests.keys())
                self._digests[_RUN_KEY] = {self._run}
            self._write_manifest()

    def _commit_staged_files(self) -> None:
        """Replace the other run's files. `names` are removed first, and moved in last."""
        order = {name: index for index, name in enumerate(self._names)}
        digests = {
            path.relative_to(self._staging).as_posix(): _compute_digest(path.read_bytes())
            for path in self._staging.rglob("*")
            if path.is_file() and not path.name.endswith(PARTIAL_SUFFIX)
        }
        self._require_replaceable(digests)
        self.clear_other_run()
        self._append_to_manifest(digests)
        for name in sorted(digests, key=lambda name: order.get(name, -1)):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self._staging / name).replace(self.path / name)
        shutil.rmtree(self._staging)
        self.write_directory = self.path

    def write_files(self, files: Mapping[str, bytes], sync: bool = True) -> None:
        """Write `files` in order, each atomically. `sync` calls fsync on each."""
        if self.write_directory == self.path:
            digests = {name: _compute_digest(content) for name, content in files.items()}
            self._require_replaceable(digests)
            self._append_to_manifest(digests)
        for name, content in files.items():
            write_atomically(self.write_directory / name, content, sync)

    def _require_replaceable(self, digests: Mapping[str, str]) -> None:
        existing = (name for name in digests if os.path.lexists(self.path / name))
        self._require_owned(n for n in existing if not _matches_digest(self.path / n, {digests[n]}))

    def _append_to_manifest(self, digests: Mapping[str, str]) -> None:
        with self.acquire_named_lock():
            if not self._manifest.exists():
                self._write_manifest()
            with self._manifest.open("a") as manifest:  # a full disk may have cut the last line
                manifest.write(_format_manifest_entries(digests.items()))
        for name, digest in digests.items():
            self._digests[name].add(digest)

    def commit_run(self, keep: Collection[str] | None = None) -> None:
        """Commit the run and delete its resume state. If `keep` is set, delete its other files."""
        if self.write_directory == self._staging:
            self._commit_staged_files()
        with self.acquire_named_lock():
            self._digests = self._read_manifest()
            self._remove_files(() if keep is None else self._digests.keys() - {*keep})
            self._write_manifest()
        shutil.rmtree(self._resume_root, ignore_errors=True)

    def delete_outputs(self) -> None:
        """Delete the job's files, and then the directory if it is empty."""
        with self.acquire_lock():
            self.commit_run(keep=())
            self._manifest.unlink()
        if not any(self._manifest.parent.glob("*.jsonl")):
            shutil.rmtree(self._manifest.parent)
        with suppress(OSError):
            self.path.rmdir()

    def _read_manifest(self) -> dict[str, set[str]]:
        """Return the digests of every content that cfimg has written, by file name."""
        digests = defaultdict(set)
        for name, digest in _read_manifest_entries(self._manifest):
            digests[name].add(digest)
        return digests

    def _write_manifest(self) -> None:
        entries = ((name, digest) for name in self._digests for digest in self._digests[name])
        write_atomically(self._manifest, _format_manifest_entries(sorted(entries)).encode())

    def _require_owned(self, names: Iterable[str]) -> None:
        for name in names:
            path = self.path / name
            require(
                not os.path.lexists(path) or self._is_owned(name),
                f"{path} was not written by cfimg or was modified, and is never replaced: "
                "move it, or choose another --out",
            )

    def _is_owned(self, name: str) -> bool:
        # A power failure can leave a file empty.
        digests = self._digests.get(name)
        return bool(digests and _matches_digest(self.path / name, {*digests, _compute_digest(b"")}))

    def _remove_files(self, names: Collection[str]) -> None:
        directories = set()
        for name in sorted(names, key=lambda name: name not in self._names):
            if name != _RUN_KEY and not {"..", "/"} & set(Path(name).parts):
                get_partial_path(self.path / name).unlink(missing_ok=True)
                if self._is_owned(name):
                    (self.path / name).unlink()
                directories |= set(Path(name).parents[:-1])
            del self._digests[name]
        for directory in sorted(directories, reverse=True):
            with suppress(OSError):  # not empty
                (self.path / directory).rmdir()

    def _find_held_locks(self) -> Iterator[str]:
        for lock_path in (self.path / STATE_DIRECTORY).glob("*.seat"):
            try:
                with lock_file(lock_path, wait=False):
                    pass
            except TimeoutError:
                yield lock_path.name


def list_output_files(directory: Path) -> set[Path]:
    """Return the files that cfimg wrote with `directory` as `--out`, to exclude them from data."""
    manifests = directory.glob(f"{STATE_DIRECTORY}/*.jsonl")
    names = {name for path in manifests for name, _ in _read_manifest_entries(path)}
    names = names or list_results_without_manifest(directory)
    return {directory / name for name in names - {_RUN_KEY}}


def _format_manifest_entries(entries: Iterable[tuple[str, str]]) -> str:
    return "".join(f"\n{json.dumps(entry)}" for entry in entries)


def _read_manifest_entries(manifest: Path) -> Iterator[tuple[str, str]]:
    for line in manifest.read_bytes().splitlines() if manifest.exists() else ():
        with suppress(ValueError):
            yield json.loads(line)


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _matches_digest(path: Path, digests: Collection[str]) -> bool:
    is_regular_file = path.is_file() and not path.is_symlink()
    return is_regular_file and _compute_digest(path.read_bytes()) in digests
