"""`audit` on closed-form models that each depend on one known cue."""

import csv
import re
from functools import partial
from pathlib import Path

import pytest
import scipy.stats
import torch
from conftest import save_image
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from torch.nn import functional
from torchvision.transforms.functional import gaussian_blur

import cfimg
from cfimg.edits.patch_edits import Grid
from cfimg.metrics.proportion import Proportion


def create_images(count=160, channels=3):
    coarse, fine = (torch.rand(count, channels, side, side) for side in (4, 20))
    images = (
        0.25 + 0.3 * functional.interpolate(coarse, 20, mode="bicubic") + 0.1 * fine.mean(1, True)
    )
    return images, torch.arange(count) % 2


def add_corner_tag(images):
    images[..., 2:5, 15:18] = 1
    return images


def add_random_dot(images):
    for image in images:
        top, left = torch.randint(19, (2,))
        image[:, top : top + 2, left : left + 2] = 1
    return images


def compute_roughness(images):
    return images.diff(dim=3).abs().mean((1, 2, 3))


CUES = {
    "region": (add_corner_tag, lambda x: x[..., 2:5, 15:18].mean((1, 2, 3))),
    "patch": (add_random_dot, lambda x: (20 * x).flatten(1).logsumexp(1)),
    "brightness": (lambda x: x + 0.2, lambda x: x.mean((1, 2, 3))),
    "contrast": (lambda x: 2.5 * x - 0.675, lambda x: x.mean(1).std((1, 2))),
    "sharpness": (lambda x: gaussian_blur(x, 7, 1.5), lambda x: -compute_roughness(x)),
    "noise": (lambda x: x + 0.08 * torch.randn_like(x), compute_roughness),
    "colour": (
        lambda x: x + torch.tensor([0.15, 0, -0.15]).view(3, 1, 1),
        lambda x: (x[:, 0] - x[:, 2]).mean((1, 2)),
    ),
}


def create_cue_task(name):
    (images, labels), (add_cue, measure_cue) = create_images(), CUES[name]
    images[labels == 1] = add_cue(images[labels == 1]).clamp(0, 1)
    low, high = (measure_cue(images[labels == label]).mean() for label in (0, 1))
    return images, labels, lambda x: 20 * (measure_cue(x) - (low + high) / 2) / (high - low)


@pytest.mark.parametrize("name", CUES)
def test_cue_ranks_first_and_edit_generalizes(name):
    images, labels, model = create_cue_task(name)
    findings = cfimg.audit(model, images, labels, target=1, task="binary").findings
    first = findings[0]
    assert (first.name, first.source, first.target) == (name, 0, 1)
    assert first.interval[0] < first.flips <= first.interval[1]
    assert (model(first.apply(create_images()[0])) > 0).float().mean() == pytest.approx(
        first.flips, abs=0.2
    )
    assert first.flips > 0.7 > 0.3 > first.control
    assert (first.region is not None) == (name == "region")
    new_images, new_labels, _ = create_cue_task(name)
    assert roc_auc_score(new_labels, first.score(new_images)) > 0.9


def test_audit_supports_model_without_gradients():
    images, labels, model = create_cue_task("region")

    def black_box(images):
        return torch.stack([0 * model(images), model(images)], 1).numpy()

    first = cfimg.audit(black_box, images, labels).findings[0]
    assert first.name == "region"
    assert first.region[2:5, 15:18].float().mean() > 0.5


def test_summary_without_findings_shows_candidates_and_limits():
    images, labels = create_images(60)
    images[labels == 1] *= 1.8
    audit = cfimg.audit(
        lambda x: x.mean((1, 2, 3)) - 0.62, images.clamp(0, 1), labels, task="binary", edits=[Grid]
    )
    assert not audit.findings
    assert [candidate.name for candidate in audit.candidates] == ["grid", "grid"]
    for text in ("Nothing found", "does not rule out", f"1. {audit.candidates[0]!r}"):
        assert text in repr(audit)
    assert re.search("Not tested: .*the edits region, patch, brightness", repr(audit))
    assert "Replacing the grid cell" in audit.save("out").read_text()
    assert Path("out/findings.csv").read_text().startswith("name,source,target,flips")
    assert len(Path("out/candidates.csv").read_text().splitlines()) == 3


def test_audit_accepts_custom_edit():
    class Invert(cfimg.Edit):
        name, description = "negative", "Inverting"

        @classmethod
        def fit(cls, pair):
            return cls()

        def apply(self, images):
            return 1 - images

    images, labels = create_images()
    images = torch.where(labels.view(-1, 1, 1, 1) == 1, 1.1 - images, images - 0.1)
    names = ["dark", "light"]
    audit = partial(cfimg.audit, task="binary")(
        lambda x: 50 * (x.mean((1, 2, 3)) - 0.5),
        images,
        [names[n] for n in labels],
        classes=names,
        edits=[Invert],
        source="dark",
    )
    assert [f.sentence for f in audit.findings] == [
        "Inverting alone turns 100% of dark into light."
    ]
    audit.save("out")
    with pytest.raises(cfimg.CfimgError, match=r"edits=\[Invert\]"):
        cfimg.load_audit("out")
    loaded = cfimg.load_audit("out", edits=[Invert]).findings[0]
    assert torch.equal(loaded.apply(images), audit.findings[0].apply(images))


def test_per_class_limits_images_and_invalid_labels_raise():
    images, labels, model = create_cue_task("brightness")
    audit = cfimg.audit(
        model, images.repeat(5, 1, 1, 1), labels.repeat(5), per_class=40, task="binary"
    )
    assert audit.findings[0].flip_proportion.total == 20
    with pytest.raises(cfimg.CfimgError, match="labels must have shape"):
        cfimg.audit(model, images, labels[1:])
    with pytest.raises(cfimg.CfimgError, match="check the labels"):
        cfimg.audit(model, images, 1 - labels, task="binary")


def test_audit_command_finds_region_in_image_directory(cli, cli_error):
    images, labels, _ = create_cue_task("region")
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        save_image(
            f"scans/{['=normal', 'ill'][label]}/{index}.png", (255 * image[0]).byte().numpy()
        )
    cli(
        "train", "--data", "scans", "--classifier.epochs", 12, "--denoiser.epochs", 0, "--out", "ck"
    )
    for out, image_arguments in (("a", ()), ("b", ("--images", "scans"))):
        assert "at the top right" in cli(
            "audit", "--checkpoint", "ck", *image_arguments, "--out", out
        )
        with Path(out, "findings.csv").open() as table:
            first = next(csv.DictReader(table))
        assert first["name"] == "region"
        assert {first["source"], first["target"]} == {"'=normal", "ill"}
    assert "--overwrite" in cli_error("audit", "--checkpoint", "ck", "--seed", 1, "--out", "a")
    printed = cli("generate", "--checkpoint", "ck", "--images", "scans/ill", "--method", "wachter")
    assert "Run: cfimg audit --checkpoint ck" in printed


@given(st.integers(1, 500), st.floats(0, 1))
def test_wilson_interval_matches_scipy(total, fraction):
    success_count = round(fraction * total)
    expected = scipy.stats.binomtest(success_count, total).proportion_ci(method="wilson")
    assert Proportion(success_count, total).interval == pytest.approx(tuple(expected), abs=1e-4)
