"""Rejecting ambiguous labels, and data options that have no effect on a dataset."""

from pathlib import Path

from cfimg.data.class_names import require_consistent_spelling
from cfimg.data.sources import Source
from cfimg.errors import CfimgError, require
from cfimg.options import DataOptions, TrainOptions


def validate_training_source(options: DataOptions, source: Source) -> None:
    """Raise if `source` has several interpretations, or an option has no effect on it.

    Call it for new training runs only: the options stored in a checkpoint must keep loading.
    """
    if source.ambiguities:
        raise CfimgError(source.ambiguities[0])
    if not options.is_regression:
        labels = {label for record in source.records for label in record.labels}
        require_consistent_spelling(labels, {*options.classes, *(source.classes or ())})
    data_path, set_names = Path(options.data), set(options.get_non_default_names())
    require(
        options.labels is None or (data_path.is_absolute() and data_path.is_dir()),
        f"--labels requires an image directory, got --data {options.data}: drop --labels",
    )
    for role, header in vars(options.columns).items():
        require(
            header is None or source.table,
            f"--columns.{role} names a column, but {options.data} has no label table: "
            "give one with --labels, or drop the option",
        )
    if "validation" in set_names and any(r.split == "validation" for r in source.records):
        options.raise_if_set(["validation"], f"since {options.data} has its own validation images")
    if options.finding is None:
        options.raise_if_set({"uncertain", "blank"} & set_names, "without --finding")
    # Pretrained weights define classes and findings even if the data have no labels.
    has_weights = isinstance(options, TrainOptions) and options.classifier.weights is not None
    is_labeled = any(record.labels for record in source.records if record.split == "train")
    for name in ("finding", "classes"):
        require(
            not getattr(options, name) or is_labeled or has_weights,
            f"the training images in {options.data} have no labels: add some, or drop --{name}",
        )
    require(
        has_weights
        or not (options.finding and options.classes)
        or data_path.suffix.lower() == ".npz",  # where --classes names the label columns
        "with --finding, the classes are the finding and its absence: drop --classes",
    )
