"""The default threshold and the outlier test, on a classifier that never reaches p = 0.99."""

import copy
import math
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import read_results, save_image
from hypothesis import given
from hypothesis import strategies as st
from tiny_inputs import GENERATE, create_pixels, write_model_and_image

import cfimg
from cfimg.objectives import ClassObjective


def create_images(count, seed=0):
    """Return three overlapping classes, which differ in the brightness of one band each."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 3
    bands = torch.eye(3)[labels] + 0.7 * torch.randn(count, 3, generator=generator)
    images = 110 + 20 * bands.repeat_interleave(2, 1)[:, None, :, None]
    return (images + 4 * torch.randn(count, 1, 6, 6, generator=generator)).byte(), labels


class Bands(torch.nn.Module):
    def __init__(self, gain=10.0):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(gain))

    def forward(self, images):
        return self.gain * images.reshape(len(images), 3, -1).mean(2)


IMAGES, LABELS = create_images(600)
REFERENCES = create_images(30, seed=1)[0]


@pytest.fixture(scope="module")
def prior():
    return cfimg.fit_prior(IMAGES, LABELS, model=Bands())


def compute_margins(images, classes):
    logits = Bands()(images).detach().numpy()
    return np.array([z[k] - np.delete(z, k).max() for z, k in zip(logits, classes, strict=True)])


@pytest.mark.parametrize("method", ["wachter", "joint", "class"])
def test_default_is_the_margin_of_real_images(prior, method):
    result = cfimg.explain(Bands(), REFERENCES, prior=prior, method=method, data=IMAGES)
    real = compute_margins(IMAGES / 255, LABELS)
    expected = {k: np.quantile(real[k == LABELS], 0.75) for k in range(3)}
    assert result.settings["margins"] == pytest.approx(expected, abs=0.0051)
    assert result.settings["confidence"] is None
    assert "calibrated on training images" in result.threshold
    required = [result.settings["margins"][k] for k in result.target.tolist()]
    assert result.valid.all()
    assert (compute_margins(result.images, result.target) >= required).all()
    assert result.is_outlier.float().mean() <= 0.1


def test_explicit_confidence_is_a_probability_and_gives_outliers(prior):
    result = cfimg.explain(Bands(), REFERENCES, prior=prior, confidence=0.99, data=IMAGES)
    assert (result.probability >= 0.99).all()
    assert result.settings["margins"] == {}
    assert result.is_outlier.all()
    assert all("outlier" in row["flags"] for row in result.table())
    verdict = result.verdict()
    assert (verdict.outlier_count, verdict.is_faithful) == (30, False)
    assert "Every valid counterfactual is an outlier" in repr(verdict)


def test_threshold_is_not_applied_to_another_model(prior):
    other = cfimg.explain(Bands(30.0), REFERENCES, prior=prior)
    assert (other.settings["confidence"], other.settings["margins"]) == (0.99, {})
    assert "no calibration" in other.threshold
    model = Bands()
    explainer = cfimg.Explainer(model, prior=prior)
    assert explainer.explain(REFERENCES).settings["margins"]
    model.gain.data *= 3
    assert not explainer.explain(REFERENCES).settings["margins"]
    assert cfimg.explain(lambda x: Bands()(x), REFERENCES, prior=prior).settings["margins"]


@pytest.mark.parametrize(("count", "classes"), [(147, []), (149, [0, 1]), (150, [0, 1, 2])])
def test_calibration_requires_50_images_of_the_class(count, classes):
    prior = cfimg.fit_prior(IMAGES[:count], LABELS[:count], model=Bands())
    assert [*cfimg.explain(Bands(), REFERENCES[:2], prior=prior).settings["margins"]] == classes


def test_confident_model_keeps_the_default_confidence():
    result = cfimg.explain(Bands(60.0), REFERENCES, method="wachter", data=IMAGES)
    assert (result.settings["confidence"], result.settings["margins"]) == (0.99, {})


def test_labels_of_other_classes_are_ignored():
    def get_margins(data):
        return cfimg.explain(Bands(), REFERENCES[:2], method="wachter", data=data).settings[
            "margins"
        ]

    shifted = torch.utils.data.TensorDataset(IMAGES, (LABELS + 1) % 3)
    assert get_margins(shifted) == get_margins(IMAGES) != {}


def test_settings_reproduce_and_score_the_result(prior):
    result = cfimg.explain(Bands(), REFERENCES, prior=prior)
    bare_prior = cfimg.fit_prior(IMAGES, LABELS)
    repeated = cfimg.explain(Bands(), REFERENCES, prior=bare_prior, **result.settings)
    assert torch.equal(repeated.images, result.images)
    arguments = (Bands(), REFERENCES, result.images, result.target)
    assert cfimg.score(*arguments, margins=result.settings["margins"]).valid.all()
    assert cfimg.score(*arguments, prior=prior).valid.all()
    assert not cfimg.score(*arguments).valid.any()
    with pytest.raises(cfimg.CfimgError, match="margins must map"):
        cfimg.score(*arguments, margins={0: -1})
    with pytest.raises(cfimg.CfimgError, match="different thresholds"):
        cfimg.save([result, cfimg.score(*arguments)], "out")
    assert not Path("out").exists()


@given(st.integers(0, 2**31), st.floats(0, 5), st.floats(0.05, 0.999))
def test_search_threshold_implies_validity(seed, margin, confidence):
    generator = torch.Generator().manual_seed(seed)
    logits, targets = 4 * torch.randn(200, 4, generator=generator), torch.arange(200) % 4
    margins = torch.full((200,), margin).where(targets > 1, math.nan)
    objective = ClassObjective(targets, confidence, margins)
    log_odds, is_valid = objective.compute_log_odds(logits), objective.is_valid(logits)
    assert is_valid[log_odds >= objective.threshold].all()
    assert not is_valid[log_odds < objective.threshold - 0.004].any()
    assert (logits.argmax(1) == targets)[is_valid].all()


@pytest.mark.parametrize("copies", [1, 2])
def test_outliers_match_dense_distances(copies):
    data = IMAGES.repeat(copies, 1, 1, 1)
    noise = torch.randn(30, 1, 6, 6) * torch.linspace(0, 10, 30).view(-1, 1, 1, 1)
    images = (REFERENCES + noise).byte()
    result = cfimg.score(Bands(), REFERENCES, images, 0, data=data)
    real = IMAGES.flatten(1).double()
    cutoff = torch.cdist(real, real).fill_diagonal_(math.inf).amin(1).quantile(0.99)
    expected = torch.cdist(images.flatten(1).double(), real).amin(1) > cutoff
    assert 0 < expected.sum() < 30
    assert torch.equal(result.is_outlier, expected)
    restored = pickle.loads(pickle.dumps(replace(result)))
    assert torch.equal(restored[5:].is_outlier, expected[5:])
    assert restored.load_data is None
    assert torch.equal(copy.copy(result).is_outlier, expected)


@pytest.mark.parametrize("data", [None, IMAGES[:99]])
def test_outliers_are_unknown_without_100_images(data):
    result = cfimg.score(Bands(), REFERENCES, REFERENCES, 0, data=data)
    assert result.is_outlier is None
    assert "is_outlier" not in result.table()[0]


def test_checkpoint_stores_its_calibration(cli):
    np.savez("bands.npz", images=IMAGES[:, 0].numpy(), labels=LABELS.numpy())
    flags = ("--classifier.architecture", "mlp", "--classifier.epochs", 2, "--denoiser.epochs", 0)
    cli("train", "--data", "bands.npz", *flags, "--oracle.architecture", "none", "--out", "mine")
    checkpoint = cfimg.load("mine")
    result = cfimg.explain(checkpoint.classifier, REFERENCES, method="wachter")
    assert len(result.settings["margins"]) == 3
    assert result.is_outlier is not None

    tensors = {k: v for k, v in checkpoint.prior.tensors.items() if k != "calibration"}
    older = replace(checkpoint, prior=cfimg.Prior(checkpoint.prior.domain, tensors))
    cfimg.checkpoints.save(older, "older")
    for name in ("mine", "older"):
        printed = cli("generate", "--checkpoint", name, "--target", 1, "--out", f"out/{name}")
        threshold = f"margin >= {result.settings['margins'][1]:g}"
        assert f"Valid: {threshold} (calibrated on training images)" in printed
        assert "outliers" in printed
        rows = read_results(Path("out", name))
        assert {row["threshold"] for row in rows} == {threshold}
        assert {row["is_outlier"] for row in rows} <= {"True", "False"}


def test_named_model_is_calibrated_on_a_directory(cli):
    write_model_and_image()
    for index in range(120):
        save_image(f"real/{index}.png", create_pixels(102 + 12 * (index % 2), index))
    flags = ("--images", "inputs", "--method", "wachter", "--data", "real", "--out", "out")
    assert "calibrated on training images" in cli(*GENERATE, *flags)
    (row,) = read_results(Path("out"))
    assert (row["valid"], row["is_outlier"]) == ("True", "False")
    assert 0.5 < float(row["probability"]) < 0.99
