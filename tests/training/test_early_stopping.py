"""A network stops early when it cannot reach the accuracy of a pretrained alternative."""

import pytest
import torch
from torch import nn

from cfimg.data.splits import Split
from cfimg.options import NetworkOptions
from cfimg.training.batches import create_batch_loader
from cfimg.training.classifier import ClassifierModule
from cfimg.training.job import Job
from cfimg.training.loop import fit_module


@pytest.mark.parametrize(("baseline_accuracy", "expected_epochs"), [(0, 8), (0.55, 8), (0.9, 3)])
def test_training_stops_only_far_below_the_baseline(baseline_accuracy, expected_epochs):
    constant_features = Split.from_tensors(torch.ones(8, 1), torch.arange(8) % 2)  # accuracy 0.5
    loader = create_batch_loader(constant_features, 8)
    module = ClassifierModule(nn.Linear(1, 2), torch.ones(2), NetworkOptions(), baseline_accuracy)
    fit_module(Job(torch.device("cpu"), 0), "classifier", module, 8, loader, loader)
    assert module.trainer.current_epoch == expected_epochs
