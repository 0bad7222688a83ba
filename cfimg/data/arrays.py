"""Image datasets in .npz files, with MedMNIST or Keras array keys."""

import math
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy
from PIL import Image

from cfimg.data.findings import parse_finding
from cfimg.data.intensity import HIGH_BIT_DEPTH_RGB_KEY, compute_enclosing_range, rescale_to_uint8
from cfimg.data.sources import SPLIT_ALIASES, SampleRecord, Source
from cfimg.errors import CfimgError, require, summarize_error
from cfimg.options import DataOptions
from cfimg.runtime.files import get_file_signature, hash_json
from cfimg.runtime.limits import MAX_ARRAY_BYTES, check_image_count

# (split, image array key x, label array key y)
_ARRAY_KEYS = [
    *((split, f"{alias}_images", f"{alias}_labels") for alias, split in SPLIT_ALIASES.items()),
    *((split, f"x_{alias}", f"y_{alias}") for alias, split in SPLIT_ALIASES.items()),
    ("train", "images", "labels"),
    ("train", "x", "y"),
]
_READ_ERRORS = (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError, TokenError)


def read_npz(path: Path, options: DataOptions) -> Source:
    """Read a dataset whose labels are strings, multi-hot rows or indices into `options.classes`."""
    arrays = _read_arrays(path)
    for _, x, y in _ARRAY_KEYS:
        if x in arrays and y in arrays:
            require(
                arrays[y].shape[:1] == arrays[x].shape[:1],
                f"{x} and {y} in {path} have shapes {list(arrays[x].shape)} and "
                f"{list(arrays[y].shape)}: give one label for each image",
            )
    keys = [(split, x, y) for split, x, y in _ARRAY_KEYS if x in arrays and arrays[x].size]
    require(keys, f"{path} contains no pixels: all of its image arrays are empty")
    split_images = [_to_channels_last(arrays[x], f"{x} in {path}") for _, x, _ in keys]
    require(
        len({(array.shape[1:], array.dtype) for array in split_images}) == 1,
        f"the splits in {path} must have the same image shape and dtype",
    )
    check_image_count(sum(map(len, split_images)))
    records: list[SampleRecord] = []
    for (split, x, y), array in zip(keys, split_images, strict=True):
        labels: Sequence[tuple[str, ...] | None] = [()] * len(array)
        if y in arrays:
            labels = _parse_labels(arrays[y], f"{y} in {path}", options)
        records += [
            SampleRecord(f"{x}[{index}]", label or (), split, is_skipped=label is None)
            for index, label in enumerate(labels)
        ]
    multi_hot = any(y in arrays and arrays[y][0].size > 1 for _, _, y in keys)
    version = hash_json(get_file_signature(path))
    source = create_array_source(np.concatenate(split_images), records, path.resolve(), version)
    return replace(source, multilabel=multi_hot and any(len(r.labels) != 1 for r in records))


def create_array_source(
    images: np.ndarray, records: list[SampleRecord], origin: Path, version: str
) -> Source:
    """Create a source from grayscale, RGB or RGBA `images` [N, H, W, C]."""
    if images.dtype == bool:
        images = images * np.uint8(255)
    is_uint8, channels = images.dtype == np.uint8, images.shape[3]
    dtype = np.uint8 if is_uint8 else np.float32 if images.dtype.kind == "f" else np.int32

    def to_pil_image(index: int) -> Image.Image:
        image = images[index, ..., 0] if channels == 1 else images[index]
        return Image.fromarray(image.astype(dtype))

    convert_image = to_pil_image if is_uint8 or channels == 1 else _create_rgb_converter(images)
    pixels = images.transpose(0, 3, 1, 2) if is_uint8 and channels != 4 else None
    return Source(records, lambda i: nullcontext(convert_image(i)), str(origin), version, pixels)


def _create_rgb_converter(images: np.ndarray) -> Callable[[int], Image.Image]:
    """Return a function that converts `images[index]` to an 8-bit PIL image.

    The 8-bit pixels reproduce cfimg 0.2.0. `Image.info` holds the high-bit-depth values.
    """
    rgb, alpha = images[..., :3], images[..., 3:]
    bounds = np.array([(image.min(), image.max()) for image in map(np.nan_to_num, rgb)])
    is_integer = images.dtype.kind != "f"
    low, high = compute_enclosing_range(float(bounds.min()), float(bounds.max()), is_integer)
    max_alpha = float(np.nanmax(alpha, initial=1))

    def convert_image(index: int) -> Image.Image:
        with np.errstate(all="ignore"):  # infinite values
            scaled = np.rint((np.nan_to_num(rgb[index]) - low) * (255 / (high - low)))
            opacity = rescale_to_uint8(alpha[index], 0, max_alpha)
            image = Image.fromarray(np.dstack([scaled.astype(np.uint8), opacity]))
        image.info[HIGH_BIT_DEPTH_RGB_KEY] = rgb[index]
        return image

    return convert_image


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the image and label arrays by lowercase key, without reading other arrays."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {m.filename.removesuffix(".npy").lower(): m for m in archive.infolist()}
            keys = [k for _, x, y in _ARRAY_KEYS if x in members for k in (x, y) if k in members]
            require(keys, f"{path} has the keys {', '.join(members)}: use train_images or x_train")
            require(
                sum(members[key].file_size for key in keys) <= MAX_ARRAY_BYTES,
                f"{path} exceeds 8 GiB: save it as image files",
            )
            return {key: _read_array(archive, members[key]) for key in keys}
    except CfimgError:
        raise
    except (*_READ_ERRORS, OverflowError, MemoryError) as error:
        raise CfimgError(
            f"cannot read {path} ({summarize_error(error)}): save plain arrays with np.savez"
        ) from error


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        # NumPy allocates the shape in the header before it reads any data.
        if not dtype.hasobject and math.prod(shape) * max(1, dtype.itemsize) > member.file_size:
            raise ValueError(f"{member.filename} is too short for its stated shape, {list(shape)}")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _to_channels_last(images: np.ndarray, name: str) -> np.ndarray:
    require(images.dtype.kind in "buif", f"{name} must have a numeric dtype, got {images.dtype}")
    if images.ndim == 3:
        return images[..., None]
    for channels in ((1, 3), (4,)) if images.ndim == 4 else ():
        if images.shape[3] in channels:
            return images
        if images.shape[1] in channels:
            return images.transpose(0, 2, 3, 1)
    cause = "volumes" if images.ndim > 3 else "not images"
    raise CfimgError(
        f"{name} has shape {list(images.shape)}, which are {cause}: give [N, H, W] or [N, H, W, 3]"
    )


def _parse_labels(
    values: np.ndarray, name: str, options: DataOptions
) -> Sequence[tuple[str, ...] | None]:
    """Return each image's labels, or None where it is to be skipped."""
    require(
        values.size and values.dtype.kind in "buifUS",
        f"{name} has no labels: got shape {list(values.shape)} and dtype {values.dtype}",
    )
    values = values.reshape(len(values), -1)
    if values.dtype.kind == "S":
        try:
            values = np.char.decode(values, "utf-8")
        except UnicodeDecodeError as error:
            raise CfimgError(f"{name} has bytes that are not UTF-8: save strings") from error
    if values.dtype.kind == "U":
        return [tuple(row) for row in values.tolist()]
    if options.is_regression:
        return [None if np.isnan(row).all() else tuple(map(str, row)) for row in values * 1]
    multi_hot, class_names = values.shape[1] > 1, options.classes
    columns = class_names or [*map(str, range(values.shape[1]))]
    is_binary = np.isin(values, (0, 1)).all()
    if multi_hot and options.finding in columns[: values.shape[1]] and not is_binary:
        finding = str(options.finding)
        cells = (f"{value:g}" for value in values[:, columns.index(finding)].astype(float))
        states = (parse_finding(cell, f"{name}: column {finding}", options) for cell in cells)
        return [None if state is None else (finding,) * state for state in states]
    is_integer = np.isfinite(values.astype(float)).all() and (values == values.astype(int)).all()
    require(
        is_binary if multi_hot else is_integer,
        f"{name} contains neither class indices nor rows of 0 and 1: "
        "for numbers, pass --task regression",
    )
    rows = [r.nonzero()[0].tolist() for r in values] if multi_hot else values.astype(int).tolist()
    if not class_names:
        return [tuple(map(str, row)) for row in rows]
    require(
        all(0 <= index < len(class_names) for row in rows for index in row),
        f"{name} has indices outside [0, {len(class_names)}): list all classes in --classes, in "
        "order",
    )
    return [tuple(class_names[index] for index in row) for row in rows]
