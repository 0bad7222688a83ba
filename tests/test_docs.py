"""The examples in the docs run, and their links resolve."""

import json
import re
import shlex
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from conftest import ROOT, create_stripes, read_results, save_image

import cfimg
from cfimg import checkpoints, registry
from cfimg.runtime.files import get_data_root

DATA = get_data_root()  # the user's real data root, which other tests do not use
DOWNLOAD_PREFIX = "timm/"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/tables.md"])
def test_python_examples_run(page, monkeypatch):
    if "tables" in page:
        if not all((DATA / "tabular" / f).exists() for f in ("german_credit.csv", "lucas0.csv")):
            pytest.skip("the tables have not been downloaded")
        monkeypatch.setenv("CFIMG_DATA", str(DATA))
    namespace = {}
    for block in read_code_blocks(page, "python"):
        exec("" if DOWNLOAD_PREFIX in block else block, namespace)
        assert DOWNLOAD_PREFIX in block or namespace["result"].valid.all()


def test_shortcut_example_finds_planted_tag(cli):
    setup_code, check_code = read_code_blocks("docs/shortcut.md", "python")
    exec(setup_code, {})
    for command in read_code_blocks("docs/shortcut.md", "sh")[0].splitlines():
        cli(*shlex.split(command)[1:])
    exec(check_code, namespace := {})
    assert namespace["finding"].region[:4, :4].sum() > namespace["finding"].region.sum() / 2


@pytest.mark.slow
def test_notebook_runs_and_shows_images(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(Path.cwd()))
    notebook = nbclient.execute(nbformat.read(ROOT / "examples/tour.ipynb", 4), timeout=200)
    outputs = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert sum("image/png" in data or "<img" in data.get("text/html", "") for data in outputs) == 3
    assert len(read_results(Path("out/tour"))) == 16


@pytest.mark.slow
def test_pretrained_model_examples_run():
    save_image("dog.jpg", create_stripes("down", 0, (300, 400)))
    for block in read_code_blocks("README.md", "python") + read_code_blocks(
        "docs/python.md", "python"
    ):
        if DOWNLOAD_PREFIX in block:
            exec(block, namespace := {"cfimg": cfimg})
            assert namespace["result"].valid.all()


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture
def unload_plugins(monkeypatch):
    """Write the three plugins of extending.md, and yield a function that unregisters them."""
    registries = {name: getattr(registry, name) for name in ("METHODS", "SEARCHES", "PARTS")}
    before = {name: dict(specs) for name, specs in registries.items()}

    def unload_plugins():
        for name, specs in registries.items():
            specs.clear()
            specs.update(before[name])
        for name in ("signed", "scaled", "stride"):
            sys.modules.pop(name, None)

    for name, code in zip(
        ("signed", "scaled", "stride"),
        read_code_blocks("docs/extending.md", "python"),
        strict=False,
    ):
        Path(f"{name}.py").write_text(code, "utf-8")
        assert len(code.splitlines()) <= 40
    yield unload_plugins
    unload_plugins()


def test_plugin_method_and_search_work_in_python(unload_plugins, monkeypatch, fashion_checkpoint):
    monkeypatch.syspath_prepend(Path.cwd())
    exec(read_code_blocks("docs/extending.md", "python")[3], namespace := {})
    result, logits = (
        namespace["result"],
        (fashion_checkpoint.samples.images * (0.98 / 255) + 0.01).logit(),
    )
    assert result.valid.all()
    assert (result.settings["power"], result.settings["stride"]) == (0.5, 0.3)
    expected = logits.flatten(1).var(0, correction=0) + 0.1
    assert namespace["prior"]["spread"]["variance"] == pytest.approx(expected, rel=1e-3)
    with pytest.raises(cfimg.CfimgError, match=r"needs a posterior.*'scaled' does not have"):
        cfimg.explain(fashion_checkpoint.model, result.images, method="scaled", search="sample")


def test_documented_plugin_is_minimal_and_valid(unload_plugins, cli):
    code = Path("signed.py").read_text("utf-8")
    assert len(code.splitlines()) <= 25
    assert "from cfimg" not in code
    assert not re.search(r"cfimg\.[a-z_]+\.|\._", code)  # no submodule, and no private name
    cli("generate", "--plugins", "signed.py", "--method", "signed", "--limit", 2, "--out", "out")
    assert [row["valid"] for row in read_results(Path("out"))] == ["True"] * 2


def test_plugins_work_in_commands_sweep_and_report(
    unload_plugins, cli, cli_error, stripes_directory
):
    stripes_directory.rename("my_images")
    train, generate = map(shlex.split, read_code_blocks("docs/extending.md", "sh")[0].splitlines())
    cli(*train[1:], "--denoiser.epochs", 0, "--oracle.epochs", 1, "--classifier.epochs", 8)
    cli(*generate[1:], "--limit", 2)
    assert [row["power"] for row in read_results(Path("out"))] == ["0.25", "0.25", "0.5", "0.5"]
    assert "Scaled, power 0.25" in Path("out/report.html").read_text("utf-8")

    unload_plugins()
    checkpoints.save(cfimg.load("mine"), "copy")
    assert list(cfimg.load("copy").prior["spread"]) == ["variance"]
    assert "'scaled' is unknown" in cli_error(
        "generate", "--checkpoint", "copy", "--method", "scaled"
    )
    assert "scaled" not in sys.modules
    cli("generate", "--config", "out/config.yaml", "--out", "again")
    assert read_results(Path("again")) == read_results(Path("out"))

    unload_plugins()
    fixed = {"plugins": "scaled.py", "checkpoint": "mine", "method": "scaled", "limit": 1}
    parameters = {k: {"value": v} for k, v in fixed.items()} | {"power": {"values": [0.1, 1]}}
    spec = {"program": "generate.py", "method": "grid", "parameters": parameters}
    Path("s.yaml").write_text(json.dumps(spec))
    assert "2 of 2 trials are finished" in cli("sweep", "s.yaml", "--out", "sweep")
    assert "Scaled, power 0.1" in Path("sweep/report.html").read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
