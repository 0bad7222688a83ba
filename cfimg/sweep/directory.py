"""A sweep's output directory, to which several shards may write concurrently."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from cfimg.errors import require
from cfimg.migrations import migrate_trial_record
from cfimg.report.rows import Row
from cfimg.runtime.files import read_json_if_intact
from cfimg.runtime.outputs import OutputDirectory
from cfimg.sweep.plan import SweepPlan

SWEEP_FILES = ("sweep.csv", "tradeoff.png", "report.html")
# (subdirectory, job) for each output that a trial's command may have written.
_TRIAL_OUTPUTS = (("check", "generate"), ("", "generate"), ("", "train"))


@dataclass(frozen=True)
class TrialRecord:
    """The outcome of a trial. The field names are the keys of trial.json.

    Attributes:
        version: The hash of the trial's run.
        measures: The mean of each metric.
        rows: The rows of results.csv, whose paths are relative to `place`.
        place: The trial's results directory, relative to the sweep's.
    """

    number: int
    version: str = ""
    measures: dict[str, float] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    place: str = ""
    seconds: float | None = None
    error: str = ""


class SweepDirectory(OutputDirectory):
    """Each trial's command writes its own subdirectory, which has a separate manifest."""

    def __init__(self, path: Path, plan: SweepPlan, overwrite: bool) -> None:
        records = [f"trials/{p.parent.name}/{p.name}" for p in path.glob("trials/*/trial.json")]
        super().__init__(path, "sweep", plan.content_hash, [*SWEEP_FILES, *records[:1]], overwrite)

    def replace_other_sweep(self, inputs: Collection[Path]) -> None:
        """Delete the trials of another sweep, or raise if they contain one of `inputs`."""
        with self.acquire_named_lock("summary"):
            self.check_writable()
            for path in inputs if self.is_another_run else ():
                require(
                    not path.resolve().is_relative_to(self.path.resolve() / "trials"),
                    f"the input {path} is a result in {self.path}, which this sweep would "
                    "replace: choose another --out",
                )
            for trial in self.path.glob("trials/[0-9]*/") if self.is_another_run else ():
                for subdirectory, job in _TRIAL_OUTPUTS:
                    if (trial / subdirectory).is_dir():
                        OutputDirectory(trial / subdirectory, job).delete_outputs()
            self.clear_other_run()

    def get_trial_path(self, number: int) -> Path:
        return self.path / format_trial_directory(number)

    def load_record(self, number: int) -> TrialRecord | None:
        """Return the trial's record, or None if it has not ended."""
        fields = read_json_if_intact(self.get_trial_path(number) / "trial.json")
        return TrialRecord(**migrate_trial_record(fields)) if fields else None

    def clear_record(self, number: int) -> None:
        self.write_files({f"{format_trial_directory(number)}/trial.json": b"null"})

    def save_record(self, record: TrialRecord, stdout: str = "") -> None:
        log = (stdout or record.error).encode(errors="backslashreplace")
        files = {"log.txt": log, "trial.json": json.dumps(vars(record)).encode()}
        directory = format_trial_directory(record.number)
        self.write_files({f"{directory}/{name}": content for name, content in files.items()})


def format_trial_directory(number: int) -> str:
    return f"trials/{number:04d}"
