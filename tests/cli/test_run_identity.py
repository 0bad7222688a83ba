"""A results directory holds one run, identified by content, and never loses an input."""

import csv
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from conftest import read_results, save_image
from tiny_inputs import (
    FAST_FLAGS,
    GENERATE,
    METHOD_SOURCE,
    MODEL_FLAGS,
    MODEL_OPTIONS,
    MODEL_SOURCE,
    create_pixels,
    read_files,
    write_classes,
    write_model_and_image,
)

import cfimg
from cfimg import registry
from cfimg.cli import main

COMMAND = (*GENERATE, "--images", "inputs", "--method", "mine.py:method", "--out", "out")
PLUGIN_SOURCE = """
from dataclasses import dataclass
import cfimg

@dataclass(frozen=True)
class BandOptions(cfimg.Options):
    band: int = cfimg.option(6, "added brightness", label="band {}")

@cfimg.register_method("dct", title="DCT", options=BandOptions)
def dct(problem):
    return cfimg.Solution(problem.references + 0.4 + problem.options.band / 100)
"""
INTERRUPTED_METHOD = """
import os, shutil
seen = []
def method(model, references, targets):
    seen.extend(references)
    if len(seen) > int(os.environ.get("INTERRUPT_AFTER_IMAGES", 100)):
        shutil.copytree("out", "killed")  # the state that SIGKILL would leave
        raise KeyboardInterrupt
    return references * 0 + LEVEL
"""


@pytest.fixture(autouse=True)
def unload_user_code(isolated_environment):
    """Yield a function that removes the test's modules and methods, as a new process would."""
    methods, directory = dict(registry.METHODS), Path.cwd()

    def unload_modules():
        registry.METHODS.clear()
        registry.METHODS.update(methods)
        for name in ("net", "mine", "helper", "helper.levels", "dct"):
            sys.modules.pop(name, None)
        for bytecode_directory in list(directory.rglob("__pycache__")):
            shutil.rmtree(bytecode_directory)

    unload_modules()
    write_model_and_image()
    yield unload_modules
    unload_modules()


def replace_text(name, old, new):
    """Edit a file and keep its modification time, so that only its content differs."""
    path = Path(name)
    status = path.stat()
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_changed_content_is_another_run(cli, cli_error, unload_user_code):
    Path("helper.py").write_text("LEVEL = 1.0\n")
    Path("dct.py").write_text(PLUGIN_SOURCE)
    Path("mine.py").write_text("from helper import LEVEL\n" + METHOD_SOURCE.replace("1", "LEVEL"))
    Path("net.py").write_text(MODEL_SOURCE.replace("60", "60 * torch.load('scale.pt')"))
    torch.save(torch.tensor(1.0), "scale.pt")
    command = (*COMMAND, "--plugins", "dct")
    cli(*command)
    expected, sources = read_files("out"), {p: p.read_bytes() for p in Path().glob("*.p[yt]")}
    sources[Path("inputs/a.png")] = Path("inputs/a.png").read_bytes()
    edits = {
        "model": lambda: replace_text("net.py", "0.5", "0.4"),
        "method": lambda: replace_text("mine.py", "LEVEL - ", "LEVEL * "),
        "helper": lambda: replace_text("helper.py", "1.0", "0.9"),
        "plugin": lambda: replace_text("dct.py", "0.4", "0.5"),
        "weights": lambda: torch.save(torch.tensor(2.0), "scale.pt"),
        "image": lambda: save_image("inputs/a.png", create_pixels(41)),
    }
    for name, edit in edits.items():
        edit()
        unload_user_code()
        assert "another run" in cli_error(*command), name
        for path, content in sources.items():
            path.write_bytes(content)
    assert read_files("out") == expected
    unload_user_code()
    cli(*command)  # the same content with new modification times is the same run
    assert read_files("out")["results.csv"] == expected["results.csv"]


@pytest.mark.parametrize(
    ("statement", "path"),
    [
        ("from helper.levels import LEVEL", "helper/levels.py"),  # a namespace package
        ("import importlib; LEVEL = importlib.import_module('helper').LEVEL", "helper.py"),
    ],
)
def test_edited_indirect_import_is_another_run(cli, cli_error, unload_user_code, statement, path):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("LEVEL = 1.0\n")
    Path("mine.py").write_text(f"{statement}\n{METHOD_SOURCE.replace('1', 'LEVEL')}")
    cli(*COMMAND)
    replace_text(path, "1.0", "0.9")
    unload_user_code()
    assert "another run" in cli_error(*COMMAND)


def test_edited_method_does_not_resume(cli, cli_error, capsys, monkeypatch, unload_user_code):
    write_classes("inputs", 3)
    command = [*map(str, COMMAND), "--batch-size", "1"]
    Path("mine.py").write_text(INTERRUPTED_METHOD.replace("LEVEL", "1.0"))
    with monkeypatch.context() as patch:
        patch.setenv("INTERRUPT_AFTER_IMAGES", "6")
        assert main(command) == 130
    assert read_files("out/counterfactuals")
    replace_text("mine.py", "1.0", "0.8")
    unload_user_code()
    capsys.readouterr()
    assert "another run" in cli_error(*command)
    cli(*command, "--overwrite")
    images = read_files("out/counterfactuals")
    assert (len(images), len(set(images.values()))) == (7, 1)


@pytest.mark.parametrize("error", ["KeyboardInterrupt", "OSError('disk full')"])
def test_failed_overwrite_keeps_earlier_results(cli, monkeypatch, error):
    cli(*COMMAND)
    expected = read_files("out")
    write_classes("inputs", 3)
    source = INTERRUPTED_METHOD.replace("LEVEL", "1.0").replace("KeyboardInterrupt", error)
    Path("mine.py").write_text(source)
    monkeypatch.setenv("INTERRUPT_AFTER_IMAGES", "6")
    assert main([*map(str, COMMAND), "--batch-size", "1", "--overwrite"]) in (2, 130)
    assert read_files("out") == read_files("killed") == expected
    monkeypatch.delenv("INTERRUPT_AFTER_IMAGES")
    cli(*COMMAND, "--batch-size", 1, "--overwrite", "--out", "killed")
    assert len(read_results(Path("killed"))) == len(read_files("killed/counterfactuals")) == 7


def test_inputs_inside_output_raise(cli, cli_error):
    cli(*COMMAND)
    expected = read_files("out")
    (path,) = Path("out/counterfactuals").rglob("*.png")
    Path("link.png").symlink_to(path)
    for name in (path, path.resolve(), "link.png"):
        assert "--out" in cli_error(*GENERATE, "--images", name, "--out", "out", "--overwrite")
    result = cfimg.explain("net.py:make", path, method=lambda model, x, y: 1 - x, **MODEL_OPTIONS)
    with pytest.raises(cfimg.CfimgError, match="would replace"):
        cfimg.save(result, "out", overwrite=True)
    assert read_files("out") == expected


def test_audit_keeps_input_inside_output(cli, cli_error):
    write_classes("set", 20)
    command = ("audit", *MODEL_FLAGS, "--classes", "dark", "light", "--source", "dark")
    cli(*command, "--images", "set", "--out", "out")
    expected = read_files("out")
    Path("set/dark/0.png").unlink()
    Path("set/dark/0.png").symlink_to(Path("out/findings.png").resolve())
    assert "would replace" in cli_error(*command, "--images", "set", "--out", "out", "--overwrite")
    assert read_files("out") == expected


def write_sweep(images):
    flags = [*MODEL_FLAGS, *FAST_FLAGS, "--method", "mine.py:method"]
    spec = {"program": "generate.py", "method": "grid", "metric": {"name": "l2"}}
    spec["command"] = ["${program}", *map(str, flags), "${args}"]
    spec["parameters"] = {"images": {"values": [str(images)]}}
    Path("sweep.yaml").write_text(yaml.safe_dump(spec))


def test_sweep_keeps_input_inside_output(cli, cli_error):
    write_sweep("inputs")
    cli("sweep", "sweep.yaml", "--out", "out")
    expected = read_files("out")
    (path,) = Path("out/trials").glob("*/counterfactuals/*/*.png")
    write_sweep(path)
    assert "would replace" in cli_error("sweep", "sweep.yaml", "--out", "out", "--overwrite")
    write_sweep("missing.png")
    assert "missing.png" in cli_error("sweep", "sweep.yaml", "--out", "out", "--overwrite")
    assert read_files("out") == expected


@pytest.mark.parametrize("has_title_column", [True, False])
def test_export_separates_plugin_settings(cli, unload_user_code, has_title_column):
    Path("dct.py").write_text(PLUGIN_SOURCE)
    flags = ("--plugins", "dct", "--method", "dct", "--band", 6, 10)
    cli(*GENERATE, "--images", "inputs", *flags, "--out", "out")
    unload_user_code()
    if not has_title_column:  # as version 0.3.0 wrote it
        rows = [{k: v for k, v in row.items() if k != "title"} for row in read_results(Path("out"))]
        with Path("out/results.csv").open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, [*rows[0]])
            writer.writeheader()
            writer.writerows(rows)
    cli("export", "out", "--out", "table.md")
    lines = Path("table.md").read_text("utf-8").splitlines()
    titles = [line.split("|")[1] for line in lines if "dct" in line.lower()]
    assert len(titles) == 2
    assert ("6" in titles[0], "10" in titles[1]) == (True, True)


@pytest.mark.parametrize(("value", "expected_target"), [(None, "other"), ("None", "None")])
def test_agent_null_differs_from_string(cli, monkeypatch, value, expected_target):
    parameters = {"wandb_version": 1, "target": {"value": value}}
    Path("parameters.yaml").write_text(json.dumps(parameters))
    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", "parameters.yaml")
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "run")
    cli(*COMMAND, "--classes", "None", "other", "--target=None", "--wandb.mode", "disabled")
    (row,) = read_results(Path("out/sweep/run"))
    assert row["target"] == expected_target
