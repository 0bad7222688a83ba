"""The masks of --frozen."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cfimg.data.image_files import (
    ImageDecodeError,
    apply_exif_orientation,
    find_images,
    is_cfimg_png,
    open_image,
)
from cfimg.data.masks import binarize_mask, max_pool_mask
from cfimg.data.preprocessing import Preprocessing
from cfimg.errors import require


class Masks:
    """One mask file for all images, or a directory with one mask per image, matched by stem."""

    def __init__(self, name: str, inputs: Sequence[str], preprocessing: Preprocessing) -> None:
        require(
            Path(name).expanduser().exists(),
            f"--frozen must be an existing file or directory, got {name}",
        )
        self._inputs, self._preprocessing = inputs, preprocessing
        files = find_images([name])
        is_shared = all(files.values())
        self._paths = list(files) * len(inputs) if is_shared else _match_masks(list(files), inputs)
        self.files = list(dict.fromkeys(self._paths))
        self.load_masks([0])  # raise early if a shared mask is unreadable

    def load_masks(self, indices: Sequence[int]) -> Tensor:
        """Return bool [N, 1, H, W] masks, cropped like the images and max-pooled to their size."""
        keys = [(self._paths[i], self._is_cropped_at_input_size(self._inputs[i])) for i in indices]
        masks = {key: self._load_mask(*key) for key in set(keys)}
        return torch.from_numpy(np.stack([masks[key] for key in keys]))[:, None]

    def _load_mask(self, path: Path, needs_crop: bool) -> np.ndarray:
        with open_image(path) as file:
            mask = binarize_mask(file, str(path))
        height, width = mask.shape
        # A mask of the model's input size is already cropped, unless its image has that size too.
        box = self._preprocessing.compute_crop_box((width, height), is_cfimg_output=not needs_crop)
        return max_pool_mask(mask, box, self._preprocessing.size)

    def _is_cropped_at_input_size(self, name: str) -> bool:
        """Return whether the file `name` has the model's input size and is still cropped."""
        if not self._preprocessing.always_crops:
            return False
        try:
            with open_image(Path(name)) as file:
                has_input_size = apply_exif_orientation(file).size == self._preprocessing.size
                return has_input_size and not is_cfimg_png(file)
        except ImageDecodeError:  # a dataset sample, or a skipped file
            return False


def _match_masks(masks: list[Path], inputs: Sequence[str]) -> list[Path]:
    by_stem = defaultdict(list)
    for mask in masks:
        by_stem[mask.stem].append(mask)
    matched = []
    for path in map(Path, inputs):
        candidates = by_stem[path.stem]
        if len(candidates) > 1:
            candidates = [mask for mask in candidates if mask.parent.name == path.parent.name]
        require(
            len(candidates) == 1,
            f"{path} has no mask: --frozen must contain exactly one file named {path.stem}.png",
        )
        matched += candidates
    return matched
