"""The in-memory form of a checkpoint."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cfimg.data.datasets import (
    DatasetSplits,
    find_source,
    is_public,
    load_dataset_splits,
    resolve_dataset_path,
)
from cfimg.data.pixels import Shape
from cfimg.data.preprocessing import Preprocessing
from cfimg.data.splits import Split
from cfimg.errors import CfimgError, require
from cfimg.models.networks import Network
from cfimg.options import ColumnOptions, DataOptions
from cfimg.priors.prior import Prior


@dataclass(frozen=True)
class Checkpoint:
    """A classifier and a prior from the same training data.

    Attributes:
        classifier: Maps [N, C, H, W] in [0, 1] to class scores, in eval mode. None if training had
            neither labels nor pretrained weights.
        oracle: A classifier of another architecture, used only to evaluate results.
        classes: Class names, in output order.
        samples: A seeded sample of test images, if requested. `attribution` names their source.
        data_digest: Hash of the training images.
        defaults: Arguments of `explain`, tuned for this dataset.
        fallback_defaults: The next best arguments, if `defaults` require the training images.
        config, metrics: Resolved options and final metrics of the training run.
    """

    classifier: Network | None
    oracle: Network | None
    prior: Prior
    classes: list[str]
    preprocessing: Preprocessing
    samples: Split
    attribution: str
    data_digest: str
    defaults: dict[str, Any]
    config: dict[str, Any]
    metrics: dict[str, Any]
    fallback_defaults: dict[str, Any] = field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        return self.prior.shape

    @property
    def model(self) -> Network:
        """The classifier. Raises `CfimgError` if the checkpoint has none."""
        if self.classifier is None:
            raise CfimgError(
                "the checkpoint holds a prior alone: train it with labels or --classifier.weights, "
                "or give its prior to cfimg.explain"
            )
        return self.classifier

    @property
    def defaults_without_data(self) -> dict[str, Any]:
        """The best arguments of `explain` that need no training images."""
        return self.fallback_defaults or self.defaults

    def get_data_options(self) -> DataOptions:
        return DataOptions.from_dict(
            self.config | {"columns": ColumnOptions(**self.config["columns"])}
        )

    def was_trained_on(self, data: DatasetSplits) -> bool:
        return self.shape == data.train.shape and data.matches_train_digest(self.data_digest)

    def load_data(self, download: bool = True, data_path: str | None = None) -> DatasetSplits:
        """Return the dataset that the checkpoint was trained on, with the same splits.

        Args:
            download: Whether to download a public dataset that is not cached.
            data_path: Current location of the dataset, if it has moved since training.
        """
        options = self.get_data_options()
        if data_path is not None:
            old_path, options = options.data, replace(options, data=resolve_dataset_path(data_path))
            if options.labels and Path(options.labels).is_relative_to(old_path):
                labels = options.data / Path(options.labels).relative_to(old_path)
                options = replace(options, labels=str(labels))
        require(
            is_public(options.data) or Path(options.data).exists(),
            f"the checkpoint's images are not in {options.data}: say where they are with --data",
        )
        source = find_source(options, download)
        data = load_dataset_splits(options, source, self.preprocessing)
        require(
            self.was_trained_on(data),
            f"the images in {options.data} are not those that the checkpoint was trained on: "
            "restore them, pass their directory with --data, or train again",
        )
        groups = [record.group for record in source.records]
        train, validation, test = (
            replace(split, groups=groups) for split in (data.train, data.validation, data.test)
        )
        return replace(data, train=train, validation=validation, test=test)
