"""Sampling from the posterior."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import read_results
from test_closed_form import Linear, compute_joint_center, create_linear_problem, to_logits

import cfimg
from cfimg.search.sample import compute_laplace_noise


def test_laplace_noise_has_the_dense_covariance():
    hessian_factor, basis = (
        torch.randn(3, 7, dtype=torch.float64),
        torch.eye(10, dtype=torch.float64),
    )
    root = compute_laplace_noise(hessian_factor.expand(10, -1, -1), basis[:, :7], basis[:, 7:])
    torch.testing.assert_close(
        root.T @ root, (torch.eye(7) + hessian_factor.T @ hessian_factor).inverse()
    )


def test_samples_match_laplace_approximation(monkeypatch):
    reference, weight, prior, covariance = create_linear_problem(2, spread=0.1)
    center, covariance = compute_joint_center(reference, prior, 0.6), 0.64 * covariance
    weight *= 3 / (weight @ covariance @ weight).sqrt()
    bias = -2 - weight @ center
    grid = torch.linspace(0, 1, 100_001, dtype=torch.float64)  # the mode is m + λΣw
    log_odds = -2 + 9 * grid[(grid - torch.sigmoid(2 - 9 * grid)).abs().argmin()]
    variance = 1 / (1 / 9 + log_odds.sigmoid() * (-log_odds).sigmoid())
    # The reference itself must be invalid, and the samples are taken before refinement.
    monkeypatch.setattr(
        "cfimg.search.sample.refine_centers", lambda p, _: cfimg.Solution(p.decode(p.center)[0])
    )
    model = Linear(weight, bias, to_logits)
    model.register_forward_hook(
        lambda _, x, z: z - torch.tensor([0, 99.0]) * (x[0] == reference).flatten(1).all(1)[:, None]
    )

    result = cfimg.explain(
        model, reference, 1, prior=prior, alpha=0.6, search="sample", count=3000, confidence=1e-6
    )

    sampled_log_odds = model(result.images)[:, 1]
    assert sampled_log_odds.mean().item() == pytest.approx(log_odds.item(), abs=0.1)
    assert sampled_log_odds.var().item() == pytest.approx(variance.item(), rel=0.1)
    orthogonal = torch.randn(144).double()
    orthogonal -= (
        weight * (orthogonal @ covariance @ weight) / 9
    )  # the target does not constrain it
    orthogonal_variance = (to_logits(result.images).double() @ orthogonal).var()
    assert orthogonal_variance.item() == pytest.approx(
        (orthogonal @ covariance @ orthogonal).item(), rel=0.1
    )


@pytest.mark.parametrize("method", ["joint", "class", "vae-joint"])
def test_samples_are_valid_distinct_and_counted(fashion_checkpoint, method):
    result = cfimg.explain(
        fashion_checkpoint.classifier,
        fashion_checkpoint.samples.images[:4],
        prior=fashion_checkpoint.prior,
        method=method,
        search="sample",
        count=5,
    )
    assert result.index.tolist() == np.repeat(range(4), 5).tolist()
    assert (
        fashion_checkpoint.classifier(result.images).softmax(1)[range(20), result.target] >= 0.99
    ).all()
    assert len(result.images.unique(dim=0)) == 20
    assert (result.steps[~result.raw_valid] > 0).all()


def test_samples_depend_on_seed_but_not_on_batch(fashion_checkpoint):
    def sample_images(indices, count, seed=0):
        return cfimg.explain(
            fashion_checkpoint.classifier,
            fashion_checkpoint.samples.images[indices],
            8,
            prior=fashion_checkpoint.prior,
            method="class",
            search="sample",
            count=count,
            seed=seed,
            confidence=1e-4,
        ).images

    single = sample_images([2], 2)
    torch.testing.assert_close(sample_images([0, 2], 3)[3:5], single, atol=1.1 / 255, rtol=0)
    assert (sample_images([2], 2, seed=1) - single).abs().max() > 0.1


@pytest.mark.parametrize("options", [{"method": "wachter"}, {"alpha": 1}])
def test_sampling_without_posterior_raises(fashion_checkpoint, options):
    with pytest.raises(cfimg.CfimgError, match="needs a posterior"):
        cfimg.explain(
            fashion_checkpoint.classifier,
            fashion_checkpoint.samples.images[:1],
            prior=fashion_checkpoint.prior,
            search="sample",
            **options,
        )


def test_cli_reports_raw_validity_and_diversity(cli):
    output = cli("generate", "--search", "sample", "--count", 3, "--limit", 2, "--out", "o")
    rows = [row for row in read_results(Path("o")) if row["method"] == "class"]
    assert "validity before refinement" in output
    assert (len({r["reference"] for r in rows}), len({r["counterfactual"] for r in rows})) == (2, 6)
    assert all(float(row["diversity"]) > 0 and row["raw_valid"] for row in rows)
