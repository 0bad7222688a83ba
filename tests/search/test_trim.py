from pathlib import Path

import pytest
import torch
from conftest import read_results

import cfimg


def classify_by_corner(images):
    return 40 * (images[:, 0, 4:10, 4:10].mean((1, 2)) - 0.5)


def classify_without_gradients(images):
    logit = classify_by_corner(images)
    return torch.stack([0 * logit, logit], 1).numpy()


def fill_with_white(model, references, targets):
    return torch.ones_like(references)


@pytest.mark.parametrize("model", [classify_by_corner, classify_without_gradients])
def test_trim_keeps_only_relevant_region_with_soft_edge(model):
    result = cfimg.explain(
        model, torch.zeros(1, 1, 32, 32), 1, method=fill_with_white, trim=True, task="binary"
    )
    assert result.valid.all()
    assert result.change[..., :13, :13].sum() > 0.9 * result.change.sum()
    assert result.mask.diff(dim=3).abs().max() < 0.9
    torch.testing.assert_close(result.change, result.mask, atol=0.5 / 255 + 1e-6, rtol=0)


def test_trim_changes_fewer_pixels_and_stays_robust(fashion_checkpoint):
    untrimmed, trimmed = (
        cfimg.explain(
            fashion_checkpoint.model,
            fashion_checkpoint.samples.images[:40],
            "random",
            prior=fashion_checkpoint.prior,
            method="class",
            trim=trim,
        )
        for trim in (False, True)
    )
    before, after = (
        cfimg.measure(result, fashion_checkpoint.model, probes=0) for result in (untrimmed, trimmed)
    )
    assert trimmed.valid.all()
    assert after["changed_pixel_fraction"].mean() < 0.55 * before["changed_pixel_fraction"].mean()
    assert after["augmented_validity"].mean() >= 0.85
    assert (trimmed.change.abs() <= untrimmed.change.abs() + 1e-6).all()


def test_invalid_image_is_not_trimmed():
    add_gray = lambda model, references, targets: references + 0.4  # noqa: E731
    result = cfimg.explain(
        classify_by_corner, torch.zeros(1, 1, 32, 32), 1, method=add_gray, trim=True, task="binary"
    )
    assert not result.valid.any()
    assert (result.images == 0.4).all()


def test_cli_reports_trimming(cli):
    assert "Wachter, trimmed" in cli(
        "generate", "--method", "wachter", "--trim", "--limit", 2, "--out", "o"
    )
    assert all(Path("o", row["mask"]).exists() for row in read_results(Path("o")))
