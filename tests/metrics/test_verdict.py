from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import create_stripes, read_results, save_image

import cfimg
from cfimg import checkpoints
from cfimg.report.glossary import GLOSSARY
from cfimg.training import networks, run


@pytest.mark.parametrize(
    ("options", "is_plausible", "is_faithful"),
    [
        ({"method": "wachter"}, False, False),
        ({"method": "class", "alpha": 0.3}, True, False),
        ({"method": "vae"}, True, True),
        ({"method": "class", "trim": True}, False, True),
    ],
    ids=str,
)
def test_clean_model_has_no_shortcut(fashion_checkpoint, options, is_plausible, is_faithful):
    images = fashion_checkpoint.samples.images[:40]
    result = cfimg.explain(
        fashion_checkpoint.model, images, "Dress", prior=fashion_checkpoint.prior, **options
    )
    verdict = result.verdict(fashion_checkpoint.oracle)
    assert (verdict.is_plausible, verdict.is_faithful, verdict.suggests_shortcut) == (
        is_plausible,
        is_faithful,
        False,
    )
    assert (
        verdict.oracle_accuracy
        == fashion_checkpoint.metrics["oracle"]["validation"]["balanced accuracy"]
    )
    summary = verdict.format_summary()
    assert ("not oracle-validated" in summary) != is_plausible
    assert ("not faithful" in summary) != is_faithful
    assert verdict.format_statistics().keys() <= GLOSSARY.keys()


def test_consistent_location_suggests_shortcut(fashion_checkpoint):
    def predict_from_tag(images):
        logits = fashion_checkpoint.model(images)
        return logits + 100 * images[:, :, 1:4, 1:4].mean((1, 2, 3))[:, None] * (
            torch.arange(10) == 8
        )

    result = cfimg.explain(
        predict_from_tag, fashion_checkpoint.samples.images[:24], 8, method="wachter"
    )
    verdict = result.verdict(fashion_checkpoint.oracle)
    assert (verdict.is_plausible, verdict.is_faithful, verdict.suggests_shortcut) == (
        False,
        True,
        True,
    )
    assert "cfimg.audit" in verdict.format_summary()
    assert (
        "oracle disagrees"
        in result[~result.already].table(oracle=fashion_checkpoint.oracle)[0]["flags"]
    )


def test_inaccurate_oracle_is_ignored(cli, fashion_checkpoint):
    def predict_bag(images):
        return 0 * images[:, 0, 0, :10] + (torch.arange(10) == 8)

    result = cfimg.explain(
        fashion_checkpoint.model, fashion_checkpoint.samples.images[:30], "Bag", method="wachter"
    )
    verdict = result.verdict(predict_bag)
    assert (verdict.is_plausible, verdict.uses_oracle, verdict.oracle_target_rate.value) == (
        None,
        False,
        1,
    )

    metrics = fashion_checkpoint.metrics | {"oracle": {"validation": {"balanced accuracy": 0.45}}}
    checkpoints.save(replace(fashion_checkpoint, metrics=metrics), "ck")
    assert "45% on validation images (ignored)" in cli(
        "generate", "--checkpoint", "ck", "--method", "wachter", "--out", "o"
    )
    assert not any("oracle" in row["flags"] for row in read_results(Path("o")))
    assert "the oracle is ignored below 64% balanced accuracy" in Path("o/report.html").read_text(
        "utf-8"
    )


def test_inaccurate_oracle_selects_no_method(cli, monkeypatch, stripes_directory):
    monkeypatch.setattr(run, "is_oracle_reliable", lambda *_: False)
    output = cli(
        "train", "--data", "stripes", "--validation", 0.3, "--denoiser.steps", 1, "--out", "ck"
    )
    assert "too weak" in output
    assert "trying" not in output


def test_backbone_is_taken_only_if_more_accurate(cli, monkeypatch):
    import timm

    def create_untrained(architecture, pretrained=False, **options):
        return timm.create_model(architecture.removeprefix("timm/"), **options)

    def fake_scores(network, *_):
        accuracy = {"cnn": 0.8, "mlp": 0.5}.get(network.spec.architecture, 0.7)
        return {"validation": {"balanced accuracy": accuracy, "accuracy": accuracy, "recall": {}}}

    monkeypatch.setattr(networks, "create_timm_model", create_untrained)
    monkeypatch.setattr(run, "_evaluate_splits", fake_scores)
    for number in range(12):
        orientation = ("across", "down")[number % 2]
        save_image(
            f"color/{orientation}/{number}.png",
            (create_stripes(orientation, number, (16, 16))[..., None] // [1, 2, 3]).astype("u1"),
        )
    cli("train", "--data", "color", "--denoiser.epochs", 0, "--out", "ck")
    checkpoint = cfimg.load("ck")
    assert checkpoint.classifier.spec.architecture == "cnn"
    assert (
        checkpoint.oracle.spec.architecture == checkpoint.config["oracle"]["architecture"] != "mlp"
    )
