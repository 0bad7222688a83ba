"""Indexing, plotting and saving a `Result`, and scoring external counterfactuals."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import read_png, read_results, save_image
from PIL import Image
from torch import nn
from torchvision import transforms

import cfimg


@pytest.fixture(scope="module")
def joint_result(fashion_checkpoint):
    return cfimg.explain(
        fashion_checkpoint.model,
        fashion_checkpoint.samples.images[:4],
        "random",
        prior=fashion_checkpoint.prior,
    )


def test_indexing_keeps_fields_aligned(joint_result):
    rows = joint_result.table()
    for selector, expected_indices in (
        (2, [2]),
        (-1, [3]),
        (slice(1, 3), [1, 2]),
        ([3, 0], [3, 0]),
    ):
        assert joint_result[selector].table() == [rows[row] for row in expected_indices]
    is_far = joint_result.distance > joint_result.distance.median()
    assert torch.equal(joint_result[is_far].images, joint_result.images[is_far])
    assert len(joint_result[~joint_result.valid]) == 0
    assert [len(row_result) for row_result in joint_result] == [1] * 4
    assert torch.equal(pickle.loads(pickle.dumps(joint_result)).images, joint_result.images)


def test_save_matches_cli_output(cli, fashion_checkpoint):
    for index in range(2):
        save_image(f"in/{index}.png", fashion_checkpoint.samples.images[index, 0].numpy())
    cli("generate", "--images", "in", "--method", "class", "--target", "Bag", "--out", "command")
    result = cfimg.explain(
        fashion_checkpoint.model, "in", "Bag", prior=fashion_checkpoint.prior, method="class"
    )
    assert result.save("python", oracle=fashion_checkpoint.oracle) == Path("python/report.html")
    for path in [*Path("command").rglob("*.png"), Path("command/results.csv")]:
        assert path.read_bytes() == ("python" / path.relative_to("command")).read_bytes()
    result.save("python", oracle=fashion_checkpoint.oracle)
    with pytest.raises(cfimg.CfimgError, match="from another run"):
        result[0].save("python")


def test_multiple_results_use_one_grid_and_report(joint_result, fashion_checkpoint):
    arguments = {
        "prior": fashion_checkpoint.prior,
        "model": fashion_checkpoint.model,
        "images": joint_result.references,
    }
    results = [
        joint_result,
        cfimg.explain(target=8, **arguments),
        cfimg.explain(target=8, method="class", search="sample", count=2, **arguments),
    ]
    assert len(cfimg.plot(results, rows=3).axes[0].images) == 3 * (1 + 2 * 3)
    cfimg.save(results, "o", evidence=False)
    rows = read_results(Path("o"))
    assert len({row["counterfactual"] for row in rows}) == len(rows) == 16
    saved = torch.stack([read_png(Path("o", row["counterfactual"])) for row in rows])
    assert torch.equal(saved, torch.cat([result.images for result in results]))
    with pytest.raises(cfimg.CfimgError, match="different references"):
        cfimg.plot([joint_result, joint_result[1:]])


def test_html_repr_embeds_image_and_escapes_names(joint_result, fashion_checkpoint):
    scored = cfimg.score(
        fashion_checkpoint.model,
        joint_result.references,
        joint_result.images,
        joint_result.target,
        name="<b>/..",
    )
    page = scored._repr_html_()
    assert "&lt;b&gt;/..: 4 of 4 valid" in page
    assert "data:image/png;base64,iVBOR" in page
    scored.save("o", evidence=False)
    assert [path.name for path in Path("o/counterfactuals").iterdir()] == ["_b_"]


def test_score_reproduces_metrics_of_explain(joint_result, fashion_checkpoint):
    scored = cfimg.score(
        fashion_checkpoint.model,
        joint_result.references,
        joint_result.images.numpy(),
        joint_result.target,
    )
    actual, expected = (
        cfimg.measure(r, fashion_checkpoint.model, oracle=fashion_checkpoint.oracle)
        for r in (scored, joint_result)
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(scored.probability, joint_result.probability)
    torch.testing.assert_close(
        *(cfimg.evidence(r, fashion_checkpoint.model) for r in (scored, joint_result))
    )
    torch.testing.assert_close(scored.distance, expected["l2"])


def test_score_keeps_images_and_accepts_several_per_reference(joint_result, fashion_checkpoint):
    interleaved = torch.stack(
        [joint_result.images, joint_result.references.lerp(joint_result.images, 0.3)], 1
    ).flatten(0, 1)
    scored = cfimg.score(
        fashion_checkpoint.model, joint_result.references, interleaved, joint_result.target
    )
    assert scored.valid.tolist() == [True, False] * 4
    assert (scored.images - interleaved).abs().max() <= 0.5001 / 255
    # A counterfactual is evaluated even if its reference is already valid.
    assert not cfimg.score(
        fashion_checkpoint.model, joint_result.images, joint_result.references, joint_result.target
    ).valid.any()


def run_sign_gradient_descent(model, references, target):
    images = references.requires_grad_()
    for _ in range(30):
        loss = nn.functional.cross_entropy(model(images), target, reduction="sum")
        images = (images - 0.02 * torch.autograd.grad(loss, images)[0].sign()).clamp(0, 1)
    return images


def test_function_works_as_method_in_api_and_cli(cli, joint_result, fashion_checkpoint):
    result = cfimg.explain(
        fashion_checkpoint.model,
        joint_result.references,
        joint_result.target,
        method=run_sign_gradient_descent,
    )
    direct = run_sign_gradient_descent(
        fashion_checkpoint.model, joint_result.references.clone(), joint_result.target
    )
    assert torch.equal(result.images, (direct * 255).round() / 255)
    repeated = cfimg.explain(
        fashion_checkpoint.model, joint_result.references, joint_result.target, **result.settings
    )
    assert torch.equal(repeated.images, result.images)

    Path("plugin.py").write_text("def invert_image(model, images, target):\n    return 1 - images")
    cli("generate", "--method", "class", "plugin:invert_image", "--limit", 2, "--out", "o")
    rows = read_results(Path("o"))
    assert [row["method"] for row in rows] == ["class"] * 2 + ["plugin:invert_image"] * 2
    before, after = (read_png(Path("o", rows[2][key])) for key in ("reference", "counterfactual"))
    torch.testing.assert_close(after, 1 - before)
    cli("generate", "--config", "o/config.yaml", "--out", "p")
    assert read_results(Path("p")) == rows


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x: x[:3], "3 × 1 × 28 × 28"),
        (lambda x: x[..., :20], "28 × 20"),
        (lambda x: x * torch.nan, "NaN"),
        (lambda x: x * 255, r"span \[0, 255\]"),
        (lambda x: None, "NoneType"),
    ],
)
def test_invalid_counterfactuals_raise(joint_result, fashion_checkpoint, corrupt, message):
    references = joint_result.references
    with pytest.raises(cfimg.CfimgError, match=message):
        cfimg.score(fashion_checkpoint.model, references, corrupt(references), joint_result.target)
    with pytest.raises(cfimg.CfimgError, match=message):
        cfimg.explain(
            fashion_checkpoint.model,
            references,
            joint_result.target,
            method=lambda m, x, t: corrupt(x),
        )


@pytest.mark.parametrize("size", [(90, 61), (61, 90), (14, 12)])
def test_full_size_changes_only_crop_and_matches_reloaded_validity(size):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 3))
    model[1].weight.data *= 10
    noise = np.random.default_rng(0).integers(60, 200, (size[1], size[0], 3), dtype="u1")
    save_image("image.png", noise)
    result = cfimg.explain(model, "image.png", size=16, crop=0.8, interpolation="bilinear")
    (upsampled,) = result.full_size()

    pipeline = [transforms.Resize(20), transforms.CenterCrop(16), transforms.ToTensor()]
    probability = model(transforms.Compose(pipeline)(upsampled.image)[None]).softmax(1)[
        0, result.target
    ]
    assert upsampled.image.size == size
    assert upsampled.probability == pytest.approx(probability.item(), abs=1e-5)
    assert upsampled.valid == (probability >= 0.99)
    assert upsampled.probability > 0.985 or size == (14, 12)
    assert (np.asarray(upsampled.image)[0] == noise[0]).all()

    result.save("o")
    (row,) = read_results(Path("o"))
    assert row["full_size_valid"] == str(upsampled.valid)
    assert Image.open(Path("o", row["full_size"])).tobytes() == upsampled.image.tobytes()
