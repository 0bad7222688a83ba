"""Dataset subsets and the train/validation split."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from cfimg.data.pixels import Shape
from cfimg.data.sources import SampleRecord
from cfimg.errors import require


@dataclass(frozen=True, eq=False)
class Split:
    """An indexed view of an image tensor, which may be memory-mapped and is never copied in full.

    Attributes:
        storage: uint8 [M, C, H, W].
        indices: [N] indices into `storage`.
        labels: [N] class indices, −1 for unlabeled images.
        positions: [N] index of each image within its split in the source.
        names: [M] names of the images in `storage`, if any.
        values: [M] regression labels of the images in `storage`, if any. `labels` are their bins.
        groups: [M] patient or other group of the images in `storage`, if known.
    """

    storage: Tensor
    indices: Tensor
    labels: Tensor
    positions: Tensor
    names: Sequence[str] | None = None
    values: Tensor | None = None
    groups: Sequence[str | None] | None = None

    @classmethod
    def from_tensors(
        cls, images: Tensor, labels: Tensor | None = None, positions: Tensor | None = None
    ) -> "Split":
        indices = torch.arange(len(images))
        labels = torch.full_like(indices, -1) if labels is None else labels
        return cls(images, indices, labels, indices if positions is None else positions)

    @property
    def images(self) -> Tensor:
        """A copy in memory, [N, C, H, W]."""
        return self.storage.index_select(0, self.indices)

    @property
    def targets(self) -> Tensor:
        """[N], what a model should predict: the regression values if any, or else the labels."""
        return self.labels if self.values is None else self.values[self.indices]

    @property
    def shape(self) -> Shape:
        return tuple(self.storage.shape[1:])

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the shape and the images, in order."""
        hasher = hashlib.sha256(repr(self.shape).encode())
        for chunk in self.get_chunks(256):
            hasher.update(chunk.images.numpy().tobytes())
        return hasher.hexdigest()

    def __len__(self) -> int:
        return len(self.indices)

    def select(self, index: Tensor | slice) -> "Split":
        return replace(
            self,
            indices=self.indices[index],
            labels=self.labels[index],
            positions=self.positions[index],
        )

    def get_name(self, index: int) -> str:
        return self.names[int(self.indices[index])] if self.names else f"data-{index}"

    def get_group(self, index: int) -> str | None:
        return self.groups[int(self.indices[index])] if self.groups else None

    def get_chunks(self, size: int) -> list["Split"]:
        return [self.select(slice(start, start + size)) for start in range(0, len(self), size)]

    def sample(self, count: int, seed: int) -> "Split":
        """Return a seeded sample without replacement. A smaller one is a prefix of a larger one."""
        return self.select(create_permutation(len(self), seed)[:count])


def create_permutation(count: int, seed: int) -> Tensor:
    """Return a seeded permutation of range(count)."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def sample_per_class(labels: Tensor, count: int, seed: int) -> Tensor:
    """Return the indices of at most `count` samples per label, in seeded random order."""
    order = create_permutation(len(labels), seed)
    selected = [(labels[order] == label).nonzero()[:count, 0] for label in labels.unique()]
    return order[torch.cat([order[:0], *selected]).sort().values]


def hold_out_validation(records: Sequence[SampleRecord], fraction: float, seed: int) -> list[str]:
    """Return each record's split. If none is "validation", hold out training records.

    Entire groups are moved, in seeded order, until `fraction` of each class is held out or the
    class would lose its last training image. A record without a group forms a singleton group.
    """
    _require_disjoint_groups(records)
    splits = [record.split for record in records]
    if "validation" in splits:
        return splits
    train_indices = [index for index, split in enumerate(splits) if split == "train"]
    train_counts = Counter(records[index].labels for index in train_indices)
    quotas = {labels: max(1, round(fraction * count)) for labels, count in train_counts.items()}
    groups: dict[str | int, list[int]] = defaultdict(list)
    for index in train_indices:
        groups[records[index].group or index].append(index)
    group_indices = list(groups.values())
    for indices in (
        group_indices[i] for i in create_permutation(len(group_indices), seed).tolist()
    ):
        labels = [records[index].labels for index in indices]
        if any(quotas[label] > 0 for label in labels) and all(
            train_counts[label] > labels.count(label) for label in set(labels)
        ):
            for index, label in zip(indices, labels, strict=True):
                splits[index] = "validation"
                quotas[label] -= 1
                train_counts[label] -= 1
    return splits


def _require_disjoint_groups(records: Sequence[SampleRecord]) -> None:
    group_splits: dict[str, str] = {}
    for record in records:
        if record.group is not None:
            split = group_splits.setdefault(record.group, record.split)
            require(
                split == record.split,
                f"group {record.group!r} is in both {split} and {record.split}: put each group in "
                "one split, or pass --columns.split none to split by group",
            )
