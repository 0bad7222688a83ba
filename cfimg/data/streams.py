"""Any collection of images as a stream of batches: tensors, files, a Dataset or a DataLoader."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from cfimg.data.image_inputs import ImageBatch, is_path_or_pil_image, list_originals
from cfimg.data.splits import Split
from cfimg.errors import require

_READ_BATCH_SIZE = 64
_IMAGE_KEYS, _LABEL_KEYS = ("image", "images", "img", "pixel_values"), ("label", "labels", "target")


def iterate_batches(source: Any, batch_size: int) -> Iterator[tuple[Any, Any]]:
    """Yield (images, labels or None). A DataLoader or an iterator keeps its own batches.

    An item or a batch is images alone, a tuple that starts with images and labels, or a dict.
    """
    is_pairs = isinstance(source, list) and bool(source) and isinstance(source[0], tuple)
    if isinstance(source, DataLoader | Iterator):
        yield from map(_unpack_item, source)
    elif isinstance(source, Split):
        yield from ((chunk.images, chunk.labels) for chunk in source.get_chunks(batch_size))
    elif is_pairs or isinstance(source, Dataset):
        is_iterable = isinstance(source, IterableDataset)
        items = source if is_iterable else map(source.__getitem__, range(len(source)))
        for batch in itertools.batched(map(_unpack_item, items), batch_size):
            images, labels = zip(*batch, strict=True)
            values = None if labels[0] is None else [np.asarray(y).tolist() for y in labels]
            yield list(images), values
    else:
        source = list_originals(source) if is_path_or_pil_image(source) else source
        if getattr(source, "ndim", 0) == 3 and source.shape[2] > 4:  # gray images, whatever N is
            source = source[:, None]
        if isinstance(source, list | tuple) or getattr(source, "ndim", 0) == 4:
            for start in range(0, len(source), batch_size):
                yield source[start : start + batch_size], None
        else:
            yield source, None


def _unpack_item(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        images = [item[key] for key in _IMAGE_KEYS if key in item]
        require(images, f"an item has the keys {', '.join(map(str, item))}: use image and label")
        return images[0], next((item[key] for key in _LABEL_KEYS if key in item), None)
    if not isinstance(item, list | tuple):
        return item, None
    return item[0], item[1] if len(item) > 1 else None


def load_split(source: Any, labels: Any, load_batch: Callable[[Any], ImageBatch]) -> Split:
    """Read `source` once, in memory that does not grow with it, into a memory-mapped `Split`.

    `labels` [N] are class indices. By default they are read from `source`, if those are integers.
    """
    is_uint8 = isinstance(source, Tensor) and source.dtype == torch.uint8 and source.ndim == 4
    if is_uint8 and load_batch(source[:1]).images_uint8.shape[1:] == source.shape[1:]:
        source = Split.from_tensors(source.cpu())  # without a copy
    if not isinstance(source, Split):
        source = _write_temporary_split(source, load_batch)
    if labels is None:
        return source
    values = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    require(
        _are_class_indices(values, len(source)),
        f"the labels are {values.dtype} {list(values.shape)} for {len(source)} images: give one "
        "class index for each, or for multi-hot labels the column of one finding",
    )
    return replace(source, labels=torch.from_numpy(values.astype(np.int64).flatten()))


def _write_temporary_split(source: Any, load_batch: Callable[[Any], ImageBatch]) -> Split:
    with tempfile.TemporaryFile() as file:
        shapes, names, indices, count = set(), [], [], 0
        for images, labels in iterate_batches(source, _READ_BATCH_SIZE):
            batch = load_batch(images)
            file.write(array := batch.images_uint8.cpu().contiguous().numpy())
            shapes.add(array.shape[1:])
            names += batch.names or []
            values = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
            indices += values.flatten().tolist() if _are_class_indices(values, len(array)) else []
            count += len(array)
        require(count, "at least 2 images are needed, got 0")
        require(len(shapes) == 1, "the images differ in shape: resize them to one")
        file.flush()
        storage = torch.from_numpy(np.memmap(file, array.dtype, "r+")).view(-1, *shapes.pop())
    class_indices = torch.tensor(indices).long() if len(indices) == count else None
    split = Split.from_tensors(storage, class_indices)
    return replace(split, names=names if len(set(names)) == count else None)


def _are_class_indices(values: np.ndarray, count: int) -> bool:
    is_numeric = values.shape in ((count,), (count, 1)) and values.dtype.kind in "iubf"
    return is_numeric and bool((values % 1 == 0).all())
