import pytest
import torch
from torch import nn

import cfimg
from cfimg.data.pixels import to_float
from cfimg.data.splits import Split
from cfimg.outliers import find_nearest_images


def create_random_problem(shape, classes):
    images = torch.randint(256, (24, *shape), dtype=torch.uint8)
    prior = cfimg.fit_denoiser(None, images, torch.arange(24) % 3 if classes else None, steps=3)
    model = nn.Sequential(nn.Flatten(), nn.Linear(images[0].numel(), 3))
    weight = model[1].weight.data.mul_(60)
    model[1].bias.data = -weight.sum(1) / 2
    return model, images[:4], prior


@pytest.mark.parametrize(
    ("shape", "classes"), [((1, 8, 8), 0), ((3, 9, 13), 3), ((1, 1, 9), 3), ((1, 33, 20), 3)]
)
def test_results_are_valid_respect_frozen_and_ignore_batch(shape, classes):
    model, images, prior = create_random_problem(shape, classes)
    options = {"prior": prior, "frozen": torch.arange(shape[2]) == 0}
    result = cfimg.explain(model, images, count=2, **options)
    assert result.settings["method"] == "diffusion"
    assert (model(result.images).softmax(1)[range(8), result.target] >= 0.99).all()
    assert torch.equal(result.images[..., 0], result.references[..., 0])
    assert not torch.equal(result.images[0], result.images[1])
    single = cfimg.explain(model, images[2:3], **options)
    assert (single.images[0] - result.images[4]).abs().max() < 1.5 / 255


@pytest.mark.parametrize("name", ["fashion_checkpoint", "mnist_checkpoint"])
def test_bundled_denoisers_give_sharp_oracle_valid_images(name, request):
    checkpoint = request.getfixturevalue(name)
    images = checkpoint.samples.images[:60]
    assert checkpoint.defaults == {"method": "diffusion"}
    sharp, blurry = (
        cfimg.explain(
            checkpoint.classifier, images, "random", prior=checkpoint.prior, method=method
        )
        for method in ("diffusion", "class")
    )
    assert sharp.valid.all()
    assert (checkpoint.oracle(sharp.images).argmax(1) == sharp.target).float().mean() >= 0.88
    black_fractions = [
        (x == 0).float().mean() for x in (sharp.images, blurry.images, to_float(images))
    ]
    assert abs(black_fractions[0] - black_fractions[2]) < abs(
        black_fractions[1] - black_fractions[2]
    )


def test_denoiser_does_not_memorize_small_dataset(fashion_checkpoint):
    train, held_out = (
        fashion_checkpoint.samples.select(slice(160)),
        fashion_checkpoint.samples.images[160:],
    )
    prior = cfimg.fit_denoiser(None, train.images, train.labels, steps=60)
    result = cfimg.explain(fashion_checkpoint.classifier, held_out, "random", prior=prior)
    generated_distances, held_out_distances = (
        find_nearest_images(x, Split.from_tensors(train.images), 2)[0]
        for x in (result.images, held_out)
    )
    assert (3 * generated_distances[:, 0] > generated_distances[:, 1]).all()
    assert generated_distances[:, 0].median() > 0.7 * held_out_distances[:, 0].median()


def test_search_option_or_missing_denoiser_raises(fashion_checkpoint):
    arguments = fashion_checkpoint.classifier, fashion_checkpoint.samples.images[:1]
    with pytest.raises(cfimg.CfimgError, match="takes no search"):
        cfimg.explain(*arguments, prior=fashion_checkpoint.prior, method="diffusion", search="dice")
    with pytest.raises(cfimg.CfimgError, match="fit_denoiser"):
        cfimg.explain(
            *arguments, prior=cfimg.fit_prior(fashion_checkpoint.samples.images), method="diffusion"
        )
