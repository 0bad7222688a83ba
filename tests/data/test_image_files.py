"""Decoding of image formats, color modes and bit depths."""

import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import load_splits, save_image
from PIL import Image

from cfimg import CfimgError
from cfimg.data.image_files import ImageDecodeError, open_image
from cfimg.data.preprocessing import Preprocessing

RGB = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
GRAY = RGB[..., 0]


def read_pixels(path, shape, **options):
    with open_image(Path(path)) as image:
        return Preprocessing(shape, **options).apply(image, str(path)).transpose(1, 2, 0)


def to_palette_image(pixels):
    colors, indices = np.unique(pixels.reshape(-1, 3), axis=0, return_inverse=True)
    image = Image.fromarray(indices.reshape(pixels.shape[:2]).astype("u1"))
    image.putpalette(colors.tobytes())
    return image


def save_white_is_zero(path, values):
    """Save `values` unchanged, with the PhotometricInterpretation tag set to WhiteIsZero."""
    save_image(path, values)
    ifd_entry = struct.pack("<HHI", 262, 3, 1)
    content = Path(path).read_bytes()
    assert content.count(ifd_entry + b"\1") == 1
    Path(path).write_bytes(content.replace(ifd_entry + b"\1", ifd_entry + b"\0"))


def create_rotation_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        ("rotated.png", np.rot90(RGB), {"exif": create_rotation_exif()}),
        ("rotated.tif", np.rot90(RGB), {"exif": create_rotation_exif()}),
        ("alpha.png", Image.fromarray(RGB).convert("RGBA"), {}),
        ("palette.png", to_palette_image(RGB), {}),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), {}),
        ("lossless.webp", RGB, {"lossless": True}),
        ("bitmap.jpg", RGB, {"format": "BMP"}),
        ("Été 1.PNG", RGB, {}),
    ],
)
def test_color_formats_decode_identically(name, image, options):
    save_image(name, image, **options)
    np.testing.assert_array_equal(read_pixels(name, (3, 6, 8)), RGB)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("16-bit.png", GRAY.astype("u2") * 257),
        ("16-bit.tif", GRAY.astype("u2") * 257),
        ("big-endian.tif", (GRAY.astype("u2") * 257).astype(">u2")),
        ("float.tif", GRAY.astype("f4") / 255),
        ("as-rgb.png", np.dstack([GRAY] * 3)),
    ],
)
def test_grayscale_formats_decode_identically(name, pixels):
    save_image(name, pixels)
    np.testing.assert_array_equal(read_pixels(name, (1, 6, 8))[..., 0], GRAY)


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257), np.float32(1 / 255)])
def test_white_is_zero_tiff_is_inverted(scale):
    for index in range(3):
        save_white_is_zero(f"scans/{index}.tif", (255 - GRAY) * scale)
    save_image("scans/3.tif", GRAY * scale)
    np.testing.assert_array_equal(read_pixels("scans/0.tif", (1, 6, 8))[..., 0], GRAY)
    assert (load_splits("scans").train.storage.numpy() == GRAY).all()


def test_legacy_preprocessing_ignores_white_is_zero():
    save_white_is_zero("scan.tif", GRAY * np.uint16(257))
    np.testing.assert_array_equal(
        read_pixels("scan.tif", (1, 6, 8), intensity=[0, 65535])[..., 0], GRAY
    )


@pytest.mark.parametrize("outlier", [1.0001, -0.0001, 1.02, -9999])
def test_float_tiff_outlier_is_clipped(outlier):
    values, expected = GRAY.astype("f4") / 255, GRAY.copy()
    values[0, 0], expected[0, 0] = outlier, 255 * (outlier > 0)
    for index in range(3):
        save_image(f"scans/{index}.tif", values)
    np.testing.assert_array_equal(read_pixels("scans/0.tif", (1, 6, 8))[..., 0], expected)
    assert (load_splits("scans").train.storage.numpy() == expected).all()


def test_transparent_pixels_become_white():
    save_image("clear.png", np.dstack([RGB, np.zeros_like(GRAY)]))
    assert (read_pixels("clear.png", (3, 6, 8)) == 255).all()


def test_crop_keeps_center_and_stretch_keeps_full_image():
    image = np.zeros((40, 80), np.uint8)
    image[5:35, 25:55] = 200
    save_image("framed.png", image)
    assert (read_pixels("framed.png", (1, 10, 10), resize=True, crop=0.5) == 200).all()
    assert read_pixels("framed.png", (1, 10, 10), resize=True).mean() == pytest.approx(
        image.mean(), rel=0.05
    )


def test_12_bit_images_use_common_intensity_range():
    for index in range(4):
        save_image(f"scans/{index}.png", np.rint(GRAY / (index + 1) * 4095 / 255).astype("u2"))
    data = load_splits("scans")
    assert data.preprocessing.intensity == [0, 4095]
    for index, image in enumerate(data.train.storage):
        assert (image[0] - torch.tensor(GRAY / (index + 1))).abs().max() < 0.6
    with pytest.raises(CfimgError, match="white is unknown"):
        read_pixels("scans/0.png", (1, 6, 8))


def test_unsupported_file_raises_with_file_name():
    Path("scan.png").write_bytes(bytes(128) + b"DICM")
    Path("brain.nii.gz").touch()
    Path("empty.jpg").touch()
    save_image("stack.tif", GRAY, save_all=True, append_images=[Image.fromarray(GRAY)])
    save_image("partial.jpg", RGB.repeat(20, 0))
    Path("partial.jpg").write_bytes(Path("partial.jpg").read_bytes()[:-200])
    save_image("huge.png", Image.new("1", (9000, 9000)))
    messages = {
        "scan.png": "is DICOM",
        "brain.nii.gz": "is a volume",
        "stack.tif": "is a volume",
        "empty.jpg": "is not a PNG",
        "partial.jpg": "truncated",
        "huge.png": "more than 80,000,000 pixels",
    }
    for name, message in messages.items():
        with pytest.raises(ImageDecodeError, match=f"{name}.*{message}"):
            read_pixels(name, (1, 6, 8))
