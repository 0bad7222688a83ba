"""Self-validating option dataclasses. They do not import torch, so that --help is fast."""

from cfimg.options.fields import Options, option, require_choice
from cfimg.options.generate import GenerateOptions
from cfimg.options.sweep import SweepOptions
from cfimg.options.tracking import WandbOptions
from cfimg.options.training import ColumnOptions, DataOptions, NetworkOptions, TrainOptions

__all__ = [
    "ColumnOptions",
    "DataOptions",
    "GenerateOptions",
    "NetworkOptions",
    "Options",
    "SweepOptions",
    "TrainOptions",
    "WandbOptions",
    "option",
    "require_choice",
]
