"""report.html, in headless Chromium."""

import dataclasses
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import read_png, read_results, save_image
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

import cfimg
from cfimg import checkpoints
from cfimg.report import page
from cfimg.report.change_maps import ATTRIBUTION_COLORMAP, compute_signed_map, create_color_scale

CHROMIUM_FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking"
CHROMIUM_FLAGS += (
    " disable-component-update disable-sync disable-dev-shm-usage window-size=1500,1000"
)
FAST_FLAGS = ("--rows", 2, "--probes", 0, "--out", "o")


@pytest.fixture(scope="module")
def browser():
    programs = [shutil.which(name) for name in ("chromium", "chromedriver")]
    if not all(programs):
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    for flag in CHROMIUM_FLAGS.split() + ["no-sandbox"] * (
        hasattr(os, "geteuid") and os.geteuid() == 0
    ):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
        yield driver


class Report:
    """A copy of report.html outside its results directory."""

    def __init__(self, browser):
        self.browser = browser
        browser.get(Path(shutil.copy("o/report.html", "standalone.html")).resolve().as_uri())

    def query_all(self, selector, value="node.textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map((node) => {value})"
        return self.browser.execute_script(script, selector)

    def select_option(self, control, text):
        Select(self.browser.find_element("id", control)).select_by_visible_text(text)

    def press_keys(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def read_canvas(self, selector):
        """Return the RGB values of the first matching canvas, once it is drawn."""
        expression = "[...node.getContext('2d').getImageData(0, 0, node.width, node.height).data]"
        WebDriverWait(self.browser, 10).until(
            lambda _: any(self.query_all(selector, expression)[0])
        )
        return np.reshape(self.query_all(selector, expression)[0], (-1, 4))[:, :3]


@pytest.fixture
def open_report(browser):
    yield lambda: Report(browser)
    assert not [line for line in browser.get_log("browser") if line["level"] == "SEVERE"]


@pytest.mark.parametrize("is_color", [False, True], ids=["gray", "color"])
def test_maps_match_saved_files(cli, open_report, is_color):
    checkpoint = "fashion-mnist"
    if is_color:
        for number, pixels in enumerate(np.random.default_rng(0).integers(99, size=(24, 8, 12, 3))):
            save_image(
                f"set/{number % 2}/{number}.png",
                (np.add(pixels, [99 * (number % 2), 0, 0])).astype("u1"),
            )
        epoch_flags = ("--classifier.epochs", 3, "--oracle.epochs", 1, "--denoiser.epochs", 0)
        cli("train", "--data", "set", *epoch_flags, "--out", checkpoint := "ck")
    cli("generate", "--checkpoint", checkpoint, "--limit", 1, "--method", "wachter", *FAST_FLAGS)
    (row,), report = read_results(Path("o")), open_report()
    change = (read_png(f"o/{row['counterfactual']}") - read_png(f"o/{row['reference']}"))[None]
    attribution = torch.from_numpy(np.load(f"o/{row['evidence']}"))[None, None]
    for kind, values, scale in (
        ("change", change, create_color_scale([change.abs().amax(1, keepdim=True)])),
        ("attribution", attribution, create_color_scale([attribution], ATTRIBUTION_COLORMAP)),
    ):
        expected = scale.to_rgba(compute_signed_map(values).flatten().numpy(), bytes=True)[:, :3]
        assert np.abs(report.read_canvas(f"canvas.{kind}") - expected).max() <= 4
    assert len(set(report.query_all("#gallery img, #gallery canvas", "node.offsetHeight"))) == 1
    assert report.query_all("#summary tr:last-child td")[:2] == ["Wachter", "1/1"]
    assert report.query_all("#alpha", "node.parentNode.hidden") == [True]


def test_filters_follow_controls_history_and_keys(cli, open_report):
    step_flags = ("--steps", 3, "--extra-steps", 0, "--target", "random", "--limit", 12)
    cli(
        "generate",
        *step_flags,
        "--method",
        "wachter",
        "joint",
        "--alpha",
        0.2,
        0.5,
        0.9,
        *FAST_FLAGS,
    )
    rows, report = read_results(Path("o")), open_report()

    def assert_gallery_matches(**expected):
        matching_rows = [row for row in rows if expected.items() <= row.items()]
        assert matching_rows
        captions = report.query_all("#gallery canvas.change + figcaption")
        assert sorted(captions) == sorted(
            f"change\nL2 = {float(r['l2']):.2f}" for r in matching_rows
        )
        assert len(report.query_all(".failed .reason")) == sum(
            r["valid"] == "False" for r in matching_rows
        )

    assert_gallery_matches()  # no filter is active initially
    for control, text, expected in (
        ("validity", "not valid", {"valid": "False"}),
        ("series", "Joint prior", {"method": "joint"}),
        ("oracle", "disagrees", {"oracle": "0.0"}),
        ("flag", "not robust to augmentation", {"augmented_validity": "0.0"}),
        *((key, rows[0][key], {key: rows[0][key]}) for key in ("source", "target", "label")),
    ):
        report.select_option(control, text)
        assert_gallery_matches(**expected)
        report.browser.back()
        WebDriverWait(report.browser, 5).until(
            lambda _, control_id=control: report.query_all(f"#{control_id}", "node.value") == [""]
        )
        assert_gallery_matches()
    report.select_option("series", "Joint prior")
    report.press_keys("]", "]")
    assert_gallery_matches(alpha="0.5")
    report.select_option("sort", "L2")
    report.select_option("order", "descending")
    ranked = sorted((r for r in rows if r["alpha"] == "0.5"), key=lambda r: -float(r["l2"]))
    assert report.query_all("#gallery h2") == [row["input"] for row in ranked]
    report.browser.find_element("id", "search").send_keys(name := rows[0]["input"].upper())
    assert name.lower() in report.query_all("#gallery h2")
    assert all(name.lower() in heading for heading in report.query_all("#gallery h2"))


def test_link_opens_detail_view_and_headings_are_defined(cli, open_report):
    sampling_flags = ("--method", "class", "--search", "sample", "--count", 3, "--limit", 3)
    cli("generate", *sampling_flags, *FAST_FLAGS)
    report = open_report()
    assert "92.8%" in " ".join(report.query_all("#metadata p"))
    assert "The counterfactuals are" in report.query_all("#methods p")[0]
    assert {*report.query_all("th button")} - {*report.query_all(".glossary strong")} == {"method"}
    assert sum("95% Wilson" in text for text in report.query_all(".glossary p")) == 1
    assert len(report.query_all("canvas.attribution")) == 2 * 3
    report.browser.find_elements("class name", "enlarge")[4].click()
    link = report.browser.current_url
    report.browser.get("about:blank")
    report.browser.get(link)
    row = read_results(Path("o"))[4]
    assert report.query_all("#detail-title") == [f"{row['input']}: Class prior, α = 0.8, sample 2"]
    assert f"{float(row['l2']):.2f}" in report.query_all("#detail td")
    assert min(report.query_all("#detail figure > img", "node.offsetWidth")) > 200
    report.browser.find_element("id", "blend").send_keys(Keys.END)
    assert report.query_all(".stack img", "getComputedStyle(node).opacity") == ["1", "1"]
    report.press_keys("n")
    assert report.query_all("#detail-title")[0].endswith("sample 3")
    report.press_keys(Keys.ESCAPE)
    assert report.query_all("#detail", "node.open") == [False]
    assert "open" not in report.browser.current_url.partition("#")[2]


def test_graft_shows_donor_and_fits_narrow_window(open_report):
    data = torch.linspace(0.1, 0.9, 8).view(8, 1, 1, 1).expand(-1, 3, 224, 224)

    def compute_logits(images):
        return 300 * (images.mean((1, 2, 3)) - 0.5)

    cfimg.explain(compute_logits, data[[3, 4]], method="graft", data=data, task="binary").save(
        "o", probes=0
    )
    report = open_report()
    assert sum(text.startswith("donor\n") for text in report.query_all("figcaption")) == 2
    size = {"width": 340, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    report.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    try:
        assert report.query_all("html", "node.scrollWidth <= node.clientWidth") == [True]
        report.browser.find_element("class name", "enlarge").send_keys(Keys.ENTER)
        assert report.query_all("#detail[open]", "node.scrollWidth <= node.clientWidth") == [True]
    finally:
        report.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_audit_report_lists_findings(open_report):
    images, labels = 0.5 * torch.rand(80, 1, 8, 8), torch.arange(80) % 2
    images += 0.4 * labels.view(-1, 1, 1, 1)
    cfimg.audit(lambda x: 50 * (x.mean((1, 2, 3)) - 0.45), images, labels, task="binary").save("o")
    report = open_report()
    assert "Brightening alone turns 100% of 0 into 1." in report.query_all("#summary td")
    assert report.query_all("#series option")[1:] == ["1-brightness", "2-brightness"]


def test_toggle_works_by_keyboard(cli, open_report):
    cli("generate", "--limit", 1, "--method", "wachter", "class", *FAST_FLAGS)
    report = open_report()
    (reference,) = report.query_all("figure > img", "node.src")
    counterfactuals = report.query_all(".toggle img", "node.src")
    assert reference not in counterfactuals
    report.press_keys("f")
    assert report.query_all(".toggle img", "node.src") == [reference] * 2
    report.press_keys("f")
    for _ in range(60):
        if not report.query_all(".toggle:focus"):
            report.press_keys(Keys.TAB)
    report.press_keys(Keys.SPACE)
    assert report.query_all(".toggle img", "node.src") == [reference, counterfactuals[1]]


def test_markup_in_names_is_escaped(cli, open_report, fashion_checkpoint):
    markup = "</script><img src=x onerror=document.title='hit'><!--$script"
    classes = [f"{markup} {number}" for number in range(10)]
    checkpoints.save(dataclasses.replace(fashion_checkpoint, classes=classes), "<b>odd")
    name = "<svg onload=document.title='hit'>&amp;\u2028.png"
    save_image(name, fashion_checkpoint.samples.images[0, 0].numpy())
    cli("generate", "--checkpoint", "<b>odd", "--images", name, "--target", 3, *FAST_FLAGS)
    report = open_report()
    assert report.query_all("#gallery h2") == [name]
    assert report.query_all("#target option") == ["all", classes[3]]
    assert report.browser.title.startswith("Counterfactuals of <b>odd")
    assert not report.query_all("b, svg, [onerror]")


def test_gallery_is_paginated(cli, open_report, fashion_checkpoint):
    for number in range(1000):
        save_image(
            f"x/{number:04d}.png", fashion_checkpoint.samples.images[number % 200, 0].numpy()
        )
    cli(
        "generate",
        "--images",
        "x",
        "--method",
        "wachter",
        "--steps",
        1,
        "--extra-steps",
        0,
        *FAST_FLAGS,
    )
    report = open_report()
    assert report.query_all("#page-range") == ["1–20 of 1000"]
    assert len(report.query_all("*", "0")) < 1500
    button_rect = report.query_all("#next", "node.getBoundingClientRect().toJSON()")
    report.press_keys("n", "n", "p")
    assert report.query_all("h2")[0] == "x/0020.png"
    assert report.query_all("#next", "node.getBoundingClientRect().toJSON()") == button_rect
    assert report.query_all("#notes p") == [
        "2 references have attribution maps; --evidence computes all."
    ]


def test_truncated_gallery_has_note(cli, open_report, monkeypatch):
    monkeypatch.setattr(page, "MAX_REPORT_BYTES", 100)
    cli("generate", "--limit", 3, "--method", "wachter", *FAST_FLAGS)
    assert "first 1 of 3 references" in open_report().query_all("#notes p")[0]


def test_sweep_report_shows_goal_best_trial_and_failures(cli, open_report):
    Path("s.yaml").write_text(
        "{program: generate.py, method: grid, metric: {name: l2, goal: minimize}, parameters: {"
        "alpha: {values: [0.2, 0.6, 7]}, confidence: {values: [0.9, 0.99]}, "
        "method: {value: joint}, limit: {value: 2}}}"
    )
    cli("sweep", "s.yaml", "--out", "o")
    report = open_report()
    assert report.query_all("#metadata p")[0] == "Goal minimize L2"
    assert report.query_all("#plot", "node.naturalWidth")[0] > 500
    assert [("alpha" in text) for text in report.query_all("#summary .failed td:last-child")] == [
        True
    ] * 2
    report.browser.find_element("xpath", "//th/button[text()='L2']").click()
    assert report.query_all("#summary tbody tr", "node.className") == [
        "best",
        "",
        "",
        "",
        *["failed"] * 2,
    ]
    report.select_option("alpha", "0.6")
    titles = [f"Joint prior, α = 0.6; confidence {confidence}" for confidence in (0.9, 0.99)]
    assert report.query_all(".cards h3") == titles * 2
