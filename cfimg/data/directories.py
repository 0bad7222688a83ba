"""Image datasets whose labels and splits are given by directory and file names."""

import re
from collections import defaultdict
from pathlib import Path

from cfimg.data.image_files import list_image_files
from cfimg.data.sources import SampleRecord, Source, clean_name, create_file_source
from cfimg.data.split_names import find_split_directories
from cfimg.errors import CfimgError

_KAGGLE_NAME = re.compile(r"([^.]*[^\W\d_][^.]*)\.\d+\.\w+")  # cat.12.jpg


def read_directory(directory: Path) -> Source:
    """Read class directories, `cat.12.jpg` names or unlabeled images, optionally in splits."""
    paths = list_image_files(directory)
    path_parts = [path.relative_to(directory).parts for path in paths]
    # An extracted archive often has one extra top-level directory.
    while _has_common_parent(path_parts):
        path_parts = [parts[1:] for parts in path_parts]

    if not _find_top_level_splits(path_parts):  # splits may be nested in classes: cat/train/1.png
        swapped = [(parts[1], parts[0], *parts[2:]) for parts in path_parts if len(parts) > 2]
        inner_names = {parts[0] for parts in swapped}
        are_splits = find_split_directories(inner_names).keys() == inner_names
        if are_splits and len(inner_names) > 1 and len(swapped) == len(path_parts):
            path_parts = swapped

    split_by_directory = _find_top_level_splits(path_parts)
    parts_by_split: dict[str, dict[Path, tuple[str, ...]]] = defaultdict(dict)
    for path, parts in zip(paths, path_parts, strict=True):
        if not split_by_directory:
            parts_by_split["train"][path] = parts
        elif parts[0] in split_by_directory:
            parts_by_split[split_by_directory[parts[0]]][path] = parts[1:]
        else:
            raise CfimgError(f"{path} is in none of train, val and test: move it into one")

    records = {}
    for split, parts_by_path in parts_by_split.items():
        # Only the training split needs two classes: test/cat alone is still labeled cat.
        labels = _infer_labels([*parts_by_path.values()], require_two_classes=split == "train")
        for path, label in zip(parts_by_path, labels, strict=True):
            records[path] = SampleRecord(str(path), label, split)
    return create_file_source(directory, [records[path] for path in paths])


def _find_top_level_splits(path_parts: list[tuple[str, ...]]) -> dict[str, str]:
    """Map top-level directories to splits. Return {} if `train` or `valid` is a class name."""
    directories = {parts[0] for parts in path_parts if len(parts) > 1}
    splits = find_split_directories(directories)
    parts_in_splits = [parts[1:] for parts in path_parts if parts[0] in splits]
    has_classes = any(_infer_labels(parts_in_splits, require_two_classes=True))
    has_only_splits = splits.keys() == directories
    if "train" in splits.values():
        return splits if has_classes or has_only_splits or len(set(splits.values())) > 1 else {}
    return splits if has_classes and has_only_splits else {}


def _has_common_parent(paths: list[tuple[str, ...]]) -> bool:
    return len({parts[0] for parts in paths}) == 1 and all(len(parts) > 1 for parts in paths)


def _infer_labels(paths: list[tuple[str, ...]], require_two_classes: bool) -> list[tuple[str, ...]]:
    while _has_common_parent(paths) and (
        require_two_classes or all(len(parts) > 2 for parts in paths)
    ):
        paths = [parts[1:] for parts in paths]
    if any(len(parts) > 1 for parts in paths):
        return [(clean_name(parts[0]),) if len(parts) > 1 else () for parts in paths]
    matches = [_KAGGLE_NAME.fullmatch(clean_name(parts[0])) for parts in paths]
    names = {match[1] for match in matches if match}
    if (require_two_classes and len(names) < 2) or 2 * matches.count(None) > len(matches):
        return [()] * len(paths)
    return [(match[1],) if match else () for match in matches]
