"""The options of `cfimg.audit`, and of its command."""

from dataclasses import dataclass

from cfimg.options.fields import DEVICE_HELP, MAX_SEED, CommandOptions, Options, option
from cfimg.options.models import ModelOptions


@dataclass(frozen=True)
class AuditOptions(Options):
    source: str | None = option(None, "only edit images of this class")
    target: str | None = option(None, "only use this target class")
    per_class: int = option(400, "maximum number of images per class", ge=20, le=10_000)
    device: str = option("auto", DEVICE_HELP)
    seed: int = option(0, "random seed", ge=0, le=MAX_SEED)


@dataclass(frozen=True)
class AuditCommandOptions(ModelOptions, AuditOptions, CommandOptions):
    """Find edits that flip the prediction from one class to another."""

    checkpoint: str | None = option(
        None, "a directory from train.py, mnist or fashion-mnist (default)"
    )
    model: str | None = option(None, "instead of a checkpoint: a name, a file or module:factory")
    factory: str | None = option(None, "the module:factory of a checkpoint that runs user code")
    data: str | None = option(None, "path of the checkpoint's dataset, if it has moved")
    images: list[str] = option([], "directories of labeled images; by default the checkpoint's")
    ignore_groups: bool = option(False, "allow a patient or other group in both halves")
    out: str | None = option(None, "output directory; by default a new one in out/")
    overwrite: bool = option(False, "replace the results of another run in --out")
