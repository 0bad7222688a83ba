"""Training a classifier or a regressor, with early stopping on a validation metric."""

import copy
import math
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from cfimg.data.pixels import to_float
from cfimg.options import NetworkOptions
from cfimg.training.evaluation import compute_recall
from cfimg.training.loop import create_one_cycle_adamw

# The last three quarters of training rarely remove more than a quarter of the errors.
_MAX_ERROR_RATIO, _ERROR_TOLERANCE = 4 / 3, 0.03


class ClassifierModule(LightningModule):
    """Class-balanced cross-entropy training on uint8 images or float features.

    After fitting, `network` has the weights of the epoch with the highest validation balanced
    accuracy. Ties are broken by the lower validation loss. Training stops after a quarter of the
    epochs if the error is far above that of an alternative with `baseline_accuracy`.
    """

    weights: Tensor

    def __init__(
        self,
        network: nn.Module,
        class_counts: Tensor,
        options: NetworkOptions,
        baseline_accuracy: float = 0.0,
    ) -> None:
        super().__init__()
        self._baseline_error = 1 - baseline_accuracy if baseline_accuracy else math.inf
        self.network = network
        self.options = options
        self.register_buffer("weights", class_counts.float().mean() / class_counts.clamp_min(1))
        self._best: dict[str, Any] = {"score": (-torch.inf, 0.0), "epoch": 0, "state": None}
        self._validation_outputs: list[tuple[Tensor, Tensor]] = []

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, labels = batch
        if inputs.dtype == torch.uint8:
            inputs = self._augment_images(to_float(inputs))
        return self._compute_loss(self.network(inputs), labels)

    def _compute_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs, labels, self.weights)

    def _compute_score(self, outputs: Tensor, labels: Tensor) -> float:
        """Log the validation metric, and return it with the sign for which higher is better."""
        accuracy = float(compute_recall(outputs.argmax(1), labels, len(self.weights)).nanmean())
        self.log("validation balanced accuracy", accuracy)
        return accuracy

    def _augment_images(self, images: Tensor) -> Tensor:
        if shift := self.options.shift:
            top, left = torch.randint(2 * shift + 1, (2,)).tolist()
            padded = nn.functional.pad(images, [shift] * 4, mode="replicate")
            images = padded[..., top : top + images.shape[2], left : left + images.shape[3]]
        if noise := self.options.noise:
            noise_std = noise * torch.rand(len(images), 1, 1, 1, device=self.device)
            images = images.addcmul(torch.randn_like(images), noise_std).clamp_(0, 1)
        return images

    def validation_step(self, batch: list[Tensor]) -> None:
        inputs, labels = batch
        inputs = to_float(inputs) if inputs.dtype == torch.uint8 else inputs
        self._validation_outputs.append((self.network(inputs), labels))

    def on_validation_epoch_end(self) -> None:
        logits, labels = (torch.cat(parts) for parts in zip(*self._validation_outputs, strict=True))
        self._validation_outputs.clear()
        score = (self._compute_score(logits, labels), -float(self._compute_loss(logits, labels)))
        score = self.trainer.strategy.broadcast(score)  # so that all ranks stop together
        if score > self._best["score"]:
            state = copy.deepcopy(self.network.state_dict())
            self._best = {"score": score, "epoch": self.current_epoch, "state": state}
        # Count stalled epochs only in the second half, when the learning rate is low.
        stall_start_epoch = max(self._best["epoch"], (self.trainer.max_epochs or 0) // 2)
        if self.current_epoch - stall_start_epoch >= self.options.patience:
            self.trainer.should_stop = True
        if self.current_epoch == (self.trainer.max_epochs or 0) // 4:
            max_error = _MAX_ERROR_RATIO * self._baseline_error + _ERROR_TOLERANCE
            self.trainer.should_stop |= 1 - self._best["score"][0] > max_error

    def on_fit_end(self) -> None:
        if self._best["state"] is not None:
            self.network.load_state_dict(self._best["state"])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["best"] = self._best

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._best = checkpoint["best"]

    def configure_optimizers(self) -> Any:
        return create_one_cycle_adamw(self, self.options.lr, self.options.weight_decay)


class RegressorModule(ClassifierModule):
    """Least-squares training on standardized labels, which keeps the lowest validation MAE."""

    def __init__(self, network: nn.Module, label_std: float, options: NetworkOptions) -> None:
        super().__init__(network, torch.ones(1), options)
        self._label_std = label_std

    def _compute_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.mse_loss(outputs[:, 0], labels)

    def _compute_score(self, outputs: Tensor, labels: Tensor) -> float:
        error = self._label_std * float(nn.functional.l1_loss(outputs[:, 0], labels))
        self.log("validation MAE", error)
        return -error
