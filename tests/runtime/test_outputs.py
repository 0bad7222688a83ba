"""Output directories: file ownership, locking, and exclusion of results from datasets."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, load_splits, read_results, save_image
from hypothesis import given
from hypothesis import strategies as st

import cfimg
from cfimg import checkpoints
from cfimg.cli import main
from cfimg.runtime.outputs import DirectoryLockedError, OutputDirectory

RELEASED = ROOT / "tests/released"
GENERATE = ("generate", "--method", "joint", "--alpha", 0.5, "--limit", 1, "--evidence", "false")
SWEEP = "{program: generate.py, method: grid, parameters: {limit: {value: 1}, method: {value: vae}"


def write_user_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("user content")
    return lambda: [Path(name).read_text() for name in names] == ["user content"] * len(names)


def list_visible_files(directory):
    paths = (path.relative_to(directory) for path in Path(directory).rglob("*") if path.is_file())
    return {path.as_posix() for path in paths if not path.parts[0].startswith(".")}


NAMES = st.sampled_from(["a", "b", "sub/c"])


@given(st.lists(st.tuples(st.sampled_from(["user", "run 1", "run 2"]), NAMES), max_size=12))
def test_any_write_order_keeps_user_files_and_one_run(events):
    with tempfile.TemporaryDirectory(dir=".") as name:
        path, authors = Path(name), {}
        for index, (author, file) in enumerate(events):
            content = f"{author} {index}".encode()
            if author == "user":
                (path / file).parent.mkdir(exist_ok=True)
                (path / file).write_bytes(content)
                authors[file] = content
                continue
            directory = OutputDirectory(path, "job", author, overwrite=True)
            earlier_authors = authors
            authors = {k: v for k, v in authors.items() if v.startswith((b"user", content[:5]))}
            with directory.acquire_lock(), suppress(cfimg.CfimgError):
                directory.reset_for_run()
                try:
                    directory.write_files({file: content})
                    directory.commit_run()
                except cfimg.CfimgError:
                    authors = earlier_authors  # a failed run deletes nothing
                    raise
                assert not authors.get(file, b"").startswith(b"user")
                authors[file] = content
        assert {file: (path / file).read_bytes() for file in list_visible_files(path)} == authors


def test_overwriting_results_keeps_user_files(cli, cli_error):
    cli(*GENERATE, "--limit", 2, "--alpha", 0.7, "--out", "o")
    user_files = [
        "references/20240101-scan.png",
        "counterfactuals/joint-0.5/00009-x.png",
        "notes.txt",
    ]
    are_intact = write_user_files(*(f"o/{name}" for name in user_files), "o/.x.1.partial")
    assert "pass --overwrite" in cli_error(*GENERATE, "--out", "o")
    cli(*GENERATE, "--out", "o", "--overwrite")
    cli(*GENERATE, "--out", "fresh")
    assert are_intact()
    assert list_visible_files("o") == {*list_visible_files("fresh"), *user_files}


def test_results_without_a_manifest_are_never_replaced(cli_error):
    shutil.copytree(RELEASED / "folders/results", "o")
    before = list_visible_files("o")
    assert "never replaced" in cli_error(*GENERATE, "--out", "o", "--overwrite")
    assert list_visible_files("o") == before


@pytest.mark.parametrize("name", ["config.yaml", "results.csv", "grid.png"])
@pytest.mark.parametrize("earlier", [False, True])
def test_user_file_with_output_name_raises(cli, cli_error, name, earlier):
    if earlier:
        cli(*GENERATE, "--out", "o")
    are_intact, before = write_user_files(f"o/{name}"), list_visible_files("o")
    assert f"o/{name} was not written by cfimg" in cli_error(*GENERATE, "--out", "o", "--overwrite")
    assert are_intact()
    assert list_visible_files("o") == before


def test_overwriting_checkpoint_keeps_other_files(cli, fashion_checkpoint, mnist_checkpoint):
    checkpoints.save(mnist_checkpoint, "ck")
    are_intact = write_user_files("ck/classifier-20261231.safetensors")
    checkpoints.save(fashion_checkpoint, "ck", overwrite=True)
    assert len(list(Path("ck").glob("classifier-*"))) == 2
    for seed in (0, 1):
        cli(*GENERATE, "--checkpoint", "ck", "--out", "ck", "--seed", seed, "--overwrite")
    assert are_intact()
    assert cfimg.load("ck").classes == fashion_checkpoint.classes


def test_overwriting_sweep_keeps_user_files(cli, cli_error):
    cli("sweep", RELEASED / "folders/s.yaml", "--out", "o")
    are_intact = write_user_files("o/trials/0000/notes.txt", "o/trials/0007/mine.png")
    Path("s.yaml").write_text(SWEEP + "}}")
    assert "pass --overwrite" in cli_error("sweep", "s.yaml", "--out", "o")
    cli("sweep", "s.yaml", "--out", "o", "--overwrite")
    assert are_intact()
    assert [path.name for path in Path("o/trials/0000/counterfactuals").iterdir()] == ["vae"]


@pytest.mark.parametrize(
    "second",
    [(*GENERATE, "--target", 3), ("train", "--data", "stripes"), ("sweep", "s.yaml")],
    ids=lambda command: command[0],
)
def test_concurrent_command_in_same_directory_fails(
    cli, capsys, monkeypatch, stripes_directory, second
):
    Path("s.yaml").write_text(SWEEP + "}}")
    explain, outcomes = cfimg.Explainer.explain, []

    def explain_during_second_command(*arguments, **options):
        outcomes.append(
            (main([*map(str, second), "--out", "o", "--overwrite"]), capsys.readouterr().err)
        )
        return explain(*arguments, **options)

    monkeypatch.setattr(cfimg.Explainer, "explain", explain_during_second_command)
    cli(*GENERATE, "--target", 8, "--out", "o")
    assert [(status, "another cfimg command" in line) for status, line in outcomes] == [(2, True)]
    assert read_results(Path("o"))[0]["target"] == "Bag"


def test_lock_admits_only_other_shards_of_same_run():
    with OutputDirectory(Path("o"), "sweep", "a").acquire_lock("0of2"):
        with OutputDirectory(Path("o"), "sweep", "a").acquire_lock("1of2"):
            pass
        for run, shard in (("a", "0of2"), ("b", "1of2")):
            with (
                pytest.raises(DirectoryLockedError),
                OutputDirectory(Path("o"), "sweep", run).acquire_lock(shard),
            ):
                pass


@pytest.mark.parametrize("out", ["stripes", "stripes/down", "stripes/down/out", "stripes/out"])
def test_results_inside_dataset_do_not_change_it(cli, stripes_directory, out):
    before = load_splits("stripes")
    cli(*GENERATE, "--out", out)
    after = load_splits("stripes")
    assert (after.classes, after.compute_train_digest(), after.skipped) == (
        before.classes,
        before.compute_train_digest(),
        [],
    )


def test_legacy_results_inside_dataset_do_not_change_it(stripes_directory):
    before = load_splits("stripes").compute_train_digest()
    shutil.copytree(RELEASED / "folders/results", "stripes/down", dirs_exist_ok=True)
    assert load_splits("stripes").compute_train_digest() == before


def test_changed_image_is_detected_and_moved_data_loads(cli, cli_error):
    pixels = np.random.default_rng(0).integers(256, size=(2, 400, 6, 6), dtype="u1")
    for split, count in (("train", 400), ("test", 3)):
        for label, index in np.ndindex(2, count):
            save_image(f"d/{split}/{label}/{index}.png", pixels[label, index])
    training_flags = (
        "--classifier.epochs",
        1,
        "--oracle.architecture",
        "none",
        "--denoiser.epochs",
        0,
    )
    cli("train", "--data", "d", *training_flags, "--out", "ck")
    generate = (*GENERATE, "--checkpoint", "ck", "--extra-steps", 0, "--limit", 6, "--out")
    cli(*generate, "o")
    save_image("d/test/1/2.png", pixels[0, 9])
    assert "from another run" in cli_error(*generate, "o")

    Path("d").rename("moved")
    assert "say where they are with --data" in cli_error(*generate, "p")
    cli(*generate, "p", "--data", "moved")
    checkpoint = cfimg.load("ck")
    for position in checkpoint.load_data(data_path="moved").train.positions[:4].tolist():
        save_image(f"moved/train/0/{sorted(map(str, range(400)))[position]}.png", pixels[1, 0])
        with pytest.raises(cfimg.CfimgError, match="not those that the checkpoint was trained on"):
            checkpoint.load_data(data_path="moved")
