"""Class Gaussians and frozen pixels, compared with dense float64 computations."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import read_png, read_results, save_image
from hypothesis import given
from hypothesis import strategies as st
from test_closed_form import (
    SHAPE,
    SIZE,
    THRESHOLD,
    Linear,
    compute_joint_center,
    create_linear_problem,
    to_logits,
)
from test_gaussian import to_dense

import cfimg
from cfimg.methods.geometric import MethodContext
from cfimg.options.methods import JointOptions
from cfimg.priors import gaussian
from cfimg.priors.gaussian import Covariance, Gaussian, GaussianPosterior
from cfimg.registry import METHODS
from cfimg.targets import sample_random_targets


@given(
    st.lists(st.sampled_from([0, 0.3, 5, np.inf]), min_size=1, max_size=12),
    st.integers(1, 5),
    st.integers(0, 2**31),
)
def test_gaussian_posterior_matches_dense_conditioning(noise, rank, seed):
    generator, noise = np.random.default_rng(seed), np.array(noise, float)
    mean, observation = generator.normal(size=(2, len(noise)))
    covariance = Covariance(
        torch.tensor(generator.normal(size=(len(noise), rank))),
        torch.tensor(generator.uniform(0.1, 1, len(noise))),
    )
    sigma, is_observed = to_dense(covariance), np.isfinite(noise)
    gain = sigma[:, is_observed] @ np.linalg.inv(
        sigma[np.ix_(is_observed, is_observed)] + np.diag(noise[is_observed])
    )

    posterior = GaussianPosterior(Gaussian(torch.tensor(mean), covariance), torch.tensor(noise))

    np.testing.assert_allclose(
        posterior.compute_mean(torch.tensor(observation)[None])[0],
        mean + gain @ (observation - mean)[is_observed],
        atol=1e-9,
    )
    np.testing.assert_allclose(
        to_dense(posterior.covariance), sigma - gain @ sigma[is_observed], atol=1e-9
    )


def test_frozen_joint_reaches_conditional_optimum():
    reference, weight, prior, covariance = create_linear_problem(3, spread=0.1)
    frozen = torch.rand(SIZE) < 0.5
    free, precision = ~frozen, covariance.inverse()
    conditional = precision[free][:, free].inverse()
    center, start = compute_joint_center(reference, prior, 0.3), to_logits(reference)[0].double()
    center[free] -= conditional @ precision[free][:, frozen] @ (start - center)[frozen]
    center[frozen] = start[frozen]
    weight *= torch.sign(weight @ (center - start))
    margin_std = (weight[free] @ conditional @ weight[free]).sqrt()
    model = Linear(weight, THRESHOLD - margin_std - weight @ center, to_logits)
    center[free] += conditional @ weight[free] / margin_std

    result = cfimg.explain(model, reference, 1, prior=prior, alpha=0.3, frozen=frozen.view(SHAPE))

    assert result.distance.item() == pytest.approx(1, abs=0.03)
    assert (result.images.flatten() - (center.sigmoid() - 0.01) / 0.98).abs().max() < 2 / 255


@pytest.mark.parametrize(
    "options",
    [{"method": method} for method in METHODS]
    + [{"robust": 0.1}, {"search": "sample", "count": 2}, {"search": "paper-adam", "steps": 60}],
    ids=str,
)
def test_frozen_pixels_are_unchanged(fashion_checkpoint, options):
    frozen = torch.zeros(6, 1, 28, 28, dtype=torch.bool)
    frozen[::2, :, :8], frozen[1::2, :, :, 20:] = True, True
    result = cfimg.explain(
        fashion_checkpoint.classifier,
        fashion_checkpoint.samples.images[:6],
        prior=fashion_checkpoint.prior,
        frozen=frozen,
        data=fashion_checkpoint.samples.images[6:] if options == {"method": "graft"} else None,
        **options,
    )
    assert not result.change[frozen[result.index]].any()
    assert result.valid.float().mean() > 0.6
    probabilities = (
        fashion_checkpoint.classifier(result.images)
        .softmax(1)
        .gather(1, result.target[:, None])[:, 0]
    )
    assert torch.equal(probabilities >= 0.99, result.valid)


def test_each_mask_is_factored_once_and_fully_frozen_image_fails(fashion_checkpoint, monkeypatch):
    calls = []
    monkeypatch.setattr(
        gaussian, "GaussianPosterior", lambda *a: calls.append(1) or GaussianPosterior(*a)
    )
    frozen = torch.zeros(7, 1, 28, 28, dtype=torch.bool)
    frozen[::2, :, :4], frozen[3] = True, True
    result = cfimg.explain(
        fashion_checkpoint.classifier,
        fashion_checkpoint.samples.images[:7],
        prior=fashion_checkpoint.prior,
        frozen=frozen,
    )
    assert len(calls) == 2
    assert result.valid.tolist() == [True] * 3 + [False] + [True] * 3
    with pytest.raises(cfimg.CfimgError, match="does not broadcast"):
        cfimg.explain(
            fashion_checkpoint.classifier,
            fashion_checkpoint.samples.images[:7],
            prior=fashion_checkpoint.prior,
            frozen=frozen[:, 0],
        )


def test_mask_files_shared_or_per_image(cli, cli_error, fashion_checkpoint):
    top = np.zeros((56, 56), np.uint8)
    top[:20] = 1
    for index, mask in enumerate((top, 255 * top.T)):
        save_image(f"x/{index}.png", fashion_checkpoint.samples.images[index, 0])
        save_image(f"masks/{index}.png", mask)
    arguments = ("generate", "--images", "x", "--method", "joint", "--alpha", 0.3, "--frozen")
    for source, transposed in (("masks", [False, True]), ("masks/0.png", [False, False])):
        cli(*arguments, source, "--out", "o", "--overwrite")
        for row, is_transposed in zip(read_results(Path("o")), transposed, strict=True):
            change = read_png(Path("o", row["counterfactual"])) - read_png(
                Path("o", row["reference"])
            )
            change = change[0].T if is_transposed else change[0]
            assert (change[:10].any(), change[10].any()) == (False, True)
    Path("masks/1.png").unlink()
    assert "1.png has no mask" in cli_error(*arguments, "masks")


def test_class_gaussians_match_shrunk_class_moments():
    images, labels = (
        torch.randint(256, (69, 1, 2, 3), dtype=torch.uint8),
        torch.tensor([0] * 50 + [2] * 10 + [3] * 9),
    )
    points = torch.logit(0.1 + 0.8 * images.flatten(1).double() / 255).numpy()
    classes = cfimg.fit_prior(images, labels.numpy()).classes
    assert set(classes) == {0, 2}
    for label, count in ((0, 50), (2, 10)):
        class_points, weight = points[labels == label], count / (count + 10)
        expected = (
            weight * np.cov(class_points.T) + (1 - weight) * np.cov(points.T) + 0.01 * np.eye(6)
        )
        np.testing.assert_allclose(classes[label].mean, class_points.mean(0), atol=1e-5)
        np.testing.assert_allclose(to_dense(classes[label].covariance), expected, atol=1e-4)


def test_fit_prior_labels_by_model_and_rejects_multi_hot_labels(mnist_checkpoint):
    images = mnist_checkpoint.samples.images
    by_model = cfimg.fit_prior(images, model=mnist_checkpoint.classifier)
    by_labels = cfimg.fit_prior(images, mnist_checkpoint.classifier(images / 255).argmax(1))
    torch.testing.assert_close(by_model.classes[7].to_tensors(), by_labels.classes[7].to_tensors())
    with pytest.raises(cfimg.CfimgError, match="multi-hot"):
        cfimg.fit_prior(images, torch.ones(200, 3, dtype=torch.long))
    with pytest.raises(cfimg.CfimgError, match="fit it with labels"):
        cfimg.explain(
            mnist_checkpoint.classifier, images, prior=cfimg.fit_prior(images), method="class"
        )


def test_alpha_interpolates_class_mean_and_reference(mnist_checkpoint):
    images = mnist_checkpoint.samples.images[:4] / 255
    alpha_zero, alpha_one = (
        cfimg.explain(
            mnist_checkpoint.classifier,
            images,
            8,
            prior=mnist_checkpoint.prior,
            method="class",
            alpha=a,
        )
        for a in (0, 1)
    )
    mean = (
        ((mnist_checkpoint.prior.classes[8].mean.sigmoid() - 0.1) / 0.8).clamp(0, 1).view(1, 28, 28)
    )
    torch.testing.assert_close(alpha_zero.centres, mean.expand(4, -1, -1, -1))
    torch.testing.assert_close(alpha_one.centres, images, atol=1e-3, rtol=0)
    assert alpha_one.valid.all()


@pytest.mark.parametrize("name", ["fashion_checkpoint", "mnist_checkpoint"])
def test_oracle_agrees_with_class_but_not_wachter(name, request):
    checkpoint = request.getfixturevalue(name)
    images = checkpoint.samples.images[:100]
    targets = sample_random_targets(checkpoint.classifier(images / 255), 0)
    agreement_counts = [
        (
            checkpoint.oracle(
                cfimg.explain(
                    checkpoint.classifier, images, targets, prior=checkpoint.prior, method=m
                ).images
            ).argmax(1)
            == targets
        ).sum()
        for m in ("wachter", "class")
    ]
    assert agreement_counts[0] < 10
    assert agreement_counts[1] > 90


@pytest.mark.parametrize("count", [110, 200])  # with few images, the classes' ranks differ
def test_mixed_target_batch_matches_single_image_results(fashion_checkpoint, count):
    samples = fashion_checkpoint.samples.select(slice(count))
    prior = cfimg.fit_prior(samples.images, samples.labels)
    targets = torch.tensor([*prior.classes][:4] * 2)
    explain = partial(cfimg.explain, fashion_checkpoint.oracle, prior=prior, method="class")
    batched = explain(samples.images[:8], targets)
    singles = [explain(samples.images[n, None], targets[n, None]) for n in range(8)]
    torch.testing.assert_close(batched.centres, torch.cat([single.centres for single in singles]))
    assert batched.distance.tolist() == pytest.approx(
        [o.distance.item() for o in singles], rel=0.03
    )
    assert batched.valid.all()


def test_class_prototypes_require_separated_means(fashion_checkpoint):
    images, labels = fashion_checkpoint.samples.images, fashion_checkpoint.samples.labels
    geometries = [
        METHODS["joint"].load()(
            MethodContext(cfimg.fit_prior(images, class_labels), JointOptions(), images.device)
        )
        for class_labels in (labels, torch.arange(len(labels)) % 2)
    ]
    assert [geometry.class_prototypes is not None for geometry in geometries] == [True, False]


def test_model_supplies_class_means_without_labels(fashion_checkpoint):
    model, labeled = fashion_checkpoint.model, fashion_checkpoint.prior
    unlabeled = cfimg.Prior(labeled.domain, {"gaussian": labeled.tensors["gaussian"]})
    images = fashion_checkpoint.samples.images[:48]
    results = [
        cfimg.explain(model, images, "random", prior=p, method="joint")
        for p in (labeled, unlabeled)
    ]
    assert results[1].valid.all()
    for field in ("steps", "distance"):
        expected, actual = (getattr(result, field).float().mean() for result in results)
        assert actual < 1.15 * expected
    alone = cfimg.explain(
        model, images[:1], int(results[1].target[0]), prior=unlabeled, method="joint"
    )
    assert float(alone.distance) == pytest.approx(float(results[1].distance[0]), rel=0.05)
