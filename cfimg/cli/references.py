"""The images that generate.py explains, loaded in chunks."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cfimg.cli.model_bundle import ModelBundle
from cfimg.data.class_lookup import find_matching_classes, get_class_index
from cfimg.data.datasets import DatasetSplits
from cfimg.data.decoding import map_images
from cfimg.data.image_files import ImageDecodeError, find_images
from cfimg.data.label_columns import AmbiguousTableError
from cfimg.data.labels import read_labeled_directory
from cfimg.data.preprocessing import Preprocessing
from cfimg.data.sources import SampleRecord, clean_name, create_file_source, sort_classes
from cfimg.data.splits import create_permutation
from cfimg.errors import CfimgError, require
from cfimg.options import DataOptions, GenerateOptions
from cfimg.runtime.files import hash_files, hash_json
from cfimg.runtime.hashing import hash_tensors
from cfimg.runtime.path_names import shorten_paths
from cfimg.targets import CORRECT, is_target_keyword

_DEFAULT_LIMIT = 8
_TRAIN_FLAG_HINT = re.compile(r": (choose with|keep one, choose a file with) --.*")
_SCAN_BATCH_SIZE = 256  # images loaded at a time for filtering or hashing


@dataclass(frozen=True)
class References:
    """Lazily loaded reference images.

    Attributes:
        labels: [N] true class indices; −1 if unknown.
        load_images: Maps indices to (readable indices, their uint8 images, errors of the others).
        label_error: Why labels are unknown, if a table or directory name was ambiguous.
        preprocessing: Applied to the files in `names`; None if the images are not files.
    """

    names: list[str]
    labels: Tensor
    load_images: Callable[[Sequence[int]], tuple[list[int], Tensor, list[str]]]
    preprocessing: Preprocessing | None = None
    label_error: str = ""

    @cached_property
    def display_names(self) -> list[str]:
        return shorten_paths(self.names)

    @property
    def paths(self) -> list[Path]:
        return [Path(name) for name in self.names] if self.preprocessing else []

    def hash_content(self) -> str:
        """Return a hash of the images, with their labels and the names that results show."""
        chunks = batched(range(len(self.names)), _SCAN_BATCH_SIZE)
        pixels = (
            hash_files(self.paths)
            if self.paths
            else hash_tensors(self.load_images(c)[1] for c in chunks)
        )
        return hash_json(pixels, self.labels.tolist(), self.display_names)

    def require_labels(self) -> Tensor:
        """Return the indices of the images whose true class is known. Raise if there are none."""
        require(
            (self.labels >= 0).any(),
            self.label_error
            or "the images' true classes are unknown: put them in directories named after the "
            "model's classes, or next to a label table",
        )
        return (self.labels >= 0).nonzero()[:, 0]

    def select(self, indices: list[int]) -> "References":
        subset_indices = {index: subset_index for subset_index, index in enumerate(indices)}

        def load_images(requested: Sequence[int]) -> tuple[list[int], Tensor, list[str]]:
            readable, images, skipped = self.load_images(
                [indices[subset_index] for subset_index in requested]
            )
            return [subset_indices[index] for index in readable], images, skipped

        return replace(
            self,
            names=[self.names[r] for r in indices],
            labels=self.labels[indices],
            load_images=load_images,
        )


def load_file_references(options: GenerateOptions, bundle: ModelBundle) -> References:
    """Return the --images. An unreadable file raises if listed explicitly, else it is skipped."""
    files = find_images(options.images)
    source = create_file_source(Path(), [SampleRecord(str(path)) for path in files])
    preprocessing = bundle.preprocessing

    def load_images(indices: Sequence[int]) -> tuple[list[int], Tensor, list[str]]:
        decoded = dict(zip(indices, map_images(source, indices, preprocessing.apply), strict=True))
        images = {index: image for index, image in decoded.items() if isinstance(image, np.ndarray)}
        images_uint8 = np.array(list(images.values()), np.uint8).reshape(-1, *preprocessing.shape)
        skipped = [str(reason) for index, reason in decoded.items() if index not in images]
        return list(images), torch.from_numpy(images_uint8), skipped

    explicit_indices = [index for index, is_explicit in enumerate(files.values()) if is_explicit]
    for image in map_images(source, explicit_indices, preprocessing.apply):
        if isinstance(image, ImageDecodeError):
            raise image
    labels, label_error = _find_labels([*files], options.images, bundle)
    candidates = References(
        [str(path) for path in files], labels, load_images, preprocessing, label_error
    )
    return candidates.select(
        sorted(_sample_indices(candidates, options.limit or len(files), options, bundle))
    )


def sample_dataset_references(
    options: GenerateOptions, bundle: ModelBundle, data: DatasetSplits | None
) -> References:
    """Return a seeded sample of the checkpoint's stored images, or else of a held-out split."""
    checkpoint = bundle.checkpoint
    assert checkpoint
    split = options.split or (
        "test" if checkpoint.metrics["classifier"].get("test") else "validation"
    )
    held_out = (
        getattr(data, split) if options.split or not len(checkpoint.samples) else checkpoint.samples
    )
    require(
        len(held_out) >= (options.limit or 1),
        f"only {len(held_out)} images are available: lower --limit ({options.limit or 1}), or pass "
        f"{'--split or --images' if held_out is checkpoint.samples else '--images'}",
    )
    candidates = References(
        [f"{split}-{position}" for position in held_out.positions.tolist()],
        held_out.labels,
        lambda indices: (list(indices), held_out.select(torch.tensor(indices)).images, []),
    )
    return candidates.select(
        _sample_indices(candidates, options.limit or _DEFAULT_LIMIT, options, bundle)
    )


def _sample_indices(
    candidates: References, count: int, options: GenerateOptions, bundle: ModelBundle
) -> list[int]:
    """Return the first `count` shuffled indices that satisfy --source and --misclassified."""
    order = create_permutation(len(candidates.names), options.seed)
    misclassified_only = options.misclassified or is_target_keyword(
        options.target, CORRECT, bundle.class_synonyms
    )
    if not misclassified_only and options.source is None:
        return order[:count].tolist()
    source = (
        None if options.source is None else get_class_index(options.source, bundle.class_synonyms)
    )
    if misclassified_only:
        order = order[torch.isin(order, candidates.require_labels())]
    selected: list[int] = []
    with bundle.adapter as classifier:
        for block in order.split(min(_SCAN_BATCH_SIZE, 4 * count)):
            indices, images, _ = candidates.load_images(block.tolist())
            predictions = classifier.compute_outputs(images).argmax(1).tolist()
            for index, prediction in zip(indices, predictions, strict=True):
                if source in (None, prediction) and not (
                    misclassified_only and prediction == candidates.labels[index]
                ):
                    selected.append(index)
            if len(selected) >= count:
                break
    requested = ["misclassified"] * misclassified_only + [f"classified as {options.source}"] * (
        source is not None
    )
    require(
        selected, f"none of the {len(order)} images is {' and '.join(requested)}: use other images"
    )
    return selected[:count]


def _find_labels(
    paths: list[Path], inputs: Sequence[str], bundle: ModelBundle
) -> tuple[Tensor, str]:
    """Return each file's class index or −1, and the first reason why one is ambiguous.

    Labels come from a table in the file's directory tree, as in training, or else from the name of
    its directory. Images next to an ambiguous table have no label.
    """
    names: dict[str, tuple[str, ...]] = {str(path): (path.parent.name,) for path in paths}
    errors = []
    for directory in filter(Path.is_dir, (Path(name).expanduser() for name in inputs)):
        try:
            source = read_labeled_directory(directory, DataOptions())
            for ambiguity in source.ambiguities:
                raise AmbiguousTableError(ambiguity)
            names |= {record.name: record.labels for record in source.records if record.labels}
        except CfimgError as error:  # such a directory need not be a well-formed dataset
            errors.append(_TRAIN_FLAG_HINT.sub(": keep one of them", str(error)))
            if isinstance(error, AmbiguousTableError):
                names |= {str(path): () for path in paths if path.is_relative_to(directory)}
    numeric_labels = {name for labels in names.values() for name in labels if name.isdecimal()}
    # Training sorts directory names as text, so only all of 0 to K − 1, for K ≤ 10, are indices.
    are_indices = numeric_labels == set(bundle.classes) and len(numeric_labels) <= 10
    if numeric_labels and not bundle.model.synonyms and not are_indices:
        return torch.full((len(paths),), -1), (
            f"the images' labels are {', '.join(sort_classes(numeric_labels)[:5])}, which may be "
            "class names or indices: pass the class names, in output order, with --classes"
        )

    @cache
    def find_index(labels: tuple[str, ...]) -> int:
        matches = (
            find_matching_classes(clean_name(labels[0]), bundle.class_synonyms)
            if len(labels) == 1
            else []
        )
        return matches[0] if len(matches) == 1 else -1

    return torch.tensor([find_index(names[str(path)]) for path in paths]), "".join(errors[:1])
