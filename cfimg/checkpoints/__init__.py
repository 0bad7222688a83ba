"""A classifier with its prior, and their storage format."""

from cfimg.checkpoints.checkpoint import Checkpoint
from cfimg.checkpoints.storage import (
    MANIFEST,
    find_checkpoint,
    get_checkpoint_directory,
    load,
    save,
    write_checkpoint,
)

__all__ = [
    "MANIFEST",
    "Checkpoint",
    "find_checkpoint",
    "get_checkpoint_directory",
    "load",
    "save",
    "write_checkpoint",
]
