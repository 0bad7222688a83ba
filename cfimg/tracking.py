"""Logging to Weights & Biases. wandb is imported only if logging is enabled."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from PIL import Image

from cfimg.errors import CfimgError, require
from cfimg.options import WandbOptions

# By default wandb also sends the command line, console output, working directory and git remote,
# all of which contain file names.
_PRIVACY_SETTINGS: dict[str, Any] = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "save_code": False,
    "program": "cfimg",
    "x_disable_meta": True,
    "x_save_requirements": False,
}


class AllowList(Protocol):
    """Which of a run's text may be logged, and whether its images and weights are public."""

    @property
    def is_public_run(self) -> bool: ...

    def is_public_value(self, name: str, text: str) -> bool: ...

    def is_public_name(self, name: str) -> bool: ...


@contextmanager
def _warn_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises many types, and none may abort the run
        print("warning: W&B logging failed:", *str(error).split(), file=sys.stderr)


class Tracker:
    """Wraps a W&B run, or does nothing if `run` is None. Logging errors become warnings.

    `media` says whether images and checkpoints are logged. Names and values that are not on the
    `allow_list` are replaced; without one, all text is logged.
    """

    def __init__(
        self, run: Any = None, media: bool = False, allow_list: AllowList | None = None
    ) -> None:
        self._run, self._allow_list = run, allow_list
        self.logs_media = media and run is not None
        self._defined_metrics: set[str] = set()
        self._aliases: dict[str, str] = {}

    @_warn_on_error()
    def log_config(self, config: Mapping[str, Any]) -> None:
        if self._run:
            self._run.config.update(self._redact_value("", config), allow_val_change=True)

    def _redact_value(self, name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {
                self._redact_name(k, "option"): self._redact_value(k, v) for k, v in value.items()
            }
        items = value if isinstance(value, list) else [value]
        texts = (str(item) for item in items if not isinstance(item, int | float | None))
        if self._allow_list and not all(self._allow_list.is_public_value(name, t) for t in texts):
            return "(private)"
        return items[0] if len(items) == 1 else value  # W&B plots against numbers, not lists

    def _redact_name(self, name: str, kind: str = "custom") -> str:
        """Return the name if it is public, or else `KIND-N`, numbered in order of first use."""
        if self._allow_list is None or self._allow_list.is_public_name(name):
            return name
        count = sum(alias.startswith(kind) for alias in self._aliases.values())
        return self._aliases.setdefault(f"{kind} {name}", f"{kind}-{count + 1}")

    @_warn_on_error()
    def log_metrics(
        self, prefix: str, step_name: str, step: int, values: Mapping[str, float]
    ) -> None:
        """Log each of `values` as `prefix/name`, against the x-axis `step_name` (such as epoch)."""
        if self._run:
            prefix = self._redact_name(prefix)
            for name in {f"{prefix}/{key}" for key in values} - self._defined_metrics:
                self._defined_metrics.add(name)
                self._run.define_metric(name, step_metric=f"{prefix}/{step_name}")
            self._run.log({f"{prefix}/{k}": v for k, v in {step_name: step, **values}.items()})

    @_warn_on_error()
    def log_final_metrics(self, values: Mapping[str, float]) -> None:
        """Log final metrics to the history, from which a sweep reads its objective."""
        if self._run:
            self._run.log({self._redact_prefix(key): value for key, value in values.items()})

    def _redact_prefix(self, key: str) -> str:
        prefix, separator, metric = key.rpartition("/")
        return self._redact_name(prefix) + separator + metric if separator else key

    @_warn_on_error()
    def log_table(self, name: str, rows: Iterator[Mapping[str, Any]]) -> None:
        """Log `rows`, whose cells may be images. They are consumed only if media are logged."""
        if self.logs_media:
            import wandb

            records = list(rows)
            cells: list[Any] = [
                [wandb.Image(v) if isinstance(v, Image.Image) else v for v in row.values()]
                for row in records
            ]
            table = wandb.Table(columns=[*records[0]], data=cells)
            artifact = wandb.Artifact(f"run-{self._run.id}-{name}", "results")
            artifact.add(table, name)
            self._log_artifact(artifact)
            self._run.log({name: table})

    @_warn_on_error()
    def log_checkpoint(self, files: Sequence[Path]) -> None:
        if self.logs_media:
            import wandb

            artifact = wandb.Artifact(f"checkpoint-{self._run.id}", "model")
            for path in files:
                artifact.add_file(str(path))
            self._log_artifact(artifact)

    def _log_artifact(self, artifact: Any) -> None:
        if self._run.offline:
            # wandb stages files outside the run directory by absolute path, so a copied run would
            # not contain them.
            for entry in artifact.manifest.entries.values():
                staged_path, entry.local_path = entry.local_path, f"{artifact.name}/{entry.path}"
                destination = Path(self._run.dir).parent / entry.local_path
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(staged_path, destination)
        self._run.log_artifact(artifact)

    @_warn_on_error()
    def finish_run(self, exit_code: int) -> None:
        if self._run:
            self._run.finish(exit_code)
            if self._run.offline:
                print(f"To upload: cd {Path(self._run.dir).parent} && wandb sync .")


def require_login(options: WandbOptions) -> None:
    """Raise if an online run has no API key, or if --wandb options are set without a mode."""
    for name in options.get_non_default_names():
        if name != "media" and not options.get_requested_mode():
            raise CfimgError(f"--wandb.{name} has no effect without --wandb.mode: add that")
    if options.resolve_mode() in ("disabled", "offline", "dryrun"):
        return
    with _import_wandb() as wandb:
        wandb.setup(wandb.Settings(mode="online"))
        require(
            wandb.login(prompt=False, verify=False),
            "W&B has no login: run `wandb login`, set WANDB_API_KEY, or pass --wandb.mode offline",
        )


@contextmanager
def start_tracking(
    options: WandbOptions, job_type: str, allow_list: AllowList
) -> Iterator[Tracker]:
    """Yield a `Tracker` for a new run, or a no-op one if logging is disabled."""
    mode = options.resolve_mode()
    if mode == "disabled":
        yield Tracker()
        return
    require_login(options)
    with _import_wandb() as wandb:
        run = wandb.init(
            mode=mode,
            project=options.project or os.environ.get("WANDB_PROJECT") or "cfimg",
            entity=options.entity,
            name=options.name,
            group=options.group,
            job_type=job_type,
            settings=wandb.Settings(**_PRIVACY_SETTINGS, silent=mode != "online", quiet=True),
        )
    if options.media == "all":
        tracker = Tracker(run, media=True)
    else:
        tracker = Tracker(run, options.media == "public" and allow_list.is_public_run, allow_list)
    exit_code = 1
    try:
        yield tracker
        exit_code = 0
    finally:
        tracker.finish_run(exit_code)


@contextmanager
def _import_wandb() -> Iterator[Any]:
    # Otherwise the client sends crash reports, even from an offline run.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        yield wandb
    except CfimgError:
        raise
    except (wandb.Error, ValueError) as error:
        raise CfimgError(
            f"cannot start W&B ({error}): check the login and the WANDB_ variables, "
            "or pass --wandb.mode offline"
        ) from error
