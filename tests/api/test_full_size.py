"""Full-size counterfactuals, read back from their pixels."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image

import cfimg

OPTIONS = {"size": 16, "crop": "none", "normalise": "none", "task": "binary"}
CHECKERBOARD = torch.tensor([[1.0, -1.0], [-1.0, 1.0]]).repeat(8, 8)


def classify_checkerboard(images):
    """Respond to the highest frequency, which resampling attenuates most."""
    return 400 * (images * CHECKERBOARD).mean((1, 2, 3)) - 10


def create_photograph():
    return Image.fromarray(np.random.default_rng(0).integers(90, 160, (50, 70, 3), np.uint8))


def test_change_at_the_decision_boundary_stays_valid():
    result = cfimg.explain(
        classify_checkerboard, create_photograph(), 1, method="wachter", **OPTIONS
    )
    (full_size,) = result.full_size()
    pixels = np.array(full_size.image.resize((16, 16), Image.Resampling.BICUBIC))
    logit = classify_checkerboard(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)
    assert full_size.valid
    assert logit.sigmoid() >= 0.99


def test_original_detail_is_removed_under_a_donor_only():
    original = create_photograph()
    result = cfimg.explain(classify_checkerboard, original, 0, method="wachter", **OPTIONS)
    mask = (torch.arange(16) < 8).float().expand(1, 1, 16, 16)
    (full_size,) = replace(result, donor=torch.tensor([0]), mask=mask).full_size()
    before, after = np.array(original), np.array(full_size.image)
    assert after[:, :25].std() < before[:, :25].std() / 2
    assert (after[:, 45:] == before[:, 45:]).all()
