"""The options of `cfimg.export`, and of its command."""

from dataclasses import dataclass

from cfimg.options.fields import CommandOptions, Options, option
from cfimg.options.models import ModelOptions
from cfimg.options.training import PLUGINS_HELP

FIGURE_SUFFIXES = (".pdf", ".svg", ".png")
TABLE_SUFFIXES = (".tex", ".md")
ANIMATION_SUFFIXES = (".gif", ".webp")


@dataclass(frozen=True)
class ExportOptions(Options):
    rows: list[str] = option([], "references, by name or 0-based index; by default the first few")
    method: list[str] = option([], "method names or their directory names, such as joint-0.99")
    width: float = option(5.5, "figure width, in inches", ge=1, le=50)
    maps: bool = option(True, "draw a change map next to each counterfactual")
    overwrite: bool = option(False, "replace an earlier export of that name")


@dataclass(frozen=True)
class ExportCommandOptions(ModelOptions, ExportOptions, CommandOptions):
    """Export a results directory as a figure, a table or an animation."""

    folder: str = option("", "a results directory from generate.py", positional=True)
    out: str = option("figure.pdf", "a .pdf, .svg or .png; a .tex or .md; a .gif or .webp")
    checkpoint: str | None = option(None, "for an animation; by default the run's checkpoint")
    model: str | None = option(None, "for an animation: the run's --model, which must be repeated")
    factory: str | None = option(None, "the module:factory of a checkpoint that runs user code")
    plugins: list[str] = option([], PLUGINS_HELP)
