"""The audit command."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from cfimg.api.audit import audit
from cfimg.api.labeled_images import sample_balanced_indices
from cfimg.cli.model_bundle import ModelBundle, load_model_bundle
from cfimg.cli.references import load_file_references
from cfimg.cli.runs import ResourceCache
from cfimg.data.datasets import DatasetSplits
from cfimg.data.labels import read_labeled_directory
from cfimg.data.sources import format_skipped
from cfimg.data.splits import Split
from cfimg.errors import CfimgError, require
from cfimg.options import DataOptions, GenerateOptions
from cfimg.options.audit import AuditCommandOptions, AuditOptions
from cfimg.runtime.devices import configure_malloc, resolve_model_device
from cfimg.runtime.files import hash_json

# Per class. An audit fits on half of the correctly classified images, and requires 10 there.
_MIN_HELD_OUT_IMAGES = 30


def run_audit(options: AuditCommandOptions) -> None:
    configure_malloc()
    shared_values = {k: v for k, v in vars(options).items() if k not in ("source", "target")}
    load_options, resources = GenerateOptions.from_dict(shared_values), ResourceCache()
    bundle = load_model_bundle(load_options, resources, resolve_model_device(options.device))
    if options.images:
        options.raise_if_set({"data"} & {*options.get_non_default_names()}, "with --images")
        data = _load_from_directories(load_options, bundle, options)
        splits = ["given"] * len(data)
    else:
        assert bundle.checkpoint
        dataset = resources.load_checkpoint_dataset(bundle.checkpoint, True, options.data)
        data, splits = select_audit_images(dataset, options.per_class, options.seed)
    if options.ignore_groups:
        data = replace(data, groups=None)
    result = audit(bundle.model, data, splits=splits, **vars(AuditOptions.from_dict(vars(options))))
    run_hash = hash_json(result.table(), result.notes, bundle.content_hash, data.digest)[:8]
    report_path = result.save(
        options.out or f"out/{bundle.title}-audit-{run_hash}", options.overwrite
    )
    print(result, f"Wrote {report_path}, with findings.csv and candidates.csv.", sep="\n")


def _load_from_directories(
    load_options: GenerateOptions, bundle: ModelBundle, options: AuditCommandOptions
) -> Split:
    files = load_file_references(load_options, bundle)
    labeled_indices = files.require_labels()
    sampled = sample_balanced_indices(
        files.labels[labeled_indices].numpy(), options.per_class, options.seed
    )
    indices, images, skipped = files.load_images(labeled_indices[sampled].tolist())
    if skipped:
        print(format_skipped(skipped))
    names = [files.names[index] for index in indices]
    groups: dict[str, str | None] = {}
    for directory in filter(Path.is_dir, (Path(name).expanduser() for name in options.images)):
        with suppress(CfimgError):  # such a directory need not be a well-formed dataset
            records = read_labeled_directory(directory, DataOptions()).records
            groups |= {record.name: record.group for record in records}
    data = Split.from_tensors(images, files.labels[indices])
    return replace(data, names=names, groups=[*map(groups.get, names)])


def select_audit_images(data: DatasetSplits, per_class: int, seed: int) -> tuple[Split, list[str]]:
    """Return images, and each one's split name. Training images only pad a small class."""
    subsets, splits = [], []
    for label in range(len(data.classes)):
        image_count = 0
        for name, split in (
            ("test", data.test),
            ("validation", data.validation),
            ("training", data.train),
        ):
            if split is not data.train or image_count < _MIN_HELD_OUT_IMAGES:
                class_split = split.select(split.labels == label)
                subsets.append(class_split.sample(per_class - image_count, seed))
                image_count += len(subsets[-1])
                splits += [name] * len(subsets[-1])
    require(subsets, "the checkpoint's images have no labels: pass labeled ones with --images")
    columns = {
        key: torch.cat([getattr(subset, key) for subset in subsets])
        for key in ("indices", "labels", "positions")
    }
    return replace(data.train, **columns), splits  # type: ignore[arg-type]
