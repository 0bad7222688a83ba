"""torchvision datasets, from small files in their native formats, and the decoding cache."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from conftest import load_splits, save_image

from cfimg import CfimgError
from cfimg.data.public import read_public


def test_imagenette_uses_val_as_test_and_detects_edits():
    for split in ("train", "val"):
        for synset in ("n01440764", "n03445777"):
            for n in range(3):
                path = f"data/imagenette2/{split}/{synset}/{n}.JPEG"
                save_image(path, np.full((8, 8, 3), 40 * n, np.uint8))
    data = load_splits("imagenette")
    assert (data.classes, data.test.labels.tolist()) == (["tench", "golf ball"], [0, 0, 0, 1, 1, 1])
    save_image(path, np.full((8, 8, 3), 255, np.uint8))
    assert load_splits("imagenette").test.images[-1].min() == 255


def test_qmnist_class_is_first_label_column():
    raw_directory = Path("data/QMNIST/raw")
    raw_directory.mkdir(parents=True)
    labels = (np.arange(32).reshape(4, 8) % 10).astype(">i4")
    for split in ("train", "test"):
        images = struct.pack(">4i", 0x803, 4, 28, 28) + bytes(4 * 28 * 28)
        (raw_directory / f"qmnist-{split}-images-idx3-ubyte").write_bytes(images)
        label_bytes = struct.pack(">3i", 0xC02, 4, 8) + labels.tobytes()
        (raw_directory / f"qmnist-{split}-labels-idx2-int").write_bytes(label_bytes)
    records = read_public("qmnist", download=False).records
    assert [record.labels[0][0] for record in records] == list("0864" * 2)


def test_dataset_with_variants_raises():
    with pytest.raises(CfimgError, match="emnist has several variants"):
        read_public("emnist", download=False)


@pytest.mark.parametrize("name", ["MNIST", "KMNIST"])
def test_one_changed_pixel_changes_the_version(small_mnist, name):
    shutil.copytree("data/MNIST", "data/KMNIST")
    old_version = read_public(name, download=False).version
    images = Path(f"data/{name}/raw/t10k-images-idx3-ubyte")
    images.write_bytes(images.read_bytes()[:-1] + b"\x07")
    assert read_public(name, download=False).version != old_version


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of maps")
def test_decoded_images_are_mapped_without_reserving_memory(stripes_directory):
    data = load_splits(stripes_directory)
    cache = str(Path("cache").resolve())
    maps = [line for line in Path("/proc/self/maps").read_text().splitlines() if cache in line]
    assert [line.split()[1] for line in maps] == ["r--s"]
    assert len(data.train) == 54
