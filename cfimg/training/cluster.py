"""Lightning strategy for a process group that is already initialized."""

import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from cfimg.runtime.distributed import DistributedContext


class _ExternalCluster(LightningEnvironment):
    """Presents each process as a node with one device, whatever the real topology."""

    def __init__(self, distributed: DistributedContext) -> None:
        super().__init__()
        self.distributed = distributed

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.distributed.rank

    def teardown(self) -> None:
        """Do nothing, since the process group outlives each trainer."""


def create_strategy(device: torch.device, distributed: DistributedContext) -> Strategy:
    if distributed.world_size == 1:
        return SingleDeviceStrategy(device)
    return DDPStrategy(parallel_devices=[device], cluster_environment=_ExternalCluster(distributed))
