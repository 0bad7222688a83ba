"""The main loop: from references and targets to a `Result`."""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from cfimg.api.inputs import (
    Inputs,
    get_checkpoint,
    load_inputs,
    load_training_images,
    prepare_prior,
)
from cfimg.api.objective_factory import ObjectiveFactory
from cfimg.api.result_builder import ResultBuilder
from cfimg.calibration import select_threshold
from cfimg.data.streams import iterate_batches
from cfimg.errors import CfimgError, require
from cfimg.methods.function import call_function
from cfimg.methods.geometric import search_geometry
from cfimg.models.adapter import NO_GRADIENT_HINT, ModelAdapter
from cfimg.models.black_box import Model
from cfimg.objectives import Objective
from cfimg.options.fields import require_known
from cfimg.options.methods import ExplainOptions
from cfimg.options.models import ModelOptions
from cfimg.priors.prior import Prior
from cfimg.recipes import (
    MethodConfig,
    MethodName,
    find_unused_options,
    select_fallback,
    select_method,
)
from cfimg.registry import Capability, GeometrySpec, get_option_fields
from cfimg.result import Result
from cfimg.runtime.devices import OomRetryBatcher, resolve_model_device
from cfimg.runtime.limits import check_element_count
from cfimg.runtime.torch_state import use_default_tensor_type
from cfimg.search.problem import Method, Problem
from cfimg.search.trim import trim_solution
from cfimg.targets import Targets

# Chunk sizes, in tensor elements. A chunk spans several model batches, so that slowly converging
# images are batched together, and has a few dozen images to amortize each pass over the prior.
_GPU_CHUNK_VALUES, _MIN_CHUNK_VALUES, _MAX_CHUNK_VALUES, _MIN_CHUNK_IMAGES = 2**24, 2**19, 2**22, 32
_DATASET_BATCH_SIZE = 256
_PROGRESS_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}"


class Explainer:
    """A model, a prior and a method, prepared once for any number of calls.

    Values derived from the model are cached, and recomputed if its weights change between calls.

    Args:
        model, prior, method, search, data, margins, progress, options: As for `cfimg.explain`.
        frozen, labels: As for `cfimg.explain`. They are the defaults of every call.
    """

    def __init__(
        self,
        model: Model,
        *,
        prior: Prior | None = None,
        method: MethodName | MethodConfig | None = None,
        search: str | None = None,
        frozen: Any = None,
        data: Any = None,
        labels: Any = None,
        margins: Mapping[int, float] | None = None,
        progress: bool = True,
        **options: Any,
    ) -> None:
        option_names = [
            *ExplainOptions.get_fields(),
            *ModelOptions.get_fields(),
            *get_option_fields(),
        ]
        parameter_names = [
            "prior",
            "method",
            "search",
            "frozen",
            "data",
            "labels",
            "margins",
            "progress",
        ]
        require_known(options, option_names + parameter_names)
        require(
            isinstance(prior, Prior | None),
            f"prior must come from cfimg.fit_prior, fit_table or load, got {type(prior).__name__}",
        )
        self.options, self._model_options = (
            ExplainOptions.from_dict(options),
            ModelOptions.from_dict(options),
        )
        self._model_settings = {k: v for k, v in options.items() if k in ModelOptions.get_fields()}
        self._model, self._prior, self._data = model, prior, data
        self._frozen, self._labels, self._show_progress = frozen, labels, progress
        self._margins, self._should_print = margins, False
        self._device = resolve_model_device(self.options.device)
        self._adapter: ModelAdapter | None = None
        self._cache: dict[Any, Any] = {}
        if not isinstance(method, MethodConfig):
            method = select_method(method, search, options, prior or (), data is not None)
            for name, owners in find_unused_options(options, [method]):
                raise CfimgError(f"{name} has no effect here, and is for {owners}: omit it")
        self.config = method
        if data is None and Capability.DATA in method.method.requires:
            self._load_checkpoint_data(get_checkpoint(model))

    @use_default_tensor_type()
    def explain(
        self, images: Any, target: Targets = None, *, frozen: Any = None, labels: Any = None
    ) -> Result:
        """Return `count` counterfactuals for each of N images.

        Args:
            images: Paths, PIL images, or an array such as [N, C, H, W]. See `cfimg.explain`.
            target: A class name or index, a `TargetRange`, N of either, "random" or "correct".
                Defaults to each image's second most probable class.
            frozen: Bool mask of the pixels that must not change, broadcast to [N, C, H, W].
            labels: [N]. True class of each image.
        """
        frozen, labels = (
            default if value is None else value
            for value, default in ((frozen, self._frozen), (labels, self._labels))
        )
        return self._explain_batch(images, target, frozen, labels)

    def explain_batches(self, images: Any, target: Targets = None) -> Iterator[Result]:
        """Yield a result for each batch, in memory that does not grow with the number of images.

        Args:
            images: A `DataLoader`, a `Dataset`, or anything that `explain` takes. Items are images,
                or (image, label) pairs.
            target: As for `explain`. A sequence has one entry for each image of the dataset.
        """
        start = 0
        for batch, batch_labels in iterate_batches(
            images, self.options.chunk_size or _DATASET_BATCH_SIZE
        ):
            with use_default_tensor_type():
                inputs = self._load_inputs(batch, start)
                rows = slice(start, start := start + len(inputs.references.images_uint8))
                labels = batch_labels if self._labels is None else self._labels[rows]
                frozen = (
                    self._frozen[rows] if _has_entry_per_image(self._frozen, 4) else self._frozen
                )
                targets = target[rows] if _has_entry_per_image(target, 1) else target  # type: ignore[index]
                result = self._explain_batch(inputs, targets, frozen, labels, rows.start)
            yield result

    def _explain_batch(
        self, images: Any, target: Targets, frozen: Any, labels: Any, start: int = 0
    ) -> Result:
        """Return the result of one batch, whose first image has index `start` in the dataset."""
        inputs = images if isinstance(images, Inputs) else self._load_inputs(images)
        references, count = inputs.references.images_uint8, self.config.count
        check_element_count((count - 1) * references.numel(), "count")
        masks, mask_indices = inputs.prior.domain.parse_frozen_masks(frozen, len(references))
        with self._prepare_adapter(inputs) as model:
            factory: ObjectiveFactory = self._cache[ObjectiveFactory]
            outputs = model.compute_outputs(references)
            model.check_deterministic(references, outputs)
            labels = factory.resolve_labels(labels, outputs)
            objective = factory.create_objective(
                target, references, outputs, labels, self.options.seed, start
            )
            objective = objective.select(
                torch.arange(len(outputs), device=model.device).repeat_interleave(count)
            )
            builder = ResultBuilder(inputs, model, outputs, objective, count)
            gradient_model = model.prepare(self._get_precision(), len(references), objective.scales)
            chunker = OomRetryBatcher(self._get_chunk_size(model, references.shape[1:]))
            with self._create_progress_bar(len(references) * count) as bar:
                for mask_index, rows in self._group_rows(
                    mask_indices.repeat_interleave(count), objective
                ):
                    mask = mask if (mask := masks[mask_index]) is None else mask.to(model.device)
                    create_problem = partial(
                        builder.create_problem,
                        gradient_model=gradient_model,
                        constraints=inputs.prior.domain.get_constraints(mask, model.device),
                        prior=self._cache[Prior],
                        prior_class_count=factory.prior_class_count,
                        options=self.config.options,
                        frozen=mask,
                        data=self._cache["data"],
                        seed=self.options.seed,
                        show_progress=self._show_progress,
                        update_progress=lambda amount: bar.update(
                            min(amount, (bar.total or 0) - bar.n)
                        ),
                        cache=self._cache,
                    )
                    # A reference's counterfactuals stay in one chunk.
                    solve = partial(
                        self._solve_chunk, builder, create_problem, rows.view(-1, count), bar
                    )
                    chunker.map_batches(solve, len(rows) // count)
            result = builder.build_result(
                self._get_settings(model, gradient_model, chunker.batch_size * count),
                labels,
                self._cache["data"],
                start,
                threshold_origin=factory.threshold.origin,
                load_data=self._cache[load_training_images],
            )
        if self._should_print:
            self._should_print = False
            print(f"{inputs.model.format_description(model)} Valid: {result.threshold}.")
        return result

    def _solve_chunk(
        self, builder: ResultBuilder, create_problem: Any, rows: Tensor, bar: Any, chunk: slice
    ) -> None:
        """Run the method on those of `rows[chunk]` that are not already valid."""
        rows = rows[chunk].flatten()
        is_pending = builder.is_pending[rows] | self.config.method.evaluates_every_row
        bar.update(int((~is_pending).sum()))
        if is_pending.any():
            problem: Problem = create_problem(rows[is_pending])
            solution = self._create_method()(problem)
            solution = trim_solution(problem, solution) if self.options.trim else solution
            builder.add_solution(
                problem, solution, self.config.requires_capability(Capability.GRADIENTS)
            )

    def _create_method(self) -> Method:
        spec, search = self.config.method, self.config.search
        if isinstance(spec, GeometrySpec) and search:
            return partial(search_geometry, spec, search, self.config.search_options)
        return partial(call_function, spec.load()) if spec.function else spec.load()

    def _group_rows(
        self, mask_indices: Tensor, objective: Objective
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield the rows that one call of the method can take, with the index of their mask."""
        for mask_index in mask_indices.unique().tolist():
            rows = (mask_indices == mask_index).nonzero()[:, 0]
            if not self.config.is_class_conditional:
                yield mask_index, rows
                continue
            targets, order = objective.prior_classes.cpu()[rows].sort(stable=True)
            sizes = targets.unique_consecutive(return_counts=True)[1].tolist()
            for group in rows[order].split(
                len(rows) if self.config.supports_mixed_targets else sizes
            ):
                yield mask_index, group

    def _load_inputs(self, images: Any, start: int = 0) -> Inputs:
        inputs = load_inputs(
            self._model,
            images,
            self._prior,
            self._model_options,
            bool(self.config.method.parts),
            start=start,
        )
        self._model = inputs.model
        return inputs

    def _prepare_adapter(self, inputs: Inputs) -> ModelAdapter:
        """Check requirements, and return the model's adapter. A new adapter resets the cache."""
        domain, config = inputs.prior.domain, self.config
        config.check_capability(
            Capability.IMAGES, domain.has_pixels, "choose another method or search"
        )
        config.check_capability(Capability.DATA, self._data is not None, "got data=None")
        if self.options.trim:
            domain.require_images("trim")
        if self._data is not None:
            self._data = domain.load_data(self._data, preprocessing=inputs.model.preprocessing)
        is_first_use = not inputs.model.is_adapted
        model = inputs.model.get_adapter(domain, self._device, self.options.batch_size)
        if model is not self._adapter:
            self._cache = self._create_cache(inputs, model)
            self._adapter, self._should_print = model, self._show_progress and is_first_use
        return model

    def _create_cache(self, inputs: Inputs, model: ModelAdapter) -> dict[Any, Any]:
        """Check that the method suits the model, and return what is derived from both."""
        config, checkpoint = self.config, get_checkpoint(inputs.model.module)
        config.check_capability(
            Capability.CLASSES, not model.contract.is_regression, "got a regression model"
        )
        data = self._data
        if data is not None and model.contract.class_groups:  # labels could index classes or groups
            data = replace(data, labels=torch.full_like(data.labels, -1))
        prior = prepare_prior(inputs.prior, config.method, data)
        if config.requires_capability(Capability.GRADIENTS):
            config.check_capability(
                Capability.GRADIENTS,
                model.is_differentiable,
                f"it gives no gradient; {NO_GRADIENT_HINT}",
            )
        with model:
            priors = inputs.prior, checkpoint and checkpoint.prior
            threshold = select_threshold(
                model, self.options.confidence, self._margins, priors, data
            )
        method_prior = prior if config.method.parts else None
        return {
            Prior: prior,
            "data": data,
            ObjectiveFactory: ObjectiveFactory(
                model, inputs.model.synonyms, threshold, method_prior
            ),
            load_training_images: cache(partial(load_training_images, self._data, checkpoint)),
        }

    def _load_checkpoint_data(self, checkpoint: Any) -> None:
        """Use the checkpoint's training images or, without them, its fallback method."""
        try:
            self._data = checkpoint and checkpoint.load_data(download=False).train
        except (CfimgError, OSError) as error:
            self.config, note = select_fallback(
                self.config, checkpoint.defaults_without_data, self._prior or (), error
            )
            warnings.warn(note, stacklevel=3)

    def _get_precision(self) -> str:
        config, precision = self.config, self.options.precision
        if (
            config.requires_capability(Capability.GRADIENTS)
            or config.method.uses_gradients
            or self.options.trim
        ):
            return config.search.precision if config.search and precision == "auto" else precision
        require(
            precision != "bfloat16",
            "precision='bfloat16' has no effect, as this method computes no gradients: omit it",
        )
        return "float32"

    def _get_chunk_size(self, model: ModelAdapter, shape: tuple[int, ...]) -> int:
        """Return the number of references that one call of the method takes."""
        size = math.prod(shape)
        values = max(_MIN_CHUNK_VALUES, min(_MIN_CHUNK_IMAGES * size, _MAX_CHUNK_VALUES))
        values = _GPU_CHUNK_VALUES if model.device.type == "cuda" else values
        row_count = model.batch_size * max(1, round(values / size / model.batch_size))
        return max(1, (self.options.chunk_size or row_count) // self.config.count)

    def _create_progress_bar(self, total: int) -> "tqdm[Any]":
        is_hidden = None if self._show_progress else True
        name = self.config.method.name
        return tqdm(
            None, name, total, False, bar_format=_PROGRESS_FORMAT, delay=1, disable=is_hidden
        )

    def _get_settings(
        self, model: ModelAdapter, gradient_model: ModelAdapter, chunk_size: int
    ) -> dict[str, Any]:
        """Return the arguments with which `cfimg.explain` repeats the call exactly."""
        threshold = self._cache[ObjectiveFactory].threshold
        is_calibrated = threshold.margins and self.options.confidence is None
        resolved = {
            "confidence": None
            if is_calibrated or model.contract.is_regression
            else threshold.confidence,
            "margins": dict(threshold.margins),
            "task": model.contract.task,
            "output_type": model.contract.output_type,
            "finding": model.contract.label_index,
            "device": str(self._device),
            "precision": "bfloat16" if gradient_model.use_bfloat16 else "float32",
            "batch_size": model.batch_size,
            "chunk_size": chunk_size,
        }
        return self.config.get_settings() | vars(self.options) | self._model_settings | resolved


def _has_entry_per_image(value: Any, dimension_count: int) -> bool:
    is_array = isinstance(value, list | tuple | range | Tensor | np.ndarray)
    return is_array and np.ndim(value) == dimension_count and len(value) > 1
