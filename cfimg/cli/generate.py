"""The generate command."""

import math
import shlex
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from cfimg import checkpoints
from cfimg.cli.chunks import ChunkExplainer
from cfimg.cli.masks import Masks
from cfimg.cli.model_bundle import load_model_bundle
from cfimg.cli.model_data import load_calibration, load_model_data
from cfimg.cli.privacy import Privacy
from cfimg.cli.realism import MAX_REALISM_IMAGES, add_realism_metrics
from cfimg.cli.references import load_file_references, sample_dataset_references
from cfimg.cli.runs import ResourceCache, RunResult
from cfimg.data.datasets import DatasetSplits
from cfimg.data.sources import format_skipped
from cfimg.errors import CfimgError, require
from cfimg.metrics.realism import require_sklearn
from cfimg.metrics.verdict import Verdict
from cfimg.options import GenerateOptions
from cfimg.options.models import ModelOptions
from cfimg.recipes import MethodConfig, find_unused_options, select_method
from cfimg.registry import Capability, get_option_fields
from cfimg.report.labels import get_model_metadata
from cfimg.report.outcomes import format_thresholds
from cfimg.report.parts import summarize_parts
from cfimg.report.results_directory import Chunk, ResultsDirectory
from cfimg.report.tables import (
    build_summary_table,
    compute_means,
    compute_summary_metrics,
    format_markdown_table,
)
from cfimg.report.verdicts import (
    Evaluator,
    build_verdict_table,
    format_verdicts,
    get_compared_count,
)
from cfimg.report.wandb_table import build_image_rows
from cfimg.runtime.files import hash_files, hash_json
from cfimg.runtime.imports import hash_cfimg_code, hash_user_code
from cfimg.tracking import Tracker

# Options that name an input, whose content is hashed instead, or that only affect grid.png.
_OPTIONS_EXCLUDED_FROM_HASH = {"checkpoint", "model", "factory", "data", "images", "frozen"}
_OPTIONS_EXCLUDED_FROM_HASH |= {"plugins", "out", "overwrite", "rows", "decompose"}
# Batches per chunk grow with the batch size, which indicates a cheap model. Overhead would dominate
# such a model's small chunks.
_MIN_BATCHES, _MAX_BATCHES, _BATCH_SIZE_DIVISOR = 5, 20, 6


class GenerateRun:
    """A `Run` that explains references in chunks, which are sharded across ranks."""

    job_type = "generate"

    def __init__(self, options: GenerateOptions, resources: ResourceCache) -> None:
        self.distributed = distributed = resources.distributed
        device = distributed.select_device(options.device)
        self.bundle = bundle = load_model_bundle(options, resources, device)
        shape, checkpoint = bundle.prior.shape, bundle.checkpoint
        batch_size = min(distributed.all_gather_object(bundle.adapter.batch_size))
        self.options = options = replace(
            options,
            checkpoint=(options.checkpoint or bundle.title) if checkpoint else None,
            device=str(device) if distributed.world_size == 1 else device.type,
            batch_size=batch_size,
        )
        self.notes: list[str] = []
        if not checkpoint:
            self.options = options = self._select_method(options)
        self.explainer = ChunkExplainer(options, bundle)

        files = load_file_references(options, bundle) if options.images else None
        if options.realism:
            require_sklearn()
        self.data = self._load_data(checkpoint, resources) if checkpoint else None
        if self.data:
            self.explainer.set_data(self.data.train)
        elif options.data is not None:
            self._load_model_data(options.data)
        self.references = files or sample_dataset_references(options, bundle, self.data)
        names = self.references.names
        self.masks = Masks(options.frozen, names, bundle.preprocessing) if options.frozen else None
        # A chunk takes seconds and bounded memory. The first contains every row of the grid.
        batch_count = min(max(_MIN_BATCHES, batch_size // _BATCH_SIZE_DIVISOR), _MAX_BATCHES)
        chunk_size = (
            min(batch_count * batch_size, 2**24 // math.prod(shape)) // self.explainer.count
        )
        chunk_size = max(1, min(chunk_size, math.ceil(len(names) / distributed.world_size)))
        boundaries = [0, *range(max(chunk_size, options.rows), len(names), chunk_size), len(names)]
        self.chunks = [range(*pair) for pair in pairwise(boundaries)]

        self.config = self._resolve_config()
        self.privacy = Privacy.for_generation(self.config, checkpoint)
        self.content_hash = self._hash_inputs(device)
        out = Path(options.out or f"out/{bundle.title}-{self.content_hash[:8]}").expanduser()
        input_paths = [*self.references.paths, *(self.masks.files if self.masks else ())]
        self.directory = ResultsDirectory(
            out, self.content_hash, self.config, options.overwrite, distributed, input_paths
        )

    def _select_method(self, options: GenerateOptions) -> GenerateOptions:
        """Give a --model the default method for --data, unless the options belong to another."""
        if options.method or options.search or self.bundle.adapter.contract.is_regression:
            return options
        config = select_method(None, None, vars(options), (), has_data=True)
        if not config.requires_capability(Capability.DATA):
            return options
        if options.data is None:
            self.notes.append(
                "With --data DIRECTORY of about 20 photographs of the target class, "
                f"{config.method.name} replaces object parts with theirs, which looks more natural."
            )
        elif not any(find_unused_options(vars(options), [config])):
            return replace(options, method=[config.method.name])
        return options

    def _load_model_data(self, path: str) -> None:
        data, skipped = load_model_data(path, self.bundle)
        self.notes += [f"--data: {format_skipped(skipped)}"] if skipped else []
        self.explainer.set_data(data, partial(load_calibration, self.bundle.content_hash))

    def _hash_inputs(self, device: torch.device) -> str:
        """Return the run's identity: a hash of its options, weights, code and images."""
        settings = {k: v for k, v in self.config.items() if k not in _OPTIONS_EXCLUDED_FROM_HASH}
        user_code = [*self.options.plugins, *(name for name in self.options.method if ":" in name)]
        return hash_json(
            settings | {"device": device.type},
            self.bundle.content_hash,
            self.bundle.classes,
            [hash_cfimg_code(), *map(hash_user_code, user_code)],
            self.references.hash_content(),
            self.masks and hash_files(self.masks.files),
            # The content of a checkpoint's dataset is its `data_digest`.
            self.data is not None or (self.explainer.data and self.explainer.data.digest),
        )

    def _resolve_config(self) -> dict[str, Any]:
        """Return options that reproduce this run, with the checkpoint's defaults made explicit."""
        method_configs, config = self.explainer.configs, self.options.as_config()
        settings = list(map(MethodConfig.get_settings, method_configs))
        for name in get_option_fields():
            used_values = {values[name] for values in settings if values.get(name) is not None}
            if not used_values or (config.get(name) is None and len(used_values) == 1):
                config[name] = next(
                    iter(used_values), [] if isinstance(config.get(name), list) else None
                )
        if not config["method"]:
            config["method"] = list(dict.fromkeys(c.method.name for c in method_configs))
        del config["wandb"]  # rerunning a saved config must not upload anything
        return config | {"out": None, "overwrite": False}

    def _load_data(
        self, checkpoint: checkpoints.Checkpoint, resources: ResourceCache
    ) -> DatasetSplits | None:
        """Return the dataset if it is required or local. Metrics alone trigger no download."""
        options, data = self.options, None
        samples_from_split = not options.images and bool(
            options.split or not len(checkpoint.samples)
        )
        is_required = (
            samples_from_split
            or self.explainer.needs_data
            or options.realism
            or options.data is not None
        )
        method_requires_data = bool(options.method) and any(
            c.requires_capability(Capability.DATA) for c in self.explainer.configs
        )
        try:
            data = resources.load_checkpoint_dataset(
                checkpoint, is_required or method_requires_data, options.data
            )
        except (CfimgError, OSError) as error:
            if is_required:
                raise
            fallback_notes = self.explainer.use_fallbacks(checkpoint.defaults_without_data, error)
            self.options = replace(options, method=[]) if fallback_notes else options
            self.notes += fallback_notes or [
                f"No outlier test, yNN or implausibility without the training images: {error}."
            ]
        return data

    def execute(self, tracker: Tracker) -> RunResult:
        tracker.log_config(self.config)
        options, evaluator = self.options, self._create_evaluator()
        with self.directory.open_run():
            results = Chunk.concatenate(
                self.distributed.gather_shards(self._explain_shard(tracker))
            )
            require(
                results.rows, f"no image could be read; first error: {''.join(results.skipped[:1])}"
            )
            if options.realism and self.data:
                arguments = (self.data.train, self.bundle.classes, options.seed, options.device)
                results.rows = self.distributed.run_on_rank_zero(
                    partial(add_realism_metrics, results, *arguments)
                )
            title = f"Counterfactuals of {self.bundle.title}"
            verdicts = self.distributed.run_on_rank_zero(
                partial(
                    self.directory.write_report,
                    title,
                    results,
                    self._describe_run(results),
                    evaluator,
                )
            )
        self._print_summary(results, verdicts)
        tracker.log_table("counterfactuals", build_image_rows(results))
        return RunResult(
            compute_summary_metrics(results.rows),
            replace(results, rows=evaluator.add_flags(results.rows)),
            self.directory.path,
        )

    def _describe_run(self, results: Chunk) -> dict[str, str]:
        options, names = self.options, self.references.names
        facts = get_model_metadata(self.bundle.model.module)
        facts["Valid"] = format_thresholds(results.rows, self.explainer.threshold.origin)
        facts["Outputs"] = self.bundle.adapter.contract.format_description()
        facts |= {} if self.bundle.checkpoint else {"Model": self.bundle.title}
        sources = ", ".join(Path(name).name for name in options.images[:3])
        sources += ", …" if len(options.images) > 3 else ""
        return facts | {
            "Images": sources or f"a random sample of {names[0].partition('-')[0]} images"
        }

    def _create_evaluator(self) -> Evaluator:
        """Return the verdict settings, including the command that audits the same model."""
        options, checkpoint = self.options, self.bundle.checkpoint
        arguments = ["cfimg", "audit", *([] if checkpoint else ["--images", "DATASET_DIRECTORY"])]
        model_options = ModelOptions.from_dict(vars(options))
        for name in (
            "checkpoint",
            "model",
            "factory",
            *(["data"] if checkpoint else []),
            *model_options.get_non_default_names(),
        ):
            if (value := getattr(options, name)) is not None:
                arguments += [
                    f"--{name.replace('_', '-')}",
                    *map(str, value if isinstance(value, list) else [value]),
                ]
        accuracy = checkpoint.oracle.accuracy if checkpoint and checkpoint.oracle else None
        return Evaluator(len(self.bundle.classes), accuracy, shlex.join(arguments))

    def _explain_shard(self, tracker: Tracker) -> list[Chunk]:
        shard = self.distributed.shard(self.chunks)
        chunks: list[Chunk] = []
        disable_progress = None if self.distributed.is_rank_zero else True
        with tqdm(
            total=sum(map(len, shard)), unit="image", leave=False, delay=1, disable=disable_progress
        ) as progress_bar:
            for indices in shard:
                is_first = self.distributed.is_rank_zero and not any(chunk.rows for chunk in chunks)
                chunks.append(
                    self.directory.load_chunk(indices) or self._explain_chunk(indices, is_first)
                )
                tracker.log_metrics(
                    "chunks", "images", indices.stop, compute_means(chunks[-1].rows)
                )
                progress_bar.update(len(indices))
        self.directory.write_config_once([])  # other ranks wait for it, even with no chunk
        return chunks

    def _explain_chunk(self, indices: range, is_first: bool) -> Chunk:
        readable_indices, images, skipped = self.references.load_images(indices)
        if not readable_indices:
            return Chunk(skipped=skipped)
        chunk = self.explainer.explain(
            self.references,
            readable_indices,
            images,
            self.masks.load_masks(readable_indices) if self.masks else None,
            self.directory,
            is_first,
        )
        chunk.skipped = skipped
        # Run-level metrics use only the first images, which bounds memory.
        limit = (
            MAX_REALISM_IMAGES if self.options.realism else 2 * get_compared_count(images.shape[1:])
        )
        chunk.pixels = chunk.pixels if is_first or indices.start < limit else {}
        self.directory.save_chunk(indices, chunk)
        return chunk

    def _print_summary(self, results: Chunk, verdicts: dict[str, Verdict]) -> None:
        if results.skipped:
            print(format_skipped(results.skipped))
        rows, seconds = results.rows, results.seconds
        lines = [
            summary | {"seconds": f"{seconds[summary['method']]:.2f}"}
            for summary in build_summary_table(rows)
        ]
        print(
            format_markdown_table(lines),
            format_markdown_table(build_verdict_table(verdicts)),
            sep="\n\n",
        )
        description = self.bundle.model.format_description(self.bundle.adapter)
        threshold = f"Valid: {format_thresholds(rows, self.explainer.threshold.origin)}."
        print(*format_verdicts(verdicts), description, threshold, *self.notes, sep="\n")
        if parts := summarize_parts(rows):
            print(f"Parts replaced, by their colors in part_maps/: {parts}.")
        if not all(row["valid"] for row in rows):
            print("results.csv gives the reason for each counterfactual that is not valid.")
        print(
            f"Wrote {self.directory.path / 'report.html'}, with grid.png, results.csv and the PNGs."
        )
