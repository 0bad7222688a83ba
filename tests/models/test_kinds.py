"""Container outputs, functions and exported modules give the plain module's results."""

import copy
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import cfimg
from cfimg.models.calling import copy_to_device
from cfimg.models.loading import load_model
from cfimg.options.models import ModelOptions

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

Pair = namedtuple("Pair", ["features", "logits"])
IMAGES = torch.randint(50, 200, (5, 1, 8, 8), generator=torch.Generator().manual_seed(0)).byte()


class Net(nn.Module):
    def __init__(
        self, format_output=lambda logits, features: logits, fixed_batch_size=None, output_count=3
    ):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.5))
        self.head, self.format_output, self.fixed_batch_size = (
            nn.Linear(144, output_count),
            format_output,
            fixed_batch_size,
        )
        self.head.weight.data *= 40
        self.eval()

    def forward(self, images):
        features = self.body(images).reshape(self.fixed_batch_size or images.shape[0], -1)
        return self.format_output(self.head(features), features)

    def predict_logits(self, images, scale=1.0):
        return scale * self.forward(images)


def explain(model, **options):
    return cfimg.explain(model, IMAGES, method="wachter", steps=20, **options)


@pytest.fixture(scope="module")
def expected():
    result = explain(Net())
    assert result.valid.all()
    return result


def assert_close(actual, expected):
    assert actual.valid.all()
    assert torch.equal(actual.target, expected.target)
    torch.testing.assert_close(actual.distance, expected.distance, rtol=0.03, atol=2e-3)


@pytest.mark.parametrize(
    "format_output",
    [
        lambda z, f: {"features": f, "logits": z},
        lambda z, f: {"map": f.view(-1, 4, 6, 6), "out": z, "class": z.argmax(1), "loss": z.sum()},
        lambda z, f: (z, f.view(-1, 4, 6, 6)),
        lambda z, f: Pair(f.tanh(), z),
    ],
)
def test_unambiguous_scores_entry_is_detected(format_output, expected):
    model = Net(format_output)
    assert torch.equal(explain(model).images, expected.images)
    assert torch.equal(explain(lambda x: model(x)).images, expected.images)


@pytest.mark.parametrize("output", ["b", 1])
def test_output_option_selects_entry(output, expected):
    model = Net(lambda z, f: {"a": f.tanh(), "b": z})
    with pytest.raises(cfimg.CfimgError, match=r"a \[2, 144\], b \[2, 3\]: select .* output="):
        explain(model)
    selected = load_model(model, ModelOptions(output=output)).module
    assert torch.equal(explain(selected).images, expected.images)
    with pytest.raises(cfimg.CfimgError, match="no output 'c': use one of a "):
        explain(load_model(model, ModelOptions(output="c")).module)


@pytest.mark.parametrize(
    "function",
    [
        lambda m: lambda x: m(x),
        lambda m: m.predict_logits,
        lambda m: partial(m.predict_logits, scale=1),
    ],
)
def test_function_is_differentiable_and_preserves_training_mode(function, expected):
    model = Net().train()
    before = copy.deepcopy(model.state_dict())
    assert torch.equal(explain(function(model)).images, expected.images)
    assert all(module.training for module in model.modules())
    assert all(p.grad is None for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("head", [torch.squeeze, torch.sigmoid])
def test_single_output_function_matches_module(head):
    model = Net(output_count=1)
    assert_close(explain(lambda x: head(model(x)), task="binary"), explain(model, task="binary"))


def test_numpy_function_is_normalized_and_has_no_gradient():
    model, options = Net(), ModelOptions(normalise=(0.5, 2))
    loaded = load_model(lambda x: {"p": model(torch.tensor(np.asarray(x))).numpy()}, options)
    with pytest.raises(cfimg.CfimgError, match="use search face or spheres"):
        explain(loaded.module)
    result = cfimg.explain(loaded.module, IMAGES, method="wachter", search="spheres", draws=16)
    expected = model((result.images - 0.5) / 2).softmax(1).gather(1, result.target[:, None])
    torch.testing.assert_close(result.probability, expected[:, 0].detach())


@pytest.mark.parametrize("fixed_batch_size", [1, 2, 4, 32])
@pytest.mark.parametrize("batch_size", [None, 3])
def test_fixed_batch_size_is_detected(fixed_batch_size, batch_size, expected):
    assert_close(explain(Net(fixed_batch_size=fixed_batch_size), batch_size=batch_size), expected)


@pytest.mark.parametrize("fixed_batch_size", [1, 2, 32])
def test_exported_module_matches_original(fixed_batch_size, expected):
    program = torch.export.export(Net(), (torch.rand(fixed_batch_size, 1, 8, 8),))
    assert_close(explain(program.module()), expected)


def test_copy_to_device_updates_exported_graph():
    model = Net(lambda z, f: z + torch.arange(3, device=z.device))
    exported = torch.export.export(model, (IMAGES / 255,)).module()
    assert copy_to_device(exported, torch.device("meta"))((IMAGES / 255).to("meta")).is_meta
    torch.testing.assert_close(exported(IMAGES / 255), model(IMAGES / 255))


def test_mismatched_output_batch_size_raises():
    linear = nn.Linear(16, 1)
    with pytest.raises(cfimg.CfimgError, match=r"returns shape \[8, 1\] for 2"):
        explain(lambda x: linear(x.view(-1, 16)))
