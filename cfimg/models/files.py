"""Loading torch.export files. They can execute code, so only user-specified paths are loaded."""

import warnings
import zipfile
from pathlib import Path

import torch

from cfimg.errors import CfimgError, require, summarize_error
from cfimg.models.source import ModelSource

_EXPORT_MEMBERS = {"archive_format", "serialized_exported_program.json"}
_TORCHSCRIPT_MEMBER = "constants.pkl"


def create_export_source(path: Path) -> ModelSource:
    """Load a file that `torch.export.save` wrote."""
    require(path.is_file(), f"there is no file {path}: check the model's name")
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, OSError):
        members = set()
    require(
        members & _EXPORT_MEMBERS or _TORCHSCRIPT_MEMBER not in members,
        f"{path} is a TorchScript file, which torch 2.16 no longer loads: save the original "
        "module with torch.export.save(torch.export.export(model, (images,)), 'model.pt2')",
    )
    require(
        members & _EXPORT_MEMBERS,
        f"{path} is not a torch.export file: if it holds weights or a pickled module, "
        "write a function that returns the model, and give that as file.py:function",
    )
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            program = torch.export.load(file)
            module = program.module()
    except Exception as error:  # a damaged archive raises many exception types
        raise CfimgError(
            f"cannot load {path} ({summarize_error(error)}): "
            f"save it again with torch {torch.__version__}"
        ) from error
    inputs = [n for n in program.graph.nodes if n.name in program.graph_signature.user_inputs]
    shape = tuple(inputs[0].meta["val"].shape[1:]) if inputs else ()
    is_fixed = len(shape) == 3 and all(isinstance(side, int) for side in shape)
    return ModelSource(lambda: module, shape=shape if is_fixed else ())
