"""Batches of a split, in an order determined only by the seed and the epoch."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from cfimg.data.splits import Split, create_permutation
from cfimg.runtime.distributed import SINGLE_PROCESS, DistributedContext


def get_epoch_seed(seed: int, epoch: int) -> int:
    return (seed * 100_003 + epoch) % 2**63


class _ShardedBatchSampler(Sampler[Tensor]):
    """Yields this rank's indices of each global batch."""

    def __init__(
        self, sample_count: int, batch_size: int, seed: int | None, distributed: DistributedContext
    ) -> None:
        self.sample_count = sample_count
        self.seed = seed
        self.distributed = distributed
        self.epoch = 0
        # A last batch smaller than the world size is merged into the previous one.
        batch_size = max(batch_size, distributed.world_size)
        self.batch_starts = list(
            range(batch_size, sample_count - distributed.world_size + 1, batch_size)
        )

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.batch_starts) + 1

    def __iter__(self) -> Iterator[Tensor]:
        indices = torch.arange(self.sample_count)
        if self.seed is not None:
            indices = create_permutation(
                self.sample_count, get_epoch_seed(self.seed + 1, self.epoch)
            )
        for batch in indices.tensor_split(self.batch_starts):
            yield batch[self.distributed.rank :: self.distributed.world_size]


class _BatchDataset(Dataset[list[Tensor]]):
    def __init__(self, split: Split) -> None:
        self.split = split

    def __getitem__(self, indices: Tensor) -> list[Tensor]:
        batch = self.split.select(indices)
        return [batch.images, batch.labels]


def create_batch_loader(
    split: Split,
    batch_size: int,
    seed: int | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> DataLoader[Any]:
    """Return a loader of (images, labels) that indexes once per batch, shuffled if `seed` is set.

    Each batch is sharded across ranks without padding, so the step count is that of one process.
    """
    sampler = _ShardedBatchSampler(len(split), batch_size, seed, distributed)
    return DataLoader(
        _BatchDataset(split), batch_size=None, sampler=sampler, generator=torch.Generator()
    )
