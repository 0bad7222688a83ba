"""The caller's model and torch settings are preserved. Unusual models work or raise."""

import copy
import json
import warnings
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn.utils import prune

import cfimg

WACHTER = {"method": "wachter", "normalise": "none"}


def create_model(channels=1):
    linear = nn.Linear(channels * 64, 2)
    weight = torch.tensor([[-1.0], [1.0]]) * torch.linspace(0.5, 1.5, channels * 64) / channels
    linear.load_state_dict({"weight": weight, "bias": -weight.sum(1) / 2})
    return nn.Sequential(nn.Flatten(), linear).eval()


def create_images(channels=1):
    return 0.3 + 0.1 * torch.rand(2, channels, 8, 8)


class CachingModel(nn.Module):
    """Caches a parameter in evaluation mode until `train` is called, as LeViT's attention does."""

    def __init__(self):
        super().__init__()
        self.body, self.bias, self.cache = create_model(), nn.Parameter(torch.zeros(2)), None

    def train(self, mode=True):
        self.cache = None if mode else self.cache
        return super().train(mode)

    def forward(self, images):
        if not self.training and self.cache is None:
            self.cache = self.bias.detach().clone()
        return self.body(images) + (self.bias if self.training else self.cache)


def test_explain_leaves_no_stale_cache():
    model, images = nn.Sequential(CachingModel()).train(), create_images()
    model[0].body.eval()
    untouched = copy.deepcopy(model)
    cfimg.explain(model, images, **WACHTER)
    assert [m.training for m in model.modules()] == [m.training for m in untouched.modules()]
    for network in (model, untouched):
        network[0].bias.data += 1
    assert torch.equal(model.eval()(images), untouched.eval()(images))


def read_torch_settings():
    backends = torch.backends
    owners = (backends, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn)
    owners += (backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv)
    return {
        "fp32_precision": [owner.fp32_precision for owner in owners],
        "cudnn": (backends.cudnn.enabled, backends.cudnn.benchmark, backends.cudnn.deterministic),
        "deterministic": torch.get_deterministic_debug_mode(),
        "dtype": torch.get_default_dtype(),
        "grad": torch.is_grad_enabled(),
        "threads": torch.get_num_threads(),
        "random_state": torch.get_rng_state().tolist(),
    }


@pytest.fixture
def restore_torch_settings():
    precision, benchmark = torch.backends.fp32_precision, torch.backends.cudnn.benchmark
    dtype, debug_mode = torch.get_default_dtype(), torch.get_deterministic_debug_mode()
    yield
    torch.backends.fp32_precision, torch.backends.cudnn.benchmark = precision, benchmark
    torch.set_default_dtype(dtype)
    torch.set_deterministic_debug_mode(debug_mode)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_calls_restore_torch_settings(restore_torch_settings, precision):
    model, labels = create_model(), torch.arange(40) % 2
    images = 0.2 * torch.rand(40, 1, 8, 8) + 0.2 + 0.4 * labels.view(-1, 1, 1, 1)
    prior = cfimg.fit_prior(images)
    calls = {
        "explain": lambda: cfimg.explain(model, images[:1], **WACHTER).table(),
        "fit_prior": lambda: cfimg.fit_prior(images, model=model),
        "fit_vae": lambda: cfimg.fit_vae(prior, images, epochs=1),
        "load": lambda: cfimg.load("mnist"),
        "audit": lambda: cfimg.audit(model, images, labels, source=0, normalise="none"),
    }
    initial_precisions = read_torch_settings()["fp32_precision"]
    initial_precision = torch.backends.fp32_precision
    torch.backends.fp32_precision, torch.backends.cudnn.benchmark = precision, True
    torch.set_deterministic_debug_mode("warn")
    expected = read_torch_settings()
    for name, call in calls.items():
        call()
        assert read_torch_settings() == expected, name
    torch.backends.fp32_precision = initial_precision  # each backend still inherits from this
    assert read_torch_settings()["fp32_precision"] == initial_precisions


def test_float64_default_gives_float32_results(restore_torch_settings):
    images = torch.rand(20, 1, 8, 8) * 0.5

    def compute_results(model):
        prior = cfimg.fit_vae(cfimg.fit_prior(images), images, epochs=1)
        result = cfimg.explain(model, images[:1].to(torch.get_default_dtype()), prior=prior)
        return prior.tensors, result.images, cfimg.evidence(result, model)

    model = create_model()
    expected = compute_results(model)
    torch.set_default_dtype(torch.float64)
    torch.testing.assert_close(compute_results(model.double()), expected, rtol=0, atol=0)
    assert torch.get_default_dtype() == model[1].weight.dtype == torch.float64


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_pruned_half_precision_model_is_explained(dtype):
    model = create_model().to(dtype)
    prune.l1_unstructured(model[1], "weight", 0.1)
    assert cfimg.explain(model, create_images(), **WACHTER).valid.all()
    assert model[1].weight.dtype == dtype
    assert prune.is_pruned(model)


class TextConditionedModel(nn.Module):
    def forward(self, images, text):
        return images.flatten(1) @ text


class OptionalTextModel(nn.Module):
    def forward(self, images, text=None):
        return images.flatten(1) @ text.T


@pytest.mark.parametrize("model", [TextConditionedModel(), OptionalTextModel()])
def test_second_forward_argument_suggests_wrapper(model):
    with pytest.raises(cfimg.CfimgError, match=r"text.*lambda images:") as raised:
        cfimg.explain(model, create_images(), **WACHTER)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("options", [{}, {"method": "wachter", "steps": 3, "extra_steps": 0}])
def test_rounding_model_reports_zero_gradient(options):
    model, images = create_model(), create_images()
    model.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 255).round() / 255)
    result = cfimg.explain(model, images[:1], **options)
    assert "gradient is zero" in result.reason[0]
    with pytest.raises(cfimg.CfimgError, match="gradient is zero"):
        cfimg.evidence(cfimg.score(model, images, 1 - images, 1), model)


def test_dynamic_quantization_error_suggests_batch_size():
    with warnings.catch_warnings(action="ignore"):  # torch deprecates it
        model = torch.ao.quantization.quantize_dynamic(create_model(), {nn.Linear})
    images = torch.cat([create_images(), create_images() * 0.3, 1 - create_images()])
    options = {"search": "face", "method": "wachter", "data": images}
    with pytest.raises(cfimg.CfimgError, match=r"quantization.*batch_size=1") as raised:
        cfimg.explain(model, images[:4], 1, **options)
    assert "dropout" not in str(raised.value)
    assert cfimg.explain(model, images[:1], 1, batch_size=1, **options).valid.all()


def test_plot_is_accepted_by_wandb_image():
    import wandb

    figure = cfimg.explain(create_model(), create_images()[:1], **WACHTER).plot()
    assert type(figure) is Figure
    assert min(wandb.Image(figure).image.size) > 8


@pytest.mark.parametrize("channels", [2, 4])
def test_undrawable_channel_count_raises(channels):
    result = cfimg.explain(create_model(channels), create_images(channels), **WACHTER)
    assert [row["valid"] for row in result.table()] == [True, True]
    assert "2 of 2 valid" in result._repr_html_()
    for call in (result.plot, lambda: result.save("out")):
        with pytest.raises(cfimg.CfimgError, match=f"1 or 3 channels.*got {channels}"):
            call()
    assert not Path("out").exists()


def write_diffusers_model(scheduler_name, **scheduler_options):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(
        4, block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks
    )
    unet.save_pretrained("model")
    config = {"_class_name": scheduler_name, "beta_schedule": "linear"} | scheduler_options
    Path("model/scheduler_config.json").write_text(json.dumps(config))
    return unet, getattr(diffusers, scheduler_name), config


@pytest.mark.parametrize(
    ("scheduler_name", "option", "value"),
    [
        ("EulerDiscreteScheduler", "timestep_type", "continuous"),
        ("DDPMScheduler", "beta_schedule", "exp"),
    ],
)
def test_unsupported_scheduler_option_raises(scheduler_name, option, value):
    write_diffusers_model(scheduler_name, **{option: value})
    with pytest.raises(cfimg.CfimgError, match=option):
        cfimg.load_denoiser("model")


def test_exp_schedule_matches_its_scheduler():
    unet, scheduler, config = write_diffusers_model("HeunDiscreteScheduler", beta_schedule="exp")
    alpha, noisy = scheduler.from_config(config).alphas_cumprod[300], torch.randn(1, 3, 4, 4)
    sigma = (1 / alpha - 1).sqrt()
    expected = noisy - sigma * unet(noisy * alpha.sqrt(), 300).sample
    actual = cfimg.load_denoiser("model").denoiser(noisy, sigma[None])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
