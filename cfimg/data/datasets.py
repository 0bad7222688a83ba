"""Loading an image dataset as training, validation and test splits."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from cfimg.data.arrays import read_npz
from cfimg.data.decoding import decode_source
from cfimg.data.directories import read_directory
from cfimg.data.image_files import list_image_files, open_image
from cfimg.data.infer_preprocessing import infer_preprocessing
from cfimg.data.labels import read_labeled_directory, read_labels
from cfimg.data.preprocessing import Preprocessing
from cfimg.data.public import is_paper_dataset, read_public
from cfimg.data.regression import bin_records
from cfimg.data.sources import SampleRecord, Source, clean_name, get_finding_classes, sort_classes
from cfimg.data.splits import Split, hold_out_validation
from cfimg.data.spreadsheets import TABLE_SUFFIXES
from cfimg.data.validation import validate_training_source
from cfimg.errors import CfimgError, require
from cfimg.options import DataOptions
from cfimg.runtime.files import hash_json
from cfimg.runtime.limits import check_image_count

_DIGEST_SAMPLE_SIZE = 256


@dataclass(frozen=True)
class DatasetSplits:
    """A decoded dataset.

    Attributes:
        classes: Class names. Empty for an unlabeled dataset.
        skipped: A message for each skipped item.
        transparent_count: The number of images that were alpha-composited onto white.
    """

    classes: list[str]
    preprocessing: Preprocessing
    train: Split
    validation: Split
    test: Split
    attribution: str
    skipped: list[str]
    transparent_count: int

    def hash_content(self) -> str:
        """Return a hash of every split's images and labels."""
        splits = (self.train, self.validation, self.test)
        return hash_json([(s.digest, s.targets.tolist()) for s in splits], self.classes)

    def compute_train_digest(self) -> str:
        """Return "<hash of a seeded sample>-<hash of all images>" for the training split."""
        return "-".join(self._iterate_train_hashes())

    def matches_train_digest(self, digest: str) -> bool:
        """Return whether `digest` matches. cfimg 0.2.0 checkpoints store only the sample hash."""
        pairs = zip(digest.split("-"), self._iterate_train_hashes(), strict=False)
        return all(stored == actual for stored, actual in pairs)

    def _iterate_train_hashes(self) -> Iterator[str]:
        for split in (self.train.sample(_DIGEST_SAMPLE_SIZE, 0), self.train):
            hasher = hashlib.sha256()
            for chunk in split.get_chunks(_DIGEST_SAMPLE_SIZE):
                hasher.update(chunk.images.numpy().tobytes())
            hasher.update(self.train.labels.numpy().tobytes())
            yield hash_json(hasher.hexdigest(), self.classes)


def resolve_dataset_path(name: str) -> str:
    """Return the absolute path of a local dataset, or `name` itself for a public dataset."""
    path = Path(name).expanduser()
    # A directory named mnist without images, such as a checkpoint, does not shadow the dataset.
    is_public_name = not path.exists() or (is_paper_dataset(name) and not list_image_files(path))
    return name if is_public_name else str(path.resolve())


def is_public(data: str) -> bool:
    """Return whether a result of `resolve_dataset_path` is the name of a public dataset."""
    return not Path(data).is_absolute()


def find_source(options: DataOptions, download: bool = True) -> Source:
    """Index `options.data`, a result of `resolve_dataset_path`, without decoding any image."""
    if is_public(options.data):
        return read_public(options.data, download)
    path = Path(options.data)
    require(path.exists(), f"there is no file or folder {path}")
    if path.suffix.lower() == ".npz":
        return read_npz(path, options)
    if path.suffix.lower() in TABLE_SUFFIXES and path.is_file():
        return read_labels(path.parent, path, options)
    if not path.is_dir():
        with open_image(path):  # raises a specific error for DICOM files and volumes
            raise CfimgError(f"{path} is one image: give --data a directory or an .npz file")
    if options.labels is None:
        return read_labeled_directory(path, options)
    if options.labels == "none":
        return read_directory(path)
    table_path = Path(options.labels).expanduser()
    require(table_path.is_file(), f"there is no file {table_path}: check --labels")
    return read_labels(path, table_path, options)


def load_dataset_splits(
    options: DataOptions, source: Source, preprocessing: Preprocessing | None = None
) -> DatasetSplits:
    """Decode and split a source.

    `preprocessing=None` means a new training run: it is inferred from the training images, and
    ambiguous labels and unused options raise an error.
    """
    check_image_count(len(source.records))
    if preprocessing is None:
        validate_training_source(options, source)
    values = None
    if options.is_regression:
        binned, bin_names, values = bin_records(source.records)
        source = replace(source, records=binned, classes=bin_names, multilabel=False)
    records, classes, skipped = _assign_single_labels(source, options)
    indices = [index for index, record in enumerate(records) if record.labels or not classes]
    if preprocessing is None:
        train_indices = [index for index in indices if records[index].split == "train"]
        require(train_indices, f"{source.origin} has no training images: add a train split")
        preprocessing = infer_preprocessing(source, train_indices, options)
    storage, errors, transparent_count = decode_source(source, preprocessing)
    indices = [index for index in indices if index not in errors]
    selected = [records[index] for index in indices]
    splits = np.array(hold_out_validation(selected, options.validation, options.seed))
    if classes and not (options.classes or options.finding):
        classes = _drop_empty_classes(classes, selected, splits)

    class_indices: dict[tuple[str, ...], int] = {(name,): i for i, name in enumerate(classes)}
    labels = torch.tensor([class_indices.get(record.labels, -1) for record in selected])
    source_splits = np.array([record.split for record in selected])
    masks = source_splits == np.unique(source_splits)[:, None]
    positions = torch.as_tensor((masks.cumsum(axis=1) * masks).sum(axis=0) - 1)
    names = [record.name for record in records]
    dataset = Split(storage, torch.tensor(indices), labels, positions, names, values)
    train, validation, test = (
        dataset.select(torch.from_numpy(splits == name)) for name in ("train", "validation", "test")
    )
    require(len(train) >= 2, f"{source.origin} has {len(train)} usable training images: add more")
    skipped = [*source.skipped, *skipped, *errors.values()]
    return DatasetSplits(
        classes,
        preprocessing,
        train,
        validation,
        test,
        source.attribution,
        skipped,
        transparent_count,
    )


def _assign_single_labels(
    source: Source, options: DataOptions
) -> tuple[Sequence[SampleRecord], list[str], list[str]]:
    """Return records with at most one label, the ordered classes, and messages about skips."""
    records = source.records
    labels = {label for record in records for label in record.labels}
    specified_classes = [clean_name(name) for name in options.classes]
    if options.finding is not None:
        negative, positive = get_finding_classes(clean_name(options.finding))
        if not labels:
            return records, [], []
        require(
            positive in labels,
            f"no image has the finding {positive!r}: use one of {', '.join(sort_classes(labels))}",
        )
        if labels != {negative, positive}:
            records = [
                replace(e, labels=(positive if positive in e.labels else negative,))
                if e.labels or (source.multilabel and not e.is_skipped)
                else e
                for e in records
            ]
        classes = [negative, positive]
    else:
        require(
            not source.multilabel,
            f"the images in {source.origin} have any number of labels each: "
            f"name one with --finding, out of {', '.join(sort_classes(labels))}",
        )
        if not any(record.labels for record in records if record.split == "train"):
            return [replace(record, labels=()) for record in records], [], []
        classes = specified_classes or source.classes or sort_classes(labels)
        if labels - set(classes) and all(n.isdecimal() and int(n) < len(classes) for n in labels):
            records = [replace(e, labels=tuple(classes[int(n)] for n in e.labels)) for e in records]
        elif unknown := sorted(labels - set(classes)):
            raise CfimgError(
                f"the data's class {unknown[0]!r} is not among the model's classes: "
                "rename its directories or labels, or pass --labels none with unlabeled images"
            )
    unlabeled = [record.name for record in records if not record.labels]
    messages = [f"{len(unlabeled)} have no label, such as {unlabeled[0]}"] if unlabeled else []
    return records, classes, messages


def _drop_empty_classes(
    classes: list[str], records: list[SampleRecord], splits: np.ndarray
) -> list[str]:
    """Drop classes without a readable image. Raise if a class is only in the held-out splits."""
    train_labels = {records[index].labels for index in np.flatnonzero(splits == "train")}
    for (name,) in sorted({record.labels for record in records} - train_labels):
        raise CfimgError(f"class {name!r} has no training image: add some, or check its spelling")
    return [name for name in classes if (name,) in train_labels]
