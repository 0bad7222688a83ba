"""Adapts a function `(model, references, targets) -> images` to the `Method` signature."""

from collections.abc import Callable
from typing import Any

import torch

from cfimg.data.pixels import format_shape, to_float
from cfimg.errors import CfimgError, require
from cfimg.search.problem import Problem, Solution


def call_function(function: Callable[..., Any], problem: Problem) -> Solution:
    """Call `function` with autograd on and the model in evaluation mode."""
    references = problem.references
    with torch.enable_grad():
        images = function(
            problem.model.module, references.clone(), problem.objective.target_values.clone()
        )
    shape = getattr(images, "shape", None)
    require(
        shape is not None and tuple(shape) == references.shape,
        f"the method returned "
        f"{f'a {type(images).__name__}' if shape is None else format_shape(shape)} "
        f"for references of {format_shape(references.shape)}: return a tensor of that shape",
    )
    problem.update_progress(len(references))
    try:
        images = to_float(problem.prior.domain.validate_tensor(images)).to(references.device)
    except CfimgError as error:
        raise CfimgError(f"the method's images cannot be scored, since {error}") from None
    return Solution(
        images,
        0,
        "once rounded to 8 bits: target a slightly higher margin, or lower the confidence",
    )
