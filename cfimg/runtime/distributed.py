"""Process groups launched by torchrun or srun, and their collective operations."""

import gc
import importlib
import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cfimg.errors import CfimgError, require
from cfimg.runtime.devices import resolve_model_device

RENDEZVOUS_TIMEOUT = timedelta(seconds=60)
_PROCESS_GROUP_TIMEOUT = timedelta(days=1)  # one rank may decode for hours while the others wait


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank and the world size. All ranks must call collectives in the same order."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def select_device(self, name: str) -> torch.device:
        """Resolve the device `name`, assigning a node's GPUs round-robin by `local_rank`."""
        if self.world_size > 1 and name in ("auto", "cuda") and torch.cuda.is_available():
            torch.cuda.set_device(self.local_rank % torch.cuda.device_count())
        return resolve_model_device(name)

    def shard[Value](self, items: Sequence[Value]) -> Sequence[Value]:
        """Return this rank's shard of `items`. There is no padding, so shards are disjoint."""
        return items[self.rank :: self.world_size]

    def all_gather_object[Value](self, value: Value) -> list[Value]:
        """Return every rank's `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def gather_shards[Value](self, local_shard: Sequence[Value]) -> list[Value]:
        """Return all ranks' shards in the original item order: the inverse of `shard`."""
        shards, size = self.all_gather_object(local_shard), self.world_size
        return [shards[i % size][i // size] for i in range(sum(map(len, shards)))]

    def all_reduce_sum(self, tensor: Tensor) -> None:
        """Sum `tensor` over all ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)

    def run_on_rank_zero[Value](self, function: Callable[[], Value]) -> Value:
        """Call `function` on rank 0 and broadcast its return value to all ranks.

        Raises:
            CfimgError, OSError: On every rank, if `function` raised it on rank 0.
        """
        if self.world_size == 1:
            return function()
        outcome: list[Any] = [None]
        if self.is_rank_zero:
            try:
                outcome[0] = function()
            except (CfimgError, OSError) as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], CfimgError | OSError):
            raise outcome[0]
        return outcome[0]

    @contextmanager
    def enter_on_rank_zero(self, context: AbstractContextManager[None]) -> Iterator[None]:
        """Enter `context`, such as a directory lock, on rank 0 only."""
        with ExitStack() as stack:
            self.run_on_rank_zero(lambda: stack.enter_context(context))
            yield

    def check_one_gpu_per_rank(self, device: torch.device) -> None:
        """Raise if two ranks use the same GPU, which NCCL does not support."""
        if self.world_size > 1 and device.type == "cuda":
            uuid = torch.cuda.get_device_properties(device).uuid
            gpu_count = len(set(self.all_gather_object(f"{socket.gethostname()} {uuid}")))
            require(
                gpu_count == self.world_size,
                f"{self.world_size} processes require one GPU each, got {gpu_count}: "
                "start one for each GPU, or pass --device cpu",
            )


SINGLE_PROCESS = DistributedContext()


def detect_launch_environment() -> DistributedContext:
    """Return this process's rank, from the variables of torchrun or srun."""
    if (cluster := _detect_cluster()) is None:
        return SINGLE_PROCESS
    try:
        local_rank = cluster.local_rank() if {"LOCAL_RANK", "SLURM_LOCALID"} & {*os.environ} else 0
        context = DistributedContext(cluster.global_rank(), cluster.world_size(), local_rank)
    except (KeyError, ValueError) as error:
        raise CfimgError(
            f"a launcher's variable is missing or invalid ({error}): unset them"
        ) from error
    require(
        0 <= context.rank < context.world_size,
        f"rank must be in [0, {context.world_size}), got {context.rank}",
    )
    return context


def _detect_cluster() -> Any:
    """Return Lightning's cluster environment, or None for a process that runs alone."""
    has_ranks = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    # A lone command in a batch script has SLURM_NTASKS too, and `srun --pty` starts one task.
    is_step = os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"
    if not has_ranks and (not is_step or "SLURM_PTY_PORT" in os.environ):
        return None  # without importing Lightning, which takes seconds
    from lightning_fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

    if has_ranks:
        for name in (name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ):
            raise CfimgError(
                f"RANK and WORLD_SIZE are set, but {name} is not: start the command with "
                "torchrun, or unset them to run one process"
            )
        return TorchElasticEnvironment()
    if not SLURMEnvironment.detect():
        return None
    # The constructor raises for `srun --ntasks`, a check that only Lightning's device count needs.
    slurm = SLURMEnvironment.__new__(SLURMEnvironment)
    # Lightning's defaults are per job, but a job's steps may run concurrently on other nodes.
    nodes, step = os.environ.get("SLURM_STEP_NODELIST"), int(os.environ.get("SLURM_STEP_ID", 0))
    address = slurm.resolve_root_node_address(nodes) if nodes else slurm.main_address
    os.environ.setdefault("MASTER_ADDR", address)
    if "MASTER_PORT" not in os.environ:
        os.environ["MASTER_PORT"] = str(slurm.main_port + step % 1000)
    return slurm


def _wait_for_ranks(context: DistributedContext) -> dist.Store:
    """Return the ranks' shared store, once all have connected to it."""
    # A Python signal handler cannot run during this wait.
    handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        store, *_ = next(
            dist.rendezvous("env://", context.rank, context.world_size, timeout=RENDEZVOUS_TIMEOUT)
        )
        store = dist.PrefixStore(f"cfimg/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        store.set(f"rank/{context.rank}", "connected")
        store.wait([f"rank/{rank}" for rank in range(context.world_size)], RENDEZVOUS_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise CfimgError(
            f"not all {context.world_size} processes reached {os.environ['MASTER_ADDR']}:"
            f"{os.environ['MASTER_PORT']} within {RENDEZVOUS_TIMEOUT.seconds} s: start them "
            "together, or unset WORLD_SIZE and SLURM_STEP_NUM_TASKS to run one process"
        ) from error
    finally:
        signal.signal(signal.SIGTERM, handler)
    store.set_timeout(_PROCESS_GROUP_TIMEOUT)
    return store


@contextmanager
def init_distributed() -> Iterator[DistributedContext]:
    """Initialize the process group if the world size exceeds 1, and destroy it on exit.

    No reference to the group may remain afterwards: its threads would outlive the interpreter, and
    abort the process when they free a tensor.
    """
    context = detect_launch_environment()
    if context.world_size == 1:
        yield context
        return
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    # If imported after initialization, its default arguments would reference the group.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group(
        backend,
        store=_wait_for_ranks(context),
        rank=context.rank,
        world_size=context.world_size,
        timeout=_PROCESS_GROUP_TIMEOUT,
    )
    try:
        yield context
    finally:
        gc.collect()  # a finished trainer references the group through a cycle
        dist.destroy_process_group()
