"""The index of an image dataset, before any image is decoded."""

import os
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from cfimg.data.image_files import open_image
from cfimg.errors import require
from cfimg.runtime.files import get_file_signature, hash_json
from cfimg.runtime.text import decode_text

SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validate": "validation",
    "validation": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
}
_SURROGATE_ESCAPE = re.compile("[\udc80-\udcff]")  # file name bytes that the locale cannot decode


@dataclass(frozen=True)
class SampleRecord:
    """One image's name, labels (none, one, or several findings), split and group."""

    name: str
    labels: tuple[str, ...] = ()
    split: str = "train"
    group: str | None = None
    is_skipped: bool = False  # its label is uncertain or blank, with the policy "skip"


@dataclass(frozen=True)
class Source:
    """The records of a dataset, and a function that opens the image at an index.

    Attributes:
        origin: The dataset's path.
        version: A hash that changes whenever an image changes.
        pixels: uint8 [N, C, H, W], if the images need no decoding at their stored size.
        classes: All classes in order, if the dataset declares them.
        multilabel: Whether an image may have any number of labels.
        table: The name of the label table, if any.
        skipped: A message for each skipped item.
        ambiguities: Messages about equally plausible interpretations. Any one of them makes a
            new training run raise.
    """

    records: Sequence[SampleRecord]
    open: Callable[[int], AbstractContextManager[Image.Image]]
    origin: str
    version: str
    pixels: np.ndarray | None = None
    classes: list[str] | None = None
    multilabel: bool = False
    attribution: str = ""
    table: str | None = None
    skipped: list[str] = field(default_factory=list)
    ambiguities: list[str] = field(default_factory=list)


def create_file_source(directory: Path, records: Sequence[SampleRecord]) -> Source:
    """Create a source from records whose names are file paths."""
    require(records, f"{directory} holds no images: give PNG, JPEG, BMP, TIFF or WebP files")
    paths = [Path(record.name) for record in records]
    # A broken symbolic link is reported during decoding, like any other unreadable file.
    version = hash_json([get_file_signature(p) if p.exists() else str(p) for p in paths])
    return Source(records, lambda index: open_image(paths[index]), str(directory), version)


def clean_name(text: str) -> str:
    """Return `text` stripped and in Unicode NFC form (macOS stores file names as NFD)."""
    if _SURROGATE_ESCAPE.search(text):
        text = decode_text(os.fsencode(text), ascii(text))
    return unicodedata.normalize("NFC", text).strip()


def get_finding_classes(finding: str) -> list[str]:
    return [f"no {finding}", finding]


def sort_classes(names: Collection[str]) -> list[str]:
    """Sort numerically if every name is an integer, and otherwise alphabetically."""
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else sorted(names)


def format_skipped(reasons: Sequence[str]) -> str:
    """Format the number of skipped items, followed by one reason per line."""
    return "\n  ".join([f"Skipped {len(reasons)}:", *reasons])
