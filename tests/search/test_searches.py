"""dice, face, spheres and the L1 distance, against closed forms, SciPy and brute force."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import cdist
from scipy.stats import median_abs_deviation
from test_closed_form import (
    THRESHOLD,
    Linear,
    compute_joint_center,
    create_linear_problem,
    to_logits,
)
from torch import nn

import cfimg
from cfimg.priors.deviations import compute_median_absolute_deviation
from cfimg.search.dice import compute_kernel_determinant
from cfimg.search.paths import Edges, find_shortest_paths


def create_random_images(*shape, seed):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(seed)) / 255


@given(st.integers(0, 2**31), st.floats(1, 8))
def test_l1_reaches_linear_program_optimum(seed, deficit):
    reference, weight, _, _ = create_linear_problem(seed)
    start = reference.flatten().double()
    data = create_random_images(31, *reference.shape[1:], seed=seed) * create_random_images(
        *reference.shape, seed=1
    ).clamp_min(0.2)
    data = (data * 255).round() / 255
    costs = 1 / median_abs_deviation(data.flatten(1), axis=0)
    optimum = linprog(
        np.tile(costs, 2),
        A_ub=[np.concatenate([-weight, weight])],
        b_ub=[-THRESHOLD - deficit],
        bounds=[(0, limit) for limit in torch.cat([1 - start, start]).tolist()],
    )
    model = Linear(weight, -deficit - weight @ start, nn.Flatten())

    result = cfimg.explain(model, reference, 1, method="wachter-l1", data=data)

    assert result.valid.all()
    assert result.distance.item() == pytest.approx(optimum.fun, rel=0.03)
    assert (result.change.abs() > 0.02).sum() <= (optimum.x > 0).sum() + 6


def test_zero_mad_is_replaced_by_positive_value():
    values = torch.tensor([[0.0, 0, 0.1], [0, 0, 0.3], [0, 0, 0.4], [1, 0, 0.9], [0, 0, 0.5]])
    assert compute_median_absolute_deviation(values).tolist() == pytest.approx(
        [0.4 / 1.4826, 0.01, 0.1]
    )


def test_fitted_deviations_match_scipy(fashion_checkpoint):
    images = fashion_checkpoint.samples.images[:101]
    expected = median_abs_deviation(images.flatten(1) / 255, axis=0)
    fitted = cfimg.fit_prior(images, rank=2).deviations.numpy()
    np.testing.assert_allclose(fitted[expected > 0], expected[expected > 0], atol=1e-6)


def create_symmetric_graph(distances, neighbor_count):
    graph = np.full_like(distances, np.inf)
    order = distances.argsort(1)[:, : neighbor_count + 1]
    np.put_along_axis(graph, order, np.take_along_axis(distances, order, 1), 1)
    return np.minimum(graph, graph.T)


@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 3), st.sampled_from([1, 2]))
def test_shortest_paths_match_dijkstra(seed, neighbor_count, count, norm):
    generator = np.random.default_rng(seed)
    points, is_goal = generator.random((30, 2)), generator.random(30) < 0.15
    lengths = dijkstra(
        create_symmetric_graph(cdist(points, points, "minkowski", p=norm), neighbor_count)
    )
    expected = np.sort(np.where(is_goal, lengths, np.inf), axis=1)[:, :count]

    nodes = torch.from_numpy(points)
    edges = Edges.from_nearest_neighbors(nodes, nodes, neighbor_count + 1, norm).to_undirected()
    costs, endpoints = (
        t.numpy() for t in find_shortest_paths(edges, torch.from_numpy(is_goal), count)
    )

    np.testing.assert_allclose(costs, expected, atol=1e-6)
    is_reachable = np.isfinite(costs)
    np.testing.assert_allclose(
        np.take_along_axis(lengths, endpoints, 1)[is_reachable], costs[is_reachable], atol=1e-6
    )


@pytest.mark.parametrize("method", ["wachter", "joint"])
def test_face_endpoints_match_dijkstra(fashion_checkpoint, method):
    data, images = (
        fashion_checkpoint.samples.images[6:] / 255,
        fashion_checkpoint.samples.images[:6] / 255,
    )
    gaussian = fashion_checkpoint.prior.gaussian
    nodes, centers = data.flatten(1), images.flatten(1)
    if method == "joint":
        factor = gaussian.covariance.factor.double()
        inverse = (factor @ factor.T + gaussian.covariance.diagonal.diag()).inverse()
        root = torch.linalg.cholesky(inverse)
        nodes = to_logits(data).double() @ root
        centers = torch.lerp(gaussian.mean, to_logits(images), 0.5).double() @ root
    paths = dijkstra(create_symmetric_graph(cdist(nodes, nodes), 4))
    entry_costs = cdist(centers, nodes)
    entry_costs[entry_costs > np.sort(entry_costs)[:, 3:4]] = np.inf
    totals = (entry_costs[:, :, None] + paths).min(1)
    totals[:, fashion_checkpoint.model(data).softmax(1)[:, 7] < 0.99] = np.inf

    result = cfimg.explain(
        fashion_checkpoint.model,
        images,
        7,
        prior=fashion_checkpoint.prior,
        method=method,
        alpha=0.5 if method == "joint" else None,
        search="face",
        data=data,
        neighbours=4,
        count=2,
    )

    assert result.valid.all()
    assert torch.equal(result.images, data[totals.argsort(1)[:, :2].flatten()])


def test_face_reports_missing_path(fashion_checkpoint):
    data = fashion_checkpoint.samples.select(fashion_checkpoint.samples.labels == 1).images
    result = cfimg.explain(
        fashion_checkpoint.model, data[:1], 8, method="wachter", search="face", data=data
    )
    assert "too few paths" in result.reason[0]
    assert not result.change.any()


@given(st.integers(0, 999), st.floats(0.02, 0.3))
def test_spheres_finds_boundary_of_label_only_model(seed, gap):
    reference = 0.4 + 0.2 * create_random_images(1, 1, 1, 2, seed=seed)
    normal = torch.tensor([math.cos(seed), math.sin(seed)])

    def predict_one_hot(images):
        return np.eye(2)[((images - reference).flatten(1) @ normal > gap).long().numpy()]

    result = cfimg.explain(predict_one_hot, reference, 1, method="wachter", search="spheres")

    assert result.valid.all()
    assert gap - 0.006 < result.distance.item() < 1.12 * gap + 0.006


@given(st.integers(0, 999))
def test_spheres_uses_prior_metric(seed):
    generator = torch.Generator().manual_seed(seed)
    mixed = torch.randn(200, 3, generator=generator) @ torch.randn(3, 3, generator=generator)
    data = (0.5 * mixed).sigmoid().view(-1, 1, 1, 3)
    prior, reference = cfimg.fit_prior(data), (data[:1] * 255).round() / 255
    covariance = prior.gaussian.covariance.multiply(torch.eye(3)).double()
    weight = torch.randn(3, generator=generator).double()
    center, margin_std = (
        compute_joint_center(reference, prior, 0.99),
        (weight @ covariance @ weight).sqrt(),
    )
    model = Linear(weight, THRESHOLD - 0.6 * margin_std - weight @ center, to_logits)
    result = cfimg.explain(model, reference, 1, prior=prior, search="spheres", draws=512)
    assert result.valid.all()
    assert 0.5 < result.distance.item() < 0.7


def test_non_differentiable_module_requires_gradient_free_search(fashion_checkpoint):
    class NumpyModule(nn.Module):
        def forward(self, images):
            return fashion_checkpoint.model(torch.from_numpy(images.numpy()))

    images, settings = (
        fashion_checkpoint.samples.images[:2],
        {"prior": fashion_checkpoint.prior, "method": "vae"},
    )
    with pytest.raises(cfimg.CfimgError, match="use search face or spheres"):
        cfimg.explain(NumpyModule(), images, **settings)
    result = cfimg.explain(NumpyModule(), images, search="spheres", count=2, draws=32, **settings)
    assert result.valid.all()
    assert (cfimg.measure(result, NumpyModule())["diversity"] > 0).all()


@given(st.floats(0, 20))
def test_determinant_of_three_equidistant_points(distance):
    similarity = 1 / (1 + distance)
    samples = torch.eye(3, dtype=torch.float64)[None] * distance / math.sqrt(2)
    expected = (1 - similarity) ** 2 * (1 + 2 * similarity)
    assert compute_kernel_determinant(samples, 2).item() == pytest.approx(expected, abs=5e-4)


def test_dice_without_diversity_stops_at_hinge_margin():
    reference, weight, _, _ = create_linear_problem(0, spread=0.05)
    weight = weight / 2
    model = Linear(weight, -2 - weight @ reference.flatten().double(), nn.Flatten())
    result = cfimg.explain(
        model, reference, 1, method="wachter", search="dice", count=2, diversity_weight=0, steps=200
    )
    assert result.distance.tolist() == pytest.approx(
        [(THRESHOLD + 3) / weight.norm().item()] * 2, rel=0.03
    )


@pytest.mark.parametrize("method", ["wachter", "wachter-l1", "joint"])
def test_dice_trades_distance_for_diversity(fashion_checkpoint, method):
    settings = {"prior": fashion_checkpoint.prior, "method": method, "search": "dice", "count": 3}
    baseline, diverse = (
        cfimg.explain(
            fashion_checkpoint.model,
            fashion_checkpoint.samples.images[:3],
            diversity_weight=w,
            **settings,
        )
        for w in (0, 2)
    )
    diversities = [
        cfimg.measure(r, fashion_checkpoint.model, probes=0)["diversity"].mean()
        for r in (baseline, diverse)
    ]
    assert baseline.valid.all()
    assert diverse.valid.all()
    assert diverse.index.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert diversities[1] > 1.3 * diversities[0]
    assert diverse.distance.mean() > baseline.distance.mean()


@pytest.mark.parametrize("search", ["dice", "face", "spheres"])
@pytest.mark.parametrize("method", ["wachter", "wachter-l1", "joint", "class", "vae-joint"])
def test_searches_preserve_frozen_pixels_and_report_validity(mnist_checkpoint, search, method):
    frozen = torch.zeros(28, 28, dtype=torch.bool)
    frozen[:7] = True
    result = cfimg.explain(
        mnist_checkpoint.model,
        mnist_checkpoint.samples.images[:2],
        prior=mnist_checkpoint.prior,
        data=mnist_checkpoint.samples.images[2:],
        method=method,
        search=search,
        frozen=frozen,
        count=2,
        **{"dice": {"steps": 8}, "spheres": {"draws": 4}}.get(search, {}),
    )
    probabilities = (
        mnist_checkpoint.model(result.images).softmax(1).gather(1, result.target[:, None])[:, 0]
    )
    assert not result.change[..., frozen].any()
    assert torch.equal(result.images, (result.images * 255).round().clamp(0, 255) / 255)
    assert torch.equal(result.valid, probabilities >= 0.99)
    assert [not reason for reason in result.reason] == result.valid.tolist()
    assert result.valid.all() or search == "spheres"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"search": "face"}, "search 'face' needs training images"),
        ({"search": "face", "data": torch.rand(4, 1, 8, 8)}, "give 1 × 28 × 28"),
        ({"count": 2}, "count has no effect here, and is for diffusion, graft, sample"),
        ({"search": "sample", "method": "wachter-l1"}, "method 'wachter-l1' does not have"),
        ({"search": "paper-adam", "method": "wachter-l1"}, "needs a squared distance"),
        ({"search": "dice", "robust": 0.05}, "robust has no effect here"),
        ({"search": "spheres", "model": lambda x: np.zeros(len(x))}, "a score for each class"),
        ({"model": "cnn"}, "there is no model 'cnn'"),
    ],
)
def test_invalid_option_combinations_raise(fashion_checkpoint, settings, message):
    arguments = {
        "model": fashion_checkpoint.model,
        "images": fashion_checkpoint.samples.images[:1],
    } | settings
    with pytest.raises(cfimg.CfimgError, match=message):
        cfimg.explain(prior=fashion_checkpoint.prior, **arguments)


def test_deviations_of_large_dataset_use_strided_subset():
    images = torch.randint(256, (2100, 1, 100, 100), dtype=torch.uint8)  # three chunks
    fitted = cfimg.fit_prior(images, rank=1, iterations=1).deviations
    assert torch.equal(fitted, compute_median_absolute_deviation(images[::3]))
