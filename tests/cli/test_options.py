"""Every option takes effect or raises, and none can exhaust memory."""

import json
import shutil
from functools import cache, partial
from pathlib import Path
from typing import get_args

import pytest
import yaml
from conftest import ROOT, create_stripes, read_results, save_image

from cfimg import CfimgError
from cfimg.cli import main
from cfimg.cli.parsing import get_leaf_fields, parse_options
from cfimg.cli.schema import add_registry_options
from cfimg.options import GenerateOptions, SweepOptions, TrainOptions

OPTION_CLASSES = {"generate": GenerateOptions, "train": TrainOptions}
FIELDS = {
    command: get_leaf_fields(add_registry_options(options_class)())
    for command, options_class in OPTION_CLASSES.items()
}
BASE_FLAGS = {
    "generate": "--method wachter --limit 2 --target random --evidence no --steps 3",
    "train": "--data stripes --classifier.epochs 1 --oracle.architecture none --denoiser.epochs 0",
}
# Test values for options where the generic value of their type is unsuitable.
TEST_VALUES = {
    "checkpoint": "mnist",
    "factory": "some:code",
    "data": "nowhere",
    "images": "one.png",
    "target": "Bag",
    "method": "vae",
    "search": "dice",
    "plugins": "nowhere",
    "frozen": "one.png",
    "figure_config": "nowhere",
    "device": "cuda:99",
    "labels": "nowhere.csv",
    "classes": "down across",
    "finding": "down",
    "size": "8",
    "crop": "0.5",
    "intensity": "0 99",
    "keep": "mnist",
    "classifier.architecture": "mlp",
    "oracle.architecture": "mlp",
    "classifier.weights": "nowhere.pt",
    "check.method": "vae",
    "evidence": "true",
    "rows": "1",
    "steps": "6",
    "probes": "0",
    "extra_steps": "0",
    "model": "timm/nothing",
    "source": "Bag",
    "full_size": "false",
    "prior.iterations": "1",
}
# These set the output path, batching or permissions, and do not change the results.
RESULT_NEUTRAL_OPTIONS = {
    "out",
    "overwrite",
    "batch_size",
    "chunk_size",
    "wandb.mode",
    "wandb.media",
}
RESULT_NEUTRAL_OPTIONS |= {"classifier.patience"}  # see test_early_stopping_restores_best_epoch


def get_non_default_value(name, field, default):
    value_type = (get_args(field.type) or [field.type])[0]
    choices = [choice for choice in field.metadata.get("choices", ()) if choice != default]
    generic_value = {bool: "true", int: 3, float: 0.25, str: "other"}[value_type]
    return TEST_VALUES.get(name, str(choices[-1] if choices else generic_value)).split()


def collect_outputs(command, *flags):
    """Return the run's output files except its saved options, or None if the command fails."""
    shutil.rmtree("o", ignore_errors=True)
    if main([command, *BASE_FLAGS[command].split(), *flags, "--out", "o"]):
        return None
    files = {path: path.read_bytes() for path in Path("o").rglob("[!.]*.*") if path.is_file()}
    if manifest := files.pop(Path("o/checkpoint.json"), None):
        files["record"] = [json.loads(manifest)[key] for key in ("classes", "preprocessing")]
    return {k: v for k, v in files.items() if not str(k).endswith(("config.yaml", ".jsonl"))}


@pytest.mark.parametrize("command", OPTION_CLASSES)
def test_each_option_changes_output_or_raises(command, stripes_directory, capsys):
    save_image("one.png", create_stripes("down", 0, (28, 28)))
    collect_baseline, ineffective_names = cache(partial(collect_outputs, command)), []
    for name in FIELDS[command].keys() - RESULT_NEUTRAL_OPTIONS:
        # Any --vae option enables the VAE, so the baseline of those options must train one too.
        flags = ("--vae.epochs", "1") if name.startswith("vae.") else ()
        baseline = collect_baseline(*flags)
        assert baseline
        capsys.readouterr()
        outputs = collect_outputs(
            command, *flags, f"--{name}", *get_non_default_value(name, *FIELDS[command][name])
        )
        assert outputs is not None or len(capsys.readouterr().err.splitlines()) == 1
        ineffective_names += [name] * (outputs == baseline)
    assert not ineffective_names


@pytest.mark.parametrize("options_class", [*OPTION_CLASSES.values(), SweepOptions])
def test_integer_options_are_bounded(options_class, cli_error):
    command = next(
        (name for name in OPTION_CLASSES if OPTION_CLASSES[name] is options_class), "sweep"
    )
    for name, (field, _) in get_leaf_fields(add_registry_options(options_class)()).items():
        if int in (field.type, *get_args(field.type)) and name != "seed":
            assert cli_error(command, *["alpha"] * (command == "sweep"), f"--{name}", 10**12)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "--search spheres --draws 1000000000000",
            "draws must be in [1, 65536], got 1000000000000",
        ),
        ("--search spheres --draws 60000 --count 900", "lower count and draws"),
        ("--search dice --count 50000 --limit 1", "lower count"),
        ("--steps 1000000000000", "steps must be in [1, 100000]"),
    ],
)
def test_oversized_search_options_raise(cli_error, arguments, message):
    assert message in cli_error("generate", *arguments.split())


def test_saved_config_reproduces_rows(cli):
    directory = ROOT / "tests/released/folders/results"
    cli("generate", "--config", directory / "config.yaml", "--out", "o")
    for expected, actual in zip(read_results(directory), read_results(Path("o")), strict=True):
        assert [actual[k] for k in ("input", "target", "valid")] == [
            expected[k] for k in ("input", "target", "valid")
        ]
        # The current search takes fewer steps, and may end at another local optimum.
        assert 0.75 < float(actual["distance"]) / float(expected["distance"]) < 1.1


def test_unused_option_in_user_config_raises():
    Path("a.yaml").write_text(yaml.safe_dump({"resize": True}))
    with pytest.raises(CfimgError, match="--resize has no effect without --images"):
        parse_options(GenerateOptions, "", ["--config", "a.yaml"])
