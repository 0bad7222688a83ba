"""Detection of labels and splits from tables and directory names."""

import csv
import io
import os
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from conftest import load_splits, save_image
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cfimg import CfimgError
from cfimg.cli.parsing import parse_options
from cfimg.data.class_names import read_classes
from cfimg.data.datasets import find_source, load_dataset_splits, resolve_dataset_path
from cfimg.options import ColumnOptions, DataOptions, TrainOptions
from cfimg.runtime.text import decode_text

NUMBERS = range(12)
ORDER = [(5 * row + 3) % 12 for row in NUMBERS]  # no image is in the row of its number
LABELS = {n: "café" if n < 6 else "dog" for n in NUMBERS}
SPLITS = {n: "test" if n % 3 == 0 else "train" for n in NUMBERS}
EXPECTED_TRAIN_ONLY = {n: (LABELS[n], "train") for n in NUMBERS}
EXPECTED_WITH_SPLITS = {n: (LABELS[n], SPLITS[n]) for n in NUMBERS}


def format_pattern(pattern, n, **extra_fields):
    usage = {"train": "Training", "test": "PublicTest" if n % 2 else "PrivateTest"}[SPLITS[n]]
    fields = {"label": LABELS[n], "split": SPLITS[n], "usage": usage, "index": int(n >= 6)}
    split_like_labels = {
        "vehicle": "train" if n < 6 else "bus",
        "state": "valid" if n < 6 else "invalid",
    }
    return pattern.format(n=n, **fields, **split_like_labels, **extra_fields)


def write_images(pattern="d/{n}.png"):
    for n in NUMBERS:
        save_image(format_pattern(pattern, n), np.full((6, 8), n, np.uint8))


def format_table(header, pattern):
    rows = [format_pattern(pattern, n, row=row) for row, n in enumerate(ORDER)]
    return "\n".join([header, *rows]).strip()


def write_table(header="file,label", pattern="{n}.png,{label}", name="labels.csv"):
    Path("d", name).write_text(format_table(header, pattern), encoding="utf-8")


def read_annotations(data="d", **options):
    source = find_source(DataOptions(resolve_dataset_path(data), **options))
    assert not source.ambiguities
    return {int(Path(e.name).stem): ("|".join(e.labels), e.split) for e in source.records}


@pytest.mark.parametrize(
    ("header", "pattern"),
    [
        ("id,img_path,label", "{row},{n}.png,{label}"),
        ("id,shot,label", "{row},{n}.png,{label}"),
        ("id,fname,label", "{row},{n},{label}"),
        ("index,id,label", "{row},{n},{label}"),
        ("id,age,label", "{n},{index},{label}"),
        ("name,shot,label", "pet {row},{n}.png,{label}"),
        ("file,label,label", "{n}.png,{label},{label}"),
        ("file,label,quality,vehicle", "{n}.png,{label},{state},{vehicle}"),
        ("Name,Spring study\nshot,label", "{n}.png,{label}"),
        ("file,label\n,-\ngone.png,dog", "{n}.png,{label}"),
        ("path,label", "/home/ann/pets/{n}.png,{label}"),
        ("path,label", "D:\\pets\\{n}.png,{label}"),
        ("", "{n}.png,{label}"),
    ],
)
def test_file_column_is_detected_from_cells(header, pattern):
    write_images()
    write_table(header, pattern)
    assert read_annotations() == EXPECTED_TRAIN_ONLY


def test_mask_column_is_ignored_and_longest_path_suffix_matches():
    write_images("d/scans/{n}.png")
    write_images("d/old/scans/{n}.png")
    write_table("mask,image,label", "old/scans/{n}.png,/mnt/study/scans/{n}.png,{label}")
    source = find_source(DataOptions(resolve_dataset_path("d")))
    assert {Path(record.name).parent for record in source.records} == {Path("d/scans").resolve()}
    assert read_annotations() == EXPECTED_TRAIN_ONLY


def test_missing_image_does_not_match_other_directory():
    write_images("d/a/{n}.png")
    Path("d/labels.csv").write_text(
        format_table("file,label", "/x/a/{n}.png,{label}") + "\n/x/b/0.png,dog", encoding="utf-8"
    )
    assert read_annotations() == EXPECTED_TRAIN_ONLY


@pytest.mark.parametrize("header", ["Usage", "phase", "fold", "dataset", "group", "anything"])
def test_split_column_is_detected_from_cells(header):
    write_images()
    write_table(f"file,{header},label", "{n}.png,{usage},{label}")
    assert read_annotations() == EXPECTED_WITH_SPLITS


@pytest.mark.parametrize(
    ("header", "pattern", "message"),
    [
        ("file,path,label", "{n}.png,{row}.png,{label}", "columns file and path"),
        ("id,shot,label", "{row},{n},{label}", "columns id and shot"),
        ("id,shot,label", "{row},{n}.jpg,{label}", "no image '3.jpg'|columns id and shot"),
        ("file,label,label", "{n}.png,{label},{index}", r"\(label, label\)"),
        ("file,label,a,b", "{n}.png,{label},{split},test", r"the split \(a, b\)"),
        ("file,label,phase", "{n}.png,{label},{vehicle}", "the split is 'bus'"),
        ("file,label\n12.png,01", "{n}.png,{index}", "'01' and '1'"),
    ],
)
def test_ambiguous_table_raises(header, pattern, message):
    write_images()
    save_image("d/12.png", np.zeros((6, 8), np.uint8))
    write_table(header, pattern)
    with pytest.raises(CfimgError, match=message):
        load_splits("d")


@pytest.mark.parametrize(
    "pattern",
    [
        "d/seg_{split}/seg_{split}/{label}/{n}.png",
        "d/{split}2017/{label}/{n}.png",
        "d/{usage} photos/{label}/{n}.png",
        "d/{label}/{split}/{n}.png",
    ],
)
def test_split_directories_are_detected(pattern):
    write_images(pattern)
    assert read_annotations() == EXPECTED_WITH_SPLITS
    write_table()
    assert read_annotations() == EXPECTED_WITH_SPLITS


@pytest.mark.parametrize("name", ["{vehicle}", "{state}", "night_{vehicle}"])
@pytest.mark.parametrize("prefix", ["", "{split}/"])
def test_classes_may_be_named_train_or_valid(name, prefix):
    write_images(f"d/{prefix}{name}/{{n}}.png")
    expected = {n: (format_pattern(name, n), SPLITS[n] if prefix else "train") for n in NUMBERS}
    assert read_annotations() == expected
    write_table(pattern=f"{{n}}.png,{name}")
    assert read_annotations() == expected


def test_label_column_may_contain_split_names():
    write_images()
    write_table(pattern="{n}.png,{split}")
    assert read_annotations() == {n: (SPLITS[n], "train") for n in NUMBERS}


def test_table_without_header_loads():
    write_images()
    write_table("", "{n}.png {split} {label}", "labels.txt")
    assert read_annotations() == EXPECTED_WITH_SPLITS


def write_workbook(path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes", "on the study"])
    sheet = workbook.create_sheet("Pets")
    for row in [["Spring study"], [], ["id", "label"], *([n, LABELS[n]] for n in ORDER)]:
        sheet.append(row)
    workbook.save(path)


@pytest.mark.parametrize("name", ["labels.tsv", "labels.txt", "pets.TXT", "labels.xlsx"])
def test_other_table_formats_match_csv(name):
    write_images()
    Path("d/README.txt").write_text("Pets, by Ann\n0.png and 1.png are blurred, sorry\n")
    if name.endswith("xlsx"):
        write_workbook(f"d/{name}")
    else:
        write_table("file\tlabel", "{n}.png\t{label}", name)
    assert (
        read_annotations()
        == read_annotations(f"d/{name}")
        == read_annotations(labels=f"d/{name}")
        == EXPECTED_TRAIN_ONLY
    )
    write_table()
    assert read_annotations() == EXPECTED_TRAIN_ONLY
    write_table(pattern="{n}.png,{index}")
    with pytest.raises(CfimgError, match=f"labels.csv and {name}"):
        load_splits("d")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.txt", "café\ndog"),
        ("labels.txt", "0 café\n1 dog"),
        ("classes.tsv", "id\tlabel\n0\tcafé\n1\tdog"),
        ("labels.txt", format_table("", "{label}/{n}.png {index}")),
        ("credits.txt", format_table("", "{n}.png by Ann")),
        ("LICENSE.txt", 'Provided "as is", 1 copy; see 2\n'),
        ("~$notes.xlsx", "locked"),
    ],
)
def test_unrelated_files_beside_class_directories_are_ignored(name, text):
    write_images("d/{label}/{n}.png")
    Path("d", name).write_text(text, encoding="utf-8")
    assert read_annotations() == EXPECTED_TRAIN_ONLY


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    names=st.lists(st.text("aeßéüñœ€, ", min_size=1).map("x{}y".format), min_size=2, max_size=2),
    order=st.permutations(range(4)),
    separator=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from([[], ["Name", "Spring study"], ["Pets"]]),
)
def test_labels_are_invariant_to_table_format(names, order, separator, encoding, title):
    if not Path("d").exists():
        write_images()
    rows = [["id", "shot", "label", "use"]]
    rows += [[row, f"{n}.png", names[n % 2], SPLITS[n]] for row, n in enumerate(ORDER)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([title, *([r[i] for i in order] for r in rows)])
    Path("d/labels.csv").write_bytes(text.getvalue().encode(encoding))
    assert read_annotations() == {n: (names[n % 2], SPLITS[n]) for n in NUMBERS}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_class_list_decodes_in_western_encodings(encoding):
    names = ["café", "Müller", "größe", "€5", "É"]
    assert [decode_text(name.encode(encoding), "") for name in names] == names
    Path("NAMES.TXT").write_bytes("\r\n \r\n".join(names).encode(encoding))
    assert read_classes(["NAMES.TXT"]) == names


def test_duplicate_class_name_raises():
    with pytest.raises(CfimgError, match="'café' 2 times"):
        read_classes(["café", "dog", "cafe\u0301"])


def test_latin_1_directory_name_is_decoded():
    write_images()
    for n in NUMBERS:
        os.renames(f"d/{n}.png", f"e/{LABELS[n]}/{n}.png".encode("latin-1"))
    assert read_annotations("e") == EXPECTED_TRAIN_ONLY


@pytest.mark.parametrize(
    ("data", "options", "flag"),
    [
        ("set.npz", {"labels": "labels.csv"}, "--labels"),
        ("mnist", {"labels": "none"}, "--labels"),
        ("d", {"columns": ColumnOptions(group="patient")}, "--columns.group"),
        ("d", {"validation": 0.08}, "--validation"),
        ("d", {"finding": "dog", "classes": ["café", "dog"]}, "--classes"),
        ("d/train/dog", {"finding": "dog"}, "--finding"),
        ("d/train/dog", {"classes": ["a", "b"]}, "--classes"),
    ],
)
def test_unused_option_raises_only_for_new_training(data, options, flag, small_mnist):
    write_images("d/{split}/{label}/{n}.png")
    Path("d/test").rename("d/val")
    np.savez("set.npz", x_train=np.zeros((8, 6, 8), np.uint8), y_train=np.arange(8) % 2)
    with pytest.raises(CfimgError, match=flag):
        load_splits(data, **options)
    stored_options, expected = DataOptions(resolve_dataset_path(data), **options), load_splits(data)
    actual = load_dataset_splits(
        stored_options, find_source(stored_options), expected.preprocessing
    )
    assert actual.train.indices.tolist() == expected.train.indices.tolist()


def test_bundled_config_accepts_existing_validation_split():
    write_images("d/{split}/{label}/{n}.png")
    Path("d/test").rename("d/val")
    options = parse_options(
        TrainOptions, "", ["--config", "mnist", "--data", resolve_dataset_path("d")]
    )
    assert len(load_dataset_splits(options, find_source(options)).validation) == 4


def test_version_changes_with_images_and_labels():
    write_images()
    versions = []
    for change in (
        lambda: None,
        lambda: save_image("d/5.png", np.full((6, 8), 99, np.uint8)),
        lambda: save_image("d/12.png", np.zeros((6, 8), np.uint8)),
        Path("d/7.png").unlink,
        write_table,
        lambda: write_table(pattern="{n}.png,{index}"),
    ):
        change()
        versions.append(find_source(DataOptions(resolve_dataset_path("d"))).version)
    assert len(set(versions)) == len(versions)
