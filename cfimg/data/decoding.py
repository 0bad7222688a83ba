"""Parallel decoding of a source's images into a memory-mapped cache."""

import json
import math
import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from cfimg.data.image_files import ImageDecodeError
from cfimg.data.preprocessing import Preprocessing
from cfimg.data.sources import Source
from cfimg.errors import require
from cfimg.runtime.files import (
    get_cache_root,
    hash_json,
    lock_file,
    open_atomically,
    read_json_if_intact,
    write_atomically,
)

_WORKER_COUNT = min(8, os.cpu_count() or 1)
_IMAGES_PER_TASK = 32


def map_images[Value](
    source: Source, indices: Sequence[int], function: Callable[[Image.Image, str], Value]
) -> Iterator[Value | ImageDecodeError]:
    """Yield `function(image, name)` for each index in order, or the image's `ImageDecodeError`."""

    def process_image(index: int) -> Value | ImageDecodeError:
        try:
            with source.open(index) as image:
                return function(image, source.records[index].name)
        except ImageDecodeError as error:
            return error

    # Pillow releases the GIL while decoding. The block size bounds the memory of pending results.
    with ThreadPoolExecutor(_WORKER_COUNT) as pool:
        for block in batched(indices, 4 * _WORKER_COUNT * _IMAGES_PER_TASK):
            tasks = batched(block, _IMAGES_PER_TASK)
            for values in pool.map(lambda task: [process_image(index) for index in task], tasks):
                yield from values


def decode_source(
    source: Source, preprocessing: Preprocessing
) -> tuple[Tensor, dict[int, str], int]:
    """Return uint8 images [N, C, H, W], error messages by index, and the transparent image count.

    An image that cannot be decoded is all zeros.
    """
    shape = (len(source.records), *preprocessing.shape)
    is_stored_at_size = source.pixels is not None and source.pixels.shape == shape
    if is_stored_at_size and not preprocessing.always_crops:
        return torch.from_numpy(source.pixels), {}, 0
    cache_key = hash_json(source.origin, asdict(preprocessing))
    pixels_path = get_cache_root() / f"{cache_key}-{source.version}.uint8"
    metadata_path = pixels_path.with_suffix(".json")

    def read_metadata() -> dict[str, Any] | None:
        has_pixels = pixels_path.is_file() and pixels_path.stat().st_size == math.prod(shape)
        metadata = read_json_if_intact(metadata_path) if has_pixels else None
        return metadata if isinstance(metadata, dict) and "unreadable" in metadata else None

    if (metadata := read_metadata()) is None:
        pixels_path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with lock_file(pixels_path.with_name(f"{cache_key}.lock")):
            if (metadata := read_metadata()) is None:  # another process may have written it
                for stale_path in pixels_path.parent.glob(f"*{cache_key}-*"):
                    stale_path.unlink(missing_ok=True)
                metadata = _write_pixels(source, preprocessing, pixels_path)
                write_atomically(metadata_path, json.dumps(metadata).encode())
    errors = {int(index): message for index, message in metadata["unreadable"].items()}
    # Map read-only, because the kernel reserves memory for the full size of a writable map.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        storage = torch.from_numpy(np.memmap(pixels_path, np.uint8, "r", shape=shape))
    return storage, errors, metadata["transparent_count"]


def _write_pixels(source: Source, preprocessing: Preprocessing, path: Path) -> dict[str, Any]:
    image_count = len(source.records)
    byte_count = image_count * math.prod(preprocessing.shape)
    require(
        byte_count < shutil.disk_usage(path.parent).free,
        f"decoding needs {byte_count / 1e9:.1f} GB in {path.parent}: "
        "set CFIMG_CACHE to a directory with enough space, or use a smaller --size",
    )
    errors, transparent_names = {}, []

    def decode_image(image: Image.Image, name: str) -> np.ndarray:
        if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
            transparent_names.append(name)
        return preprocessing.apply(image, name)

    decoded = map_images(source, range(image_count), decode_image)
    # On a full disk, file.write raises OSError, whereas writing to a memory map crashes.
    with open_atomically(path) as file:
        progress_bar = tqdm(decoded, "decoding", image_count, leave=False, delay=1, disable=None)
        for index, image in enumerate(progress_bar):
            if isinstance(image, ImageDecodeError):
                errors[index] = str(image)
                image = np.zeros(preprocessing.shape, np.uint8)
            file.write(image.tobytes())
    return {"unreadable": errors, "transparent_count": len(transparent_names)}
