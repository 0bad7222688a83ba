from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import read_png, read_results
from torch import nn

import cfimg


def test_linear_attribution_is_weight_times_change():
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16, 1)), torch.rand(30, 3, 4, 4)
    weight = model[1].weight.data.mul_(100).view(3, 4, 4)
    weight[:, :2] = 0
    result = cfimg.explain(
        model, images[:5], prior=cfimg.fit_prior(images), alpha=0.3, task="binary"
    )
    signs = (2 * result.target - 1).view(-1, 1, 1)
    assert result.change[:, :, :2].abs().mean() > 0.05
    torch.testing.assert_close(
        cfimg.evidence(result, model), signs * (weight * result.change).sum(1)
    )


def test_saved_maps_sum_to_log_odds_gain(cli, fashion_checkpoint):
    cli("generate", "--evidence", "--target", "random", "--out", "o")
    for row in read_results(Path("o")):
        pair = torch.stack(
            [read_png(Path("o", row[key])) for key in ("reference", "counterfactual")]
        )
        probabilities = (
            fashion_checkpoint.classifier(pair)
            .double()
            .softmax(1)[:, fashion_checkpoint.classes.index(row["target"])]
        )
        values = np.load(Path("o", row["evidence"]))
        assert values.sum() == pytest.approx(probabilities.logit().diff().item(), rel=0.02)
        assert not values[(pair[0] == pair[1])[0]].any()
