"""The options of `cfimg.repair`, and of its command."""

from dataclasses import dataclass

from cfimg.errors import require
from cfimg.options.fields import DEVICE_HELP, MAX_SEED, CommandOptions, Options, option
from cfimg.options.training import MAX_BATCH_SIZE, MAX_EPOCHS


@dataclass(frozen=True)
class RepairOptions(Options):
    epochs: int | None = option(
        None, "passes over the images; by default at least 2, and 750 steps", ge=1, le=MAX_EPOCHS
    )
    lr: float | None = option(
        None, "AdamW's peak learning rate; by default lower for a larger model", gt=0
    )
    consistency: float = option(
        1.0, "weight of the penalty on logits that change with the cue", ge=0, le=1000
    )
    batch_size: int = option(16, "images per step, each edited twice", ge=1, le=MAX_BATCH_SIZE)
    device: str = option("auto", DEVICE_HELP)
    seed: int = option(0, "random seed", ge=0, le=MAX_SEED)


@dataclass(frozen=True)
class RepairCommandOptions(RepairOptions, CommandOptions):
    """Fine-tune a copy of a checkpoint's classifier to ignore chosen findings."""

    checkpoint: str | None = option(None, "the audited checkpoint, which is not changed")
    audit: str | None = option(None, "the output directory of cfimg audit")
    findings: list[int] = option([], "the audit's numbers of the cues to ignore", ge=1)
    model: str | None = option(None, "not supported: only a checkpoint can be stored")
    factory: str | None = option(None, "the module:factory of a checkpoint that runs user code")
    data: str | None = option(None, "path of the checkpoint's dataset, if it has moved")
    out: str | None = option(None, "the new checkpoint; by default checkpoints/NAME-repaired")
    overwrite: bool = option(False, "replace a finished checkpoint in --out")

    def require_inputs(self) -> None:
        require(
            self.model is None,
            "a --model cannot be stored with its repair: make a checkpoint of it with cfimg train "
            "--classifier.weights, or call cfimg.repair in Python",
        )
        for name in ("checkpoint", "audit"):
            require(getattr(self, name), f"repair requires --{name}")
        require(
            self.findings,
            "repair requires --findings, such as --findings 1 2: choose those that are shortcuts, "
            "since a finding may be the true signal",
        )
