"""The fields of each result row agree with the saved image."""

import io
import math
import statistics
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from conftest import read_png, read_results
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import cfimg
from cfimg import checkpoints
from cfimg.data.image_files import encode_png
from cfimg.data.pixels import to_uint8
from cfimg.objectives import ClassObjective
from cfimg.registry import METHODS, SEARCHES, GeometrySpec

METHOD_SEARCH_PAIRS = [
    (method.name, search)
    for method in METHODS.values()
    for search in (SEARCHES if isinstance(method, GeometrySpec) else [None])
    if not search or not method.find_missing(SEARCHES[search])
]


@cache
def create_images_and_prior(channels):
    generator = torch.Generator().manual_seed(channels)
    images = torch.rand(60, channels, 6, 7, generator=generator).mul(1.4).sub(0.2).clamp(0, 1)
    prior = cfimg.fit_prior(images, torch.arange(60) % 3, rank=4, device="cpu")
    prior = cfimg.fit_denoiser(prior, images, torch.arange(60) % 3, steps=2, device="cpu")
    return images, cfimg.fit_vae(prior, images, epochs=1, latent=4, device="cpu")


def create_random_model(seed, channels):
    torch.manual_seed(seed)
    activation = [nn.ReLU(), nn.Tanh(), nn.Identity()][seed % 3]
    model = nn.Sequential(nn.Conv2d(channels, 4, 3), activation, nn.Flatten(), nn.Linear(80, 3))
    model[-1].weight.data *= 3 + seed % 40
    return model


@pytest.mark.parametrize(("method", "search"), METHOD_SEARCH_PAIRS)
@settings(max_examples=3)
@given(
    seed=st.integers(0, 999),
    confidence=st.floats(0.3, 0.9999),
    size=st.floats(0.001, 0.4),
    count=st.integers(1, 3),
    masked=st.booleans(),
    trim=st.booleans(),
)
def test_rows_match_saved_pngs_and_settings_reproduce_them(
    method, search, seed, confidence, size, count, masked, trim
):
    channels = 1 + 2 * (seed % 2)
    (images, prior), model = create_images_and_prior(channels), create_random_model(seed, channels)
    frozen = (torch.rand(6, 7) < 0.3) & masked
    option_values = {
        "robust": size,
        "count": count,
        "steps": 4,
        "extra_steps": 4,
        "draws": 2,
        "nodes": 30,
    }
    declared = (SEARCHES[search] if search else METHODS[method]).options.get_fields()
    options = {name: option_values[name] for name in option_values.keys() & declared}
    inputs = {"prior": prior, "frozen": frozen, "data": images[3:]}
    result = cfimg.explain(
        model,
        images[:3],
        seed % 3,
        method=method,
        search=search,
        confidence=confidence,
        trim=trim,
        **inputs | options,
    )

    saved = torch.stack([read_png(io.BytesIO(encode_png(x))) for x in to_uint8(result.images)])
    probabilities = torch.cat([model(image[None]) for image in saved]).softmax(1)
    probability, is_predicted = probabilities[:, seed % 3], probabilities.argmax(1) == seed % 3
    change = saved - result.references
    assert len(result) == 3 * options.get("count", 1)
    assert torch.equal(result.valid, (probability >= confidence) & is_predicted)
    assert [not reason for reason in result.reason] == result.valid.tolist()
    torch.testing.assert_close(result.probability, probability, atol=1e-4, rtol=0)
    torch.testing.assert_close(cfimg.measure(result, model)["l2"], change.flatten(1).norm(dim=1))
    assert not change[..., frozen].any()
    assert change.square().mean((1, 2, 3)).sqrt().max() <= (result.settings["robust"] or 1)
    repeated = cfimg.explain(model, images[:3], seed % 3, **inputs, **result.settings)
    assert torch.equal(repeated.images, result.images)


class NondeterministicModel(nn.Module):
    def __init__(self, model, perturb):
        super().__init__()
        self.model, self.perturb = model, perturb

    def forward(self, images):
        return self.model(self.perturb(images))


@pytest.mark.parametrize(
    "perturb",
    [
        lambda x: nn.functional.dropout(x, 0.2, training=True),
        lambda x: x + 0.01 * torch.randn_like(x),
        lambda x: x.flip(3) if torch.rand(()) < 0.5 else x,
        lambda x: nn.functional.batch_norm(x, None, None, training=True),
    ],
)
@pytest.mark.parametrize("count", [1, 5])
def test_nondeterministic_model_raises(fashion_checkpoint, perturb, count):
    with pytest.raises(cfimg.CfimgError, match=r"logits for one input differ by .* between"):
        cfimg.explain(
            NondeterministicModel(fashion_checkpoint.model, perturb),
            fashion_checkpoint.samples.images[:count],
            robust=0.2,
        )


def test_references_of_target_class_are_counted_separately(cli, fashion_checkpoint):
    printed = cli(
        "generate", "--method", "wachter", "--target", "Coat", "--limit", 20, "--out", "o"
    )
    rows = read_results(Path("o"))
    others = [float(row["l2"]) for row in rows if row["source"] != "Coat"]
    headings, _, line = ([c.strip() for c in text.split("|")] for text in printed.splitlines()[:3])
    summary = dict(zip(headings, line, strict=True))
    assert 0 < len(others) < 20
    assert summary["valid"] == f"{len(others)}/{len(others)}"
    assert summary["already target"] == str(20 - len(others))
    assert summary["L2"] == f"{statistics.fmean(others):.2f}"


@given(st.floats(0.5, 1, exclude_max=True), st.floats(1e-12, 0.4))
def test_failure_reason_has_enough_digits(confidence, shortfall):
    probability, threshold = (
        ClassObjective(torch.zeros(1), confidence)
        ._describe_row(confidence - shortfall, 0, math.nan)
        .split(" is ")[1]
        .split(", below ")
    )
    assert float(probability) < float(threshold)


@pytest.mark.filterwarnings("error:Glyph")
def test_non_latin_class_names_render_in_csv_and_grid(cli, fashion_checkpoint):
    checkpoints.save(replace(fashion_checkpoint, classes=["猫", "बिल्ली", "قطة", *"abcdefg"]), "ck")
    for target in range(3):
        cli("generate", "--checkpoint", "ck", "--target", target, "--method", "vae", "--limit", 1)
    tables = [path.read_bytes() for path in Path("out").glob("*/results.csv")]
    assert all(table.startswith(b"\xef\xbb\xbfinput,") for table in tables)
    assert any("猫".encode() in table for table in tables)
