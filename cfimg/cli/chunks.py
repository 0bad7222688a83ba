"""Explain one chunk of references with every method, and write the results."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from cfimg.api.inputs import require_parts
from cfimg.api.saving import SaveOptions, number_duplicates, write_chunk
from cfimg.api.traversal import traverse_values
from cfimg.calibration import find_calibration, measure_calibration, select_threshold
from cfimg.cli.model_bundle import ModelBundle
from cfimg.cli.references import References
from cfimg.data.class_lookup import get_class_index
from cfimg.data.image_inputs import ImageBatch
from cfimg.data.splits import Split
from cfimg.errors import CfimgError, require
from cfimg.explainer import Explainer
from cfimg.models.adapter import ModelAdapter
from cfimg.options import GenerateOptions
from cfimg.options.methods import ExplainOptions
from cfimg.priors.prior import CALIBRATION_PART, Tensors
from cfimg.ranges import TargetRange, create_range_objective, get_default_range
from cfimg.recipes import find_unused_options, select_fallback, select_methods_to_compare
from cfimg.registry import Capability
from cfimg.report.figures import serialize_figure
from cfimg.report.labels import format_method_title, has_prior_shift
from cfimg.report.results_directory import Chunk, ResultsDirectory
from cfimg.targets import CORRECT, RANDOM, Targets, is_target_keyword, sample_random_targets

_TRAVERSAL_ROW_COUNT, _TRAVERSAL_VALUE_COUNT, _RANGE_IMAGE_COUNT = 3, 7, 200


class ChunkExplainer:
    """One `Explainer` per method. The constructor validates the methods and the target.

    Attributes:
        data: The training images, if `set_data` was called before the first chunk.
        threshold: The validity criterion that all methods share.
    """

    def __init__(self, options: GenerateOptions, bundle: ModelBundle) -> None:
        self.options, self.bundle, checkpoint = options, bundle, bundle.checkpoint
        self.data: Split | None = None
        defaults, prior = checkpoint.defaults if checkpoint else {}, bundle.prior
        self.configs = select_methods_to_compare(
            options.method, options.search, vars(options), defaults, prior
        )
        for name, owners in find_unused_options(vars(options), self.configs):
            options.raise_if_set([name], f"here, and applies only to {owners}")
        if options.whole_donors and not any(
            Capability.DATA in c.method.requires for c in self.configs
        ):
            options.raise_if_set(["whole_donors"], "on a method without donors")
        if options.decompose and not any(has_prior_shift(c.get_settings()) for c in self.configs):
            options.raise_if_set(["decompose"], "on a method without a prior shift")
        has_data = checkpoint is not None or options.data is not None
        is_classifier = not bundle.adapter.contract.is_regression
        for config in self.configs:
            require_parts(prior, config.method, has_data)
            config.check_capability(Capability.DATA, has_data, "pass --data, or use a checkpoint")
            config.check_capability(Capability.CLASSES, is_classifier, "got a regression model")
        self.count = max(config.count for config in self.configs)
        self.target = _parse_target(options, bundle)
        self.prior = prior
        self.threshold = select_threshold(bundle.adapter, options.confidence, None, [prior])
        if isinstance(self.target, TargetRange):
            self.threshold = replace(self.threshold, origin=str(self.target))

    def set_data(
        self, data: Split, calibrate: Callable[[ModelAdapter, Split], Tensors] = measure_calibration
    ) -> None:
        """Use the training images, and calibrate on them if the checkpoint has no calibration."""
        self.data, model = data, self.bundle.adapter
        is_default = self.options.confidence is None and not model.contract.is_regression
        if is_default and find_calibration(model, [self.prior]) is None:
            with model:
                self.prior = self.prior.with_part(CALIBRATION_PART, calibrate(model, data))
            self.threshold = select_threshold(model, None, None, [self.prior])

    @property
    def needs_data(self) -> bool:
        """Whether a search, or a prior component to fit on demand, requires the training images."""
        missing = {name for c in self.configs for name in c.method.parts} - {*self.bundle.prior}
        return bool(missing) or any(
            c.search and Capability.DATA in c.search.requires for c in self.configs
        )

    def use_fallbacks(self, settings: dict[str, Any], cause: Exception) -> list[str]:
        """Replace each method that requires training images, and return one note per method."""
        replaced = [c for c in self.configs if Capability.DATA in c.method.requires]
        fallbacks = [select_fallback(c, settings, self.bundle.prior, cause) for c in replaced]
        self.configs = [c for c in self.configs if c not in replaced]
        for fallback, _ in fallbacks:
            if all(
                (c.method, c.search) != (fallback.method, fallback.search) for c in self.configs
            ):
                self.configs.append(fallback)
        return [note for _, note in fallbacks]

    @cached_property
    def _explainers(self) -> list[Explainer]:
        options = vars(ExplainOptions.from_dict(vars(self.options)))
        return [
            Explainer(
                self.bundle.model,
                prior=self.prior,
                method=config,
                data=self.data
                if self.needs_data or config.requires_capability(Capability.DATA)
                else None,
                **options,
            )
            for config in self.configs
        ]

    @cached_property
    def _save_options(self) -> SaveOptions:
        options, checkpoint = self.options, self.bundle.checkpoint
        oracle = (
            checkpoint
            and checkpoint.oracle
            and checkpoint.prior.domain.create_adapter(
                checkpoint.oracle, self.bundle.adapter.device
            )
        )
        names = ("probes", "seed", "rows", "evidence", "decompose", "full_size", "whole_donors")
        return SaveOptions(
            oracle, self.data, cout=options.realism, **{k: getattr(options, k) for k in names}
        )

    def explain(
        self,
        references: References,
        indices: list[int],
        images: Tensor,
        frozen: Tensor | None,
        directory: ResultsDirectory,
        is_first: bool,
    ) -> Chunk:
        """Explain `images`, the references at `indices`. The first chunk also writes the grid."""
        paths: Any = (
            [Path(references.names[i]) for i in indices] if references.preprocessing else None
        )
        batch = ImageBatch(images, [references.display_names[i] for i in indices], paths)
        is_regression = self.bundle.adapter.contract.is_regression
        has_labels = (references.labels >= 0).any() and not is_regression
        labels = references.labels[indices] if has_labels else None
        target, results, seconds = self._get_targets(indices), [], []
        for explainer in self._explainers:
            start = time.perf_counter()
            results.append(explainer.explain(batch, target, frozen=frozen, labels=labels))
            seconds.append(time.perf_counter() - start)
        numbered_results = number_duplicates(results)
        chunk = write_chunk(directory, numbered_results, self._save_options, indices, is_first)
        chunk.seconds.update(
            {
                format_method_title(r.settings): s
                for r, s in zip(numbered_results, seconds, strict=True)
            }
        )
        if is_first and is_regression:
            directory.write_files({"traversal.png": self._render_traversal(images, frozen)})
        return chunk

    def _render_traversal(self, images: Tensor, frozen: Tensor | None) -> bytes:
        """Return the last method's traversal of the predictions on real images, as a PNG."""
        real_images = self.data.sample(_RANGE_IMAGE_COUNT, 0).images if self.data else images
        with self.bundle.adapter as model:
            predictions = model.compute_outputs(real_images)[:, 0].cpu()
        if self.data is None:  # a few references need not span the range
            objective = create_range_objective(self.target, predictions[:, None], model)
            goals = objective.reference_predictions + objective.required_changes
            predictions = torch.cat([predictions, goals.cpu()])
        lower, upper = predictions.nanquantile(torch.tensor([0.025, 0.975])).tolist()
        rows = slice(min(self.options.rows, _TRAVERSAL_ROW_COUNT))
        frozen = frozen[rows] if frozen is not None and frozen.ndim == images.ndim else frozen
        values = MaxNLocator(_TRAVERSAL_VALUE_COUNT, prune="both", min_n_ticks=4).tick_values(
            lower, upper
        )
        return serialize_figure(
            traverse_values(self._explainers[-1], images[rows], values, frozen=frozen)
        )

    def _get_targets(self, indices: list[int]) -> Targets:
        if is_target_keyword(self.options.target, RANDOM, self.bundle.class_synonyms):
            return partial(sample_random_targets, seed=self.options.seed, indices=indices)
        return self.target


def _parse_target(options: GenerateOptions, bundle: ModelBundle) -> Targets:
    """Return a `TargetRange`, a class index, a keyword or None."""
    names = options.get_non_default_names()
    bounds = options.target_min, options.target_max
    if bundle.adapter.contract.is_regression:
        unused = [
            name for name in ("target", "source", "misclassified", "realism") if name in names
        ]
        for name in unused:
            raise CfimgError(f"--{name} has no effect on a regression model: remove it")
        if bounds != (None, None):
            return TargetRange(*bounds, options.target_relative)
        default = get_default_range(bundle.model.module)
        require(default, "a regression model requires --target-min or --target-max")
        return default
    require(
        bounds == (None, None),
        "--target-min and --target-max are for a regression model: give --target a class",
    )
    synonyms = bundle.class_synonyms
    if options.target is None or any(
        is_target_keyword(options.target, word, synonyms) for word in (RANDOM, CORRECT)
    ):
        return options.target
    return get_class_index(str(options.target), synonyms)
