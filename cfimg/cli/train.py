"""The train command."""

import shlex
from dataclasses import replace
from pathlib import Path

from cfimg.checkpoints import MANIFEST, Checkpoint, find_checkpoint, get_checkpoint_directory
from cfimg.cli.generate import GenerateRun
from cfimg.cli.privacy import Privacy
from cfimg.cli.runs import ResourceCache, RunResult
from cfimg.data.class_names import read_classes
from cfimg.data.datasets import resolve_dataset_path
from cfimg.errors import require
from cfimg.models.loading import is_factory
from cfimg.options import GenerateOptions, TrainOptions
from cfimg.recipes import find_method
from cfimg.report.results_directory import Chunk
from cfimg.report.tables import format_recall_table
from cfimg.report.wandb_table import build_image_rows
from cfimg.runtime.files import hash_files, hash_json
from cfimg.runtime.imports import hash_cfimg_code, hash_user_code
from cfimg.tracking import Tracker
from cfimg.training.defaults import (
    get_candidate_architectures,
    raise_on_unused_network_options,
    resolve_train_options,
)
from cfimg.training.pretrained import with_pretrained_settings

_LOGGED_IMAGE_COUNT = 8


class TrainRun:
    """A `Run` that trains and saves a checkpoint."""

    job_type = "train"

    def __init__(self, options: TrainOptions, resources: ResourceCache) -> None:
        default_directory = f"checkpoints/my-{Path(options.data).resolve().stem}"
        self.out, self.resources = Path(options.out or default_directory).expanduser(), resources
        self.directory = get_checkpoint_directory(self.out, options.overwrite)
        options = with_pretrained_settings(_resolve_paths(options))
        for method in options.check.method:
            find_method(method)
        self.data, self.reused_checkpoint = resources.load_dataset(options), None
        if options.keep is not None:
            model = options.classifier
            self.reused_checkpoint = resources.load_checkpoint(
                options.keep, model.weights and model.architecture
            )
            require(
                self.reused_checkpoint.was_trained_on(self.data),
                f"{options.keep} was trained on other images, or split them differently: "
                "use its data options, or remove --keep",
            )
        self.user_options, self.options = options, resolve_train_options(options, self.data)
        raise_on_unused_network_options(
            options, self.options, self.reused_checkpoint.config if self.reused_checkpoint else None
        )
        reused_configs = [self.reused_checkpoint.config] if self.reused_checkpoint else []
        self.privacy = Privacy.for_training(options.as_config(), *reused_configs)
        self.content_hash = self._hash_inputs()

    def _hash_inputs(self) -> str:
        """Return the run's identity: a hash of its options, weights, code and images."""
        options, config = self.user_options, self.user_options.as_config()
        architecture = options.classifier.architecture or ""
        user_code = [*options.plugins, *([architecture] if is_factory(architecture) else [])]
        inputs = [options.classifier.weights, config["denoiser"]["pretrained"]]
        inputs += [str(find_checkpoint(options.keep) / MANIFEST)] if options.keep else []
        paths = [Path(name).expanduser() for name in inputs if name]
        return hash_json(
            config | dict.fromkeys(("out", "overwrite", "device", "wandb", "check")),
            [hash_cfimg_code(), *map(hash_user_code, user_code)],
            [hash_files([path, *sorted(path.rglob("*"))]) for path in paths],
            self.data.hash_content(),
        )

    def execute(self, tracker: Tracker) -> RunResult:
        from cfimg.training import run  # Lightning takes seconds to import: validate first

        distributed, config = self.resources.distributed, run.get_stored_config(self.options)
        tracker.log_config(config)
        with distributed.enter_on_rank_zero(self.directory.acquire_lock()):
            checkpoint = run.train(
                self.options,
                self.data,
                self.directory,
                self.content_hash,
                distributed,
                tracker,
                self.reused_checkpoint,
                run.select_reused_parts(self.user_options, self.reused_checkpoint),
                get_candidate_architectures(self.user_options, self.options, self.data.train),
            )
        if any(checkpoint.metrics.values()):
            print(format_recall_table(checkpoint.metrics))
        print(f"Saved {self.out}. Next: {_format_next_command(checkpoint, self.out)}")
        tracker.log_checkpoint([self.out / name for name in self.directory.file_names])
        accuracies = {
            f"{network}/{split}_{name.replace(' ', '_')}": value
            for network, splits in checkpoint.metrics.items()
            for split, scores in splits.items()
            for name, value in scores.items()
            if name != "recall"
        }
        check_result = self._explain_validation_images(checkpoint, tracker)
        return replace(check_result, metrics=accuracies | check_result.metrics)

    def _explain_validation_images(self, checkpoint: Checkpoint, tracker: Tracker) -> RunResult:
        """Explain validation images if --check.images is set or W&B logs media."""
        options, distributed = self.options, self.resources.distributed
        logs_media = (
            any(distributed.all_gather_object(tracker.logs_media))
            and checkpoint.classifier is not None
        )
        image_count = min(
            options.check.images or _LOGGED_IMAGE_COUNT * logs_media, len(self.data.validation)
        )
        if not image_count:
            return RunResult({}, Chunk(), self.out)
        spec = checkpoint.model.spec
        generate_options = GenerateOptions(
            checkpoint=str(self.out),
            factory=spec.architecture if spec.uses_factory else None,
            split="validation",
            limit=image_count,
            target=None if options.is_regression else "random",
            method=options.check.method,
            plugins=options.plugins,
            device=options.device,
            seed=options.seed,
            out=str(self.out / "check"),
            overwrite=options.overwrite,
        )
        result = GenerateRun(generate_options, self.resources).execute(Tracker())
        tracker.log_table("counterfactuals", build_image_rows(result.results))
        return result


def _resolve_paths(options: TrainOptions) -> TrainOptions:
    """Return options that do not depend on the working directory, for the checkpoint to store."""
    options = replace(options, data=resolve_dataset_path(options.data))
    if options.labels not in (None, "none"):
        options = replace(options, labels=str(Path(str(options.labels)).expanduser().resolve()))
    return replace(options, classes=read_classes(options.classes))


def _format_next_command(checkpoint: Checkpoint, out: Path) -> str:
    if checkpoint.classifier is None:
        return f"cfimg.explain(model, images, prior=cfimg.load({str(out)!r}).prior)"
    spec = checkpoint.classifier.spec
    factory = ["--factory", spec.architecture] if spec.uses_factory else []
    return shlex.join(["cfimg", "generate", "--checkpoint", str(out), *factory])
