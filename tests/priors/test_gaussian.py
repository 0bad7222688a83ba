"""Gaussian algebra and fitting, compared with dense float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

import cfimg
from cfimg.domains.spaces import LogitSpace
from cfimg.priors.gaussian import Covariance


def to_dense(covariance):
    factor = covariance.factor.double().numpy()
    return factor @ factor.T + np.diag(covariance.diagonal.double().numpy())


def to_logits(images_uint8):
    pixels = 0.01 + 0.98 * images_uint8.flatten(1).numpy() / 255
    return np.log(pixels / (1 - pixels))


@given(st.integers(1, 24), st.integers(1, 30), st.booleans(), st.integers(0, 2**31))
def test_algebra_equals_dense_float64(dimension, rank, degenerate, seed):
    random = np.random.default_rng(seed)
    factor = random.normal(size=(dimension, rank)) * random.lognormal(size=rank)
    factor[:, 0] *= not degenerate
    covariance = Covariance(torch.tensor(factor), torch.tensor(random.uniform(0.05, 2, dimension)))
    matrix, identity = to_dense(covariance), torch.eye(dimension, dtype=torch.float64)
    root = covariance.unwhiten(identity).numpy().T

    np.testing.assert_allclose(covariance.multiply(identity), matrix, atol=1e-9)
    np.testing.assert_allclose(covariance.solve(identity), np.linalg.inv(matrix), atol=1e-9)
    np.testing.assert_allclose(root @ root.T, matrix, atol=1e-9)
    np.testing.assert_allclose(covariance.whiten(identity).T, np.linalg.inv(root), atol=1e-9)
    np.testing.assert_allclose(covariance.whiten_gradient(identity), root, atol=1e-9)

    low_rank_sqrt = covariance.to_low_rank_sqrt()
    factor_matrix = (
        low_rank_sqrt.unwhiten(torch.eye(rank + dimension, dtype=torch.float64)).numpy().T
    )
    np.testing.assert_allclose(factor_matrix @ factor_matrix.T, matrix, atol=1e-9)
    np.testing.assert_allclose(
        low_rank_sqrt.whiten(identity).T, np.linalg.pinv(factor_matrix), atol=1e-9
    )
    np.testing.assert_allclose(low_rank_sqrt.whiten_gradient(identity), factor_matrix, atol=1e-9)


def test_float32_distance_is_accurate_for_ill_conditioned_covariance(fashion_checkpoint):
    gaussian = fashion_checkpoint.prior.gaussian
    offsets = to_logits(fashion_checkpoint.samples.images) - gaussian.mean.numpy()
    expected = np.sqrt(
        (offsets * np.linalg.solve(to_dense(gaussian.covariance), offsets.T).T).sum(1)
    )
    actual = gaussian.covariance.whiten(torch.tensor(offsets).float()).norm(dim=1)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@given(st.integers(2, 40), st.integers(1, 5), st.integers(0, 2**31))
def test_full_rank_fit_equals_sample_covariance_plus_floor(count, side, seed):
    images_uint8 = torch.tensor(
        np.random.default_rng(seed).integers(256, size=(count, 1, side, 4))
    ).byte()
    gaussian = cfimg.fit_prior(images_uint8, rank=100).gaussian
    expected = np.cov(to_logits(images_uint8).T) + 0.05 * np.eye(side * 4)

    assert gaussian.covariance.factor.shape[1] == min(count - 1, side * 4)
    np.testing.assert_allclose(gaussian.mean, to_logits(images_uint8).mean(0), atol=1e-5)
    np.testing.assert_allclose(to_dense(gaussian.covariance), expected, atol=2e-3)


def test_low_rank_fit_matches_pca_and_preserves_variances(fashion_checkpoint):
    covariance = cfimg.fit_prior(fashion_checkpoint.samples.images, rank=20).gaussian.covariance
    sample = np.cov(to_logits(fashion_checkpoint.samples.images).T)
    pca_variance = np.linalg.eigvalsh(sample)[-20:].sum()

    assert 0.995 * pca_variance < covariance.factor.square().sum() < 1.0001 * pca_variance
    np.testing.assert_allclose(np.diag(to_dense(covariance)), np.diag(sample) + 0.05, rtol=1e-4)


def test_identical_images_yield_variance_floor():
    covariance = cfimg.fit_prior(torch.full((5, 1, 3, 3), 0.2)).gaussian.covariance
    np.testing.assert_allclose(to_dense(covariance), 0.05 * np.eye(9), atol=1e-6)


def test_tensors_arrays_and_datasets_yield_same_prior(fashion_checkpoint):
    images, labels = fashion_checkpoint.samples.images, fashion_checkpoint.samples.labels
    expected = cfimg.fit_prior(images, labels, rank=8).gaussian.to_tensors()
    for data in (images.numpy(), images.double() / 255, TensorDataset(images / 255, labels)):
        torch.testing.assert_close(cfimg.fit_prior(data, rank=8).gaussian.to_tensors(), expected)


def measure_largest_fit_tensor(count):
    images = torch.randint(256, (1, 1, 128, 128), dtype=torch.uint8).expand(count, -1, -1, -1)
    sizes = []

    class AllocationRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                sizes.append(result.untyped_storage().nbytes())
            return result

    with AllocationRecorder():
        cfimg.fit_prior(images, rank=4, iterations=1)
    return max(sizes)


def test_fit_memory_is_subquadratic_and_independent_of_image_count():
    assert (
        measure_largest_fit_tensor(600) == measure_largest_fit_tensor(2400) < (128 * 128) ** 2 / 4
    )


@pytest.mark.parametrize("count", [0, 1])
def test_fewer_than_two_images_raise(count):
    with pytest.raises(cfimg.CfimgError, match="at least 2 images"):
        cfimg.fit_prior(torch.rand(count, 1, 4, 4))


def test_logit_space_is_monotonic_and_round_trips_uint8():
    space, images_uint8 = LogitSpace((1, 16, 16)), torch.arange(256.0).view(1, 1, 16, 16)
    points = space.encode(images_uint8 / 255)
    assert (points.diff() > 0).all()
    assert torch.equal((space.decode_with_vjp(points)[0] * 255).round(), images_uint8)


def test_logit_space_vjp_matches_autograd():
    points, gradient = torch.randn(3, 8, requires_grad=True), torch.randn(3, 2, 2, 2)
    (expected,) = torch.autograd.grad((points.sigmoid() - 0.01) / 0.98, points, gradient.flatten(1))
    _, vjp = LogitSpace((2, 2, 2)).decode_with_vjp(points.detach())
    torch.testing.assert_close(vjp(gradient), expected)


def test_per_channel_fit_is_block_diagonal():
    images_uint8 = torch.randint(256, (50, 1, 2, 3), dtype=torch.uint8).repeat(
        1, 3, 1, 1
    ) // torch.tensor([1, 2, 3]).byte().view(3, 1, 1)
    covariance = cfimg.fit_prior(images_uint8, per_channel=True).gaussian.covariance
    expected = np.cov(to_logits(images_uint8).T) * np.kron(
        np.eye(3), np.ones((6, 6))
    ) + 0.05 * np.eye(18)
    np.testing.assert_allclose(to_dense(covariance), expected, atol=1e-3)
