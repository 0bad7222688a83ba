from pathlib import Path

import pytest
import torch
from conftest import create_stripes, save_image
from hypothesis import given
from hypothesis import strategies as st

import cfimg
from cfimg.data.splits import Split
from cfimg.domains.images import ImageDomain
from cfimg.models.denoiser import Wiener
from cfimg.options.parts import DenoiserOptions
from cfimg.priors.denoiser import LearnedDenoiser


@given(st.integers(0, 99), st.floats(0.05, 3))
def test_full_rank_wiener_filter_equals_posterior_mean(seed, sigma):
    generator = torch.Generator().manual_seed(seed)
    mixing, noisy = torch.randn(2, 6, 6, generator=generator)
    vectors = torch.randn(200, 6, generator=generator) @ (mixing / 4 + 2 * torch.eye(6)) / 4
    wiener = Wiener(6, 0, 6)
    wiener.fit(vectors.view(-1, 1, 2, 3), torch.full((200,), -1))
    mean, covariance = vectors.double().mean(0), vectors.double().T.cov(correction=0)
    gain = torch.linalg.solve(covariance + sigma**2 * torch.eye(6), covariance)
    actual = wiener(noisy.view(-1, 1, 2, 3), torch.full((6,), sigma)).flatten(1)
    torch.testing.assert_close(actual.double(), mean + (noisy - mean) @ gain, atol=1e-3, rtol=0)


def test_bundled_denoiser_outperforms_wiener_filter(fashion_checkpoint):
    denoiser, clean = (
        fashion_checkpoint.prior.denoiser,
        fashion_checkpoint.samples.images / 127.5 - 1,
    )
    arguments = clean + 0.4 * torch.randn_like(clean), torch.full((200,), 0.4)
    errors = [(d(*arguments).clamp(-1, 1) - clean).norm() for d in (denoiser, denoiser.wiener)]
    assert errors[0] < 0.9 * errors[1]
    assert sum(t.nbytes for t in fashion_checkpoint.prior.tensors["denoiser"].values()) <= 3e6


def test_default_steps_grow_with_dataset_size_up_to_limit():
    def get_step_count(count):
        data = Split.from_tensors(torch.zeros(count, 1, 2, 2, dtype=torch.uint8))
        domain_and_device = ImageDomain(data.shape), torch.device("cpu")
        return LearnedDenoiser.resolve_options(DenoiserOptions(), data, *domain_and_device).steps

    assert (
        get_step_count(100)
        < get_step_count(2000)
        < get_step_count(50_000)
        == get_step_count(500_000)
    )


def test_large_denoiser_trains(fashion_checkpoint):
    prior = cfimg.fit_denoiser(None, fashion_checkpoint.samples.images[:8], large=True, steps=2)
    assert prior.denoiser.spec.widths[0] > fashion_checkpoint.prior.denoiser.spec.widths[0]
    assert prior.denoiser.leave.weight.abs().sum() > 0


def test_cpu_denoiser_is_opt_in_above_32_pixels(cli):
    for index in range(8):
        save_image(f"large/{index}.png", create_stripes("down", index, (40, 40)))
    train = "train", "--data", "large", "--device", "cpu"
    cli(*train, "--out", "plain")
    cli(*train, "--denoiser.steps", 2, "--out", "asked")
    assert {*cfimg.load("asked").prior} - {*cfimg.load("plain").prior} == {"denoiser"}
    assert "vae" not in cfimg.load("plain").prior


def save_tiny_pipeline(directory, prediction="epsilon"):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
    scheduler = diffusers.DDPMScheduler(
        beta_schedule="squaredcos_cap_v2", prediction_type=prediction, clip_sample=False
    )
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(directory)
    return unet, scheduler


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_diffusers_denoiser_matches_scheduler(prediction):
    unet, scheduler = save_tiny_pipeline("model", prediction)
    alpha, noisy = scheduler.alphas_cumprod[300], torch.randn(1, 3, 8, 8)
    expected = scheduler.step(unet(noisy, 300).sample, 300, noisy).pred_original_sample
    denoiser = cfimg.load_denoiser("model").denoiser
    actual = denoiser(noisy / alpha.sqrt(), (1 / alpha - 1).sqrt()[None])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_diffusers_denoiser_is_checkpointed_and_requires_safetensors(
    cli, cli_error, stripes_directory
):
    save_tiny_pipeline("model")
    train = ["train", "--data", "stripes", "--denoiser.pretrained", "model"]
    train += ["--classifier.epochs", 8, "--oracle.architecture", "none"]
    assert "set the image size and channels to match" in cli_error(*train, "--out", "wrong")
    cli(*train, "--size", 8, "--channels", 3, "--out", "ck")
    Path("model/unet/diffusion_pytorch_model.safetensors").unlink()
    with pytest.raises(cfimg.CfimgError, match="safetensors"):
        cfimg.load_denoiser("model")
    assert "Diffusion" in cli(
        "generate", "--checkpoint", "ck", "--method", "diffusion", "--limit", 2
    )
