"""The semantics of a model's outputs, and their conversion to logits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cfimg.errors import require

_ROUNDING_ERROR = 0.005  # of a probability that is rounded to two decimals
_MAX_SUM_ERROR = 0.1
_RANGE_TOLERANCE = 0.02  # by which a bfloat16 probability may leave [0, 1]


@dataclass(frozen=True)
class OutputContract:
    """The semantics of a model's outputs [N, K]. A field is None if it is not declared.

    Attributes:
        task: "multiclass", "binary", "multilabel" or "regression", as in torchmetrics.
        output_type: "logits" (or log-probabilities) or "probabilities".
        label_index: For a multi-label or multi-output regression model, the output to explain.
        class_count: The number of class names. Once inferred, the width of `to_logits`.
        class_groups: Disjoint sets of classes, whose probabilities are summed. Once inferred, a
            last group holds any remaining classes.
    """

    task: str | None = None
    output_type: str | None = None
    label_index: int | None = None
    class_count: int | None = None
    class_groups: tuple[tuple[int, ...], ...] | None = None

    @property
    def is_regression(self) -> bool:
        return self.task == "regression"

    def with_defaults(self, defaults: "OutputContract") -> Self:
        """Return a copy whose undeclared fields are those of `defaults`."""
        return replace(self, **{k: v for k, v in vars(defaults).items() if vars(self)[k] is None})

    def infer_from_outputs(self, outputs: Tensor, probe_extremes: Callable[[], Tensor]) -> Self:
        """Return the contract with its task and output type set, or raise if one is ambiguous.

        Args:
            outputs: Model outputs [N, K] for probe inputs.
            probe_extremes: Returns outputs for extreme inputs, which drive logits out of [0, 1].
        """
        output_count, label_index = outputs.shape[1], self.label_index
        require(
            0 <= (label_index or 0) < output_count,
            f"finding must index outputs 0 to {output_count - 1}, got {label_index}",
        )
        if self.is_regression:
            return self._infer_regression(output_count)
        is_bounded = self.output_type != "logits" and _is_in_unit_interval(outputs)
        tolerance = min(_ROUNDING_ERROR * output_count, _MAX_SUM_ERROR) + 1e-3
        is_normalized = (
            is_bounded and output_count > 1 and not (abs(outputs.sum(1) - 1) > tolerance).any()
        )
        if is_bounded and not is_normalized and self.output_type is None:
            is_bounded = _is_in_unit_interval(probe_extremes())
        output_type = self.output_type or ("probabilities" if is_bounded else "logits")
        task = self.task or ("multilabel" if label_index is not None else None)
        if task is None:
            require(
                output_count > 1 or output_type == "probabilities",
                "the model has one output, which could be a logit or a regression value: "
                "give task='binary' or task='regression'",
            )
            require(
                output_count == 1 or is_normalized or output_type == "logits",
                f"the model's {output_count} outputs are in [0, 1] but do not sum to 1: if it is "
                "multi-label, name one finding; otherwise give task= and output_type=",
            )
            task = "multiclass" if output_count > 1 else "binary"
        require(
            (task == "multilabel") == (label_index is not None),
            f"the model is multi-label: name one finding, from 0 to {output_count - 1}"
            if label_index is None
            else f"finding is for task='multilabel', got task={task!r}",
        )
        require(
            label_index is None or (self.task or not is_normalized),
            "the model's outputs sum to 1, so it is not multi-label: give a target, not a finding",
        )
        require(
            {"binary": output_count <= 2, "multiclass": output_count > 1}.get(task, True),
            f"task={task!r} does not fit a model with {output_count} outputs",
        )
        class_count = output_count if task == "multiclass" else 2
        expected_name_count = output_count if task == "multilabel" else class_count
        require(
            self.class_count in (None, expected_name_count),
            f"the model has {expected_name_count} classes, and {self.class_count} are named: "
            "give classes one name for each",
        )
        contract = replace(self, task=task, output_type=output_type, class_count=class_count)
        return contract._complete_groups(class_count)

    def _infer_regression(self, output_count: int) -> Self:
        require(
            output_count == 1 or self.label_index is not None,
            f"the regression model has {output_count} outputs: select one with finding",
        )
        require(not self.class_groups, "class_groups has no effect on a regression model: omit it")
        return replace(self, output_type=None, class_count=1)

    def _complete_groups(self, class_count: int) -> Self:
        if not self.class_groups:
            return self
        members = [index for group in self.class_groups for index in group]
        require(
            self.task == "multiclass", f"class_groups is for task='multiclass', got {self.task!r}"
        )
        for index in members:
            require(
                0 <= index < class_count,
                f"class_groups must index classes 0 to {class_count - 1}, got {index}",
            )
            require(members.count(index) == 1, f"class {index} is in several class_groups")
        remainder = tuple(sorted(set(range(class_count)) - set(members)))
        groups = (*self.class_groups, remainder) if remainder else self.class_groups
        require(len(groups) > 1, "class_groups has a single group of all classes: split it")
        return replace(self, class_groups=groups, class_count=len(groups))

    def to_logits(self, outputs: Tensor, activation: "ActivationRecorder | None") -> Tensor:
        """Return logits [N, class_count], or a regression model's values [N, 1].

        A binary output z becomes (0, z), and a group's logit is the logsumexp of its classes'.
        """
        is_sigmoid = self.label_index is not None or outputs.shape[1] == 1
        if self.label_index is not None:
            outputs = outputs[:, self.label_index, None]
        if self.is_regression:
            return outputs
        if activation is not None:
            require(
                _is_in_unit_interval(outputs.detach(), _RANGE_TOLERANCE),
                "the model's outputs were read as probabilities, but some are outside [0, 1]: "
                "give output_type='logits'",
            )
            logits = outputs.logit(eps=1e-7) if is_sigmoid else _log_probabilities(outputs)
            outputs = activation.recover_logits(outputs, logits, is_sigmoid)
        if self.class_groups:
            return torch.stack(
                [outputs[:, [*group]].logsumexp(1) for group in self.class_groups], 1
            )
        return torch.cat([torch.zeros_like(outputs), outputs], 1) if is_sigmoid else outputs

    def format_description(self) -> str:
        """Return a phrase such as "multiclass logits, 10 classes"."""
        label = f"finding {self.label_index}" if self.label_index is not None else None
        if self.is_regression:
            return ", ".join(filter(None, ["regression values", label]))
        count = f"{self.class_count} {'class groups' if self.class_groups else 'classes'}"
        return f"{self.task} {self.output_type}, {label or count}"


def _is_in_unit_interval(values: Tensor, tolerance: float = 1e-6) -> bool:
    return not (abs(values - 0.5) > 0.5 + tolerance).any()


def _log_probabilities(probabilities: Tensor) -> Tensor:
    """Return log p. Mass lost to rounding goes to the other classes, never to the top one."""
    missing = (1 - probabilities.detach().sum(1, keepdim=True)) / (probabilities.shape[1] - 1)
    is_other = probabilities < probabilities.amax(1, keepdim=True)
    return (probabilities + missing * (missing > 1e-6) * is_other).clamp_min(1e-38).log()


class ActivationRecorder(TorchFunctionMode):
    """Records the last sigmoid or softmax that a model calls.

    A saturated probability has zero gradient, but its logit does not.
    """

    name = ""
    inputs: Tensor
    outputs: Tensor

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and getattr(func, "__name__", "") in ("sigmoid", "softmax"):
            self.name, self.inputs, self.outputs = func.__name__, args[0], result
        return result

    def recover_logits(self, probabilities: Tensor, fallback: Tensor, is_sigmoid: bool) -> Tensor:
        """Return the recorded logits in the rows where they gave exactly `probabilities` [N, K]."""
        if self.name != ("sigmoid" if is_sigmoid else "softmax"):
            return fallback
        if self.outputs.numel() % len(probabilities):
            return fallback
        inputs, outputs = (
            t.reshape(len(fallback), -1).to(fallback) for t in (self.inputs, self.outputs)
        )
        if is_sigmoid:
            column = (outputs == probabilities).sum(0).argmax(0, keepdim=True)
            inputs, outputs = inputs[:, column], outputs[:, column]
        if outputs.shape != probabilities.shape:
            return fallback
        return inputs.where((outputs == probabilities).all(1, keepdim=True), fallback)
