"""Public image datasets, stored under $CFIMG_DATA."""

import hashlib
import inspect
import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cfimg.data import cats_vs_dogs
from cfimg.data.arrays import create_array_source
from cfimg.data.directories import read_directory
from cfimg.data.sources import SampleRecord, Source
from cfimg.errors import CfimgError, require, summarize_error
from cfimg.runtime.files import get_data_root, get_file_signature, hash_json, lock_file

_FASHION_LABELS = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_IDX_DATASETS = {
    "mnist": (
        "MNIST",
        list("0123456789"),
        "MNIST: Y. LeCun, C. Cortes and C. J. C. Burges; CC BY-SA 3.0, as commonly stated.",
    ),
    "fashionmnist": (
        "FashionMNIST",
        _FASHION_LABELS.split(","),
        "Fashion-MNIST: H. Xiao, K. Rasul and R. Vollgraf (2017); © Zalando SE, MIT.",
    ),
}
_TEST_SPLIT_NAMES = {"imagenette": "val"}  # datasets whose test split is not named "test"


class DatasetNotFoundError(CfimgError):
    """A dataset has not been downloaded."""


def _require_download(name: str, download: bool) -> None:
    if not download:
        raise DatasetNotFoundError(f"{name} is not in {get_data_root()}")


def _normalize_name(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def is_paper_dataset(name: str) -> bool:
    """Return whether `name` is one of the paper's three image datasets."""
    return _normalize_name(name) in (*_IDX_DATASETS, "catsvsdogs")


def read_public(name: str, download: bool) -> Source:
    """Return the source of a public dataset.

    Args:
        name: `cats-vs-dogs` or a torchvision dataset. Case, `-` and `_` are ignored.
        download: Whether to download missing files. A file lock serializes concurrent calls.
    """
    lock_path = get_data_root() / f".{_normalize_name(name)}.lock"
    if not os.access(lock_path, os.W_OK):  # no download is in progress
        try:
            return _read_dataset(name, download=False)
        except DatasetNotFoundError:
            if not download:
                raise
    with lock_file(lock_path):
        return _read_dataset(name, download)


def _read_dataset(name: str, download: bool) -> Source:
    if _normalize_name(name) == "catsvsdogs":
        directory = get_data_root() / "cats-vs-dogs"
        if not directory.is_dir():
            _require_download(name, download)
            cats_vs_dogs.download_dataset(directory)
        return replace(read_directory(directory.resolve()), attribution=cats_vs_dogs.ATTRIBUTION)
    if _normalize_name(name) in _IDX_DATASETS:
        return _read_idx(*_IDX_DATASETS[_normalize_name(name)], download)
    return _read_torchvision(name, download)


def _load_torchvision_splits(name: str, download: bool) -> dict[str, Any]:
    from torchvision import datasets  # imported lazily: it takes seconds

    class_names = {_normalize_name(class_name): class_name for class_name in datasets.__all__}
    dataset_class: Any = getattr(datasets, class_names.get(_normalize_name(name), ""), None)
    require(
        hasattr(dataset_class, "__getitem__"),
        f"{name} is no folder, .npz file or data set: give a path, or a name such as "
        "fashion-mnist, cats-vs-dogs or cifar10",
    )
    parameters = inspect.signature(dataset_class).parameters
    inherited = (inspect.signature(base.__init__).parameters for base in dataset_class.__mro__)
    require(
        any("download" in names for names in inherited),
        f"torchvision cannot download {name}: give its directory instead",
    )
    for key, parameter in list(parameters.items())[1:]:
        require(
            parameter.default is not parameter.empty or parameter.kind is parameter.VAR_KEYWORD,
            f"{name} has several variants, selected by torchvision's `{key}` argument: save one "
            "as an .npz file or as class directories",
        )
    default_split = parameters["split"].default if "split" in parameters else None
    arguments: dict[str, dict[str, Any]] = {"train": {}}
    if "train" in parameters:
        arguments = {"train": {"train": True}, "test": {"train": False}}
    elif isinstance(default_split, str):
        test_split = _TEST_SPLIT_NAMES.get(_normalize_name(name), "test")
        arguments = {"train": {"split": default_split}, "test": {"split": test_split}}
    root = get_data_root()
    try:
        return {s: dataset_class(root, download=download, **arguments[s]) for s in arguments}
    except (RuntimeError, OSError, ValueError, ImportError) as error:
        raise DatasetNotFoundError(
            f"cannot read or download {name} in {root} ({summarize_error(error)}): "
            "connect to the network, or set CFIMG_DATA to a directory that contains it"
        ) from error


def _read_idx(name: str, classes: list[str], attribution: str, download: bool) -> Source:
    """Parse the IDX files directly, so that torchvision is imported only to download them."""
    directory = get_data_root() / name / "raw"
    files = {
        split: [directory / f"{prefix}-{kind}-ubyte" for kind in ("images-idx3", "labels-idx1")]
        for split, prefix in (("train", "train"), ("test", "t10k"))
    }
    paths = [path for pair in files.values() for path in pair]
    if not all(path.is_file() for path in paths):
        _require_download(name, download)
        _load_torchvision_splits(name, download)
    arrays, records = [], []
    for split, (image_file, label_file) in files.items():
        labels = np.fromfile(label_file, np.uint8, offset=8).tolist()
        arrays.append(np.fromfile(image_file, np.uint8, offset=16))
        require(
            labels and len(arrays[-1]) == 28 * 28 * len(labels) and max(labels) < len(classes),
            f"the files in {directory} are damaged: delete the directory to download them again",
        )
        class_records = [SampleRecord(name, (label,), split) for label in classes]
        records += [class_records[label] for label in labels]
    images = np.concatenate(arrays).reshape(-1, 28, 28, 1)
    version = hash_json([get_file_signature(path) for path in paths])
    source = create_array_source(images, records, directory, version)
    return replace(source, classes=classes, attribution=attribution)


def _read_torchvision(name: str, download: bool) -> Source:
    splits = _load_torchvision_splits(name, download)
    synonyms = getattr(splits["train"], "classes", None) or []
    classes = [str(names[0] if isinstance(names, tuple) else names) for names in synonyms]
    records, items = [], []
    for split, dataset in splits.items():
        labels = _get_labels(dataset)
        require(
            labels.ndim == 1 and labels.dtype.kind in "iu",
            f"{name} does not have one class per image: choose a classification dataset",
        )
        for index, label in enumerate(labels.tolist()):
            class_name = classes[label] if classes else str(label)
            records.append(SampleRecord(f"{split}-{index}", (class_name,), split))
            items.append((dataset, index))
    return Source(
        records,
        lambda index: nullcontext(items[index][0][items[index][1]][0]),
        origin=str(get_data_root() / _normalize_name(name)),
        version=hash_json([e.labels for e in records], [_hash_images(d) for d in splits.values()]),
        classes=list(dict.fromkeys(classes)) or None,
        attribution=f"{type(splits['train']).__name__}, through torchvision, under its own terms.",
    )


def _get_labels(dataset: Any) -> np.ndarray:
    """Return the labels, from an attribute if possible, because indexing decodes the image."""
    for key in ("targets", "labels", "_labels"):
        if (labels := np.asarray(getattr(dataset, key, None))).ndim == 1:
            return labels
    return np.asarray([item[1] for item in getattr(dataset, "_samples", dataset)])


def _hash_images(dataset: Any) -> str:
    """Hash the dataset's array, or else its file signatures, or else its decoded images."""
    if hasattr(getattr(dataset, "data", None), "shape"):
        return hashlib.sha256(np.ascontiguousarray(dataset.data).data).hexdigest()
    paths = {Path(value) for value in vars(dataset).values() if isinstance(value, str | Path)}
    directories = [path for path in paths if get_data_root() in path.parents]
    files = {path for directory in directories for path in directory.rglob("*") if path.is_file()}
    if files:
        return hash_json([get_file_signature(path) for path in sorted(files)])
    return hash_json([hashlib.sha256(item[0].tobytes()).hexdigest() for item in dataset])
