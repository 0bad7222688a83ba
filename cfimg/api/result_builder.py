"""Evaluating each chunk's solution, and assembling the chunks into one `Result`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cfimg.api.inputs import Inputs
from cfimg.data.pixels import format_shape, to_float, to_uint8
from cfimg.data.splits import Split
from cfimg.errors import require
from cfimg.models.adapter import ZERO_GRADIENT_MESSAGE, ModelAdapter
from cfimg.objectives import Objective
from cfimg.result import Result
from cfimg.runtime.devices import move_tensors
from cfimg.search.problem import Problem, Solution


class ResultBuilder:
    """Collects the rows of one call. A row that is never added equals its reference.

    Args:
        outputs: [N, K]. Logits of the references.
        objective: Has N · `count` rows.
        count: Counterfactuals per reference.

    Attributes:
        is_pending: Bool [N · count] on the CPU. True where the reference is not already valid.
    """

    def __init__(
        self, inputs: Inputs, model: ModelAdapter, outputs: Tensor, objective: Objective, count: int
    ) -> None:
        self._inputs, self._model, self._objective, self._count = inputs, model, objective, count
        self._references = inputs.references.images_uint8.repeat_interleave(count, 0)
        self._outputs = outputs = outputs.repeat_interleave(count, 0)
        columns = {"valid": objective.is_valid(outputs), **objective.compute_columns(outputs)}
        # A result is on the references' device.
        self._result_outputs, columns = move_tensors((outputs, columns), self._references.device)
        is_valid, is_nan = move_tensors(
            (columns["valid"], self._result_outputs.isnan().any(1)), "cpu"
        )
        self.is_pending = ~is_valid & ~is_nan
        self._reasons = ["the model gives NaN for this image" * nan for nan in is_nan.tolist()]
        self._initial_columns = columns | {
            "stored_images": self._references,
            "raw_valid": is_valid,
            "distance": torch.zeros(len(is_valid)),
            "steps": torch.zeros(len(is_valid), dtype=torch.long),
        }
        self._chunks: list[tuple[Tensor, dict[str, Tensor]]] = []

    def create_problem(self, rows: Tensor, **fields: Any) -> Problem:
        indices = rows.to(self._model.device)
        return Problem(
            model=self._model,
            objective=self._objective.select(indices),
            references=to_float(self._references[rows].to(indices.device)),
            reference_outputs=self._outputs[indices],
            indices=indices,
            sample_indices=indices % self._count,
            **fields,
        )

    def add_solution(self, problem: Problem, solution: Solution, needs_gradient: bool) -> None:
        """Evaluate a solution in float32, on exactly the images that are saved."""
        require(
            isinstance(solution, Solution) and solution.images.shape == problem.references.shape,
            f"a method must return a Solution of {format_shape(problem.references.shape)} images",
        )
        images, outputs = problem.quantize(solution.images.detach()), solution.outputs
        if outputs is None or not torch.equal(images, solution.images):
            outputs = problem.model.compute_outputs(images)
        objective, is_uint8 = problem.objective, self._references.dtype == torch.uint8
        columns = solution.extras | {
            "stored_images": to_uint8(images) if is_uint8 else images,
            "valid": objective.is_valid(outputs),
            **objective.compute_columns(outputs),
            "distance": solution.compute_distance(solution.images)
            if solution.compute_distance
            else (images - problem.references).flatten(1).norm(dim=1),
            "steps": solution.step_counts + torch.zeros_like(problem.indices),
        }
        if solution.centers is not None:
            columns["stored_centers"] = solution.centers
        is_shifted = (columns.get("stored_centers", problem.references) != problem.references).any()
        indices, columns, is_shifted = move_tensors(
            (problem.indices, columns, is_shifted), self._references.device
        )
        if not is_shifted:
            columns.pop("stored_centers", None)
        self._chunks.append((indices, columns))
        if len(failed := (~columns["valid"].cpu()).nonzero()[:, 0]):
            reasons = solution.failure_reasons
            reasons = [reasons] * len(images) if isinstance(reasons, str) else reasons
            objective, has_zero_gradient = objective.select(failed), [False] * len(failed)
            if needs_gradient:
                gradient = problem.model.compute_gradient(images[failed], objective.score_batch)[1]
                has_zero_gradient = (~gradient.flatten(1).any(1)).tolist()
            failures = objective.describe_failure(outputs[failed])
            index_list = indices.tolist()
            for row, failure, is_zero in zip(
                failed.tolist(), failures, has_zero_gradient, strict=True
            ):
                self._reasons[index_list[row]] = (
                    f"{failure}, {f'and {ZERO_GRADIENT_MESSAGE}' if is_zero else reasons[row]}"
                )

    def build_result(
        self,
        settings: dict[str, Any],
        labels: Tensor | None,
        data: Split | None,
        start: int,
        **fields: Any,
    ) -> Result:
        """Return the result, with further `fields`. Unnamed inputs are numbered from `start`."""
        batch, domain = self._inputs.references, self._inputs.prior.domain
        device = self._references.device
        names = set(self._initial_columns) - {"raw_valid"}
        columns: dict[str, Any] = {
            name: self._concatenate_field(name)
            for name in names.union(*(chunk for _, chunk in self._chunks))
        }
        index = torch.arange(len(batch.images_uint8), device=device).repeat_interleave(self._count)
        outputs, objective = self._result_outputs, self._objective.to(device)
        if data is not None and "donor" in columns:
            columns["donor_names"] = {
                i: data.get_name(i) for i in columns["donor"].tolist() if i >= 0
            }
        if self._model.contract.task == "multilabel" and len(index):
            columns |= self._compute_label_fields(columns["stored_images"])
        return Result(
            **columns,
            **fields,
            reference_prediction=self._initial_columns["prediction"].to(device)
            if "prediction" in columns
            else None,
            class_groups=self._model.contract.class_groups,
            stored_references=self._references,
            reason=self._reasons,
            index=index,
            source=outputs.argmax(1),
            source_probability=replace(objective, targets=outputs.argmax(1)).compute_columns(
                outputs
            )["probability"],
            objective=objective,
            already=objective.is_predicted(outputs),
            settings=settings,
            domain=domain,
            classes=self._inputs.model.get_class_names(self._model),
            names=batch.names or [f"input-{start + i}" for i in range(len(batch.images_uint8))],
            label=None if labels is None else labels.to(device)[index],
            model=self._inputs.model.module,
            adapter=self._model,
            originals=batch.originals,
            preprocessing=self._inputs.model.preprocessing,
            rows=domain.decode_rows(self._inputs.raw, index, columns["stored_images"]),
        )

    def _compute_label_fields(self, images: Tensor) -> dict[str, Any]:
        after, before = (
            self._model.compute_label_probabilities(x).to(images.device)
            for x in (images, self._references)
        )
        return {
            "label_probabilities": after,
            "reference_label_probabilities": before,
            "label_names": self._inputs.model.label_names or [*map(str, range(after.shape[1]))],
        }

    def _concatenate_field(self, name: str) -> Tensor:
        """Return one field for all rows, with a default value for those in no chunk."""
        chunks = [(rows, columns[name]) for rows, columns in self._chunks if name in columns]
        if name in self._initial_columns:
            column = self._initial_columns[name].to(self._references.device, copy=True)
        elif name == "stored_centers":
            column = to_float(self._references).clone()
        else:  # −1 stands for "no index"
            first = chunks[0][1]
            column = first.new_full(
                (len(self._reasons), *first.shape[1:]), -(first.dtype == torch.long)
            )
        for rows, values in chunks:
            column[rows] = values
        return column
