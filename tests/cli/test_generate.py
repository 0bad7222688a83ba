"""The generate command, tested through its output files."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch
from conftest import read_png, read_results
from PIL import Image

from cfimg import checkpoints
from cfimg.search.paths import Edges

FAST_COMMAND = ("generate", "--method", "wachter", "--rows", 1)


def save_sample(checkpoint, path, index=0):
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(checkpoint.samples.images[index, 0].numpy()).save(path)


def test_default_run_saves_valid_pngs(cli, fashion_checkpoint):
    stdout = cli("generate")

    (out,) = Path("out").iterdir()
    rows = read_results(out)
    assert {("wachter", ""), ("joint", "0.99"), ("joint", "0.3")} <= {
        (row["method"], row["alpha"]) for row in rows
    }
    for row in rows:
        reference, counterfactual = (
            read_png(out / row[k]) for k in ("reference", "counterfactual")
        )
        before, after = fashion_checkpoint.classifier(
            torch.stack([reference, counterfactual])
        ).softmax(1)
        target_probability = after[fashion_checkpoint.classes.index(row["target"])].item()
        assert row["valid"] == "True"
        assert target_probability >= 0.99
        assert row["source"] == fashion_checkpoint.classes[before.argmax()]
        assert float(row["probability"]) == pytest.approx(target_probability, abs=1e-5)
        assert float(row["l2"]) == pytest.approx(
            (counterfactual - reference).norm().item(), rel=1e-5
        )
    assert re.search(r"Joint prior, α = 0.3 +\| +8/8", stdout)
    assert read_png(out / "grid.png").std() > 0.1


def test_saved_config_reproduces_files(cli):
    cli("generate", "--limit", 3, "--target", "random", "--seed", 4, "--alpha", 0.5, "--out", "a")
    cli("generate", "--config", "a/config.yaml", "--out", "b")
    for path in filter(Path.is_file, Path("a").rglob("*")):
        assert path.read_bytes() == ("b" / path.relative_to("a")).read_bytes()


def test_duplicate_file_names_do_not_collide(cli, mnist_checkpoint):
    save_sample(mnist_checkpoint, "x/my digit é.png", 0)
    save_sample(mnist_checkpoint, "y/my digit é.png", 1)
    cli(
        *FAST_COMMAND,
        "--checkpoint",
        "mnist",
        "--images",
        "x",
        "y/my digit é.png",
        "--target",
        8,
        "--out",
        "o",
    )
    rows = read_results(Path("o"))
    assert [row["target"] for row in rows] == ["8", "8"]
    for image, row in zip(mnist_checkpoint.samples.images, rows, strict=False):
        assert torch.equal(read_png(Path("o", row["reference"])), image / 255)


def test_mismatched_dataset_is_not_used(cli, cli_error, small_mnist):
    arguments = (*FAST_COMMAND, "--checkpoint", "mnist", "--limit", 2)
    assert "not those that the checkpoint was trained on" in cli_error(
        *arguments, "--split", "test"
    )
    assert "No outlier test, yNN or implausibility" in cli(*arguments, "--out", "o")
    assert {"oracle", "redundancy", "ynn"} & set(read_results(Path("o"))[0]) == {
        "oracle",
        "redundancy",
    }


def test_unreadable_file_is_skipped_unless_explicit(cli, cli_error, fashion_checkpoint):
    save_sample(fashion_checkpoint, "x/good.png")
    Path("x/empty.png").touch()
    stdout = cli(*FAST_COMMAND, "--images", "x", "--out", "o")
    assert "Skipped 1:\n  x/empty.png" in stdout
    assert [row["input"] for row in read_results(Path("o"))] == ["x/good.png"]
    assert "x/empty.png" in cli_error(
        *FAST_COMMAND, "--images", "x/good.png", "x/empty.png", "--out", "p"
    )
    assert not Path("p").exists()


def test_nested_results_are_excluded_from_input(cli, fashion_checkpoint):
    save_sample(fashion_checkpoint, "a.png")
    for out in ("first", "second"):
        cli(*FAST_COMMAND, "--images", ".", "--out", out)
    assert [row["input"] for row in read_results(Path("second"))] == ["a.png"]


def test_changed_input_changes_run_hash(cli, cli_error, fashion_checkpoint):
    save_sample(fashion_checkpoint, "x/a.png", 0)
    cli(*FAST_COMMAND, "--images", "x", "--out", "o")
    save_sample(fashion_checkpoint, "x/a.png", 1)
    assert "another run" in cli_error(*FAST_COMMAND, "--images", "x", "--out", "o")


def test_mismatched_shape_requires_resize(cli, cli_error):
    Image.new("RGB", (60, 40), "grey").save("big.png")
    assert re.search(
        "60 × 40 .* 28 × 28: pass --resize", cli_error(*FAST_COMMAND, "--images", "big.png")
    )
    Image.new("RGB", (28, 28), "orange").save("colour.png")
    assert "in colour but the classifier takes grey" in cli_error(
        *FAST_COMMAND, "--images", "colour.png"
    )
    cli(*FAST_COMMAND, "--images", "big.png", "--resize", "--out", "o")
    assert (read_png(Path("o", read_results(Path("o"))[0]["reference"])) == 128 / 255).all()


def test_failures_are_reported_with_reasons(cli):
    stdout = cli(*FAST_COMMAND, "--steps", 1, "--extra-steps", 0, "--limit", 2, "--out", "o")
    assert "0/2" in stdout
    assert [(r["valid"], "below 0.99" in r["reason"]) for r in read_results(Path("o"))] == [
        ("False", True)
    ] * 2


def test_replacing_results_requires_overwrite(cli, cli_error):
    cli(*FAST_COMMAND, "--limit", 3, "--out", "o")
    cli(*FAST_COMMAND, "--limit", 3, "--out", "o")
    Path("o/notes.txt").write_text("user notes")
    assert "--overwrite" in cli_error(*FAST_COMMAND, "--limit", 2, "--out", "o")
    assert len(read_results(Path("o"))) == 3

    cli(*FAST_COMMAND, "--limit", 2, "--out", "o", "--overwrite")
    assert len(list(Path("o/references").iterdir())) == 2
    assert Path("o/notes.txt").read_text() == "user notes"


def test_user_config_is_not_overwritten(cli_error):
    Path("config.yaml").write_text("limit: 2")
    assert "config.yaml" in cli_error(*FAST_COMMAND, "--out", ".")
    assert Path("config.yaml").read_text() == "limit: 2"


def test_class_names_are_escaped(cli, fashion_checkpoint):
    classes = ["=1+1", r"$\oops{$", *fashion_checkpoint.classes[2:]]
    checkpoints.save(dataclasses.replace(fashion_checkpoint, classes=classes), "odd")
    cli(*FAST_COMMAND, "--checkpoint", "odd", "--target", classes[1], "--out", "a")
    cli(*FAST_COMMAND, "--checkpoint", "odd", "--target", 0, "--out", "b")
    assert read_results(Path("a"))[0]["target"] == classes[1]
    assert read_results(Path("b"))[0]["target"] == "'=1+1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--target Hat", "unknown class 'Hat': use one of T-shirt/top, Trouser"),
        ("--target 10", "an index from 0 to 9"),
        ("--alpha 1.2", "alpha must be in [0, 1], got 1.2"),
        ("--alpha -0.1", "alpha must be in [0, 1], got -0.1"),
        ("--checkpoint nowhere", "no checkpoint nowhere: give a folder that train.py finished"),
        ("--images missing.png", "no file or folder missing.png"),
        ("--images .", "holds no images"),
        ("--limit 201", "only 200 images"),
        ("--method magic", "is unknown: use one of wachter"),
        ("--colour red", "unrecognized arguments: --colour"),
    ],
)
def test_invalid_arguments_fail_without_output(cli_error, arguments, message):
    assert message in cli_error("generate", *arguments.split())
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("method", "graph_count"), [("joint", 1), ("class", 2)])
def test_face_builds_each_graph_once_for_all_chunks(
    cli, stripes_directory, monkeypatch, method, graph_count
):
    fast_flags = ("--classifier.epochs", 8, "--oracle.architecture", "none", "--denoiser.epochs", 0)
    cli("train", "--data", "stripes", *fast_flags, "--out", "c")
    build_calls, both_ways = [], Edges.to_undirected
    monkeypatch.setattr(
        Edges, "to_undirected", lambda edges: build_calls.append(1) or both_ways(edges)
    )
    options = ["--method", method, "--alpha", 0.5, "--search", "face", "--images", "stripes"]
    options += ["--limit", 20, "--rows", 1, "--batch-size", 1, "--evidence", "false"]
    cli("generate", "--checkpoint", "c", *options, "--out", "o")
    assert len(build_calls) == graph_count
