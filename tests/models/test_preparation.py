"""The prepared model equals the user's, apart from rounding and the smoothed ReLU derivative."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import cfimg
from cfimg.models.adapter import ModelAdapter
from cfimg.models.contract import OutputContract
from cfimg.runtime.hashing import checksum_weights

CPU, SHAPE = torch.device("cpu"), (2, 6, 6)


class ResidualModel(nn.Module):
    """One convolution is foldable. The second is shared, and a skip connection reads the third."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Conv2d(2, 2, 3, padding=1, bias=i > 0) for i in range(3)
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(2, affine=i != 1) for i in range(4))
        self.head = nn.Linear(72, 3)
        for norm in self.norms:
            for tensor in (norm.running_mean, norm.running_var, *norm.parameters()):
                nn.init.uniform_(tensor, 0.3, 1.5)

    def forward(self, images):
        features = self.norms[0](self.convolutions[0](images)).relu_()
        for norm in self.norms[1:3]:
            features = torch.relu(norm(self.convolutions[1](features)))
        features = self.convolutions[2](features)
        return self.head((features + self.norms[3](features)).view(len(images), -1))


class InPlaceModel(ResidualModel):
    def forward(self, images):
        features = self.convolutions[0](images)
        features.relu_()  # the result is unused
        return self.head(features.flatten(1))


def create_adapter(model, shape=SHAPE):
    return ModelAdapter(model, shape, CPU, OutputContract(output_type="logits"))


def select_first_logit(logits, batch):
    return logits[:, 0]


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from([ResidualModel, InPlaceModel]))
def test_outputs_and_gradients_match_float64(seed, model_class):
    torch.manual_seed(seed)
    model, images = model_class().eval(), torch.rand(5, *SHAPE)
    state = copy.deepcopy(model.state_dict())
    inputs = images.double().requires_grad_()
    expected = copy.deepcopy(model).double()(inputs)
    expected_gradient = torch.autograd.grad(expected[:, 0].sum(), inputs)[0]
    with create_adapter(model) as adapter:
        logits, gradient = adapter.prepare("float32", 5).compute_gradient(
            images, select_first_logit
        )
    torch.testing.assert_close(logits, expected.float(), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(gradient, expected_gradient.float(), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)


def test_only_unshared_convolutions_are_folded(monkeypatch):
    calls, batch_norm = [], torch.batch_norm
    with create_adapter(ResidualModel()) as adapter:
        prepared = adapter.prepare("float32", 1)
        monkeypatch.setattr(torch, "batch_norm", lambda *args: calls.append(1) or batch_norm(*args))
        prepared.compute_outputs(torch.rand(1, *SHAPE))
    assert len(calls) == 3


def test_model_that_needs_in_place_relu_is_used_unchanged():
    with create_adapter(InPlaceModel()) as adapter:
        assert adapter.prepare("float32", 1) is adapter


def test_smoothed_derivative_is_a_sigmoid_of_fixed_width():
    shift = nn.Linear(3, 3)
    shift.load_state_dict({"weight": torch.eye(3), "bias": torch.full((3,), -0.5)})
    inputs = torch.rand(40, 3)
    with create_adapter(nn.Sequential(shift, nn.ReLU()), (3,)) as adapter:
        prepared = adapter.prepare("float32", 40)
        logits, gradient = prepared.compute_gradient(inputs, select_first_logit, smoothing=0.5)
        alone = prepared.compute_gradient(inputs[:1], select_first_logit, smoothing=0.5)[1]
    torch.testing.assert_close(logits, (inputs - 0.5).relu())
    torch.testing.assert_close(alone, gradient[:1])
    is_measurable = (inputs[:, 0] - 0.5).abs() > 0.02
    widths = ((inputs[:, 0] - 0.5) / gradient[:, 0].logit())[is_measurable]
    assert widths.std() < 1e-3 < widths.mean() < 0.5 * 0.5  # no standard deviation exceeds 0.5


def test_bfloat16_weights_approximate_the_model():
    images = torch.rand(4, *SHAPE)
    with create_adapter(ResidualModel()) as adapter:
        error = adapter.prepare("bfloat16", 4).compute_outputs(images) - adapter.compute_outputs(
            images
        )
    assert 1e-5 < error.abs().max() < 0.1


def test_result_has_the_outputs_of_the_users_model(fashion_checkpoint, monkeypatch):
    """A prepared model that is wrong by a constant must not affect validity."""
    compute_gradient = ModelAdapter.compute_gradient

    def compute_biased_gradient(self, images, score, smoothing=0.0):
        logits, gradient = compute_gradient(self, images, score, smoothing)
        return logits + (self._prepared is not None and smoothing < 1) * 3 * (
            torch.arange(10) == 8
        ), gradient

    monkeypatch.setattr(ModelAdapter, "compute_gradient", compute_biased_gradient)
    model, images = fashion_checkpoint.model, fashion_checkpoint.samples.images[:6]
    result = cfimg.explain(model, images, 8, method="wachter", steps=8)
    torch.testing.assert_close(result.probability, model(result.images).softmax(1)[:, 8])
    assert result.valid.all()


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.copy_(weight.flip(0)),
        lambda weight: weight.copy_(weight.flip(1)),
        lambda weight: weight.neg_(),
        lambda weight: weight[0, 0].add_(1e-4),
    ],
)
def test_checksum_detects_changed_weights(change):
    model = ResidualModel()
    checksum = checksum_weights(model)
    assert checksum_weights(copy.deepcopy(model)) == checksum
    change(model.head.weight.data)
    assert checksum_weights(model) != checksum
