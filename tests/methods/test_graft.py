"""A scene's class is the color of its square, so the region to graft is known."""

import math
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from conftest import read_png, read_results, save_image
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_inputs import GENERATE, create_pixels, write_model_and_image
from torch.nn import functional

import cfimg
from cfimg import checkpoints
from cfimg.data.splits import Split
from cfimg.methods.graft import alignment, blending, features, matting, parts


def create_scenes(count, seed=0, shape=(40, 48)):
    """Return gray scenes with one red, green or blue square each, and their labels."""
    generator = torch.Generator().manual_seed(seed)
    images = (0.3 + 0.1 * torch.rand(count, 1, *shape, generator=generator)).repeat(1, 3, 1, 1)
    labels = torch.arange(count) % 3
    for image, label in zip(images, labels, strict=True):
        top, left = torch.randint(8, 18, (2,), generator=generator)
        image[label, top : top + 14, left : left + 14] = 1
    return (255 * images).to(torch.uint8), labels


def classify_by_color(images):
    return 900 * images.mean((2, 3))


def classify_without_gradients(images):
    return classify_by_color(images).softmax(1).numpy()


@pytest.mark.parametrize("model", [classify_by_color, classify_without_gradients])
def test_grafts_use_distinct_target_donors_within_masks(model):
    (data, labels), (images, source_labels) = create_scenes(30), create_scenes(3, seed=1)
    frozen = torch.arange(48) < 4
    result = cfimg.explain(
        model, images, (source_labels + 1) % 3, method="graft", data=data, count=2, frozen=frozen
    )
    assert torch.equal(labels[result.donor], result.target)
    assert (result.donor[::2] != result.donor[1::2]).all()
    assert torch.equal(result.donor_images, data[result.donor] / 255)
    assert not (result.pull * (result.mask == 0)).any()
    assert not result.change[..., :4].any()
    probabilities = classify_by_color(result.images).softmax(1)[range(6), result.target]
    assert torch.equal(result.valid, probabilities >= 0.99)
    assert result.valid.all() if model is classify_by_color else not result.move.any()
    rows = result.table()
    assert [row["donor"] for row in rows] == [f"data-{n}" for n in result.donor]
    assert [len(row["parts"].split()) for row in rows] == result.parts.sum(1).tolist()
    assert result.parts.any(1).all()


def test_reference_is_not_a_donor_and_missing_donor_is_reported():
    images = create_scenes(3)[0]
    mislabeled = Split.from_tensors(images, torch.tensor([1, 2, 2]))
    result = cfimg.explain(
        classify_by_color, images[[0, 1]], [1, 0], method="graft", data=mislabeled
    )
    assert result.donor.tolist() == [-1, -1]
    assert not result.change.any()
    assert all("no further image of the target class" in reason for reason in result.reason)
    with pytest.raises(cfimg.CfimgError, match="data="):
        cfimg.explain(classify_by_color, images, method="graft")


def test_donor_index_is_cached_until_data_changes(monkeypatch):
    batch_sizes, run_backbone = [], features._run_backbone
    monkeypatch.setattr(
        features,
        "_run_backbone",
        lambda images: batch_sizes.append(len(images)) or run_backbone(images),
    )
    data, reference = create_scenes(12)[0], create_scenes(1, seed=1)[0]

    def explain_and_count_images():
        batch_sizes.clear()
        return cfimg.explain(classify_by_color, reference, 1, data=data).images, sum(batch_sizes)

    first, second = explain_and_count_images(), explain_and_count_images()
    data[5, 0, 0, 0] += 1
    assert (first[1], second[1], explain_and_count_images()[1]) == (13, 1, 13)
    assert torch.equal(first[0], second[0])


def create_disk(center_x, center_y, radius, size):
    """Return a disk's mask [1, 1, size, size], and each pixel's (x, y) in units of its radius."""
    axis = (torch.arange(size) + 0.5) * 2 / size - 1
    y, x = torch.meshgrid(axis - center_y, axis - center_x, indexing="ij")
    positions = torch.stack([x, y])[None] / radius
    return (positions.norm(dim=1, keepdim=True) < 1).float(), positions


def create_disk_maps(center_x, center_y, radius, angle=0.0, mirror=1):
    """Return the maps of a disk whose descriptors are Fourier features of the position on it."""
    mask, positions = create_disk(center_x, center_y, radius, 16)
    cos, sin = math.cos(angle), math.sin(angle)
    frequencies = 2 * torch.randn(16, 2, generator=torch.Generator().manual_seed(0))
    frequencies = frequencies @ torch.tensor([[mirror * cos, mirror * sin], [-sin, cos]])
    phases = torch.einsum("fc,ncyx->nfyx", frequencies, positions)
    descriptors = torch.cat([phases.cos(), phases.sin()], 1) / 4
    return parts.PatchMaps(
        descriptors, mask.repeat(1, 3, 1, 1), mask, mask, mask.repeat(1, 6, 1, 1) / 6
    )


@settings(max_examples=12)
@given(st.floats(-0.2, 0.2), st.floats(0.55, 0.75), st.floats(-0.3, 0.3), st.sampled_from([1, -1]))
def test_alignment_recovers_similarity_transform(shift, radius, angle, mirror):
    donor = torch.cat(create_disk_maps(shift, -shift, radius, angle, mirror), 1)
    aligner = alignment.DonorAligner(create_disk_maps(0.3, 0.3, 0.5), donor, 1.0)
    transform = aligner.align_parts(torch.ones(6)).transforms[0]
    cos, sin = math.cos(angle), math.sin(angle)
    expected = torch.tensor([[mirror * cos, -sin], [mirror * sin, cos]]) * radius / 0.5
    torch.testing.assert_close(transform[:, :2] / alignment._SHRINKAGE, expected, atol=0.2, rtol=0)
    center = transform @ torch.tensor([0.3, 0.3, 1.0])
    torch.testing.assert_close(center, torch.tensor([shift, -shift]), atol=0.07, rtol=0)


def test_integer_pixel_warp_is_exact():
    image = torch.rand(1, 3, 10, 20)
    warped, overhang = alignment.warp_image(image, torch.tensor([[-1.0, 0, 0], [0, 1, 0.4]]))
    torch.testing.assert_close(warped[..., :8, :], image.flip(3)[..., 2:, :], atol=1e-4, rtol=0)
    assert (overhang[0, 0, :, 5] < 0).tolist() == [True] * 8 + [False] * 2


@settings(max_examples=8)
@given(st.floats(-0.3, 0.3), st.floats(0.35, 0.6))
def test_matte_recovers_outline_from_dilated_patches(center, radius):
    mask = create_disk(center, -center, radius, 96)[0]
    image = 0.2 + mask * torch.tensor([0.6, 0.3, 0.0]).view(3, 1, 1)
    alpha = matting.estimate_alpha(image, functional.max_pool2d(mask, 8))
    assert (alpha - mask).abs().sum() < 0.1 * mask.sum()


def test_composite_removes_uncovered_object_and_omits_donor_background():
    large, small = (create_disk(0, 0, radius, 64)[0] for radius in (0.6, 0.3))
    reference = blending.Layer((0.2 + 0.7 * large).repeat(1, 3, 1, 1), large, large)
    donor = blending.Layer((0.9 * small).repeat(1, 3, 1, 1), small, small)
    image, mask, _ = blending.composite_layers(reference, donor)
    expected = (0.2 + 0.7 * small).expand_as(image)
    assert (image - expected).abs().mean() < 0.02
    assert not ((image - reference.image) * (mask == 0)).any()


def test_region_keeps_only_the_most_salient_object():
    first, second = create_disk_maps(-0.5, -0.5, 0.35), create_disk_maps(0.5, 0.5, 0.35)
    both = parts.PatchMaps(*(a + b for a, b in zip(first, second, strict=True)))
    both = both._replace(saliency=first.saliency / 2 + second.saliency)
    torch.testing.assert_close(parts.select_region(both, torch.ones(6)), second.foreground)


def test_classifier_selects_the_part_that_it_depends_on():
    """Six stripes differ in hue, and the model sees only the brightness of the fifth."""
    hues = torch.tensor([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [0, 1, 1], [1, 0, 1]])
    stripes = (0.2 + 0.5 * hues.T).repeat_interleave(8, 1)[None, :, :, None].expand(8, 3, 48, 48)
    images = stripes + 0.02 * torch.rand(8, 3, 48, 48)
    images[1:] += 0.15

    def classify_stripe(images):
        return 200 * (images[:, :, 34:38].mean((1, 2, 3)) - 0.56)

    with mock.patch.object(parts, "_MIN_MEDIAN_CONTRAST", math.inf):
        result = cfimg.explain(classify_stripe, images[:1], 1, data=images[1:], task="binary")
    assert result.valid.all()
    assert result.parts.sum() == 1
    assert result.mask[..., 34:38, :].min() > 0.9
    assert not result.pull[..., :6, :].any()


def test_one_command_grafts_from_unlabeled_target_images(cli):
    write_model_and_image()
    for index in range(4):
        save_image(f"light/{index}.png", create_pixels(190, index, (16, 16)))
    Path("light/broken.png").write_text("not an image")
    arguments = (*GENERATE, "--images", "inputs/a.png", "--target", 1)
    output = cli(*arguments, "--data", "light", "--out", "graft")
    (row,) = read_results(Path("graft"))
    assert (row["method"], row["valid"]) == ("graft", "True")
    assert Path(row["donor"]).exists()
    assert read_png(Path("graft", row["part_map"])).shape == (3, 8, 8)
    assert f"{row['parts'].split()[0]} 100%" in output
    assert "broken.png" in output
    assert "With --data" not in output
    assert cli(*arguments, "--steps", 2, "--out", "none").count("With --data DIRECTORY") == 1
    cli(*arguments, "--steps", 2, "--data", "light", "--out", "steps")
    assert read_results(Path("steps"))[0]["method"] == "robust"


def test_checkpoint_reports_donors_and_falls_back_without_data(cli):
    for index, (image, label) in enumerate(zip(*create_scenes(45), strict=True)):
        save_image(f"scenes/{'rgb'[label]}/{index}.png", image.permute(1, 2, 0).numpy())
    shutil.copy("scenes/r/0.png", "mine.png")
    cli(
        "train",
        "--data",
        "scenes",
        "--classifier.architecture",
        "cnn",
        "--classifier.epochs",
        8,
        "--denoiser.epochs",
        0,
        "--out",
        "ck",
    )
    overrides = {"defaults": {"method": "graft"}, "fallback_defaults": {"method": "class"}}
    checkpoints.save(replace(cfimg.load("ck"), **overrides), "ck", overwrite=True)
    checkpoint, generate = (
        cfimg.load("ck"),
        ("generate", "--checkpoint", "ck", "--images", "mine.png"),
    )

    cli(*generate, "--target", "g", "--out", "with")
    row = read_results(Path("with"))[-1]
    donor, pasted = read_png(f"scenes/g/{row['donor']}"), read_png(Path("with", row["donor_image"]))
    assert not pasted[:, read_png(Path("with", row["mask"]))[0] == 0].any()
    assert row["donor"] not in Path("with/report.html").read_text("utf-8")
    cli(*generate, "--target", "g", "--whole-donors", "--out", "whole")
    assert torch.equal(read_png(Path("whole", row["donor_image"])), donor)
    assert read_png(Path("with", row["mask"])).max() == 1
    result = cfimg.explain(
        checkpoint.classifier, "mine.png", "g", prior=checkpoint.prior, **checkpoint.defaults
    )
    assert result.table()[0]["donor"] == row["donor"]

    shutil.rmtree("scenes")
    for out, options in (("without", ()), ("named", ("--method", "graft"))):
        assert cli(*generate, *options, "--out", out).count("class runs in place of graft") == 1
        assert read_results(Path(out))[-1]["method"] == "class"
        cli("generate", "--config", f"{out}/config.yaml", "--out", f"{out}-again")
    with pytest.warns(UserWarning, match="class runs in place of graft"):
        result = cfimg.explain(
            checkpoint.classifier, "mine.png", prior=checkpoint.prior, **checkpoint.defaults
        )
    assert result.settings["method"] == "class"


@pytest.mark.slow
def test_pretrained_backbone_masks_discriminative_region():
    (data, _), (images, source_labels) = create_scenes(60), create_scenes(6, seed=1)
    result = cfimg.explain(
        classify_by_color, images, (source_labels + 1) % 3, method="graft", data=data
    )
    square = images.amax(1, keepdim=True) == 255
    assert result.mask[square].mean() > 0.8 > 0.5 > result.mask[~square].mean()
