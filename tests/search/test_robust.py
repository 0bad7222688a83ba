"""The robust method, and its selection as a default by the oracle."""

import pytest
import torch

import cfimg
from cfimg.data.splits import Split
from cfimg.search.augmentation import AffineAugmentation
from cfimg.training import tuning
from cfimg.training.job import Job


def test_robust_change_survives_shift_unlike_wachter(fashion_checkpoint):
    def count_valid_after_shift(**options):
        result = cfimg.explain(
            fashion_checkpoint.classifier, fashion_checkpoint.samples.images[:40], **options
        )
        assert result.valid.all()
        shifted = fashion_checkpoint.classifier(result.images.roll((1, -1), (2, 3)))
        return (shifted.argmax(1) == result.target).sum(), result

    robust_count, result = count_valid_after_shift(robust=0.15)
    assert robust_count >= 36 > count_valid_after_shift(method="wachter")[0] + 10
    assert result.change.square().mean((1, 2, 3)).sqrt().max() <= 0.15
    assert (result.settings["robust"], result.settings["flips"]) == (0.15, False)


@pytest.mark.parametrize("size", [0.0005, 0.005, 0.06])
def test_rms_bound_holds_and_failures_report_it(fashion_checkpoint, size):
    result = cfimg.explain(
        fashion_checkpoint.classifier, fashion_checkpoint.samples.images[:12], robust=size, steps=8
    )
    assert 0.9 * size < result.change.square().mean((1, 2, 3)).sqrt().max() <= size
    assert not result.valid.all()
    assert [f"within an RMS of {size}" in reason for reason in result.reason] == (
        ~result.valid
    ).tolist()


def test_default_rms_bound_grows_per_image(fashion_checkpoint):
    result = cfimg.explain(
        fashion_checkpoint.classifier, fashion_checkpoint.samples.images[:12], search="robust"
    )
    rms_changes = result.change.square().mean((1, 2, 3)).sqrt()
    assert result.valid.all()
    assert rms_changes.min() <= 0.06 < rms_changes.max()


@pytest.mark.parametrize("mirrored", [False, True])
def test_augmentation_mirroring_and_vjp_match_expected(mirrored):
    ramp = torch.linspace(0.3, 0.7, 20).expand(5, 3, 12, 20).clone().requires_grad_()
    augmentation, gradient = (
        AffineAugmentation(ramp, 2 * torch.rand(5, 3) - 1, mirrored),
        torch.randn(5, 3, 12, 20),
    )
    assert ((augmentation(ramp)[..., 0] > augmentation(ramp)[..., -1]) == mirrored).all()
    (expected,) = torch.autograd.grad(augmentation(ramp), ramp, gradient)
    torch.testing.assert_close(augmentation.apply_transpose(gradient), expected)


def test_default_is_smallest_rms_that_flips_oracle():
    class Brightness(torch.nn.Module):
        def __init__(self, border):
            super().__init__()
            self.border = border

        def forward(self, images):
            return torch.tensor([0, 4000]) * (images.mean((1, 2, 3))[:, None] - self.border)

    images = torch.full((20, 1, 40, 40), 100, dtype=torch.uint8)
    classifier, oracle = Brightness(100 / 255 + 0.005), Brightness(100 / 255 + 0.035)
    prior = cfimg.fit_prior(torch.randint(256, (20, 1, 40, 40), dtype=torch.uint8))

    def select_defaults(evaluator, count):
        held_out, job = Split.from_tensors(images[:count]), Job(torch.device("cpu"), 0)
        return tuning.choose_defaults(classifier, evaluator, prior, 2, held_out, held_out, job)[0]

    assert select_defaults(oracle, 20) == {"method": "robust", "robust": 0.045}
    assert (
        select_defaults(oracle, 15) == select_defaults(None, 20) == {"method": "joint"}
    )  # robust needs a trial


@pytest.mark.parametrize("options", [{"method": "joint"}, {"search": "paper-adam"}])
def test_robust_with_other_method_or_search_raises(fashion_checkpoint, options):
    with pytest.raises(cfimg.CfimgError, match="robust"):
        cfimg.explain(
            fashion_checkpoint.classifier,
            fashion_checkpoint.samples.images[:1],
            prior=fashion_checkpoint.prior,
            robust=0.1,
            **options,
        )
