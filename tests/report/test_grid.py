import numpy as np
import pytest
import torch
from matplotlib import colormaps

import cfimg
from cfimg.report.change_maps import compute_signed_map
from cfimg.report.grid import draw_grid
from cfimg.report.labels import format_probability


def explain_samples(checkpoint, **options):
    return cfimg.explain(
        checkpoint.classifier, checkpoint.samples.images[:2], prior=checkpoint.prior, **options
    )


def test_opposite_channel_changes_do_not_cancel():
    change = torch.tensor([[0.3, -0.3, 0.0], [-0.2, -0.2, -0.2]]).view(2, 3, 1, 1)
    assert compute_signed_map(change).flatten().tolist() == pytest.approx([0.06**0.5, -0.2])


def test_maps_use_colorbar_scale(fashion_checkpoint):
    results = [
        explain_samples(fashion_checkpoint, method="wachter"),
        explain_samples(fashion_checkpoint, alpha=0.3),
    ]
    canvas, colorbar = draw_grid(results, decompose=True).axes
    low, high = colorbar.get_xlim()
    tiles = [image.get_array() for image in canvas.images]
    # Columns of two tiles: reference; Wachter and its change; joint, its change and both shifts.
    terms = {4: results[0].change, 8: results[1].change, 10: results[1].pull, 12: results[1].move}

    assert high == -low == pytest.approx(max(term.abs().max() for term in terms.values()))
    for position, term in terms.items():
        normalized = term[0, 0].numpy() / high
        expected = colormaps["RdBu_r"](0.5 + 0.5 * np.sign(normalized) * np.abs(normalized) ** 0.5)[
            ..., :3
        ]
        np.testing.assert_allclose(tiles[position], expected, atol=0.03)


def test_captions_name_classes_and_mark_failures(fashion_checkpoint):
    valid, invalid = (
        explain_samples(fashion_checkpoint),
        explain_samples(fashion_checkpoint, method="wachter", steps=1, extra_steps=0),
    )
    texts = [text.get_text() for text in draw_grid([valid, invalid]).axes[0].texts]
    assert sum("✗" in text for text in texts) == 2
    assert (
        f"{fashion_checkpoint.classes[valid.target[0]]}\np = "
        f"{format_probability(valid.probability[0])}" in texts
    )


def test_probability_is_rounded_down():
    assert format_probability(0.98999) == "0.989"
