"""Every input format of images and targets gives the same result as a tensor."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import cfimg
from cfimg.data.class_lookup import get_class_index
from cfimg.data.pixels import to_uint8_batch


def create_small_model(channels):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(channels, 2, 3), nn.Flatten(), nn.Linear(2 * 8 * 10, 3))
    model[2].weight.data *= 30
    return model


def save_as_files(arrays):
    for index, array in enumerate(arrays):
        save_image(f"images/{index}.png", array)
    return sorted(Path("images").iterdir())


INPUT_FORMATS = {
    "array": lambda arrays: arrays,
    "floats": lambda arrays: arrays / 255,
    "list of arrays": list,
    "list of tensors": lambda arrays: [torch.tensor(array) for array in arrays],
    "PIL": lambda arrays: [Image.fromarray(array) for array in arrays],
    "paths": save_as_files,
    "names": lambda arrays: tuple(map(str, save_as_files(arrays))),
    "directory": lambda arrays: save_as_files(arrays)[0].parent,
}


@pytest.mark.parametrize("form", INPUT_FORMATS)
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("count", [1, 3, 5])
def test_input_formats_give_same_references(form, channels, count):
    images = torch.randint(256, (count, channels, 10, 12), dtype=torch.uint8)
    arrays = images.permute(0, 2, 3, 1).squeeze(3).numpy()
    result = cfimg.explain(
        create_small_model(channels), INPUT_FORMATS[form](arrays), method="wachter", steps=2
    )
    assert torch.equal(result.references, images / 255)


@given(st.sampled_from([1, 3]), st.integers(5, 9), st.integers(5, 9), st.booleans())
def test_single_image_loads_in_any_layout(channels, height, width, channels_last):
    image = torch.randint(256, (channels, height, width), dtype=torch.uint8)
    for form in (image, image.squeeze(0)):
        array = form.permute(1, 2, 0) if channels_last and form.ndim == 3 else form
        assert torch.equal(to_uint8_batch(array), image[None])


def test_mixed_image_sizes_require_size_option():
    pil_images = [Image.new("RGB", size, "teal") for size in ((12, 10), (1024, 768))]
    with pytest.raises(cfimg.CfimgError, match="past the limit"):
        cfimg.explain(create_small_model(3), pil_images)
    with pytest.raises(cfimg.CfimgError, match="give size="):
        cfimg.explain(create_small_model(3), [pil_images[0], pil_images[0].resize((9, 9))])
    for form in (pil_images, [np.asarray(image) for image in pil_images]):
        result = cfimg.explain(create_small_model(3), form, size=(10, 12), steps=2)
        assert torch.equal(result.references[0], result.references[1])


def test_checkpoint_classifier_accepts_path_and_class_name_without_prior(fashion_checkpoint):
    save_image("one.png", fashion_checkpoint.samples.images[0, 0].numpy())
    result = cfimg.explain(fashion_checkpoint.classifier, "one.png", "ankle_boot")
    assert (result.settings["method"], result.settings["search"]) == ("robust", None)
    assert result.valid.all()
    assert result.change.abs().max() > 0.2
    assert [result.table()[0][key] for key in ("input", "target")] == ["one.png", "Ankle boot"]


def test_named_random_and_correct_targets_resolve():
    model, images, names = create_small_model(1), torch.rand(6, 1, 10, 12), ["cat", "dog", "no"]

    def explain(target, **options):
        return cfimg.explain(model, images, target, classes=names, steps=1, robust=0.1, **options)

    assert explain(["dog", 0, "NO"] * 2).target.tolist() == [1, 0, 2] * 2
    assert (explain("random").target != explain("random").source).all()
    corrected = explain("correct", labels=["dog"] * 6)
    assert torch.equal(corrected.already, corrected.source == 1)
    assert {row["label"] for row in corrected.table()} == {"dog"}
    with pytest.raises(cfimg.CfimgError, match="give labels="):
        explain("correct")
    with pytest.raises(cfimg.CfimgError, match="names with classes="):
        cfimg.explain(model, images, "dog")
    with pytest.raises(cfimg.CfimgError, match="3 classes, and 2 are named"):
        cfimg.explain(model, images, classes=["a", "b"])


NAMES = [["tabby", "tabby cat"], ["tiger cat"], ["crane (2)", "crane"], ["crane (3)", "crane"]]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Tabby Cat", 0),
        ("3", 3),
        ("crane (2)", 2),
        ("crane", r"could be 'crane \(2\)' or 'crane \(3\)'"),
        ("taby", "the nearest are tabby;"),
        ("cat", "the nearest are tabby, tiger cat;"),
    ],
)
def test_class_index_resolves_synonyms(name, expected):
    if isinstance(expected, int):
        assert get_class_index(name, NAMES) == expected
    else:
        with pytest.raises(cfimg.CfimgError, match=expected):
            get_class_index(name, NAMES)
