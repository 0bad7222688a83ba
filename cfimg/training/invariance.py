"""The Lightning module that trains a classifier to ignore cues."""

from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.nn import functional

from cfimg.data.pixels import quantize, to_float
from cfimg.edits.edit import Intervention
from cfimg.errors import require
from cfimg.models.adapter import ModelAdapter
from cfimg.training.loop import create_one_cycle_adamw

_WEIGHT_DECAY, _EPSILON = 0.05, 0.5

# Alternative edits of one cue, each with its target class.
Cue = Sequence[tuple[Intervention, int]]


class InvarianceModule(LightningModule):
    """Trains on two views of each image, a and b, in which every cue is opposite.

        loss = (CE(z_a, y) + CE(z_b, y)) / 2 + consistency · √(‖z_a − z_b‖² + ε²)

    The logits z are centered, and CE is class-balanced. Every class then shows each cue in half of
    its views, whatever the data's correlation is. The second term covers what an edit cannot
    undo, such as noise. It is not squared, so that its first gradients do not erase the features.
    """

    def __init__(
        self,
        classifier: ModelAdapter,
        cues: Sequence[Cue],
        counts: Tensor,
        lr: float,
        consistency: float,
    ) -> None:
        super().__init__()
        self.network, self._classifier = classifier.module, classifier
        self._cues, self._lr, self._consistency = cues, lr, consistency
        self._weights = counts[counts > 0].float().mean() / counts.clamp_min(1)

    def transfer_batch_to_device(self, batch: Any, *_: Any, **__: Any) -> Any:
        """Keep the batch on the CPU, where edits run. The adapter moves it."""
        return batch

    def training_step(self, batch: list[Tensor]) -> Tensor:
        views, labels = to_float(batch[0]).repeat(2, 1, 1, 1), batch[1].repeat(2)
        for cue in self._cues:
            intervention, target = cue[int(torch.randint(len(cue), ()))]
            shows_cue = torch.rand(len(batch[0])) < 0.5
            views = intervention(views, labels == target, torch.cat([shows_cue, ~shows_cue]))
            views = quantize(views.clamp(0, 1))
        logits = self._classifier.compute_outputs(views)
        losses = functional.cross_entropy(logits, labels.to(logits.device), reduction="none")
        first, second = (logits - logits.mean(1, keepdim=True)).chunk(2)
        penalties = ((first - second).square().sum(1) + _EPSILON**2).sqrt().repeat(2)
        loss = (
            self._weights[labels].to(logits.device) * (losses + self._consistency * penalties)
        ).mean()
        require(loss.isfinite(), f"repair diverged at lr={self._lr:.2g}: lower lr")
        return loss

    def configure_optimizers(self) -> Any:
        return create_one_cycle_adamw(self, self._lr, _WEIGHT_DECAY)
