"""Extracting class scores from a model's output."""

import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfimg.errors import CfimgError

_SCORE_NAMES = ("logits", "logit", "scores", "probabilities", "probs")
_FEATURE_NAME = re.compile("embed|pooler|feature|hidden")


class ModelOutputError(CfimgError):
    """The model's output contains no identifiable class scores."""


def get_entries(output: Any) -> dict[str, Any]:
    """Return the entries of a dict, tuple or dataclass by name, or {} for an array-like."""
    if hasattr(output, "_asdict"):
        output = output._asdict()
    if isinstance(output, Mapping):
        return {str(key): value for key, value in output.items()}
    if isinstance(output, tuple | list) and any(getattr(value, "ndim", 0) > 1 for value in output):
        return {str(index): value for index, value in enumerate(output)}
    if is_dataclass(output):
        return vars(output)
    return {"logits": output.logits} if hasattr(output, "logits") else {}


def get_entry(output: Any, name: str | None) -> Any:
    """Return the entry with the key or index `name`, or `output` if `name` is None."""
    if name is None:
        return output
    entries = get_entries(output)
    entries_by_key = {str(index): value for index, value in enumerate(entries.values())} | entries
    if name not in entries_by_key:
        hint = "it returns one value, so omit output"
        if entries:
            hint = f"use one of {_format_entries(entries)}"
        raise ModelOutputError(f"the model has no output {name!r}: {hint}")
    return entries_by_key[name]


def find_scores_entry(output: Any) -> str | None:
    """Return the key of the scores, found by name or shape, or None if there are no entries."""
    if not (entries := get_entries(output)):
        return None
    keys_by_name = [name for name in _SCORE_NAMES if name in entries][:1]
    keys_by_shape = [name for name, value in entries.items() if _could_be_scores(value)]
    if keys_by_name or (len(keys_by_shape) == 1 and not _FEATURE_NAME.search(keys_by_shape[0])):
        return (keys_by_name or keys_by_shape)[0]
    raise ModelOutputError(
        f"the model returns {_format_entries(entries)}: select the class scores with output=, "
        "or add a classification head if all are features"
    )


def to_scores(output: Any, entry: str | None, batch_size: int) -> Tensor:
    """Return a model's output, or its `entry`, as float32 [batch_size, K]."""
    scores = get_entry(output, entry)
    if not isinstance(scores, Tensor) and (scores := np.asarray(scores)).dtype.kind == "f":
        scores = torch.from_numpy(scores.astype(np.float32))
    if not _could_be_scores(scores[None] if batch_size == 1 else scores):
        raise ModelOutputError(
            "the model does not return one tensor of class scores [N, K], in floating point: "
            "return a score for each class, as predict_proba does"
        )
    if scores.shape[:1] != (batch_size,) and not (batch_size == 1 and scores.ndim < 2):
        raise ValueError(f"it returns shape {list(scores.shape)} for {batch_size} inputs")
    return scores.float().reshape(batch_size, -1)


def _could_be_scores(value: Any) -> bool:
    shape = getattr(value, "shape", ())
    is_flat = len(shape) > 0 and sum(side > 1 for side in shape[1:]) < 2
    return is_flat and "float" in str(value.dtype)


def _format_entries(entries: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} {list(getattr(value, 'shape', ()))}" for name, value in entries.items()
    )
