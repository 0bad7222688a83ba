"""Ambiguous inputs are read correctly, or raise an error that names the cause."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import load_splits, read_results, save_image
from PIL import Image, ImageCms
from tiny_inputs import (
    FAST_FLAGS,
    GENERATE,
    MODEL_FLAGS,
    TRAIN,
    create_pixels,
    write_classes,
    write_model_and_image,
)
from torch.utils.data import TensorDataset

import cfimg
from cfimg.runtime.text import read_text

INVERT = (*GENERATE, "--method", "mine.py:method", "--out", "out")


def classify_brightness(images):
    score = (images.mean((1, 2, 3)) - 0.5) * 60
    return torch.stack([-score, score], 1)


def read_references(images, **options):
    """Return the pixels that a model is given for `images`."""
    options["method"] = lambda model, references, targets: 1 - references
    return cfimg.explain(classify_brightness, images, **options).references


def list_labels(data):
    """Return each image's class name, by the image's name without its directory."""
    return {
        Path(split.get_name(index)).name: data.classes[label]
        for split in (data.train, data.validation, data.test)
        for index, label in enumerate(split.labels.tolist())
    }


@pytest.mark.parametrize("command", [(*TRAIN, "--data"), (*INVERT, "--images")])
def test_unreadable_class_directory_is_named(cli_error, monkeypatch, command):
    write_model_and_image()
    write_classes("set", 3)
    scandir = os.scandir

    def scan_or_deny(path="."):
        if str(path).endswith("light"):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_or_deny)
    assert "set/light" in cli_error(*command, "set")


@pytest.mark.parametrize("names", [("1", "2"), ("01", "02")])
def test_numeric_directories_need_classes(cli_error, names):
    write_model_and_image()
    write_classes("set", 1, names)
    assert "--classes" in cli_error(*INVERT, "--images", "set", "--misclassified")
    assert "--classes" in cli_error("audit", *MODEL_FLAGS, "--images", "set")


def test_classes_resolve_numeric_directories(cli):
    write_model_and_image()
    write_classes("set", 1, ("1", "2"))
    save_image("set/1/wrong.png", create_pixels(180))
    cli(*INVERT, "--images", "set", "--misclassified", "--classes", 1, 2)
    assert [Path(row["input"]).name for row in read_results(Path("out"))] == ["wrong.png"]


@pytest.mark.parametrize("shape", [(16, 16, 4), (16, 16, 2), (12, 20, 4)])
@pytest.mark.parametrize("function", [read_references, cfimg.fit_prior])
def test_channels_last_alpha_array_raises(function, shape):
    with pytest.raises(cfimg.CfimgError, match=re.escape(str(list(shape)))):
        function(create_pixels(40, shape=shape))


def write_ppm(values, maximum):
    Path("deep.ppm").write_bytes(b"P6\n8 8\n%d\n" % maximum + values.astype(">u2").tobytes())
    return "deep.ppm"


@pytest.mark.parametrize("bits", [10, 12])
def test_shallow_values_in_16_bit_ppm_raise(bits):
    values = np.linspace(0, 2**bits - 1, 192).reshape(8, 8, 3)
    with pytest.raises(cfimg.CfimgError, match="bit"):
        read_references(write_ppm(values, 65535))


@pytest.mark.parametrize("maximum", [4095, 65535])
def test_ppm_is_scaled_by_its_maximum(maximum):
    values = np.random.default_rng(0).integers(maximum + 1, size=(8, 8, 3))
    pixels = read_references(write_ppm(values, maximum))[0].permute(1, 2, 0)
    np.testing.assert_allclose(pixels, values / maximum, atol=1 / 255)


def test_train_counts_transparent_images(cli):
    write_classes("set", 6)
    pixels = create_pixels(40, shape=(8, 8, 4))
    save_image("set/dark/alpha.tiff", pixels)
    save_image("set/dark/alpha.png", pixels[..., :2])
    pixels[..., 3] = 255
    save_image("set/dark/opaque.png", pixels)
    assert "2 images have transparency" in cli(*TRAIN, "--data", "set")


@pytest.mark.parametrize("name", ["profile.png", "profile.jpg"])
def test_icc_profile_matches_torchvision_loader(name):
    from torchvision.datasets.folder import pil_loader
    from torchvision.transforms.functional import to_tensor

    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    primaries = {b"rXYZ": b"gXYZ", b"gXYZ": b"rXYZ"}  # applying this profile swaps red and green
    profile = re.sub(b"[rg]XYZ", lambda match: primaries[match[0]], srgb)
    save_image(name, create_pixels(np.array([200, 20, 90]), shape=(8, 8, 3)), icc_profile=profile)
    torch.testing.assert_close(read_references(name)[0], to_tensor(pil_loader(name)))


@pytest.mark.parametrize("order", [1, -1])
def test_tiff_thumbnail_is_ignored(order):
    pixels = create_pixels(40)
    first, second = [Image.fromarray(pixels), Image.new("L", (4, 4))][::order]
    first.save("pages.tiff", save_all=True, append_images=[second])
    np.testing.assert_allclose(read_references("pages.tiff")[0, 0], pixels / 255, atol=1e-6)


def test_lab_tiff_is_read_for_gray_model(mnist_checkpoint):
    pixels = mnist_checkpoint.samples.images[0, 0].numpy()
    Image.fromarray(pixels).convert("RGB").convert("LAB").save("lab.tiff")
    result = cfimg.explain(mnist_checkpoint.model, "lab.tiff", method=lambda model, x, y: 1 - x)
    np.testing.assert_allclose(result.references[0, 0], pixels / 255, atol=2 / 255)


def write_findings(file_format, cell):
    """Write 21 images, of which the last has `cell` for Edema, and return the data's options."""
    cells = ["0", "1"] * 10 + [cell]
    images = [create_pixels(40, seed) for seed in range(len(cells))]
    if file_format == "npz":
        labels = [[float(text or "nan"), index % 3 == 0] for index, text in enumerate(cells)]
        np.savez("set.npz", images=np.stack(images), labels=np.array(labels))
        return "set.npz", ["Edema", "Mass"]
    for index, pixels in enumerate(images):
        save_image(f"set/{index}.png", pixels)
    rows = [f"{index}.png,{text},{int(index % 3 == 0)}" for index, text in enumerate(cells)]
    Path("set/labels.csv").write_text("\n".join(["file,Edema,Mass", *rows]))
    return "set", []


@pytest.mark.parametrize("file_format", ["csv", "npz"])
@pytest.mark.parametrize(
    ("cell", "option"), [("-1", "uncertain"), ("-1.0", "uncertain"), ("", "blank")]
)
def test_uncertain_finding_follows_policy(cli_error, file_format, cell, option):
    data, classes = write_findings(file_format, cell)
    class_flags = ["--classes", *classes] if classes else []
    message = cli_error(*TRAIN, "--data", data, "--finding", "Edema", *class_flags)
    assert re.search(rf"Edema is ('-1|empty|'nan).*--{option}", message)
    for policy, expected in {"positive": (11, 21), "negative": (10, 21), "skip": (10, 20)}.items():
        images = load_splits(data, finding="Edema", classes=classes, **{option: policy})
        labels = [*list_labels(images).values()]
        assert (labels.count("Edema"), len(labels)) == expected


def test_conflicting_label_columns_are_named(cli_error):
    write_model_and_image()
    save_image("inputs/b.png", create_pixels(180))
    Path("inputs/labels.csv").write_text("file,label,diagnosis\na.png,dark,light\nb.png,light,dark")
    flags = ("--images", "inputs", "--classes", "dark", "light")
    assert "label, diagnosis" in cli_error(*INVERT, *flags, "--misclassified")
    assert "label, diagnosis" in cli_error("audit", *MODEL_FLAGS, *flags)


@pytest.mark.parametrize("content", [b"", b'{"unread', b"[]", b"\0\xff"])
def test_damaged_cache_record_is_rebuilt(content):
    write_classes("set", 6)
    expected = load_splits("set").train.images.clone()
    (record,) = Path("cache").rglob("*.json")
    record.write_bytes(content)
    assert torch.equal(load_splits("set").train.images, expected)
    assert record.read_bytes() != content


def test_truncated_donor_cache_is_rebuilt():
    donors = torch.rand(4, 1, 8, 8) * 0.3 + 0.7
    arguments = (classify_brightness, 1 - donors[:1], 1)
    expected = cfimg.explain(*arguments, method="graft", data=donors).images
    contents = {path: path.read_bytes() for path in Path("cache").rglob("donors-*.npy")}
    assert contents
    for path, content in contents.items():
        path.write_bytes(content[:-10])
    assert torch.equal(cfimg.explain(*arguments, method="graft", data=donors).images, expected)
    assert {path: path.read_bytes() for path in contents} == contents


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("naïve", "cp1252"), ("≥5°", "utf-8"), ("≥5°", "utf-8-sig"), ("≥5°", "utf-16")],
)
def test_label_table_encoding_is_detected(name, encoding):
    expected = {f"{index}.png": (name, "other")[index % 2] for index in range(12)}
    for index, file in enumerate(expected):
        save_image(f"set/{file}", create_pixels(40, index))
    rows = ["file,label", *map(",".join, expected.items())]
    Path("set/labels.csv").write_text("\n".join(rows), encoding)
    assert list_labels(load_splits("set")) == expected


def test_fit_prior_uses_dataset_labels():
    images, labels = torch.rand(24, 1, 4, 4), torch.arange(24) % 2
    expected = cfimg.fit_prior(images, labels).tensors["classes"]
    assert expected
    torch.testing.assert_close(
        cfimg.fit_prior(TensorDataset(images, labels)).tensors["classes"], expected
    )


@pytest.mark.parametrize("keys", [("state_dict", "state_dict_ema"), ("model", "model_ema")])
def test_duplicate_weights_need_key(cli, cli_error, keys):
    write_classes("set", 6)
    layers = "nn.Sequential(nn.Flatten(), nn.Linear(64, 2))"
    Path("linear_net.py").write_text(f"from torch import nn\ndef make():\n    return {layers}\n")
    weight = torch.tensor([[-1.0], [1.0]]).expand(2, 64)
    states = [{"1.weight": weight * scale, "1.bias": torch.zeros(2)} for scale in (1, 2)]
    torch.save(dict(zip(keys, states, strict=True)), "weights.pt")
    command = ["train", "--data", "set", "--size", 8, "--crop", "none", "--out", "trained"]
    command += ["--classes", "dark", "light", "--classifier.mean", 0.5, "--classifier.std", 1]
    command += ["--classifier.architecture", "linear_net.py:make", "--denoiser.epochs", 0]
    command += ["--classifier.weights", "weights.pt", "--oracle.architecture", "none"]
    assert re.search(f"{keys[0]} and {keys[1]}.*--classifier.weights-key", cli_error(*command))
    cli(*command, "--classifier.weights-key", keys[1])
    stored = cfimg.load("trained", "linear_net.py:make").model.parameters()
    assert any(torch.equal(tensor, 2 * weight) for tensor in stored)


def test_accuracies_name_their_split(cli):
    for split, count in {"train": 20, "val": 4, "test": 30}.items():
        for name, level in {"dark": 40, "light": 180}.items():
            for index in range(count):
                save_image(f"set/{split}/{name}/{index}.png", create_pixels(level, [count, index]))
    networks = ("--classifier.epochs", 10, "--oracle.architecture", "mlp", "--oracle.epochs", 1)
    cli(*TRAIN, *networks, "--data", "set", "--out", "trained")
    flags = ("--split", "test", "--limit", 1, "--method", "joint", "--out", "out")
    cli("generate", "--checkpoint", "trained", *FAST_FLAGS, *flags)
    assert re.search(r"\d+% on (test|validation)", Path("out/report.html").read_text("utf-8"))
    printed = cli("audit", "--checkpoint", "trained", "--source", "dark")
    assert re.search(r"of 60 test images.* of 8 validation images\.", printed)
    assert "training images" not in printed


def test_empty_text_file_is_not_an_encoding_error():
    Path("empty.txt").touch()
    assert read_text(Path("empty.txt")) == ""
