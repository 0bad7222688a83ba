"""Searches against the exact optimum of a two-class model that is linear in the method's space."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import cfimg
from cfimg.domains.images import ImageDomain
from cfimg.priors.gaussian import Covariance, Gaussian

SHAPE, SIZE = (1, 12, 12), 144
THRESHOLD = math.log(99)


def to_logits(pixels):
    return torch.logit(0.01 + 0.98 * pixels.flatten(1))


class Linear(nn.Module):
    """The log-odds of class 1 are w·encode(x) + b."""

    def __init__(self, weight, bias, encode):
        super().__init__()
        self.weight, self.bias, self.encode = weight.float(), float(bias), encode

    def forward(self, images):
        log_odds = self.encode(images) @ self.weight + self.bias
        return torch.stack([torch.zeros_like(log_odds), log_odds], 1)


def create_prior(gaussian):
    return cfimg.Prior(ImageDomain(SHAPE), {"gaussian": gaussian.to_tensors()})


def create_linear_problem(seed, spread=0.2):
    generator = torch.Generator().manual_seed(seed)
    pixels = 0.5 + spread * torch.randn(1, *SHAPE, generator=generator)
    reference = (pixels.clamp(0, 1) * 255).round() / 255
    weight, mean = torch.randn(2, SIZE, generator=generator, dtype=torch.float64)
    factor = 0.3 * torch.randn(SIZE, 5, generator=generator)
    diagonal = 0.05 + 0.1 * torch.rand(SIZE, generator=generator)
    prior = create_prior(Gaussian(0.3 * mean.float(), Covariance(factor, diagonal)))
    return reference, weight, prior, (factor @ factor.T + diagonal.diag()).double()


def compute_joint_center(reference, prior, alpha):
    return ((1 - alpha) * prior.gaussian.mean + alpha * to_logits(reference)[0]).double()


@given(st.integers(0, 2**31), st.floats(1, 8))
def test_wachter_reaches_the_projection_onto_the_boundary(seed, deficit):
    reference, weight, _, _ = create_linear_problem(seed, spread=0.05)
    start = reference.flatten().double()
    model = Linear(weight, -deficit - weight @ start, nn.Flatten())
    optimum = start + weight * (THRESHOLD + deficit) / weight.square().sum()

    result = cfimg.explain(model, reference, 1, method="wachter")

    assert result.valid.all()
    assert result.distance.item() == pytest.approx((optimum - start).norm().item(), rel=0.015)
    assert (result.images.flatten() - optimum).abs().max() < 1.5 / 255


@given(st.integers(0, 2**31), st.floats(1, 25))
def test_wachter_reaches_box_constrained_optimum(seed, deficit):
    reference, weight, _, _ = create_linear_problem(seed, spread=0.6)
    start = reference.flatten().double()
    model = Linear(weight, -deficit - weight @ start, nn.Flatten())
    low, high = 0.0, 100.0  # the optimum is clip(x + λw), for the smallest sufficient λ
    for _ in range(60):
        middle = (low + high) / 2
        change = (start + middle * weight).clamp(0, 1) - start
        low, high = (low, middle) if weight @ change >= THRESHOLD + deficit else (middle, high)

    result = cfimg.explain(model, reference, 1, method="wachter")

    assert result.valid.all()
    assert result.distance.item() == pytest.approx(change.norm().item(), rel=0.02)


@given(st.integers(0, 2**31), st.sampled_from([0.0, 0.3, 0.99, 1.0]), st.floats(0.3, 1.5))
def test_joint_reaches_the_mahalanobis_projection(seed, alpha, distance):
    reference, weight, prior, covariance = create_linear_problem(seed, spread=0.1)
    center = compute_joint_center(reference, prior, alpha)
    weight *= torch.sign(
        weight @ (center - to_logits(reference)[0]) + 1e-3
    )  # x is not valid already
    margin_std = (weight @ covariance @ weight).sqrt()
    model = Linear(weight, THRESHOLD - distance * margin_std - weight @ center, to_logits)
    optimum = center + distance * covariance @ weight / margin_std

    result = cfimg.explain(model, reference, 1, prior=prior, alpha=alpha)

    assert result.valid.all()
    assert result.distance.item() == pytest.approx(distance, abs=0.03)
    assert (result.images.flatten() - (optimum.sigmoid() - 0.01) / 0.98).abs().max() < 2 / 255


def test_distant_optimum_is_reached():
    reference, weight, prior, _ = create_linear_problem(0, spread=0.05)
    diagonal = torch.full((SIZE,), 0.01)
    narrow = Gaussian(prior.gaussian.mean, Covariance(torch.zeros(SIZE, 1), diagonal))
    bias = THRESHOLD - 40 * 0.1 * weight.norm() - weight @ to_logits(reference)[0].double()
    model = Linear(weight, bias, to_logits)
    result = cfimg.explain(model, reference, 1, prior=create_prior(narrow), alpha=1)
    assert result.distance.item() == pytest.approx(40, rel=0.01)


@pytest.mark.parametrize("method", ["wachter", "joint"])
def test_paper_adam_matches_reference_implementation(method):
    """The reference implementation uses dense float64, autograd and torch.optim.Adam."""
    reference, weight, prior, covariance = create_linear_problem(1, spread=0.1)
    start = to_logits(reference)[0].double()
    bias = -3 - weight @ start
    center, precision = start, torch.eye(SIZE).double()
    if method == "joint":
        center, precision = compute_joint_center(reference, prior, 0.3), covariance.inverse()
    point = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([point], lr=0.05)
    for _ in range(25):
        optimizer.zero_grad()
        loss = -nn.functional.logsigmoid(weight @ point + bias)
        ((point - center) @ precision @ (point - center) + 1000 * loss).backward()
        optimizer.step()
    expected = ((point.detach().sigmoid() - 0.01) / 0.98).clamp(0, 1)

    result = cfimg.explain(
        Linear(weight, bias, to_logits),
        reference,
        1,
        prior=prior,
        method=method,
        alpha=0.3 if method == "joint" else None,
        search="paper-adam",
        steps=25,
    )

    assert (result.images.flatten() - expected).abs().max() < 0.6 / 255
    offset = (point.detach() - center) if method == "joint" else expected - reference.flatten()
    np.testing.assert_allclose(result.distance, (offset @ precision @ offset).sqrt(), rtol=1e-3)


@pytest.mark.parametrize("alpha", [0.3, 0.99])
def test_default_steps_approximate_long_run(fashion_checkpoint, alpha):
    images = fashion_checkpoint.samples.images[:24]
    default_run, long_run = (
        cfimg.explain(
            fashion_checkpoint.oracle,
            images,
            "random",
            prior=fashion_checkpoint.prior,
            alpha=alpha,
            steps=n,
        )
        for n in (None, 100)
    )
    assert default_run.valid.all()
    assert default_run.steps.float().mean() < 8
    assert default_run.distance.mean() < 1.2 * long_run.distance.mean()
    assert (default_run.distance < 1.5 * long_run.distance + 0.5).all()
