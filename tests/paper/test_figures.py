import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from conftest import ROOT, read_png

from cfimg.cli import figures
from cfimg.paper.comparison_figures import choose_references, draw_comparison_figure
from cfimg.paper.posteriors import compute_panel_posterior, draw_posteriors
from cfimg.runtime.files import get_bundled_path


def load_figure_config(number):
    return yaml.safe_load(
        (get_bundled_path("configs") / f"figures/figure{number}.yaml").read_bytes()
    )


def test_figure_all_skips_untrained_figures(cli, cli_error):
    output = cli("generate", "--figure", "all", "--steps", 5)
    expected = {f"figure{number}.{suffix}" for number in "1245" for suffix in ("png", "pdf")}
    assert {path.name for path in Path("figures").glob("[!.]*")} == expected
    assert all(read_png(path).std() > 0.05 for path in Path("figures").glob("*.png"))
    assert "cfimg train --config cats_vs_dogs" in output
    assert "cfimg train --config cats_vs_dogs" in cli_error("generate", "--figure", 6)
    assert "survey of people" in cli_error("generate", "--figure", 3)
    assert "--alpha has no effect on figure 2" in cli_error(
        "generate", "--figure", 2, "--alpha", 0.5
    )


def test_figure_is_reproducible_and_needs_overwrite(cli, cli_error):
    arguments = ("generate", "--figure", 5, "--search", "paper-adam", "--steps", 3, "--out", "o")
    cli(*arguments)
    first = {path: path.read_bytes() for path in Path("o").glob("figure5-paper-adam.*")}
    cli(*arguments)
    assert "--overwrite" in cli_error(*arguments, "--seed", 1)
    assert [path.read_bytes() == content for path, content in first.items()] == [True, True]


def test_committed_figures_are_replaced_without_overwrite(cli, monkeypatch):
    """Each committed file must match its manifest, and each manifest its bundled config."""
    write_files = figures._write_files

    def write_without_rendering(name, extensions, render_files, config, options):
        write_files(name, extensions, lambda: [b"new", b"new"], config, options)

    monkeypatch.setattr(figures, "_write_files", write_without_rendering)
    shutil.copytree(ROOT / "figures", "figures", ignore=shutil.ignore_patterns("figure6*"))
    paths = [*Path("figures").glob("figure*"), *Path("figures").glob("table*")]
    for figure in ("all", "table1"):
        cli("generate", "--figure", figure)
    for figure in (2, 5):
        cli("generate", "--figure", figure, "--search", "paper-adam")
    assert {path.read_bytes() for path in paths} == {b"new"}


@pytest.mark.parametrize(("number", "name"), [(2, "fashion_checkpoint"), (5, "mnist_checkpoint")])
def test_references_are_distinct_and_of_source_class(number, name, request):
    checkpoint, config = request.getfixturevalue(name), load_figure_config(number)
    images, targets = choose_references(config, checkpoint)
    sources = checkpoint.classifier(images / 255).argmax(1)
    class_pairs = [
        [checkpoint.classes[s], checkpoint.classes[t]]
        for s, t in zip(sources, targets, strict=True)
    ]
    assert class_pairs == [[str(name) for name in pair] for pair in config["pairs"]]
    assert len(torch.unique(images, dim=0)) == len(images)


def test_comparison_figure_marks_failures_and_draws_maps(mnist_checkpoint):
    config = load_figure_config(5) | {
        "search": "paper-adam",
        "steps": {"paper-adam": 1},
        "maps": True,
    }
    canvas = draw_comparison_figure(config, mnist_checkpoint, "cpu").axes[0]
    texts = [text.get_text() for text in canvas.texts]
    assert len(canvas.images) == 8 * (1 + 2 * 4)
    assert sum("✗ p =" in text for text in texts) == 8 * 4
    assert any("the paper's recipe" in text for text in texts)


def test_inner_ellipse_is_one_posterior_std():
    config = load_figure_config(1)
    posterior = compute_panel_posterior(config, config["panels"][5])
    ellipse = draw_posteriors(config).axes[5].patches[2]
    angles = np.linspace(0, 6, 20)
    points = ellipse.get_patch_transform().transform(np.c_[np.cos(angles), np.sin(angles)])
    offsets = points - posterior.mean
    np.testing.assert_allclose((offsets @ np.linalg.inv(posterior.covariance) * offsets).sum(1), 1)
