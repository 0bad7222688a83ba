"""A Lightning module that trains any network on a loss function."""

from collections.abc import Callable
from typing import Any

from pytorch_lightning import LightningModule
from torch import Tensor, nn

from cfimg.data.pixels import to_float
from cfimg.training.loop import create_one_cycle_adamw, create_optimizer_config


class LossModule(LightningModule):
    def __init__(
        self,
        network: nn.Module,
        loss: Callable[[Tensor, Tensor], Tensor],
        lr: float,
        create_optimizer: Callable[[int], Any] | None,
        step_count: int,
    ) -> None:
        super().__init__()
        self.step_count = step_count
        self.network, self.loss, self.lr, self.create_optimizer = (
            network,
            loss,
            lr,
            create_optimizer,
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.loss(to_float(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        if self.create_optimizer is None:
            return create_one_cycle_adamw(self, self.lr, weight_decay=0.0, steps=self.step_count)
        return create_optimizer_config(*self.create_optimizer(self.step_count))
