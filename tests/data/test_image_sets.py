"""All dataset layouts load the same labeled images."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import load_splits, save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cfimg import CfimgError
from cfimg.data.preprocessing import Preprocessing
from cfimg.data.sources import SampleRecord
from cfimg.data.splits import hold_out_validation
from cfimg.options import ColumnOptions

# Image n is filled with the value n, which identifies it after loading.
LABELS = {number: "dog" if number % 2 else "cat" for number in range(12)}


def create_image(number):
    return np.full((6, 8), number, np.uint8)


def write_images(pattern, numbers=LABELS):
    for number in numbers:
        save_image(pattern.format(n=number, label=LABELS[number]), create_image(number))


def get_labels(data, *splits):
    selected_splits = [getattr(data, name) for name in splits or ("train", "validation", "test")]
    return {
        int(image[0, 0, 0]): data.classes[label] if data.classes else None
        for split in selected_splits
        for image, label in zip(split.images, split.labels, strict=True)
    }


@pytest.mark.parametrize(
    "pattern",
    [
        "d/{label}/{n}.png",
        "d/{label}/batch {n}/SAME NAME.PNG",
        "d/{label}.{n}.png",
        "d/train/{label}.{n}.png",
        "d/archive/training_set/{label}/{n}.png",
    ],
)
def test_directory_layouts_ignore_metadata_files(pattern):
    write_images(pattern)
    for ignored_path in (".ipynb_checkpoints/0.png", "__MACOSX/cat/0.png", "._cat.0.png"):
        save_image(f"d/{ignored_path}", create_image(99))
    Path("d/Thumbs.db").touch()
    Path("d/ant").mkdir()
    data = load_splits("d")
    assert (get_labels(data), data.classes, data.skipped) == (LABELS, ["cat", "dog"], [])
    assert sorted(get_labels(data, "validation").values()) == ["cat", "dog"]


def test_local_directory_shadows_public_dataset():
    write_images("cats_vs_dogs/{label}/{n}.png")
    assert get_labels(load_splits("cats_vs_dogs")) == LABELS


def test_split_directories_keep_labels_with_missing_class():
    write_images("d/train/{label}/{n}.png", range(8))
    write_images("d/Val/{label}/{n}.png", [8, 9])
    write_images("d/test/{label}/{n}.png", [11])
    data = load_splits("d")
    assert get_labels(data, "validation") == {8: "cat", 9: "dog"}
    assert get_labels(data, "test") == {11: "dog"}


def test_unlabeled_kaggle_test_images_are_skipped():
    write_images("d/train/{label}.{n}.png", range(10))
    write_images("d/test1/{n}.png", [10, 11])
    data = load_splits("d")
    assert len(get_labels(data)) == 10
    assert "2 have no label" in data.skipped[0]


def test_class_names_are_normalized_and_sorted_numerically():
    for directory in ("train/cafe\u0301", "test/caf\u00e9", "train/b"):
        write_images(f"d/{directory}/{{n}}.png", range(3))
    assert load_splits("d").classes == ["b", "café"]
    write_images("e/{n}/x.png")
    assert load_splits("e").classes == [str(number) for number in range(12)]


def test_unreadable_file_is_reported_and_empty_class_dropped():
    write_images("d/{label}/{n}.png")
    Path("d/ant").mkdir()
    Path("d/ant/empty.jpg").touch()
    for _ in ("decoded", "from the cache"):
        data = load_splits("d")
        assert (get_labels(data), data.classes) == (LABELS, ["cat", "dog"])
        assert ["empty.jpg" in reason for reason in data.skipped] == [True]


def test_shape_is_inferred_from_mixed_images():
    write_images("d/{label}/{n}.png")
    assert load_splits("d").train.shape == (1, 6, 8)
    for number in range(20):
        save_image(f"d/dog/photo {number}.jpg", Image.new("RGB", (200, 100), "orange"))
    assert load_splits("d").train.shape == (3, 45, 91)


def test_cache_is_reused_and_replaced_on_change(monkeypatch):
    write_images("d/{label}/{n}.png")
    load_splits("d")
    decoded, apply = [], Preprocessing.apply

    def record_apply(self, image, name):
        decoded.extend([name] * (self.shape == (1, 6, 8)))
        return apply(self, image, name)

    monkeypatch.setattr(Preprocessing, "apply", record_apply)
    load_splits("d")
    assert not decoded
    save_image("d/cat/0.png", create_image(77))
    assert get_labels(load_splits("d"))[77] == "cat"
    assert len([p for p in Path("cache").iterdir() if p.suffix != ".lock"]) == 2


def create_csv(header="file,label", row="{n}.png,{label}", before="", after="", end="\n"):
    lines = [
        header,
        *(row.format(n=n, label=label, cat=1 - n % 2, dog=n % 2) for n, label in LABELS.items()),
    ]
    return (before + end.join(lines) + end + after).encode()


@pytest.mark.parametrize(
    "content",
    [
        create_csv(),
        create_csv(before="\ufeff", end="\r\n", after=",\r\n\r\n"),
        create_csv("File Name;Label;;", "{n}.png; {label} ;;", before="sep=;\n"),
        create_csv("image_id\tdx", "{n}\t{label}", before="Pets, 2024\n\n"),
        create_csv(",path,class", '{n},"C:\\pets\\images\\{n}.PNG","{label}"'),
        create_csv("image,cat,dog", "{n}.0,{cat}.0,{dog}"),
    ],
)
def test_csv_dialects_give_same_labels(content):
    write_images("d/images/{n}.png")
    Path("d/labels.csv").write_bytes(content)
    data = load_splits("d")
    assert (get_labels(data), data.skipped) == (LABELS, [])


def test_csv_group_stays_in_one_split():
    write_images("d/{n}.png")
    rows = [f"{n}.png,{LABELS[n]},{'test' if n > 8 else 'Train'},p{n // 3}" for n in LABELS]
    Path("d/labels.csv").write_text("\n".join(["file,label,split,Patient ID", *rows]))
    data = load_splits("d")
    assert set(get_labels(data, "test")) == {9, 10, 11}
    assert len({n // 3 for n in get_labels(data, "validation")}) == 1
    assert len(data.validation) == 3

    Path("d/labels.csv").write_text(
        "\n".join(["file,label,split,patient", *rows]).replace("p3", "p0")
    )
    with pytest.raises(CfimgError, match="'p0' is in both"):
        load_splits("d")
    assert not len(load_splits("d", columns=ColumnOptions(split="none")).test)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (create_csv(after="3.png,cat"), "line 14: '3.png' is listed again"),
        (create_csv(row="{n}.png,{label},x"), "more cells than the header"),
        (create_csv("file,label,class", "{n}.png,a,b"), "several columns"),
        (create_csv("a,b"), "no column called label"),
        (create_csv("file,label,split", "{n}.png,a,3"), "the split is '3'"),
        (create_csv(row="{n}.png,{label}|pet"), "name one with --finding"),
        (create_csv().replace(b"0.png,cat", b"0.png,Cat", 1), "'Cat' and 'cat'"),
    ],
)
def test_ambiguous_csv_raises(content, message):
    write_images("d/{n}.png")
    Path("d/labels.csv").write_bytes(content)
    with pytest.raises(CfimgError, match=message):
        load_splits("d")


def test_duplicate_file_name_requires_directory():
    write_images("d/a/{n}.png")
    shutil.copytree("d/a", "d/b")
    Path("d/labels.csv").write_bytes(create_csv())
    with pytest.raises(CfimgError, match="include its directory"):
        load_splits("d")
    Path("d/labels.csv").write_bytes(create_csv(row="d\\b\\{n}.png,{label}"))
    assert get_labels(load_splits("d")) == LABELS


IMAGES, INDICES = np.stack([create_image(n) for n in LABELS]), np.arange(12) % 2


@pytest.mark.parametrize(
    "arrays",
    [
        {
            "train_images": IMAGES[:8],
            "train_labels": INDICES[:8, None],
            "val_images": IMAGES[8:],
            "val_labels": INDICES[8:, None],
        },
        {
            "x_train": IMAGES[:9, ..., None],
            "y_train": INDICES[:9],
            "x_test": IMAGES[9:, ..., None],
            "y_test": INDICES[9:],
        },
        {"x_train": IMAGES[:, None] / 255, "y_train": np.eye(2)[INDICES]},
        {"x_train": np.stack([IMAGES] * 3, -1).astype("i8"), "y_train": INDICES},
    ],
)
def test_npz_layouts_give_same_labels(arrays):
    np.savez("set.npz", **arrays)
    assert get_labels(load_splits("set.npz", classes=["cat", "dog"])) == LABELS


def test_multi_hot_labels_require_finding_and_volumes_raise():
    np.savez("set.npz", train_images=IMAGES, train_labels=np.stack([INDICES, np.arange(12) < 3], 1))
    with pytest.raises(CfimgError, match="--finding"):
        load_splits("set.npz")
    assert get_labels(load_splits("set.npz", finding="1")) == {
        n: "1" if n < 3 else "no 1" for n in LABELS
    }
    np.savez("set.npz", train_images=np.zeros((4, 8, 8, 8), np.uint8))
    with pytest.raises(CfimgError, match="volumes"):
        load_splits("set.npz")


def test_idx_reader_matches_torchvision(small_mnist):
    shutil.copytree("data/MNIST", "data/KMNIST")
    idx_data, torchvision_data = load_splits("mnist"), load_splits("kmnist")
    assert torchvision_data.classes[:2] == ["o", "ki"]
    for name in ("train", "validation", "test"):
        assert torch.equal(getattr(idx_data, name).images, getattr(torchvision_data, name).images)
        assert torch.equal(getattr(idx_data, name).labels, getattr(torchvision_data, name).labels)


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 9)), min_size=1, max_size=80),
    st.integers(0, 99),
)
def test_hold_out_preserves_groups_and_training_classes(images, seed):
    splits = hold_out_validation(
        [SampleRecord("", (label,), group=str(group)) for label, group in images], 0.3, seed
    )
    group_splits = {(group, split) for (_, group), split in zip(images, splits, strict=True)}
    assert len(group_splits) == len({group for _, group in images})
    train_labels = {
        label for (label, _), split in zip(images, splits, strict=True) if split == "train"
    }
    assert train_labels == {label for label, _ in images}


def test_hold_out_is_stratified():
    records = [SampleRecord("", (label,)) for label in "a" * 100 + "b" * 10]
    validation_counts = Counter(
        e.labels
        for e, s in zip(records, hold_out_validation(records, 0.2, 0), strict=True)
        if s != "train"
    )
    assert validation_counts == {("a",): 20, ("b",): 2}
