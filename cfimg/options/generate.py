"""The options of generate.py. The registry adds those of every method and search."""

from dataclasses import dataclass, field

from cfimg.errors import require
from cfimg.options.fields import CommandOptions, option
from cfimg.options.methods import ExplainOptions
from cfimg.options.models import ModelOptions
from cfimg.options.tracking import WandbOptions
from cfimg.options.training import PLUGINS_HELP
from cfimg.runtime.limits import MAX_IMAGES, MAX_PIXELS

FIGURES = ("1", "2", "4", "5", "6")


@dataclass(frozen=True)
class GenerateOptions(ModelOptions, ExplainOptions, CommandOptions):
    """Explain a classifier's decisions, and plot the changes."""

    checkpoint: str | None = option(
        None, "a directory from train.py, mnist or fashion-mnist (default)"
    )
    model: str | None = option(
        None,
        "instead of a checkpoint: timm/NAME, torchvision/NAME, a Hugging Face name, a "
        "torch.export file, or module:factory",
    )
    factory: str | None = option(None, "the module:factory of a checkpoint that runs user code")
    data: str | None = option(
        None, "the checkpoint's dataset, if it has moved; with --model, images to graft parts from"
    )
    images: list[str] = option(
        [], "image files or directories; by default the checkpoint's samples"
    )
    split: str | None = option(None, "sample from this split", choices=("test", "validation"))
    limit: int | None = option(
        None,
        "number of images to sample; by default 8, or all files",
        ge=1,
        le=MAX_IMAGES,
    )
    resize: bool = option(
        False, "convert --images of another size or color mode, if training did not"
    )
    target: str | None = option(
        None,
        "a class, an ImageNet group such as cat, random, or correct (the true class); by default "
        "the second most probable",
    )
    target_min: float | None = option(None, "for a regression model, the lowest output to reach")
    target_max: float | None = option(None, "for a regression model, the highest output to reach")
    target_relative: bool = option(False, "the bounds are offsets from each image's prediction")
    source: str | None = option(None, "explain only images predicted as this class")
    misclassified: bool = option(False, "explain only misclassified images")
    method: list[str] = option(
        [], "any of {methods} or module:function; by default the checkpoint's"
    )
    search: str | None = option(None, "one of {searches}; by default the first")
    plugins: list[str] = option([], PLUGINS_HELP)
    frozen: str | None = option(
        None, "a mask, white where pixels may not change; or a directory of masks"
    )
    evidence: bool | None = option(
        None, "compute attribution maps of the log-odds; by default for report.html's first rows"
    )
    probes: int = option(
        16, "changed pixels tested per image to estimate redundancy", ge=0, le=MAX_PIXELS
    )
    realism: bool = option(False, "also compute COUT, C2ST accuracy and FID; downloads a ResNet-18")
    decompose: bool = option(
        False, "plot the prior shift and the classifier-driven shift separately"
    )
    full_size: bool = option(True, "also save counterfactuals of resized --images at full size")
    whole_donors: bool = option(False, "save complete donor images, not only their pasted pixels")
    rows: int = option(8, "references shown in grid.png", ge=1, le=64)
    figure: str | None = option(
        None, "reproduce a figure or table of the paper", choices=(*FIGURES, "all", "table1")
    )
    figure_config: str | None = option(
        None, "a YAML file that replaces the figure's bundled config"
    )
    out: str | None = option(None, "output directory; by default a new one in out/, or figures/")
    overwrite: bool = option(False, "replace the results of another run in --out")
    wandb: WandbOptions = field(default_factory=WandbOptions)

    def __post_init__(self) -> None:
        require(
            self.figure != "3",
            "Figure 3 is a survey of people and cannot be regenerated: "
            f"use one of {', '.join(FIGURES)}",
        )
        super().__post_init__()
        require(not (self.split and self.images), "--images and --split are mutually exclusive")
        if not self.images:
            self.raise_if_set(
                {"resize", "full_size"} & {*self.get_non_default_names()}, "without --images"
            )
        if self.target_min is None and self.target_max is None and self.target_relative:
            self.raise_if_set(["target_relative"], "without --target-min or --target-max")
        if self.figure_config and not self.figure:
            self.raise_if_set(["figure_config"], "without --figure")
