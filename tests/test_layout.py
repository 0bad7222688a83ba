"""Imports follow the layer order, and the commands avoid slow imports at startup."""

import ast
import graphlib
import subprocess
import sys

import pytest
from conftest import ROOT

LAYERS = "cli sweep paper training checkpoints api targets ranges calibration"
LAYERS += " report metrics record outliers"
LAYERS += " edits methods search objectives priors domains models data causal linear recipes"
LAYERS += " registry tracking options runtime migrations errors"
LAYERS = LAYERS.split()


def get_layer(name):
    return "api" if name in ("explainer", "result") else name


def find_imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_follow_layers_and_only_training_imports_lightning():
    for path in set((ROOT / "cfimg").rglob("*.py")) - {ROOT / "cfimg/__init__.py"}:
        layer = get_layer(path.relative_to(ROOT / "cfimg").parts[0].removesuffix(".py"))
        for name in find_imports(path):
            package, _, rest = name.partition(".")
            assert (
                "lightning" not in package or layer == "training" or path.stem == "distributed"
            ), path
            if package == "cfimg":
                assert LAYERS.index(get_layer(rest.split(".")[0])) >= LAYERS.index(layer), (
                    path,
                    name,
                )


def test_modules_have_no_import_cycle():
    paths = set((ROOT / "cfimg").rglob("*.py")) - {ROOT / "cfimg/__init__.py"}
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
    }
    graph = {
        module: {
            name if name in modules else name.rpartition(".")[0] for name in find_imports(path)
        }
        for module, path in modules.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= modules.keys()


def find_loaded_modules(script, *arguments):
    command = [sys.executable, "-X", "importtime", ROOT / script, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.split("|")[-1].strip() for line in process.stderr.splitlines()}


@pytest.mark.parametrize("script", ["train.py", "generate.py"])
def test_help_does_not_import_torch(script):
    loaded = find_loaded_modules(script, "--help")
    assert "cfimg.options" in loaded
    assert not loaded & {"torch", "numpy", "matplotlib"}


def test_explaining_does_not_import_lightning():
    loaded = find_loaded_modules("generate.py", "--limit", "1")
    assert "torch" in loaded
    assert not loaded & {"pytorch_lightning", "torchvision", "wandb"}
