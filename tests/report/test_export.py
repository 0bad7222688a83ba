import re
import statistics
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.stats
from conftest import read_results
from PIL import Image, ImageSequence

import cfimg

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def result_rows(cli):
    cli(
        "generate",
        "--limit",
        6,
        "--method",
        "wachter",
        "joint",
        "--target",
        "Bag",
        "--evidence",
        "false",
        "--out",
        "o",
    )
    return read_results(Path("o"))


def test_figure_has_requested_width_text_and_images(cli, cli_error, result_rows):
    flags = ("--rows", 3, result_rows[0]["input"], "--method", "joint-0.3", "--width", 3.25)
    for suffix in ("svg", "pdf", "png"):
        cli("export", "o", *flags, "--out", f"f.{suffix}")
    svg_root = ElementTree.parse("f.svg").getroot()
    assert svg_root.get("width") == "234pt"
    texts = [node.text for node in svg_root.iter(f"{SVG}text")]
    assert texts[2] == result_rows[3]["source"]
    assert not any("Wachter" in text for text in texts)
    assert sum(node.get("width") == "28" for node in svg_root.iter(f"{SVG}image")) == 6
    assert b"/FontFile2" in Path("f.pdf").read_bytes()
    assert Image.open("f.png").width == 1300

    assert "--overwrite" in cli_error("export", "o", "--out", "f.svg")
    assert "use wachter, joint-0.99" in cli_error("export", "o", "--method", "vae")
    assert "0 to 5" in cli_error("export", "o", "--rows", 6)
    assert "no effect" in cli_error("export", "o", "--width", 3, "--out", "t.md")
    Path("user.pdf").write_text("user")
    assert "never replaced" in cli_error("export", "o", "--out", "user.pdf", "--overwrite")


def test_table_has_means_with_confidence_intervals(cli, result_rows):
    cli("export", "o", "--method", "wachter", "--out", "t.md")
    headings, _, cells = (
        [c.strip() for c in table_row.split("|")]
        for table_row in Path("t.md").read_text("utf-8").splitlines()
    )
    l2 = [
        float(r["l2"]) for r in result_rows if r["method"] == "wachter" and r["already"] == "False"
    ]
    table_row = dict(zip(headings, cells, strict=True))
    assert table_row["L2"] == f"{statistics.fmean(l2):.2f} ± {1.96 * scipy.stats.sem(l2):.2f}"
    assert re.fullmatch(r"100.0% \(\d+\.\d–100.0\)", table_row["valid"])


def test_latex_escapes_names(fashion_checkpoint):
    result = cfimg.explain(
        fashion_checkpoint.model, fashion_checkpoint.samples.images[:3], method="wachter"
    )
    replace(result, settings=result.settings | {"method": "=a_b & \\c 5%"}).save("o", probes=0)
    table = cfimg.export("o", "t.tex").read_text("ascii")
    assert r"=a\_b \& \textbackslash{}c 5\% & 3 & " in table.splitlines()[4]
    assert not table.splitlines()[4].startswith("'")


@pytest.mark.parametrize("suffix", ["gif", "webp"])
def test_animation_is_symmetric_and_requires_same_model(cli, cli_error, result_rows, suffix):
    cli("export", "o", "--method", "joint-0.3", "--out", f"a.{suffix}")
    frames = [
        np.array(f.convert("L"), int) for f in ImageSequence.Iterator(Image.open(f"a.{suffix}"))
    ]
    differences = [np.abs(frame - frames[0]).mean() for frame in frames]
    assert (len(frames), np.argmax(differences)) == (24, 12)
    assert "Bag" in cli_error("export", "o", "--checkpoint", "mnist", "--out", f"b.{suffix}")
