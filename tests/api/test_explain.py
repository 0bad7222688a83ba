"""`explain` on the bundled checkpoints and on synthetic models."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import cfimg
from cfimg.registry import METHODS, GeometrySpec
from cfimg.targets import sample_random_targets

GEOMETRY_METHODS = [name for name, method in METHODS.items() if isinstance(method, GeometrySpec)]


def compute_target_probability(model, images, targets):
    return model(images).softmax(1)[torch.arange(len(images)), targets]


@pytest.mark.parametrize("name", ["fashion_checkpoint", "mnist_checkpoint"])
@pytest.mark.parametrize("method", [*GEOMETRY_METHODS, "diffusion"])
def test_random_targets_are_valid_at_batch_size_one(name, method, request):
    saved = request.getfixturevalue(name)
    images = saved.samples.images[:48]
    targets = sample_random_targets(saved.classifier(images / 255), 0)

    result = cfimg.explain(saved.classifier, images, targets, prior=saved.prior, method=method)

    assert result.valid.all()
    assert result.reason == [""] * 48
    assert result.index.tolist() == list(range(48))
    assert torch.equal(result.images, (result.images * 255).round() / 255)
    assert torch.equal(result.change, result.images - images / 255)
    unbatched = torch.cat([saved.classifier(image[None]) for image in result.images]).softmax(1)
    assert (unbatched[torch.arange(48), targets] >= 0.99).all()
    torch.testing.assert_close(unbatched[torch.arange(48), targets], result.probability)


@pytest.mark.parametrize("method", ["wachter", "joint"])
def test_default_distance_is_near_converged_distance(fashion_checkpoint, method):
    images = fashion_checkpoint.samples.images[:32]
    targets = sample_random_targets(fashion_checkpoint.classifier(images / 255), 1)
    default_distance, converged_distance = (
        cfimg.explain(
            fashion_checkpoint.classifier,
            images,
            targets,
            prior=fashion_checkpoint.prior,
            method=method,
            steps=steps,
        ).distance.mean()
        for steps in (None, 150)
    )
    assert converged_distance < default_distance < 1.25 * converged_distance


@settings(max_examples=15)
@given(
    st.sampled_from(GEOMETRY_METHODS),
    st.sampled_from(["adam", "paper-adam"]),
    st.floats(0, 1),
    st.floats(0.05, 0.9999),
    st.integers(1, 6),
    st.integers(0, 9),
)
def test_valid_matches_confidence_of_returned_image(
    fashion_checkpoint, method, search, alpha, confidence, steps, target
):
    assume((method, search) != ("wachter-l1", "paper-adam"))
    result = cfimg.explain(
        fashion_checkpoint.classifier,
        fashion_checkpoint.samples.images[:5],
        target,
        prior=fashion_checkpoint.prior,
        method=method,
        search=search,
        alpha=alpha if METHODS[method].options.get_fields() else None,
        confidence=confidence,
        steps=steps,
        extra_steps=1 if search == "adam" else None,
        batch_size=2,
    )
    probability = compute_target_probability(fashion_checkpoint.classifier, result.images, target)
    is_predicted = fashion_checkpoint.classifier(result.images).argmax(1) == target
    assert torch.equal(result.valid, (probability >= confidence) & is_predicted)
    assert [not reason for reason in result.reason] == result.valid.tolist()
    torch.testing.assert_close(result.pull + result.move, result.change)


@pytest.mark.parametrize("search", ["adam", "paper-adam"])
def test_valid_reference_is_returned_unchanged(fashion_checkpoint, search):
    images = fashion_checkpoint.samples.images[:16] / 255
    confidence, predicted = fashion_checkpoint.classifier(images).softmax(1).max(1)
    result = cfimg.explain(
        fashion_checkpoint.classifier,
        images,
        predicted,
        prior=fashion_checkpoint.prior,
        alpha=0.3,
        search=search,
        steps=5,
    )
    assert 0 < (confidence >= 0.99).sum() < 16
    assert torch.equal((result.change == 0).flatten(1).all(1), confidence >= 0.99)
    assert torch.equal(result.steps == 0, confidence >= 0.99)


@pytest.mark.parametrize(
    "method", [method for method in GEOMETRY_METHODS if method != "wachter-l1"]
)
def test_paper_adam_is_independent_of_batch(mnist_checkpoint, method):
    def explain_images(images):
        options = {"method": method, "search": "paper-adam", "steps": 5}
        return cfimg.explain(
            mnist_checkpoint.classifier, images, prior=mnist_checkpoint.prior, **options
        ).images

    images = mnist_checkpoint.samples.images[:3]
    torch.testing.assert_close(
        explain_images(images)[2:], explain_images(images[2:]), atol=0.03, rtol=0
    )


def test_rerun_is_identical_and_preserves_rng_state(fashion_checkpoint):
    state = torch.get_rng_state()
    first, second = (
        cfimg.explain(
            fashion_checkpoint.classifier,
            fashion_checkpoint.samples.images[:20],
            prior=fashion_checkpoint.prior,
        )
        for _ in range(2)
    )
    assert torch.equal(first.images, second.images)
    assert torch.equal(first.distance, second.distance)
    assert torch.equal(state, torch.get_rng_state())


def test_default_target_is_second_most_probable_class(fashion_checkpoint):
    images = fashion_checkpoint.samples.images[:10] / 255
    result = cfimg.explain(fashion_checkpoint.classifier, images, method="wachter")
    ranked = fashion_checkpoint.classifier(images).topk(2).indices
    assert torch.equal(torch.stack([result.source, result.target], 1), ranked)


def test_pull_equals_shrinkage_toward_prior_mean(fashion_checkpoint):
    images = fashion_checkpoint.samples.images[:4] / 255
    result = cfimg.explain(
        fashion_checkpoint.classifier, images, prior=fashion_checkpoint.prior, alpha=0.3
    )
    points = torch.logit(0.01 + 0.98 * images)
    shrunk = points - 0.7 * (points - fashion_checkpoint.prior.gaussian.mean.view(1, 28, 28))
    torch.testing.assert_close(result.pull, (shrunk.sigmoid() - 0.01) / 0.98 - images)


class EdgeCaseModel(nn.Module):
    """Class 1 is easy, class 2 saturates at p ≈ 0.7, and a white first pixel gives NaN."""

    def __init__(self):
        super().__init__()
        self.batch_sizes = []

    def forward(self, images):
        self.batch_sizes.append(len(images))
        pixels = images.flatten(1)
        easy, capped = 40 * (pixels[:, 1:8].mean(1) - 0.7), pixels[:, 8:].mean(1)
        logits = torch.stack([torch.zeros_like(easy), easy, capped], 1)
        return logits + torch.where(pixels[:, :1] == 1, torch.nan, 0)


def test_failed_rows_have_reasons_and_do_not_affect_others():
    images = torch.full((4, 1, 4, 4), 0.4)
    images[2, 0, 0, 0] = 1
    model = EdgeCaseModel()

    result = cfimg.explain(model, images, [1, 2, 1, 1], method="wachter", steps=11, extra_steps=30)

    assert result.valid.tolist() == [True, False, False, True]
    assert result.probability[1] == pytest.approx(torch.e / (1 + torch.e), abs=1e-3)
    assert "below 0.99, after 41 steps" in result.reason[1]
    assert "NaN" in result.reason[2]
    assert result.images.isfinite().all()
    assert result.steps.tolist() == [11, 41, 0, 11]
    assert model.batch_sizes[3:].count(1) == 30 + 1  # extra steps, plus the gradient check
    unbatched = cfimg.explain(model, images[:1], 1, method="wachter", steps=11)
    assert torch.equal(unbatched.images[0], result.images[0])


def test_zero_gradient_is_reported_as_reason():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    nn.init.zeros_(model[1].weight)
    result = cfimg.explain(model, torch.rand(1, 1, 4, 4), method="wachter")
    assert "gradient is zero" in result.reason[0]
    assert not result.change.any()


def test_chunking_preserves_order():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64 * 64, 3))
    model[1].weight.data *= 20
    images, targets = torch.rand(300, 1, 64, 64), torch.arange(300) % 3
    result = cfimg.explain(model, images, targets, method="wachter", batch_size=24)
    assert result.settings["chunk_size"] < 150
    assert (compute_target_probability(model, result.images, targets) >= 0.99).all()
    assert (result.images - images).flatten(1).norm(dim=1).max() < 4


def test_changes_below_quantization_step_are_valid():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 96 * 96, 2))
    nn.init.normal_(model[1].weight, std=0.3)
    images = torch.randint(256, (6, 3, 96, 96), dtype=torch.uint8)
    result = cfimg.explain(model, images, method="wachter")
    assert result.valid.all()
    assert result.change.abs().mean() < 0.5 / 255


@pytest.mark.parametrize(("rows", "count"), [(0, 1), (slice(0), 0)])
def test_single_image_and_empty_batch(fashion_checkpoint, rows, count):
    result = cfimg.explain(
        fashion_checkpoint.classifier,
        fashion_checkpoint.samples.images[rows].numpy(),
        prior=fashion_checkpoint.prior,
    )
    assert result.images.shape == (count, 1, 28, 28)
    assert result.valid.tolist() == [True] * count


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target": 10}, "unknown class 10: the model has classes 0 to 9"),
        ({"target": -1}, "unknown class -1"),
        ({"target": "Bagg"}, "unknown class 'Bagg': the nearest are Bag"),
        ({"target": 1.5}, "not a class index"),
        ({"confidance": 0.5}, "did you mean confidence"),
        ({"froozen": None}, "did you mean frozen"),
        ({"target": [1, 2]}, "one class, or one per image"),
        ({"alpha": 1.5}, r"alpha must be in \[0, 1\], got 1.5"),
        ({"alpha": float("nan")}, r"alpha must be in \[0, 1\], got nan"),
        ({"confidence": 1}, r"confidence must be in \(0, 1\), got 1"),
        ({"method": "magic"}, "method 'magic' is unknown: use one of wachter, wachter-l1, joint"),
        ({"search": "magic"}, "search 'magic' is unknown"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"prior": None, "method": "joint"}, "needs prior="),
        ({"images": torch.rand(3, 1, 32, 32)}, "1 × 32 × 32 but the prior is for 1 × 28 × 28"),
        ({"images": torch.rand(3, 3, 28, 28), "method": "wachter"}, "fails on 3 × 28 × 28"),
        ({"images": torch.rand(784)}, r"give \[N, C, H, W\]"),
        ({"images": torch.rand(1, 1, 768, 1024), "prior": None}, "past the limit"),
        ({"images": torch.rand(3, 1, 28, 28) - 0.5}, "normalisation inside the model"),
        ({"images": torch.full((3, 1, 28, 28), torch.nan)}, "NaN"),
    ],
)
def test_invalid_input_raises_one_line_error(fashion_checkpoint, changes, message):
    arguments = {
        "images": fashion_checkpoint.samples.images[:3],
        "prior": fashion_checkpoint.prior,
    } | changes
    with pytest.raises(cfimg.CfimgError, match=message) as caught:
        cfimg.explain(fashion_checkpoint.classifier, **arguments)
    assert "\n" not in str(caught.value)
