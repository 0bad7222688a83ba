"""Classifier variants give the plain classifier's results, and are not modified."""

import copy

import pytest
import torch
from torch import nn

import cfimg


class Postprocessed(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, images):
        return self.function(self.model(images))


def create_model(output_count, channels=1, gain=60):
    model = nn.Sequential(
        nn.Conv2d(channels, 4, 3),
        nn.BatchNorm2d(4),
        nn.Dropout(0.5),
        nn.Flatten(),
        nn.Linear(144, output_count),
    )
    model[-1].weight.data *= gain
    return model.eval()


@pytest.fixture
def images():
    return torch.randint(50, 200, (6, 1, 8, 8), dtype=torch.uint8)


def explain_wachter(model, images, target=None, **options):
    return cfimg.explain(model, images, target, method="wachter", **options)


def assert_same(actual, expected):
    assert expected.valid.all()
    assert actual.valid.all()
    assert torch.equal(actual.target, expected.target)
    torch.testing.assert_close(actual.distance, expected.distance, rtol=0.03, atol=2e-3)


@pytest.mark.parametrize(
    "head", [nn.Softmax(1), nn.LogSoftmax(1), lambda z: z.log_softmax(1).exp()]
)
def test_probability_outputs_match_logits(images, head):
    model = create_model(4, gain=20)
    assert_same(explain_wachter(Postprocessed(model, head), images), explain_wachter(model, images))


@pytest.mark.parametrize("head", [nn.Identity(), nn.Sigmoid(), lambda z: z.squeeze().sigmoid()])
def test_saturated_single_output_matches_two_logits(images, head):
    model = create_model(1)
    model[-1].bias.data += 50
    assert (model(images / 255).sigmoid() == 1).all()
    two_output_model = Postprocessed(model, lambda z: torch.cat([0 * z, z], 1))
    assert_same(
        explain_wachter(Postprocessed(model, head), images, batch_size=5, task="binary"),
        explain_wachter(two_output_model, images),
    )


def test_softmax_column_matches_logits(images):
    model = create_model(2, gain=10)
    assert_same(
        explain_wachter(Postprocessed(model, lambda z: z.softmax(1)[:, 1]), images),
        explain_wachter(model, images),
    )


@pytest.mark.parametrize("head", [nn.Identity(), nn.Sigmoid()])
@pytest.mark.parametrize("state", [0, 1])
def test_finding_reaches_either_target(images, head, state):
    model = create_model(5)
    result = explain_wachter(Postprocessed(model, head), images, state, finding=3)
    present = model(result.images)[:, 3].sigmoid()
    assert ((present if state else 1 - present) >= 0.99).all()


def test_training_mode_and_gradients_are_preserved(images):
    model = create_model(3)
    expected = explain_wachter(model, images)
    model.train()
    model[2].eval()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    before = copy.deepcopy(model.state_dict())

    assert torch.equal(explain_wachter(model, images).images, expected.images)
    assert [module.training for module in model] == [True, True, False, True, True]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [p.grad is None for p in model.parameters()] == [False] + [True] * 5
    assert (model[0].weight.grad == 1).all()
    assert all(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
@pytest.mark.parametrize("method", ["wachter", "joint", "vae"])
def test_grad_and_autocast_modes_do_not_affect_results(fashion_checkpoint, mode, method):
    def explain_samples(checkpoint):
        images = checkpoint.samples.images[:4] / 255
        return cfimg.explain(
            copy.deepcopy(checkpoint.classifier), images, prior=checkpoint.prior, method=method
        )

    with mode():
        actual = explain_samples(cfimg.load("fashion-mnist"))
    assert torch.equal(actual.images, explain_samples(fashion_checkpoint).images)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_weight_dtypes_match_float32(images, dtype):
    model = create_model(3).to(dtype)
    assert_same(
        explain_wachter(model, images), explain_wachter(copy.deepcopy(model).float(), images)
    )
    assert model[0].weight.dtype == dtype


def test_gray_images_stay_gray_for_color_model(images):
    model = create_model(1000, channels=3)
    result = explain_wachter(model, images, 777)
    assert result.images.shape == images.shape
    assert (model(result.images.repeat(1, 3, 1, 1)).softmax(1)[:, 777] >= 0.99).all()


def test_inplace_normalization_does_not_affect_results(images):
    model = create_model(3)
    inplace_model, copying_model = (
        nn.Sequential(Postprocessed(nn.Identity(), step), model)
        for step in (lambda x: x.sub_(0.5), lambda x: x - 0.5)
    )
    assert torch.equal(
        explain_wachter(inplace_model, images).images, explain_wachter(copying_model, images).images
    )


@pytest.mark.parametrize(
    ("head", "options", "message"),
    [
        (torch.Tensor.detach, {}, "no gradient"),
        (lambda z: torch.tensor(z.numpy()), {}, "no gradient"),
        (lambda z: z * torch.nan, {}, "returns NaN"),
        (lambda z: (z, z + 1), {}, r"0 \[2, 3\], 1 \[2, 3\]: select .* output="),
        (lambda z: z[:, None] * z[..., None], {}, "one tensor of class scores"),
        (nn.Sigmoid(), {}, "multi-label, name one finding"),
        (nn.Softmax(1), {"finding": 0}, "not multi-label"),
        (nn.Identity(), {"finding": 3}, "outputs 0 to 2"),
    ],
)
def test_unsupported_model_raises(images, head, options, message):
    with pytest.raises(cfimg.CfimgError, match=message):
        explain_wachter(Postprocessed(create_model(3, gain=1), head), images, **options)
