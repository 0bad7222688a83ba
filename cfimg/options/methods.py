"""The options of `explain` itself, and those of the built-in methods and searches."""

from dataclasses import dataclass
from typing import Any

from cfimg.options.fields import DEVICE_HELP, MAX_SEED, Options, option

_MAX_STEPS = 100_000
_MAX_BATCH_SIZE = 2**20


@dataclass(frozen=True)
class ExplainOptions(Options):
    """The options common to all methods and searches."""

    confidence: float | None = option(
        None,
        "minimum p(target) of a valid counterfactual; by default what real images of the target "
        "class reach, up to 0.99",
        gt=0,
        lt=1,
    )
    trim: bool = option(
        False, "restrict each change to the smallest smooth region that stays valid"
    )
    precision: str = option(
        "auto",
        "precision of the search's gradients; validity is always evaluated in float32",
        choices=("auto", "float32", "bfloat16"),
    )
    batch_size: int | None = option(
        None, "images per classifier call; by default from the model", ge=1, le=_MAX_BATCH_SIZE
    )
    chunk_size: int | None = option(
        None, "images optimized together; by default a few batches", ge=1, le=_MAX_BATCH_SIZE
    )
    device: str = option("auto", DEVICE_HELP)
    seed: int = option(0, "random seed", ge=0, le=MAX_SEED)


def _create_alpha_option(*compared: float) -> Any:
    help_text = "correlation between the reference and its counterfactual, from 0 to 1"
    return option(compared[0], help_text, ge=0, le=1, label="α = {:g}", compared=compared)


@dataclass(frozen=True)
class JointOptions(Options):
    alpha: float = _create_alpha_option(0.99, 0.3)


@dataclass(frozen=True)
class CorrelationOptions(Options):
    alpha: float = _create_alpha_option(0.8)


def _create_headroom_option(default: float) -> Any:
    return option(default, "target margin above the confidence, in log-odds", ge=0, le=100)


@dataclass(frozen=True)
class ClassOptions(CorrelationOptions):
    # Headroom gains more oracle agreement per unit of L2 than a lower alpha does.
    headroom: float = _create_headroom_option(4.0)


@dataclass(frozen=True)
class MultiSampleOptions(Options):
    """A search whose options include these returns `count` adjacent rows per reference."""

    count: int = option(1, "counterfactuals per reference", ge=1, le=100_000)


@dataclass(frozen=True)
class StepOptions(Options):
    steps: int | None = option(
        None, "steps per image; the default depends on the search", ge=1, le=_MAX_STEPS
    )


@dataclass(frozen=True)
class AdamOptions(StepOptions):
    extra_steps: int = option(
        300, "additional steps for an image that is not valid yet", ge=0, le=_MAX_STEPS
    )


@dataclass(frozen=True)
class DiffusionOptions(StepOptions, MultiSampleOptions):
    # Guidance decays over the last 4 log-odds, so most images end with a margin of 4 to 5.
    headroom: float = _create_headroom_option(6.4)


@dataclass(frozen=True)
class GraftOptions(MultiSampleOptions):
    donors: int = option(8, "candidate donor images that the classifier ranks", ge=1, le=256)
    headroom: float = _create_headroom_option(4.0)


@dataclass(frozen=True)
class RobustOptions(AdamOptions):
    robust: float | None = option(
        None,
        "RMS size of a change that is robust to small affine transforms; selects that method",
        gt=0,
        le=1,
        label="RMS {:g}",
    )
    flips: bool = option(False, "also require robustness to a horizontal flip")


@dataclass(frozen=True)
class PaperAdamOptions(StepOptions):
    loss_weight: float = option(1000.0, "weight of the log-loss against the distance", gt=0)


@dataclass(frozen=True)
class SampleOptions(AdamOptions, MultiSampleOptions):
    pass


@dataclass(frozen=True)
class DiceOptions(AdamOptions, MultiSampleOptions):
    diversity_weight: float = option(1.0, "weight of det K, against 0.5 for the distance", ge=0)


@dataclass(frozen=True)
class FaceOptions(MultiSampleOptions):
    neighbours: int = option(20, "edges per node of the graph", ge=1, le=1000)
    nodes: int = option(5000, "maximum samples in the graph", ge=1, le=200_000)


@dataclass(frozen=True)
class SpheresOptions(MultiSampleOptions):
    draws: int = option(128, "points sampled per layer", ge=1, le=2**16)
