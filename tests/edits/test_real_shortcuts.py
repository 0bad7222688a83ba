"""Broad edits, patient groups, and the use of a finding after its audit."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import save_image
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import cfimg
from cfimg.edits.donor_edits import Histogram, Spectrum
from cfimg.edits.global_edits import Brightness, Saturation, Tint
from cfimg.edits.patch_edits import Border, Center
from cfimg.metrics.proportion import Proportion

BORDER = functional.pad(torch.zeros(12, 12), (2, 2, 2, 2), value=1).bool()
PATTERN = BORDER * torch.randn(16, 16, generator=torch.Generator().manual_seed(0)).sign()


def create_border_task(seed=0, count=120):
    """A faint pattern over the whole border indicates the class, which no small region flips."""
    labels = torch.arange(count) % 2
    images = 0.3 + 0.4 * torch.rand(count, 1, 16, 16, generator=torch.Generator().manual_seed(seed))
    return images + 0.04 * PATTERN * (2 * labels.view(-1, 1, 1, 1) - 1), labels


def score_border(images):
    return ((images[:, 0] - 0.5) * PATTERN).sum((1, 2))


@cache
def run_border_audit():
    return cfimg.audit(score_border, *create_border_task(), task="binary", target=1)


def find_candidate(audit, name):
    return next(candidate for candidate in audit.candidates if candidate.name == name)


def test_diffuse_border_cue_matches_manual_swap():
    audit, (images, labels) = run_border_audit(), create_border_task(1, 400)
    border, center = (find_candidate(audit, name) for name in ("border", "center"))
    assert border in audit.findings
    assert center not in audit.findings
    assert torch.equal(border.region, BORDER)
    assert center.region[8, 8]
    assert not (center.region & BORDER).any()
    swapped = images[labels == 1].where(BORDER, images[labels == 0])
    assert border.flips == pytest.approx(float((score_border(swapped) > 0).float().mean()), abs=0.1)
    assert border.control < 0.1
    assert audit.candidates[: len(audit.findings)] == audit.findings
    differences = [c.flips - c.control for c in audit.candidates[len(audit.findings) :]]
    assert differences == sorted(differences, reverse=True)


def test_control_cancels_seam_artifacts():
    levels, labels = torch.rand(120, 1, 1, 1), torch.arange(120) % 2
    images = (0.8 * levels).repeat(1, 1, 16, 16)
    images[labels == 1, :, 8, 8] = 1

    def detect_edges(images):
        return 100 * images.diff().abs().amax((1, 2, 3)) - 1

    audit = cfimg.audit(detect_edges, images, labels, task="binary", target=1, edits=[Border])
    assert audit.candidates[0].flips > 0.8
    assert not audit.findings


def test_combination_finds_cues_that_only_act_together():
    images, labels = create_border_task()
    images += 0.1 * labels.view(-1, 1, 1, 1)

    def require_both(images):  # each cue adds 2, and 3 are needed
        return score_border(images) / 4.5 + 20 * (images[:, 0, 4:12, 4:12].mean((1, 2)) - 0.5) - 2

    edits = [Border, Brightness, Spectrum]
    audit = cfimg.audit(require_both, images, labels, task="binary", target=1, edits=edits)
    first = audit.findings[0]
    assert first.sentence.startswith("Brightening, then ")
    assert "replacing the border" in first.sentence
    assert first.flips > 0.8 > 0.3 > max(find_candidate(audit, e.name).flips for e in edits)


def test_ignored_color_cast_is_not_reported():
    labels = torch.arange(160) % 2
    exposures = (0.9 - 0.4 * labels + 0.05 * torch.randn(160)).view(-1, 1, 1, 1)
    disks = functional.pad(torch.ones(14, 14), (1, 1, 1, 1))
    images = exposures * disks * torch.tensor([0.9, 0.5, 0.2]).view(3, 1, 1)
    images[labels == 1, 2] += 0.12

    def ignore_blue(images):
        return 0.38 - images[:, :2].mean((1, 2, 3))

    audit = cfimg.audit(ignore_blue, images, labels, task="binary", edits=[Tint, Saturation])
    assert not audit.findings


def test_clipping_does_not_inflate_amount():
    labels, images = torch.arange(40) % 2, functional.pad(torch.full((40, 1, 4, 4), 0.6), [4] * 4)
    images += 0.1 * labels.view(-1, 1, 1, 1)
    audit = cfimg.audit(
        lambda x: x.mean((1, 2, 3)) - 0.1,
        images,
        labels,
        task="binary",
        target=0,
        edits=[Brightness],
    )
    assert audit.findings[0].apply(images[1]).max() == pytest.approx(0.6, abs=0.01)


@given(st.integers(0, 1000), st.integers(2, 9), st.integers(2, 9), st.sampled_from([1, 3]))
def test_histogram_and_spectrum_match_donor(seed, height, width, channels):
    generator = torch.Generator().manual_seed(seed)
    shape = (1, channels, height, width)
    images = torch.randperm(256, generator=generator)[: np.prod(shape)].view(shape) / 255
    donors = torch.randint(256, shape, generator=generator) / 255
    matched = Histogram.transfer_property(None, images, donors).flatten(2)
    assert torch.equal(matched.gather(2, images.flatten(2).argsort()), donors.flatten(2).sort()[0])

    faint = (images - images.mean((2, 3), keepdim=True)) / 3
    matched = object.__new__(Spectrum).transfer_property(faint + 0.5, images)
    assert torch.allclose(matched, 3 * faint + 0.5, atol=0.01)


def test_groups_stay_in_one_half():
    images, labels = create_border_task(count=40)
    images, labels = images.repeat(3, 1, 1, 1), labels.repeat(3)
    patients = [f"patient {index % 40}" for index in range(120)]
    audit = cfimg.audit(
        score_border, images, labels, groups=patients, task="binary", edits=[Border]
    )
    forward, backward = sorted(audit.findings, key=lambda finding: finding.source)
    donors = {image.numpy().tobytes() for image in backward.edit.donors}
    assert not donors & {image.numpy().tobytes() for image in forward.examples.stored_references}
    assert forward.flip_proportion.total == 30
    assert forward.interval == pytest.approx(Proportion(10 * forward.flips, 10).interval)
    with pytest.raises(cfimg.CfimgError, match="in 2 groups"):
        cfimg.audit(score_border, images, labels, groups=labels, task="binary")
    with pytest.raises(cfimg.CfimgError, match="groups must have shape"):
        cfimg.audit(score_border, images, labels, groups=patients[1:], task="binary")


@given(st.lists(st.booleans(), min_size=1, max_size=30), st.integers(1, 5))
def test_copies_within_groups_do_not_narrow_interval(outcomes, copy_count):
    groups = [*range(len(outcomes))] * copy_count
    actual = Proportion.from_outcomes(outcomes * copy_count, groups).interval
    assert actual == pytest.approx(Proportion.from_outcomes(outcomes).interval, abs=1e-5)


def test_command_reads_groups_from_label_table(cli):
    images, labels = create_border_task(count=60)
    lines = ["file,label,patient"]
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        save_image(f"set/{index}.png", (255 * image[0]).byte().numpy())
        lines.append(f"{index}.png,{'ab'[label]},p{index % 30}")
    Path("set/labels.csv").write_text("\n".join(lines))
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 1))
    model[1].load_state_dict({"weight": PATTERN.view(1, -1), "bias": -PATTERN.sum().view(1) / 2})
    torch.export.save(torch.export.export(model, (images,)), "model.pt2")
    flags = "--model model.pt2 --normalise none --crop none --task binary --classes a b --target a"
    assert "None of the 30 groups is in both" in cli("audit", *flags.split(), "--images", "set")


def test_evaluate_measures_same_edit_on_other_model():
    border, (images, labels) = find_candidate(run_border_audit(), "border"), create_border_task(1)
    assert border.evaluate(score_border, *create_border_task()).to_csv_row() == border.to_csv_row()

    def weaken(images):
        return score_border(images) - 4.5

    sources = images[(labels == 0) & (weaken(images) < 0)]
    expected = float((weaken(border.apply(sources)) > 0).float().mean())
    assert 0.1 < expected < 0.9
    assert border.evaluate(weaken, images, labels).flips == pytest.approx(expected, abs=0.02)
    with pytest.raises(cfimg.CfimgError, match="audited shape"):
        border.score(images[..., 1:])
    with pytest.raises(cfimg.CfimgError, match="correctly classifies no image"):
        border.evaluate(lambda x: 9 + x.mean((1, 2, 3)), images, labels)


def test_profile_reports_accuracy_where_cue_and_label_disagree():
    border, (images, labels) = find_candidate(run_border_audit(), "border"), create_border_task(1)
    labels[:10] = 1 - labels[:10]
    profile = border.evaluate(score_border, images, labels).profile
    assert profile.conflicting_accuracy.total == pytest.approx(10, abs=3)
    assert profile.conflicting_accuracy.value < 0.3 < 0.95 < profile.aligned_accuracy.value
    assert profile.predictions.tolist() == [0] * 4 + [1] * 4


def test_saved_audit_restores_every_candidate():
    audit, (images, labels) = run_border_audit(), create_border_task(1, 20)
    assert "accuracy, cue disagrees" in audit.save("out").read_text()
    loaded = cfimg.load_audit("out")
    assert (repr(loaded), loaded.table()) == (repr(audit), audit.table())
    for actual, expected in zip(loaded.candidates, audit.candidates, strict=True):
        assert torch.equal(actual.apply(images), expected.apply(images))
        assert torch.equal(actual.score(images), expected.score(images))
    assert loaded.findings[0].evaluate(score_border, images, labels).flips > 0.2

    manifest = json.loads(Path("out/audit.json").read_text())
    manifest["audit"]["class"] = "Path"
    Path("out/audit.json").write_text(json.dumps(manifest))
    with pytest.raises(cfimg.CfimgError, match="uses the edit Path"):
        cfimg.load_audit("out")
    Path("out/audit.safetensors").write_bytes(b"truncated")
    with pytest.raises(cfimg.CfimgError, match="damaged"):
        cfimg.load_audit("out")


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 2, 9), (5, 6, 7)])
def test_audit_accepts_unusual_shapes(shape):
    labels = torch.arange(24) % 2
    images = 0.3 * torch.rand(24, *shape) + 0.6 * labels.view(-1, 1, 1, 1)
    audit = cfimg.audit(
        lambda x: 9 * x.mean((1, 2, 3)) - 4, images, labels, task="binary", target=1
    )
    assert audit.findings[0].flips == 1
    assert find_candidate(audit, Center.name).region.shape == shape[1:]
