"""Resizing and cropping match the model libraries' transforms pixel for pixel."""

import io
import json
from dataclasses import asdict

import numpy as np
import pytest
import timm
import torch
import torchvision
from conftest import load_splits, save_image
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from timm.data import create_transform, resolve_data_config

from cfimg import CfimgError
from cfimg.data.datasets import find_source, load_dataset_splits
from cfimg.data.image_files import encode_png
from cfimg.data.preprocessing import Preprocessing
from cfimg.data.resize_crop import ResizeCropSpec
from cfimg.options.training import ClassifierOptions, DataOptions, TrainOptions
from cfimg.training.pretrained import with_pretrained_settings

CROP_MODES, INTERPOLATIONS = (
    DataOptions.get_fields()[name].metadata["choices"] for name in ("crop_mode", "interpolation")
)

SIDES = st.integers(12, 90)


def create_noise_image(height, width):
    return Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="u1")
    )


@settings(max_examples=300)
@given(
    st.tuples(SIDES, SIDES),
    st.sampled_from([(32, 32), (33, 33), (24, 37)]),
    st.sampled_from([0.875, 0.95, 1.0, 1.15]),
    st.sampled_from(CROP_MODES),
    st.sampled_from(INTERPOLATIONS),
)
def test_preprocessing_matches_timm(image_size, size, crop_fraction, mode, interpolation):
    transform = create_transform(
        (3, *size),
        crop_pct=crop_fraction,
        crop_mode=mode,
        interpolation=interpolation,
        mean=(0.2, 0.4, 0.6),
        normalize=False,
    )
    framing = ResizeCropSpec.from_crop_fraction(
        size, crop_fraction, mode, [51, 102, 153] if mode == "border" else []
    )
    preprocessing = Preprocessing((3, *size), True, interpolation=interpolation, framing=framing)
    for image in (create_noise_image(*image_size), create_noise_image(*size)):
        np.testing.assert_array_equal(preprocessing.apply(image, ""), transform(image))


@pytest.mark.parametrize("name", ["ResNet50", "Inception_V3", "EfficientNet_B1", "Swin_T"])
@pytest.mark.parametrize("image_size", [(333, 500), (401, 97), (224, 224)])
def test_preprocessing_matches_torchvision(name, image_size):
    transform = torchvision.models.get_weight(f"{name}_Weights.DEFAULT").transforms(
        mean=[0], std=[1]
    )
    preprocessing = Preprocessing(
        (3, *transform.crop_size * 2),
        resize=True,
        interpolation=transform.interpolation.value,
        framing=ResizeCropSpec(transform.resize_size * 2),
    )
    image = create_noise_image(*image_size)
    np.testing.assert_array_equal(preprocessing.apply(image, ""), (transform(image) * 255).round())


@pytest.mark.parametrize(("round_down", "left"), [(False, 2), (True, 1)])
def test_odd_margin_rounding_matches_crop_box(round_down, left):
    preprocessing = Preprocessing(
        (3, 8, 8), True, framing=ResizeCropSpec([8, 8], round_down=round_down)
    )
    image = create_noise_image(8, 11)
    expected = np.asarray(image)[:, left : left + 8].transpose(2, 0, 1)
    np.testing.assert_array_equal(preprocessing.apply(image, ""), expected)
    assert preprocessing.compute_crop_box((22, 16)) == (2 * left, 0, 2 * left + 16, 16)
    assert (
        Preprocessing(**json.loads(json.dumps(asdict(preprocessing)))).framing
        == preprocessing.framing
    )


@pytest.mark.parametrize(
    "name", ["resnet18.tv_in1k", "convnext_tiny.fb_in22k_ft_in1k_384", "volo_d4_448.sail_in1k"]
)
def test_pretrained_weights_set_preprocessing(name, tmp_path):
    image = create_noise_image(75, 101)
    for index in range(3):
        save_image(f"images/{index}.png", image)
    model = ClassifierOptions(f"timm/{name}", weights="pretrained")
    options = with_pretrained_settings(TrainOptions(str(tmp_path / "images"), classifier=model))
    config = resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    actual = load_dataset_splits(options, find_source(options)).train.images[0]
    assert torch.equal(actual, create_transform(**config, normalize=False)(image))


@pytest.mark.parametrize("mode", [None, "center"])
def test_image_of_input_size_is_cropped_once(mode):
    image = create_noise_image(16, 16)
    for index in range(3):
        save_image(f"images/{index}.png", image)
    data = load_splits("images", crop="0.5", crop_mode=mode, interpolation="nearest")
    uncropped = np.asarray(image).transpose(2, 0, 1)
    expected = uncropped[:, 4:12, 4:12].repeat(2, 1).repeat(2, 2)
    np.testing.assert_array_equal(data.train.images[0], expected)
    reference = Image.open(io.BytesIO(encode_png(data.train.images[0])))
    np.testing.assert_array_equal(data.preprocessing.apply(reference, ""), expected)
    legacy_preprocessing = Preprocessing((3, 16, 16), resize=True, crop=0.5)
    np.testing.assert_array_equal(legacy_preprocessing.apply(image, ""), uncropped)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop_mode": "squash"}, "with --crop"),
        ({"crop": "0.5", "fill": [9]}, "--crop-mode border"),
        ({"interpolation": "nearest"}, "are not scaled"),
        ({"crop": "1.1"}, r"in \(0, 1\]"),
        ({"crop": "0.001", "crop_mode": "center"}, r"in \(0.1, 2\]"),
    ],
)
def test_unused_or_invalid_crop_option_raises(options, message):
    np.savez("set.npz", x=np.zeros((4, 8, 8), np.uint8))
    with pytest.raises(CfimgError, match=message):
        load_splits("set.npz", **options)


def test_extreme_aspect_ratio_raises():
    with pytest.raises(CfimgError, match="too extreme an aspect ratio"):
        Preprocessing((3, 224, 224), True, framing=ResizeCropSpec([256, 256])).apply(
            create_noise_image(1, 9000), ""
        )
