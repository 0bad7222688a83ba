"""Target ranges, against the closed form of a linear model, and from training to the report."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import load_splits, read_results, save_image
from hypothesis import given, settings
from hypothesis import strategies as st

import cfimg
from cfimg import TargetRange
from cfimg.linear import LinearModel, Normal, joint_prior, wachter_prior

GENERATOR = torch.Generator().manual_seed(0)
WEIGHTS = torch.randn(36, generator=GENERATOR)
IMAGES = 128 + 12 * torch.randn(300, 4, generator=GENERATOR) @ torch.randn(
    4, 36, generator=GENERATOR
)
IMAGES = (
    (IMAGES + 3 * torch.randn(300, 36, generator=GENERATOR)).clamp(20, 235).byte().view(-1, 1, 6, 6)
)


def predict_linear(images):
    return images.flatten(1) @ WEIGHTS + 40


def predict_nonlinear(images):
    return 3 * torch.tanh((images.flatten(1) - 0.5) @ WEIGHTS / 3) + images.mean((1, 2, 3))


def explain(model, target, count=6, **options):
    return cfimg.explain(model, IMAGES[:count], target, task="regression", **options)


@pytest.fixture(scope="module")
def prior():
    prior = cfimg.fit_prior(IMAGES, model=predict_nonlinear, task="regression")
    return cfimg.fit_denoiser(prior, IMAGES, model=predict_nonlinear, task="regression", steps=2)


def test_wachter_matches_the_linear_posterior():
    result = explain(predict_linear, TargetRange(min=1.5, relative=True), method="wachter")
    model = LinearModel([WEIGHTS.numpy()], [40], precision=1e9)
    for reference, image, bounds in zip(
        result.references, result.images, result.target, strict=True
    ):
        expected = model.posterior(wachter_prior(reference.flatten(), 1), bounds[:1]).mean
        assert image.flatten().numpy() == pytest.approx(expected, abs=2.5 / 255)


def test_joint_matches_the_linear_posterior_in_logit_space():
    prior = cfimg.fit_prior(IMAGES)
    space, covariance = prior.domain.space, prior.gaussian.covariance
    result = explain(
        lambda images: space.encode(images) @ WEIGHTS,
        TargetRange(max=-4, relative=True),
        prior=prior,
        alpha=0.7,
        steps=30,
    )
    dense = covariance.factor @ covariance.factor.T + covariance.diagonal.diag()
    data, model = Normal(prior.gaussian.mean, dense), LinearModel([WEIGHTS.numpy()], [0], 1e9)
    points = zip(space.encode(result.references), space.encode(result.images), strict=True)
    for (reference, point), bounds in zip(points, result.target, strict=True):
        expected = model.posterior(joint_prior(reference, data, 0.7), bounds[1:]).mean
        assert point.numpy() == pytest.approx(expected, abs=0.04)


@settings(max_examples=12)
@given(st.floats(-1.5, 1.5), st.sampled_from([None, 0.05, 0.5]), st.booleans())
def test_saved_images_are_in_range(prior, lower, width, is_relative):
    lower = lower / 2 if is_relative else lower
    target = TargetRange(lower, width and lower + width, is_relative)
    result = explain(predict_nonlinear, target, prior=prior)
    before, after = predict_nonlinear(result.references), predict_nonlinear(result.images)
    assert result.valid.all()
    assert (result.reference_prediction, result.prediction) == (
        pytest.approx(before, abs=1e-5),
        pytest.approx(after, abs=1e-5),
    )
    values = after - is_relative * before
    assert ((lower - 1e-5 <= values) & (values <= lower + (width or math.inf) + 1e-5)).all()


CONFIGS = [
    {"method": name} for name in ("wachter", "wachter-l1", "joint", "class", "diffusion", "robust")
]
CONFIGS += [
    {"search": "sample", "alpha": 0.8},
    {"search": "dice", "count": 2},
    {"search": "spheres"},
]
CONFIGS += [{"search": "paper-adam", "steps": 60}, {"trim": True}]


@pytest.mark.parametrize("options", CONFIGS, ids=str)
def test_results_do_not_depend_on_the_unit(prior, options):
    results = [
        cfimg.explain(
            lambda images, unit=unit: unit * predict_nonlinear(images),
            IMAGES[:2],
            TargetRange(min=0.5 * unit, relative=True),
            task="regression",
            prior=prior,
            **options,
        )
        for unit in (1, 128, 1 / 1024)
    ]
    assert results[0].valid.all()
    assert all(torch.equal(result.images, results[0].images) for result in results[1:])


def test_class_prior_is_conditioned_on_the_nearest_bin(prior):
    ranges = [TargetRange(max=-1), TargetRange(min=2)]
    result = explain(predict_nonlinear, ranges, 2, prior=prior, method="class")
    assert result.objective.prior_classes.tolist() == [0, len(prior.classes) - 1]


def test_multiple_outputs_require_a_finding():
    def predict_both(images):
        return torch.stack([predict_linear(images), predict_nonlinear(images)], 1)

    with pytest.raises(cfimg.CfimgError, match="select one with finding"):
        explain(predict_both, TargetRange(min=1))
    result = explain(
        predict_both, TargetRange(min=1), finding="b", classes=["a", "b"], method="wachter"
    )
    assert (predict_nonlinear(result.images) >= 1).all()


def test_oracle_bias_cancels_and_attribution_is_in_output_units():
    result = explain(predict_linear, TargetRange(min=1, relative=True), method="wachter")
    metrics = cfimg.measure(
        result, predict_linear, oracle=lambda x: 0.6 * predict_linear(x), data=IMAGES
    )
    assert metrics["oracle"].all()
    assert metrics["oracle_right"].all()
    assert metrics["oracle_change"] == pytest.approx(torch.full((6,), 0.6), abs=0.02)
    weak = cfimg.measure(result, predict_linear, oracle=lambda x: 0.4 * predict_linear(x))
    assert not weak["oracle"].any()
    gains = result.prediction - result.reference_prediction
    assert cfimg.evidence(result, predict_linear).sum((1, 2)) == pytest.approx(gains, rel=0.01)


def test_unreachable_range_is_invalid_with_a_reason():
    result = explain(predict_nonlinear, TargetRange(min=9), 1, method="wachter", extra_steps=5)
    assert not result.valid.any()
    assert "outside [9, inf]" in result.reason[0]


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (None, {}, "must be a cfimg.TargetRange"),
        (3, {}, "must be a cfimg.TargetRange"),
        ([TargetRange(1)] * 2, {}, "2 ranges for 6 images"),
        (TargetRange(1), {"confidence": 0.9}, "no effect on a regression model"),
        (TargetRange(1), {"method": "graft", "data": IMAGES}, "'graft' needs a classifier"),
        (TargetRange(1), {"method": "wachter", "search": "face", "data": IMAGES}, "a classifier"),
    ],
)
def test_invalid_arguments_raise(target, options, message):
    with pytest.raises(cfimg.CfimgError, match=message):
        explain(predict_linear, target, **options)


@pytest.mark.parametrize("bounds", [(), (2, 1), (1, 1), (math.nan,), ("1",), (-math.inf,)])
def test_invalid_range_raises(bounds):
    with pytest.raises(cfimg.CfimgError, match=r"(?i)target ?range"):
        TargetRange(*bounds)


def test_range_on_a_classifier_raises(fashion_checkpoint, cli_error):
    with pytest.raises(cfimg.CfimgError, match="task='regression'"):
        cfimg.explain(
            fashion_checkpoint.model, fashion_checkpoint.samples.images[0], TargetRange(1)
        )
    assert "for a regression model" in cli_error("generate", "--target-min", 1)


def test_traversal_shows_each_value():
    figure = cfimg.plot_traversal(
        predict_linear, IMAGES[0], [39, 41, 43], task="regression", method="wachter"
    )
    captions = [text.get_text() for text in figure.axes[0].texts if "y = " in text.get_text()]
    values = [float(caption.partition("y = ")[2]) for caption in captions[1:]]
    assert values == pytest.approx([39, 41, 43], abs=0.45)


def test_training_reads_numbers_and_generate_reaches_the_range(cli, cli_error):
    ages = (IMAGES.float().mean((1, 2, 3)).numpy() - 128) * 3.3
    np.savez("ages.npz", images=IMAGES[:, 0].numpy(), labels=ages)
    flags = ("--classifier.architecture", "mlp", "--classifier.epochs", 8, "--oracle.epochs", 1)
    flags += ("--task", "regression", "--denoiser.epochs", 0, "--classifier.noise", 0)
    assert "MAE" in cli("train", "--data", "ages.npz", *flags, "--out", "ages")
    checkpoint = cfimg.load("ages")
    validation = checkpoint.load_data().validation
    error = (checkpoint.model(validation.images / 255)[:, 0] - validation.targets).abs().mean()
    assert checkpoint.metrics["classifier"]["validation"]["MAE"] == pytest.approx(
        float(error), rel=1e-3
    )
    assert error < 0.3 * ages.std()

    generate = ("generate", "--checkpoint", "ages", "--limit", 3)
    cli(*generate, "--target-max", -2, "--target-relative", "--out", "out")
    rows = read_results(Path("out"))
    assert all(float(r["prediction"]) <= float(r["reference_prediction"]) - 2 for r in rows)
    assert Path("out/traversal.png").exists()
    assert "ranks correctly" in Path("out/report.html").read_text("utf-8")
    assert "oracle change" in cfimg.export("out", "table.md").read_text("utf-8")
    assert "no effect on a regression model" in cli_error(*generate, "--target", 1)
    assert "requires a classifier" in cli_error("audit", "--checkpoint", "ages")


def test_label_table_with_a_non_numeric_value_raises(cli_error):
    for index in range(4):
        save_image(f"scans/{index}.png", IMAGES[index, 0].numpy())
    Path("scans/labels.csv").write_text("file,age\n0.png,-1.5\n1.png,1.5\n2.png,\n3.png,old\n")
    train = ("train", "--data", "scans", "--task", "regression", "--columns.label", "age")
    assert "3.png has the label 'old'" in cli_error(*train)


def test_decimal_commas_are_read_unless_ambiguous():
    for index in range(3):
        save_image(f"scans/{index}.png", IMAGES[index, 0].numpy())
    table = "file;label;split\n0.png;−1,5;train\n1.png;2,25;train\n2.png;{};val\n"
    Path("scans/labels.csv").write_text(table.format(3), "utf-8")
    assert load_splits("scans", task="regression").train.targets.tolist() == [-1.5, 2.25]
    Path("scans/labels.csv").write_text(table.format("1,234"), "utf-8")
    with pytest.raises(cfimg.CfimgError, match="has the label '1,234'"):
        load_splits("scans", task="regression")
