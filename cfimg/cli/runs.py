"""The `Run` protocol, and the resources that the runs of one command share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from cfimg import checkpoints
from cfimg.checkpoints import Checkpoint
from cfimg.cli.privacy import Privacy
from cfimg.data.datasets import DatasetSplits, find_source, load_dataset_splits
from cfimg.options import DataOptions, WandbOptions
from cfimg.report.results_directory import Chunk
from cfimg.runtime.distributed import SINGLE_PROCESS, DistributedContext
from cfimg.runtime.files import get_file_signature, hash_json
from cfimg.tracking import Tracker, start_tracking


class ResourceCache:
    def __init__(self, distributed: DistributedContext = SINGLE_PROCESS) -> None:
        self.distributed = distributed
        self._checkpoint: tuple[str, Checkpoint] | None = None
        self._datasets: dict[tuple[str, str], DatasetSplits] = {}

    def load_checkpoint(self, name: str, factory: str | None) -> Checkpoint:
        """Load a checkpoint. Only the latest is cached, since a sweep may load many."""
        manifest = checkpoints.find_checkpoint(name) / checkpoints.MANIFEST
        key = hash_json(get_file_signature(manifest), factory)
        if self._checkpoint is None or self._checkpoint[0] != key:
            self._checkpoint = key, checkpoints.load(name, factory)
        return self._checkpoint[1]

    def load_dataset(self, options: DataOptions) -> DatasetSplits:
        key = options.data, repr(DataOptions.from_dict(vars(options)))
        if key not in self._datasets:
            self._datasets[key] = load_dataset_splits(options, find_source(options))
        return self._datasets[key]

    def load_checkpoint_dataset(
        self, checkpoint: Checkpoint, download: bool, data_path: str | None
    ) -> DatasetSplits:
        """Return the dataset that `checkpoint` was trained on, from `data_path` if that is set."""
        path = data_path or checkpoint.config["data"]
        key = path, repr(checkpoint.get_data_options()) + checkpoint.data_digest
        if key not in self._datasets:
            cached = (data for (origin, _), data in self._datasets.items() if origin == path)
            matches = filter(checkpoint.was_trained_on, cached)
            self._datasets[key] = next(matches, None) or checkpoint.load_data(download, data_path)
        return self._datasets[key]


@dataclass(frozen=True)
class RunResult:
    """A run's metrics, and its counterfactuals, whose paths are relative to `directory`."""

    metrics: dict[str, float]
    results: Chunk
    directory: Path


class Run(Protocol):
    """A train or generate job. Its constructor validates the input and writes nothing.

    `content_hash` is a hash of its options, weights, code and images.
    """

    job_type: str
    content_hash: str
    privacy: Privacy

    def execute(self, tracker: Tracker) -> RunResult: ...


def execute_tracked(
    run: Run, options: WandbOptions, distributed: DistributedContext = SINGLE_PROCESS
) -> RunResult:
    """Execute `run`. If W&B is enabled, rank 0 logs it as one W&B run."""
    options = options if distributed.is_rank_zero else WandbOptions(mode="disabled")
    with start_tracking(options, run.job_type, run.privacy) as tracker:
        result = run.execute(tracker)
        tracker.log_final_metrics(result.metrics)
    return result
