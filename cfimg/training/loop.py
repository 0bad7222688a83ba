"""The resumable Lightning training loop, and the default optimizer."""

import io
import logging
import math
import signal
import statistics
import threading
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch import Tensor
from torch.utils.data import DataLoader

from cfimg.errors import require
from cfimg.runtime.devices import seed_generators
from cfimg.runtime.files import write_atomically
from cfimg.runtime.signals import Terminated
from cfimg.training.batches import get_epoch_seed
from cfimg.training.cluster import create_strategy
from cfimg.training.job import Job

_WARMUP_STEPS, _TIMED_STEPS = 5, 25


def fit_module(
    job: Job,
    name: str,
    module: LightningModule,
    epochs: int,
    train: DataLoader[Any],
    validation: DataLoader[Any] | None = None,
    steps: int | None = None,
) -> None:
    """Train `module` for `epochs`, or at most `steps`. It ends on the CPU, in evaluation mode.

    Resuming from the last complete epoch gives bit-identical weights. Multiple ranks use DDP.
    """
    distributed, checkpoint_path = job.distributed, job.directory and job.directory / f"{name}.ckpt"
    is_resuming = checkpoint_path is not None and distributed.run_on_rank_zero(
        checkpoint_path.exists
    )
    if is_resuming:
        print(f"{name}: resuming", flush=True)
    for logger in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(logger).setLevel(logging.WARNING)
    # Under Slurm, Lightning resumes from any hpc_ckpt_*.ckpt in its root directory.
    with warnings.catch_warnings(), TemporaryDirectory() as root_directory:
        # Lightning's warnings on workers, optimizers and unused GPUs do not apply to cfimg's users.
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        trainer = Trainer(
            accelerator=job.device.type,
            strategy=create_strategy(job.device, distributed),
            num_nodes=distributed.world_size,
            use_distributed_sampler=False,
            devices=[job.device.index] if job.device.type == "cuda" else 1,
            max_epochs=epochs,
            default_root_dir=root_directory,
            callbacks=[_EpochCallback(name, job, checkpoint_path, steps)],
            # A single process must not infer a process group from Slurm's variables.
            plugins=[
                _AtomicCheckpoints(),
                *([] if distributed.world_size > 1 else [LightningEnvironment()]),
            ],
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            num_sanity_val_steps=0,
        )
        resume_from = checkpoint_path if is_resuming else None
        try:
            trainer.fit(module, train, validation, ckpt_path=resume_from, weights_only=True)
        except SIGTERMException:  # which would exit with status 0
            raise Terminated from None
        except SystemExit as exit_error:  # Lightning converts KeyboardInterrupt to this
            raise exit_error.__context__ or exit_error from None
    module.eval()


class _EpochCallback(Callback):
    """Seeds each epoch, and prints progress and saves a checkpoint at its end."""

    def __init__(
        self, name: str, job: Job, checkpoint_path: Path | None, max_steps: int | None
    ) -> None:
        self.name, self.job, self.checkpoint_path, self.max_steps = (
            name,
            job,
            checkpoint_path,
            max_steps,
        )
        self.start_time = time.perf_counter()
        self.last_print_time, self.step_count = -math.inf, 0
        self.losses: list[Tensor] = []

    def setup(self, *_: Any, **__: Any) -> None:
        self.sigterm_handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, *_: Any) -> None:
        # Lightning's own handler starts a broadcast, which deadlocks ranks inside a collective.
        if callable(self.sigterm_handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.sigterm_handler)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        seed = get_epoch_seed(self.job.seed, trainer.current_epoch)
        seed_generators(seed ^ (self.job.distributed.rank << 48), self.job.device)

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        if outputs:  # LightningModule.log would add a fifth to a small network's step
            self.losses.append(outputs["loss"])
        # With Trainer(max_steps=), a resumed run would repeat its last epoch's seed.
        if self.max_steps:
            trainer.should_stop |= trainer.global_step >= self.max_steps
            if self.checkpoint_path:  # a prior component, fitted by train.py
                self._print_time_estimate(trainer.global_step, self.max_steps)

    def _print_time_estimate(self, step: int, max_steps: int) -> None:
        """Print the estimated remaining time, once `_TIMED_STEPS` steps have been timed."""
        self.step_count += 1
        if self.step_count == _WARMUP_STEPS:
            self.warmup_end_time = time.perf_counter()
        if self.step_count == _WARMUP_STEPS + _TIMED_STEPS:
            seconds = (
                (time.perf_counter() - self.warmup_end_time) / _TIMED_STEPS * (max_steps - step)
            )
            remaining = f"{seconds / 60:.0f} min" if seconds > 90 else f"{seconds:.0f} s"
            skip_hint = f"--{self.name}.epochs 0 skips it"
            print(
                f"{self.name}: {max_steps:,} steps, about {remaining} more; {skip_hint}", flush=True
            )

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        local_metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        if self.losses:
            local_metrics["loss"], self.losses = float(torch.stack(self.losses).mean()), []
        gathered = self.job.distributed.all_gather_object(
            (local_metrics, time.perf_counter() - self.start_time)
        )
        metrics = {
            name: statistics.fmean(values[name] for values, _ in gathered) for name in local_metrics
        }
        require(
            all(map(math.isfinite, metrics.values())),
            f"training the {self.name} diverged: lower --{self.name}.lr",
        )
        epoch, seconds = trainer.current_epoch + 1, gathered[0][1]
        if metrics:
            self.job.tracker.log_metrics(self.name, "epoch", epoch, metrics)
        is_last_epoch = trainer.should_stop or epoch == trainer.max_epochs
        if not is_last_epoch and seconds - self.last_print_time < 2:
            return
        self.last_print_time = seconds
        if self.checkpoint_path and not is_last_epoch:
            trainer.save_checkpoint(self.checkpoint_path, weights_only=False)
        values = "".join(f", {name} {value:.4f}" for name, value in sorted(metrics.items()))
        print(f"{self.name} {epoch}/{trainer.max_epochs}{values}, {seconds:.0f} s", flush=True)


class _AtomicCheckpoints(TorchCheckpointIO):
    """Lightning's own writer is not atomic across file systems."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        write_atomically(Path(path), buffer.getvalue())


def create_one_cycle_adamw(
    module: LightningModule, lr: float, weight_decay: float, steps: int = 0
) -> dict[str, Any]:
    optimizer = torch.optim.AdamW(module.parameters(), lr, weight_decay=weight_decay, fused=True)
    steps = steps or int(module.trainer.estimated_stepping_batches)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=max(steps, 10))
    return create_optimizer_config(optimizer, scheduler)


def create_optimizer_config(optimizer: torch.optim.Optimizer, scheduler: Any) -> dict[str, Any]:
    """Return the Lightning optimizer config that advances `scheduler` after every step."""
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
