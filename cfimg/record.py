"""`Record`: the data of a `Result`, which metrics and reports take as input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from cfimg.data.pixels import to_float
from cfimg.data.preprocessing import Preprocessing
from cfimg.data.splits import Split
from cfimg.domains.domain import Domain
from cfimg.errors import require
from cfimg.models.adapter import ModelAdapter
from cfimg.models.black_box import Model
from cfimg.models.contract import OutputContract
from cfimg.objectives import Objective
from cfimg.outliers import flag_outliers


@dataclass(frozen=True, repr=False)
class Record:
    """N counterfactuals, one per row. Tensors are on the device of the input images.

    Attributes:
        stored_images, stored_references: uint8 [N, C, H, W], or float32 features of a table.
            `images` and `references` return them as floats.
        valid: Bool [N]. Whether the objective is met, in float32, on exactly these images.
        probability: [N]. p(target); NaN for a regression model.
        prediction, reference_prediction: [N]. A regression model's outputs; otherwise None.
        distance: [N]. Distance (not squared) from the method's center under its covariance,
            before clipping and quantization.
        reason: Failure reason of each row; "" if it is valid.
        index: [N]. Index of each row's reference among the inputs.
        source, source_probability: [N]. Predicted class of the reference, and its probability.
        objective: Defines validity. `target` returns its class indices [N], or bounds [N, 2].
        threshold_origin: Says where the objective's thresholds come from.
        steps: [N]. Number of gradient evaluations.
        already: Bool [N]. Whether the reference is already classified as the target. Summaries
            count these rows separately.
        settings: The arguments with which `explain` repeats the call exactly.
        classes, names: Names of the classes, and of the inputs.
        label: [N]. True class of the reference, or −1; or its true value. None without labels.
        class_groups: The model's classes in each of `classes`, if those are groups.
        label_probabilities, reference_label_probabilities: [N, L]. For a multi-label model, the
            probabilities of all labels, which `label_names` names.
        load_data: Returns the training images, if they are known. It is not pickled.
        model, adapter: The explained model, including any normalization, and its `ModelAdapter`.
            Neither is pickled.
        stored_centers: The method's centers as float images. None if they are the references.
        originals, preprocessing: The input files or PIL images, and the transform applied to them.
        raw_valid: Bool [N]. For a sampling search, validity before refinement.
        donor: [N]. Index in `data` of the image that pixels were copied from, or −1.
        stored_donors, donor_names: Those images as uint8, and their names by index.
        mask: [N, 1, H, W] in [0, 1]. Blending weight of the donor, or the region that `trim` kept.
        parts: Bool [N, K]. The object parts that were replaced with the donor's.
        part_map: uint8 [N, 1, H, W]. The reference's parts: k + 1 for part k, 0 for background.
        rows: For a table, the counterfactuals as a DataFrame with the index of the references.
            `images` and `references` are then features [N, d].
    """

    stored_images: Tensor
    stored_references: Tensor
    valid: Tensor
    probability: Tensor
    distance: Tensor
    reason: list[str]
    index: Tensor
    source: Tensor
    source_probability: Tensor
    objective: Objective
    steps: Tensor
    already: Tensor
    settings: dict[str, Any]
    domain: Domain
    classes: list[str]
    names: list[str]
    label: Tensor | None = None
    model: Model = None
    adapter: ModelAdapter | None = None
    stored_centers: Tensor | None = None
    originals: Sequence[Any] | None = None
    preprocessing: Preprocessing | None = None
    raw_valid: Tensor | None = None
    donor: Tensor | None = None
    stored_donors: Tensor | None = None
    mask: Tensor | None = None
    donor_names: dict[int, str] | None = None
    rows: Any = None
    threshold_origin: str = ""
    prediction: Tensor | None = None
    reference_prediction: Tensor | None = None
    label_probabilities: Tensor | None = None
    reference_label_probabilities: Tensor | None = None
    label_names: list[str] | None = None
    class_groups: tuple[tuple[int, ...], ...] | None = None
    load_data: Callable[[], Split | None] | None = None
    parts: Tensor | None = None
    part_map: Tensor | None = None

    @cached_property
    def is_outlier(self) -> Tensor | None:
        """Bool [N]: whether further from the training images than 99% of real images are.

        None if the training images are unknown, or fewer than 100. Computed on first access.
        """
        if self.load_data is None or (data := self.load_data()) is None or not len(self):
            return None
        device = self.stored_images.device
        flags = flag_outliers(self.stored_images, data, torch.device(self.settings["device"]))
        return flags if flags is None else flags.to(device)

    @property
    def images(self) -> Tensor:
        """float32 [N, C, H, W], in multiples of 1/255; the best attempt where it is not valid."""
        return to_float(self.stored_images)

    @property
    def references(self) -> Tensor:
        """The preprocessed references, in the format of `images`."""
        return to_float(self.stored_references)

    @property
    def centres(self) -> Tensor:
        """The method's centers as images; the reference for a row that was not searched."""
        return self.references if self.stored_centers is None else self.stored_centers

    @property
    def donor_images(self) -> Tensor | None:
        return None if self.stored_donors is None else to_float(self.stored_donors)

    @property
    def target(self) -> Tensor:
        return self.objective.target_values

    @property
    def change(self) -> Tensor:
        """Images minus references, which is `pull + move`."""
        return self.images - self.references

    @property
    def pull(self) -> Tensor:
        """The prior shift −(1 − α)(z − μ) in pixel space, which is independent of the model."""
        return self.centres - self.references

    @property
    def move(self) -> Tensor:
        """The classifier-driven shift from the center, in pixel space."""
        return self.images - self.centres

    def is_predicted(self, outputs: Tensor) -> Tensor:
        """Return bool [N] on the CPU: whether `outputs` [N, K] predict each row's target."""
        return self.objective.to(outputs.device).is_predicted(outputs).cpu()

    def require_classes(self, feature: str) -> None:
        require(self.prediction is None, f"{feature} requires a classifier, got a regression model")

    def get_adapter(self, model: Model) -> ModelAdapter:
        """Return the adapter of the explained model, or of another with the same task."""
        require(
            model is not None,
            "a pickled result has no model: use dataclasses.replace(result, model=...)",
        )
        settings, adapter = self.settings, self.adapter
        contract = OutputContract(
            settings["task"], label_index=settings["finding"], class_groups=self.class_groups
        )
        if model is self.model:
            if adapter and not adapter.is_stale():
                return adapter
            contract = replace(contract, output_type=settings["output_type"])
        batch_size = settings["batch_size"] if model is self.model else None
        return self.domain.create_adapter(
            model, torch.device(settings["device"]), contract, batch_size
        )

    @property
    def sample_indices(self) -> Tensor:
        """[N]. Index of each row among the rows of the same reference."""
        order = self.index.argsort(stable=True)
        ranks = torch.arange(len(self), device=order.device)
        return (ranks - torch.searchsorted(self.index[order], self.index[order]))[order.argsort()]

    def select(self, rows: Any) -> Self:
        """Return a subset. `rows` is an index, a slice, a list of indices or a bool mask [N]."""
        rows = rows.cpu() if isinstance(rows, Tensor) else rows
        indices = torch.arange(len(self))[rows].reshape(-1).tolist()
        fields: dict[str, Any] = {
            name: value[indices] for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        table = None if self.rows is None else self.rows.iloc[indices]
        fields |= {"objective": self.objective.select(indices), "rows": table}
        is_outlier = fields.pop("is_outlier", None)
        subset = replace(self, reason=[self.reason[index] for index in indices], **fields)
        vars(subset).update({} if is_outlier is None else {"is_outlier": is_outlier})
        return subset

    __getitem__ = select

    def __len__(self) -> int:
        return len(self.valid)

    def __getstate__(self) -> dict[str, Any]:
        return (
            {"is_outlier": self.is_outlier}
            | vars(self)
            | dict.fromkeys(("model", "adapter", "load_data"))
        )
