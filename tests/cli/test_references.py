"""Selecting references, and explaining a model that has no checkpoint."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import read_png, read_results, save_image
from PIL import Image

FAST_COMMAND = (
    "generate",
    "--method",
    "joint",
    "--alpha",
    0.9,
    "--evidence",
    "false",
    "--out",
    "o",
)


@pytest.fixture(scope="module")
def predictions(fashion_checkpoint):
    return fashion_checkpoint.model(fashion_checkpoint.samples.images / 255).argmax(1)


def test_filters_apply_before_limit(cli, fashion_checkpoint, predictions):
    cli(*FAST_COMMAND, "--source", "shirt", "--limit", 5)
    assert [row["source"] for row in read_results(Path("o"))] == ["Shirt"] * 5
    cli(*FAST_COMMAND, "--misclassified", "--limit", 200, "--overwrite")
    is_misclassified = predictions != fashion_checkpoint.samples.labels
    expected = zip(
        fashion_checkpoint.samples.positions[is_misclassified],
        fashion_checkpoint.samples.labels[is_misclassified],
        strict=True,
    )
    assert {row["input"]: row["label"] for row in read_results(Path("o"))} == {
        f"test-{position}": fashion_checkpoint.classes[label] for position, label in expected
    }


@pytest.mark.parametrize("layout", ["directories", "table"])
def test_target_correct_uses_file_labels(cli, fashion_checkpoint, predictions, layout):
    table = ["file,label"]
    for index, image in enumerate(fashion_checkpoint.samples.images[:6, 0]):
        label = "Bag" if index % 2 else "Coat"
        save_image(f"in/{label if layout == 'directories' else ''}/{index}.png", image.numpy())
        table.append(f"{index}.png,{label}")
    if layout == "table":
        Path("in/labels.csv").write_text("\n".join(table))
    cli(*FAST_COMMAND, "--images", "in", "--target", "correct")
    labels = ["Coat", "Bag"] * 3
    assert {Path(row["input"]).stem: row["target"] for row in read_results(Path("o"))} == {
        str(n): label
        for n, label in enumerate(labels)
        if fashion_checkpoint.classes[predictions[n]] != label
    }


def test_unknown_labels_and_empty_selection_fail(cli_error, fashion_checkpoint, predictions):
    save_image("one.png", fashion_checkpoint.samples.images[0, 0].numpy())
    assert "true classes are unknown" in cli_error(
        *FAST_COMMAND, "--images", "one.png", "--misclassified"
    )
    other_class = int(predictions[0] + 1) % 10
    assert "none of the 1 images" in cli_error(
        *FAST_COMMAND, "--images", "one.png", "--source", other_class
    )


def test_exported_model_explains_jpeg(cli, cli_error):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 3))
    model[1].weight.data *= 10
    torch.export.save(torch.export.export(model, (torch.rand(1, 3, 16, 16),)), "model.pt2")
    save_image("photo.jpg", np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype="u1"))
    command = ("generate", "--model", "model.pt2", "--images", "photo.jpg", "--out", "o")
    assert "give normalise (imagenet, none, or mean and std) and crop" in cli_error(*command)
    model_flags = ("--normalise", "none", "--crop", "none", "--classes", "a", "b", "c")
    assert "Robust" in cli(*command, *model_flags, "--target", "B")

    (row,) = read_results(Path("o"))
    assert (row["target"], row["valid"]) == ("b", "True")
    assert model(read_png(Path("o", row["counterfactual"]))[None]).softmax(1)[0, 1] >= 0.99
    assert Image.open(Path("o", row["full_size"])).size == (70, 50)
    cli("generate", "--config", "o/config.yaml", "--out", "p")
    assert read_results(Path("p")) == [row]
    assert "needs prior=" in cli_error(*command, *model_flags, "--method", "joint")
    assert "--checkpoint has no effect" in cli_error(
        *command, *model_flags, "--checkpoint", "mnist"
    )


@pytest.mark.slow
def test_pretrained_model_loads_by_name(cli):
    save_image("dog.jpg", np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype="u1"))
    arguments = ("--images", "dog.jpg", "--target", "tabby", "--out", "o")
    cli("generate", "--model", "timm/resnet18.a1_in1k", *arguments)
    (row,) = read_results(Path("o"))
    assert (row["target"], row["valid"]) == ("tabby", "True")
