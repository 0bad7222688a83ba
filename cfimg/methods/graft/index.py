"""The patch maps of all donors, computed once and memory-mapped from the cache."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from cfimg.data.splits import Split
from cfimg.methods.graft.features import BACKBONE, extract_features
from cfimg.methods.graft.parts import PartModel, PatchMaps
from cfimg.models.adapter import ModelAdapter
from cfimg.objectives import compute_class_log_odds
from cfimg.runtime.files import get_cache_root, hash_json, lock_file, open_atomically
from cfimg.runtime.hashing import hash_tensors

_FORMAT_VERSION = 2  # increment it when the cached values change
_CACHE_MISS_ERRORS = (FileNotFoundError, EOFError, ValueError)
_FIT_IMAGE_COUNT, _CHUNK_SIZE = 128, 64
_PROBE_COUNT = 2  # donors whose logits fingerprint a classifier
_SUMMARY_COLOR_WEIGHT = 2.0


class DonorIndex(NamedTuple):
    """The cached properties of N donors. Tensors are on the CPU.

    Attributes:
        maps: float16 [N, channels, G, G], the concatenated `PatchMaps`.
        summaries: [N, S], from `summarize_maps`.
        labels, log_odds: [N]. Each donor's class, and the classifier's log-odds of that class.
    """

    part_model: PartModel
    maps: np.ndarray
    summaries: Tensor
    labels: Tensor
    log_odds: Tensor

    def find_nearest(self, reference: PatchMaps, label: int, count: int) -> Tensor:
        """Return the indices of at most `count` donors of class `label` with similar summaries."""
        indices = (self.labels == label).nonzero()[:, 0]
        distances = (self.summaries[indices] - summarize_maps(reference).cpu()).norm(dim=1)
        return indices[distances.argsort(stable=True)[:count]]

    def load_maps(self, indices: Tensor, device: torch.device) -> Tensor:
        return torch.from_numpy(self.maps[indices.numpy()]).to(device).float()


def summarize_maps(maps: PatchMaps) -> Tensor:
    """Return [N, K + 3]: the square root of each part's area, and the salient mean color."""
    color = maps.colors.flatten(2) @ functional.normalize(maps.saliency.flatten(2), 1, 2).mT
    return torch.cat([maps.parts.mean((2, 3)).sqrt(), _SUMMARY_COLOR_WEIGHT * color[..., 0]], 1)


def open_index(data: Split, classifier: ModelAdapter, show_progress: bool) -> DonorIndex:
    """Load or build the index of `data`. If any label is missing, predictions replace them all."""
    name, device = hash_json(data.digest, BACKBONE, _FORMAT_VERSION), classifier.device
    fitted_indices = torch.linspace(0, len(data) - 1, min(len(data), _FIT_IMAGE_COUNT)).long()
    fitted_features: dict[int, tuple[Tensor, ...]] = {}  # reused, as they dominate a small index

    def map_chunks(title: str, function: Callable[[Tensor], Tensor]) -> Iterator[np.ndarray]:
        disable = None if show_progress else True
        with tqdm(None, title, len(data), False, unit="image", delay=1, disable=disable) as bar:
            for indices in torch.arange(len(data)).split(_CHUNK_SIZE):
                yield function(indices).cpu().numpy()
                bar.update(len(indices))

    def fit_part_model() -> Iterator[np.ndarray]:
        outputs = extract_features(data.select(fitted_indices).images.to(device))
        fitted_features.update(
            zip(fitted_indices.tolist(), zip(*outputs, strict=True), strict=True)
        )
        fields = PartModel.fit(*(tensor.cpu() for tensor in outputs))._asdict()
        yield np.array([(*fields.values(),)], [(k, "f4", v.shape) for k, v in fields.items()])

    def segment_donors(indices: Tensor) -> Tensor:
        images = data.select(indices).images.to(device)
        if all(index in fitted_features for index in indices.tolist()):
            rows = [fitted_features[index] for index in indices.tolist()]
            outputs = (*map(torch.stack, zip(*rows, strict=True)),)
        else:
            outputs = extract_features(images)
        return torch.cat(part_model.segment_images(images, *outputs), 1).half()

    def classify_donors(indices: Tensor) -> Tensor:
        logits = classifier.compute_outputs(data.select(indices).images)
        labels = data.labels[indices].to(device) if has_labels else logits.argmax(1)
        return torch.stack([labels.float(), compute_class_log_odds(logits, labels)], 1)

    def summarize_donors(indices: Tensor) -> Tensor:
        return summarize_maps(PatchMaps.from_stacked(torch.tensor(maps[indices.numpy()]).float()))

    stored = _load_or_create_array(f"{name}-parts", 1, fit_part_model())[0]
    part_model = PartModel(*(torch.tensor(stored[key]) for key in PartModel._fields))
    maps = _load_or_create_array(name, len(data), map_chunks("indexing donors", segment_donors))
    has_labels = bool(((data.labels >= 0) & (data.labels < classifier.class_count)).all())
    probe_logits = classifier.compute_outputs(data.select(slice(_PROBE_COUNT)).images).flatten()
    fingerprint = hash_json(
        [f"{logit:.3g}" for logit in probe_logits.tolist()], hash_tensors([data.labels])
    )
    summaries, predictions = (
        torch.tensor(_load_or_create_array(f"{name}-{key}", len(data), map_chunks(title, function)))
        for key, title, function in (
            ("summaries", "summarizing donors", summarize_donors),
            (fingerprint, "classifying donors", classify_donors),
        )
    )
    labels, log_odds = predictions.T
    return DonorIndex(part_model, maps, summaries, labels.long(), log_odds.nan_to_num(-1e3))


def _load_or_create_array(name: str, row_count: int, chunks: Iterator[np.ndarray]) -> np.ndarray:
    """Memory-map a cached array of `row_count` rows. `chunks` is consumed only on a cache miss."""
    path = get_cache_root() / f"donors-{name}.npy"
    with suppress(*_CACHE_MISS_ERRORS):
        return np.load(path, "r")
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with lock_file(path.with_suffix(".lock")):
        with suppress(*_CACHE_MISS_ERRORS):  # another process may have written it meanwhile
            return np.load(path, "r")
        _write_chunks(path, row_count, chunks)
    return np.load(path, "r")


def _write_chunks(path: Path, row_count: int, chunks: Iterator[np.ndarray]) -> None:
    with open_atomically(path) as file:
        for chunk in chunks:
            if not file.tell():
                header = np.lib.format.header_data_from_array_1_0(np.ascontiguousarray(chunk))
                shape = (row_count, *chunk.shape[1:])
                np.lib.format.write_array_header_1_0(file, header | {"shape": shape})
            file.write(chunk.tobytes())
