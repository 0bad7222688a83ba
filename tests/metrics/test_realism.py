import math

import numpy as np
import pytest
import scipy.linalg
import torch
from conftest import read_results

import cfimg
from cfimg.data.splits import Split
from cfimg.metrics.realism import (
    compute_c2st_accuracy,
    compute_frechet_distance,
    match_real_images,
)


def test_c2st_accuracy_reaches_bayes_rate():
    generated, real = torch.randn(2, 2000, 4)
    assert compute_c2st_accuracy(generated, real, 0) == pytest.approx(0.5, abs=0.03)
    generated[:, 0] += 2
    assert compute_c2st_accuracy(generated, real, 0) == pytest.approx(
        (1 + math.erf(0.5**0.5)) / 2, abs=0.02
    )


def test_frechet_distance_matches_dense_formula():
    generated, real = torch.randn(300, 5) @ torch.randn(5, 5) + 1, torch.randn(300, 5)
    generated_covariance, real_covariance = np.cov(generated.T), np.cov(real.T)
    trace_term = np.trace(
        generated_covariance
        + real_covariance
        - 2 * scipy.linalg.sqrtm(generated_covariance @ real_covariance).real
    )
    expected = float((generated - real).mean(0).square().sum()) + trace_term
    assert compute_frechet_distance(generated, real) == pytest.approx(expected, rel=1e-4)


def test_real_images_match_targets_and_exclude_references():
    data = Split.from_tensors(
        torch.arange(10, dtype=torch.uint8).view(-1, 1, 1, 1), torch.arange(10) % 2
    )
    targets = torch.tensor([1, 0, 1, 1, 1, 1])
    indices, real = match_real_images(targets, data.images[:2], data, 0)
    pixel_values = (real.flatten() * 255).round().long()
    assert len(pixel_values.unique()) == len(indices) == 5
    assert pixel_values.min() >= 2
    assert torch.equal(pixel_values % 2, targets[indices])


def test_changed_pixel_fraction_and_cout_of_single_pixel_model():
    def compute_logits(images):
        return torch.stack([0 * images[:, 0, 0, 0], 200 * (images[:, 0, 0, 0] - 0.5)], 1)

    references = torch.zeros(2, 1, 10, 10, dtype=torch.uint8)
    generated = references.clone()
    generated[0], generated[1] = 8, 250  # the pixel is pasted first in one, and last in the other
    generated[:, 0, 0, 0] = 200
    metrics = cfimg.measure(
        cfimg.score(compute_logits, references, generated, 1), compute_logits, cout=True
    )
    assert metrics["changed_pixel_fraction"].tolist() == pytest.approx([0.01, 1])
    assert metrics["cout"].tolist() == pytest.approx([0.98, -0.98], abs=1e-4)


def test_adversarial_noise_is_not_robust_to_augmentation(fashion_checkpoint):
    def compute_validity(method):
        images = fashion_checkpoint.samples.images[:40]
        result = cfimg.explain(
            fashion_checkpoint.model,
            images,
            "random",
            prior=fashion_checkpoint.prior,
            method=method,
        )
        return cfimg.measure(result, fashion_checkpoint.model, probes=0)[
            "augmented_validity"
        ].mean()

    assert compute_validity("class") > 0.9 > 0.6 > compute_validity("wachter")


@pytest.mark.slow
def test_realism_flag_distinguishes_blurred_digits(cli, small_mnist, tmp_path):
    train = ["--classifier.epochs", "10", "--oracle.architecture", "none", "--denoiser.epochs", "0"]
    cli("train", "--data", "mnist", *train, "--out", "ck")
    cli(
        "generate",
        "--checkpoint",
        "ck",
        "--method",
        "class",
        "--realism",
        "--limit",
        40,
        "--out",
        "o",
    )
    row = read_results(tmp_path / "o")[0]
    assert float(row["c2st_accuracy"]) > 0.8
    assert -1 <= float(row["cout"]) <= 1
    assert "fid" not in row
