"""The split, classifier, prior and references for one dataset of Table 1."""

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from cfimg.data.splits import Split, create_permutation
from cfimg.data.tabular import Table
from cfimg.options import NetworkOptions
from cfimg.priors.causal import fit_table
from cfimg.priors.prior import Prior
from cfimg.training.batches import create_batch_loader
from cfimg.training.classifier import ClassifierModule
from cfimg.training.evaluation import evaluate_classifier
from cfimg.training.job import Job
from cfimg.training.loop import fit_module

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class TableSetup:
    """`validation` and `test` are the rows predicted as class 0, in a seeded order."""

    model: nn.Module
    prior: Prior
    train: "DataFrame"
    validation: "DataFrame"
    test: "DataFrame"
    scores: dict[str, Any]


def create_table_setup(table: Table, classifier: dict[str, Any], job: Job) -> TableSetup:
    order = create_permutation(len(table.rows), job.seed).numpy()
    train_indices, test_indices = order[~table.test[order]], order[table.test[order]]
    validation_count = len(train_indices) // 10
    split_indices = train_indices[validation_count:], train_indices[:validation_count], test_indices
    frames = [table.rows.iloc[indices] for indices in split_indices]
    # CARLA scales by the range of all the rows.
    ranges = {name: (c.min(), c.max()) for name, c in table.rows.select_dtypes("number").items()}
    prior = fit_table(frames[0], ranges=ranges)
    train, validation, test = (
        Split.from_tensors(prior.features(frame), torch.tensor(table.labels.to_numpy()[indices]))
        for frame, indices in zip(frames, split_indices, strict=True)
    )

    torch.manual_seed(job.seed)
    widths = [*prior.shape, *classifier["hidden"], 2]
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    model = nn.Sequential(*layers[:-1])
    options = NetworkOptions(lr=classifier["lr"], weight_decay=classifier["weight_decay"])
    fit_module(
        job,
        "classifier",
        ClassifierModule(model, train.labels.bincount(), options),
        classifier["epochs"],
        create_batch_loader(train, classifier["batch_size"], job.seed),
        create_batch_loader(validation, 4096),
    )
    model.requires_grad_(False)
    negatives = [frame[model(prior.features(frame)).argmax(1).numpy() == 0] for frame in frames[1:]]
    scores = evaluate_classifier(model, test, ["0", "1"], job.device)
    return TableSetup(model, prior, frames[0], negatives[0], negatives[1], scores)
