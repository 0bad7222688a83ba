"""Run each feature once on the simulated CUDA device, and write the outcomes to outcomes.json.

The simulation patches torch for the rest of the process, so a test starts this as a subprocess.
"""

import json
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from simulated_cuda import install_simulated_cuda, synchronization_counts
from torch import nn

import cfimg
from benchmarks import gpu_steps
from cfimg.methods.graft import features
from cfimg.registry import METHODS, SEARCHES, Capability

SHAPE = (1, 8, 8)


class BrightnessModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.tensor([-60.0, 60.0]))

    def forward(self, images):
        return (images.mean((1, 2, 3))[:, None] - 0.5) * self.weights


class NumpyModel(BrightnessModel):
    def forward(self, images):
        brightness = images.detach().numpy().mean((1, 2, 3))[:, None]
        return torch.from_numpy((brightness - 0.5) * self.weights.numpy())


def create_backbone(architecture):
    """Return it on the device, since a deep copy takes quadratic time under the simulation."""
    return gpu_steps.create_random_network(architecture).to("cuda")


def explain_with(spec, prior, images, **choice):
    minimal_options = {"steps": 2, "extra_steps": 0}
    search = SEARCHES[choice["search"]] if choice.get("search") else None
    declared = (search or spec).options.get_fields()
    options = {name: value for name, value in minimal_options.items() if name in declared}
    if Capability.DATA in spec.requires:
        options["data"] = images if search else images[-4:]
    with mock.patch.object(features, "load_timm", create_backbone):
        result = cfimg.explain(BrightnessModel(), images[:1], 1, prior=prior, **choice, **options)
    assert result.images.shape[1:] == SHAPE
    assert (result.images != result.references).any()
    return result


def collect_checks() -> dict[str, Callable[[], object]]:
    brightness = torch.linspace(0.2, 0.7, 160)
    labels = (brightness > 0.45).long()
    noise = torch.rand(160, *SHAPE, generator=torch.Generator().manual_seed(0))
    images = 0.1 * noise + brightness.view(-1, 1, 1, 1)
    explain_numpy = partial(cfimg.explain, NumpyModel(), images[:1], 1, search="face", data=images)
    expected = explain_numpy(device="cpu")

    install_simulated_cuda()
    assert torch.zeros(1, device="cuda").is_cuda
    prior = cfimg.fit_prior(images, labels)
    prior = cfimg.fit_vae(prior, images, epochs=1)
    prior = cfimg.fit_denoiser(prior, images, labels, steps=1)

    def check_denoiser_size():
        small = cfimg.fit_denoiser(None, images, labels, steps=1, large=False, device="cpu")
        assert prior.denoiser.spec == small.denoiser.spec

    def check_trim_and_save():
        result = cfimg.explain(BrightnessModel(), images[:1], 1, prior=prior, trim=True)
        assert result.valid.all()
        assert result.save("saved").is_file()

    def check_objectives():
        model, options = BrightnessModel(), {"prior": prior, "method": "class", "data": images}
        regression = {"task": "regression", "finding": 1}
        for target, extra_options in (
            (1, {"margins": {1: 0.5}}),
            ("light", {"class_groups": {"light": [1]}}),
            (1, {"finding": 1}),
            (cfimg.TargetRange(min=1, relative=True), regression),
        ):
            result = cfimg.explain(model, images[:2], target, **options, **extra_options)
            assert all(
                row["valid"] and "is_outlier" in row
                for row in result.table(2, oracle=model, data=images)
            )
            assert len(result.is_outlier) == len(cfimg.evidence(result, result.model)) == 2

    def check_audit():
        finding = cfimg.audit(BrightnessModel(), images, labels, source=0, per_class=40).findings[0]
        model = nn.Sequential(BrightnessModel(), nn.Linear(2, 2)).to("cuda")
        repaired = cfimg.repair(model, finding, images, labels, epochs=1, batch_size=80)
        assert repaired[1].weight.is_cuda
        assert not torch.equal(repaired[1].weight, model[1].weight)

    def check_synchronization_count():
        synchronization_counts.clear()
        gpu_steps.run_command("generate", "--out", "default")
        assert 0 < synchronization_counts.total() <= 100, synchronization_counts
        counts = []
        for step_count in (20, 40):
            synchronization_counts.clear()
            cfimg.explain(BrightnessModel(), images[:1], 1, method="wachter", steps=step_count)
            counts.append(synchronization_counts.total())
        assert counts[0] == counts[1]

    def check_numpy_module():
        result = explain_numpy()
        assert result.valid.all()
        assert torch.equal(result.images, expected.images)

    checks = {
        f"method {name}": partial(explain_with, spec, prior, images, method=name)
        for name, spec in METHODS.items()
    }
    for name, spec in SEARCHES.items():
        method = next(m.name for m in METHODS.values() if not m.find_missing(spec))
        checks[f"search {name}"] = partial(
            explain_with, spec, prior, images, method=method, search=name
        )
    for name in gpu_steps.STEPS:
        if name != "CUDA tests":
            checks[name] = partial(gpu_steps.run_step, name, "cuda", 4)
    extra_checks = (
        check_denoiser_size,
        check_trim_and_save,
        check_objectives,
        check_audit,
        check_numpy_module,
        check_synchronization_count,
    )
    return checks | {check.__name__: check for check in extra_checks}


def main():
    outcomes = {}
    for name, check in collect_checks().items():
        start = time.perf_counter()
        try:
            check()
            outcomes[name] = "passed"
        except Exception:  # one failure must not hide the later ones
            outcomes[name] = traceback.format_exc()
        print(f"{name}: {time.perf_counter() - start:.1f} s", file=sys.stderr)
    Path("outcomes.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main()
