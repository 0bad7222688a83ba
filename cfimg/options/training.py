"""The options of train.py. None values are inferred from the data.

The registry adds those of every prior component.
"""

import math
import re
from dataclasses import dataclass, field

from cfimg.errors import require
from cfimg.options.fields import DEVICE_HELP, MAX_SEED, CommandOptions, Options, option
from cfimg.options.tracking import WandbOptions
from cfimg.runtime.limits import MAX_IMAGES, check_image_size

INCEPTION_ARCHITECTURES = ("torchvision/inception_v3", "torchvision/googlenet")
MAX_BATCH_SIZE, MAX_EPOCHS = 2**16, 100_000
PLUGINS_HELP = "modules or .py files that register methods, searches or prior components"
# With a crop mode, the image is scaled by 1 / fraction. A fraction above 1 pads it.
CROP_FRACTION_RANGE = (0.1, 2)
_MAX_STD = 10  # a larger value indicates pixels in [0, 255]
_LABEL_POLICIES = ("negative", "positive", "skip")
INTERPOLATIONS = ("bicubic", "bilinear", "nearest", "lanczos", "box", "hamming")


def require_normalization(mean: list[float], std: list[float]) -> None:
    require(
        {len(mean), len(std)} <= {0, 1, 3},
        f"mean and std must each have one value or three, got mean={mean} and std={std}",
    )
    require(
        all(abs(value) <= 1 for value in mean) and all(value < _MAX_STD for value in std),
        f"mean and std apply to pixels in [0, 1], got mean={mean} and std={std}: "
        "if they are for 0 to 255, divide both by 255",
    )


def require_size_and_crop(
    size: list[int], crop: str | None, crop_range: tuple[float, float]
) -> None:
    if size:
        require(len(size) <= 2, f"size must be one side length, or height and width, got {size}")
        check_image_size(size[0], size[-1])
    fraction, (lower, upper) = str(crop), crop_range
    require(
        crop in (None, "none")
        or (re.fullmatch(r"\d+\.?\d*|\.\d+", fraction) and lower < float(fraction) <= upper),
        f"crop must be none or a fraction in ({lower}, {upper}], such as 0.875, got {crop!r}",
    )


@dataclass(frozen=True)
class ColumnOptions(Options):
    """Column headers of the label table, for columns that cannot be inferred."""

    file: str | None = option(None, "column of file names")
    label: str | None = option(None, "column of labels")
    split: str | None = option(None, "column of train, val and test; or none")
    group: str | None = option(None, "column of patients or other groups; or none")


@dataclass(frozen=True)
class DataOptions(CommandOptions):
    """The dataset, its preprocessing and its splits."""

    data: str = option("fashion-mnist", "a directory, an .npz, cats-vs-dogs or a torchvision name")
    task: str | None = option(
        None,
        "regression for numeric labels; by default they are classes",
        choices=("multiclass", "regression"),
    )
    labels: str | None = option(None, "the label table, if the directory has several; or none")
    columns: ColumnOptions = field(default_factory=ColumnOptions)
    classes: list[str] = option([], "class names in output order, or a .txt with one per line")
    finding: str | None = option(None, "for multi-label data or models, the label to explain")
    uncertain: str | None = option(None, "how to treat a label of -1", choices=_LABEL_POLICIES)
    blank: str | None = option(None, "how to treat an empty label cell", choices=_LABEL_POLICIES)
    size: list[int] = option([], "height and width; by default the images', up to 64", ge=4)
    channels: int | None = option(None, "by default 1 for grayscale images", choices=(1, 3))
    crop: str | None = option(None, "center crop fraction, or none (default) to stretch")
    crop_mode: str | None = option(
        None,
        "resize and crop exactly as timm and torchvision do",
        choices=("center", "squash", "border"),
    )
    fill: list[int] = option([], "border color, one value or three", ge=0, le=255)
    interpolation: str | None = option(None, "by default bicubic", choices=INTERPOLATIONS)
    intensity: list[float] = option(
        [], "black and white values of 16-bit images; by default inferred"
    )
    validation: float = option(
        0.1, "fraction held out, if there is no validation split", gt=0, lt=1
    )
    seed: int = option(0, "seed of the split, the weights and the batch order", ge=0, le=MAX_SEED)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not (self.is_regression and (self.classes or self.finding)),
            "--classes and --finding have no effect with --task regression: "
            "select the labels with --columns.label",
        )
        require_size_and_crop(
            self.size, self.crop, CROP_FRACTION_RANGE if self.crop_mode else (0, 1)
        )
        require(len(self.fill) in (0, 1, 3), f"fill must have one value or three, got {self.fill}")
        require(
            not self.intensity
            or (len(self.intensity) == 2 and 0 < self.intensity[1] - self.intensity[0] < math.inf),
            f"intensity must be two increasing values, such as 0 4095, got {self.intensity}",
        )

    @property
    def is_regression(self) -> bool:
        return self.task == "regression"

    def get_crop_fraction(self) -> float | None:
        return None if self.crop is None or self.crop == "none" else float(self.crop)


@dataclass(frozen=True)
class NetworkOptions(Options):
    """How a classifier is built and trained."""

    architecture: str | None = option(None, "cnn, mlp, timm/NAME or none; by default from the size")
    epochs: int | None = option(None, "maximum training epochs", ge=1, le=MAX_EPOCHS)
    patience: int = option(
        8, "stop after this many late epochs without improvement", ge=1, le=MAX_EPOCHS
    )
    lr: float = option(3e-3, "AdamW's peak learning rate, on a one-cycle schedule", gt=0)
    weight_decay: float = option(0.1, "AdamW's weight decay", ge=0)
    batch_size: int | None = option(None, "images per step", ge=1, le=MAX_BATCH_SIZE)
    noise: float | None = option(None, "cnn, mlp: maximum standard deviation of added noise", ge=0)
    shift: int | None = option(None, "cnn, mlp: maximum shift, in pixels", ge=0, le=128)
    upsample: int | None = option(None, "timm: upsample images to this side length", ge=1, le=1024)
    per_class: int | None = option(
        None,
        "timm: maximum images per class to fit the head to; by default all",
        ge=2,
        le=10**7,
    )


@dataclass(frozen=True)
class ClassifierOptions(NetworkOptions):
    """The classifier to explain, optionally with pretrained weights."""

    weights: str | None = option(
        None,
        "a weights file, or pretrained for timm's weights. Training is then skipped, and the "
        "architecture is timm/NAME, torchvision/NAME or module:factory",
    )
    weights_key: str | None = option(
        None, "with weights: which copy of the model to load, such as state_dict_ema"
    )
    mean: list[float] = option([], "with weights: the means subtracted from [0, 1] pixels")
    std: list[float] = option([], "with weights: the standard deviations to divide by", gt=0)
    min_accuracy: float | None = option(None, "with weights: minimum balanced accuracy", ge=0, le=1)
    transform_input: bool | None = option(
        None,
        "with weights for torchvision's inception_v3 or googlenet: their argument of that name; by "
        "default true for ImageNet's mean and std, as with torchvision's weights",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_normalization(self.mean, self.std)
        require(
            self.transform_input is None or self.architecture in INCEPTION_ARCHITECTURES,
            f"transform-input requires architecture {' or '.join(INCEPTION_ARCHITECTURES)}, "
            f"got {self.architecture!r}",
        )


@dataclass(frozen=True)
class CheckOptions(Options):
    """Counterfactuals of validation images, to evaluate a trained checkpoint."""

    images: int = option(0, "validation images to explain, into check/", ge=0, le=MAX_IMAGES)
    method: list[str] = option([], "the methods to explain them with; by default the checkpoint's")


@dataclass(frozen=True)
class TrainOptions(DataOptions):
    """Train a classifier, its oracle and the priors, and save them as a checkpoint."""

    out: str | None = option(None, "checkpoint directory; by default checkpoints/my-DATA")
    overwrite: bool = option(False, "replace a finished checkpoint in --out")
    keep: str | None = option(None, "a checkpoint of the same data, whose classifiers are reused")
    samples: int = option(0, "test images to copy into the checkpoint", ge=0, le=MAX_IMAGES)
    device: str = option("auto", DEVICE_HELP)
    plugins: list[str] = option([], PLUGINS_HELP)
    classifier: ClassifierOptions = field(default_factory=ClassifierOptions)
    oracle: NetworkOptions = field(default_factory=NetworkOptions)
    check: CheckOptions = field(default_factory=CheckOptions)
    wandb: WandbOptions = field(default_factory=WandbOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.check.images and self.wandb.resolve_mode() == "disabled":
            self.raise_if_set(self.check.get_non_default_names("check."), "without --check.images")
        model = self.classifier
        if model.weights is None:
            return
        require(
            not self.is_regression,
            "--classifier.weights is for classifiers: explain a trained regression model with "
            "generate --model, or with cfimg.explain",
        )
        required: dict[str, object] = {"classifier.architecture": model.architecture}
        if model.weights != "pretrained":
            required |= {"classifier.mean": model.mean, "classifier.std": model.std}
            required |= {"size": self.size, "crop": self.crop, "classes": self.classes}
        missing = ", ".join(f"--{name}" for name, value in required.items() if not value)
        require(not missing, f"classifier.weights={model.weights!r} also requires {missing}")
