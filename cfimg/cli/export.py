"""The export command."""

from pathlib import Path
from typing import Any

from cfimg import checkpoints
from cfimg.api.export import export
from cfimg.errors import require
from cfimg.options.export import ANIMATION_SUFFIXES, ExportCommandOptions, ExportOptions
from cfimg.options.models import ModelOptions
from cfimg.runtime.yaml_files import read_yaml


def run_export(options: ExportCommandOptions) -> None:
    arguments = vars(ExportOptions.from_dict(vars(options)))
    model_names = ModelOptions.from_dict(vars(options)).get_non_default_names()
    if Path(options.out).suffix.lower() in ANIMATION_SUFFIXES:
        arguments |= {name: getattr(options, name) for name in model_names}
        arguments["model"] = options.model or _load_checkpoint_model(options)
    else:
        source_names = {"checkpoint", "model", "factory"} & {*options.get_non_default_names()}
        options.raise_if_set(sorted([*source_names, *model_names]), "except on an animation")
    print(f"Wrote {export(options.folder, options.out, **arguments)}")


def _load_checkpoint_model(options: ExportCommandOptions) -> Any:
    """Return the checkpoint's model. A saved `model` option is ignored, as it could run code."""
    config_path = Path(options.folder).expanduser() / "config.yaml"
    name = options.checkpoint
    if not name and config_path.is_file():
        name = read_yaml(config_path).get("checkpoint")
    require(name, "an animation requires the model, for p(target): pass --checkpoint or --model")
    return checkpoints.load(str(name), options.factory).model
