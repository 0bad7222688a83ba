"""The device, seed and process group of a training run, and its cache for resuming."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from tqdm import tqdm

from cfimg.checkpoints.storage import serialize_tensors
from cfimg.data.pixels import to_float
from cfimg.data.splits import Split
from cfimg.priors.fitting import get_rows_per_chunk
from cfimg.runtime.distributed import SINGLE_PROCESS, DistributedContext
from cfimg.runtime.files import write_atomically
from cfimg.tracking import Tracker
from cfimg.training.batches import create_batch_loader

Task = Callable[[], dict[str, Tensor]]


@dataclass(frozen=True)
class Job:
    """The context of a training run. Finished results are cached in `directory`, if it is set."""

    device: torch.device
    seed: int
    directory: Path | None = None
    distributed: DistributedContext = SINGLE_PROCESS
    tracker: Tracker = field(default_factory=Tracker)

    def run_cached(self, name: str, task: Task) -> dict[str, Tensor]:
        """Return the tensors of `task`, from the cache if an interrupted run finished it.

        Every rank calls `task`, and all receive the tensors of rank 0.
        """
        if self.directory is None:
            return task()
        path = self.directory / f"{name}.safetensors"
        if not self.distributed.run_on_rank_zero(path.exists):
            tensors = task()
            self.distributed.run_on_rank_zero(
                lambda: write_atomically(path, serialize_tensors(tensors))
            )
        return safetensors.torch.load(self.distributed.run_on_rank_zero(path.read_bytes))

    def run_cached_sharded(self, tasks: Iterable[tuple[str, Task]]) -> list[dict[str, Tensor]]:
        """Apply `run_cached` to independent (name, task) pairs, sharded across ranks."""
        local_job = replace(self, distributed=SINGLE_PROCESS)
        shard = self.distributed.shard(list(tasks))
        progress_bar = tqdm(shard, leave=False, delay=1, disable=None)
        return self.distributed.gather_shards(
            [local_job.run_cached(name, task) for name, task in progress_bar]
        )

    def iterate_batches(self, data: Split) -> Iterator[tuple[Tensor, Tensor]]:
        loader = create_batch_loader(
            data,
            get_rows_per_chunk(prod(data.shape)) * self.distributed.world_size,
            distributed=self.distributed,
        )
        for inputs, labels in tqdm(loader, "fitting", leave=False, delay=1, disable=None):
            yield to_float(inputs.to(self.device)), labels.to(self.device)
