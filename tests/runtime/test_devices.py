"""Precision, memory and CUDA. Without a GPU, the meta device detects host transfers."""

import copy
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from test_tables import ROWS, create_loan_model, select_rejected_rows
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cfimg
from cfimg.methods.geometric import MethodContext
from cfimg.models import workload
from cfimg.models.adapter import ModelAdapter
from cfimg.objectives import ClassObjective
from cfimg.registry import METHODS, GeometrySpec
from cfimg.runtime.devices import choose_device, move_tensors, resolve_model_device
from cfimg.runtime.torch_state import strict_float32_mode
from cfimg.search.problem import Problem
from cfimg.search.schedule import get_step_parameters, select_schedule
from cfimg.search.step import Best, State, evaluate_points, update_points

CPU, META = torch.device("cpu"), torch.device("meta")


class MetaOnlyMode(TorchDispatchMode):
    """Fails on CPU tensors and host reads. Reading a meta tensor's values already raises."""

    operation_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta or tensor.ndim == 0 for tensor in tensors), func
        assert func.overloadpacket not in (torch.ops.aten.nonzero, torch.ops.aten.item), func
        self.operation_count += 1
        return func(*args, **(kwargs or {}))


def assert_step_stays_on_device(model, name, prior, references, frozen=None):
    method = METHODS[name]
    geometry = method.load()(MethodContext(prior, method.options(), META, class_count=10))
    geometry = replace(geometry, covariance=geometry.covariance.to_low_rank_sqrt())
    with ModelAdapter(model, references.shape[1:], CPU) as classifier:
        classifier.module, classifier.device = copy.deepcopy(model).to(META), META
        classifier._call = replace(classifier._call, device=META)
        classifier.is_differentiable = True
        outputs = torch.zeros(len(references), classifier.class_count, device=META)
        references, targets = references.to(META), torch.zeros(len(references), device=META).long()
        center = geometry.space.encode(references)
        problem = Problem(
            model=classifier,
            gradient_model=classifier,
            objective=ClassObjective(targets, 0.99),
            references=references,
            constraints=prior.domain.get_constraints(frozen, META),
            reference_outputs=outputs,
            indices=targets,
            sample_indices=targets,
            prior=prior,
        ).with_geometry(geometry, center)
        config, offset = select_schedule(problem), geometry.covariance.whiten(center)
        with MetaOnlyMode() as mode:
            state = State.from_offset(problem, offset, Best.create_empty(problem, offset))
            for step in (0, config.step_count - 1, config.step_count):
                parameters = get_step_parameters(config, step)
                state = evaluate_points(problem, parameters, 4.6, state)
                state = update_points(problem, parameters, 4.6, state)
    assert mode.operation_count > 100
    assert state.best.image.shape == references.shape


@pytest.mark.parametrize(
    "method", [name for name in METHODS if isinstance(METHODS[name], GeometrySpec)]
)
@pytest.mark.parametrize("masked", [False, True])
def test_image_step_stays_on_device(fashion_checkpoint, method, masked):
    frozen = (
        torch.zeros(fashion_checkpoint.shape, dtype=torch.bool, device=META) if masked else None
    )
    images = fashion_checkpoint.samples.images[:3] / 255
    assert_step_stays_on_device(
        fashion_checkpoint.model, method, fashion_checkpoint.prior, images, frozen
    )


def test_table_step_stays_on_device():
    prior = cfimg.fit_table(ROWS, immutable="age", non_actionable="score")
    model = nn.Linear(*prior.shape, 2)
    assert_step_stays_on_device(model, "joint", prior, prior.features(ROWS[:3]))


def test_device_check_detects_host_read(fashion_checkpoint):
    class HostReadingModel(nn.Linear):
        def forward(self, images):
            return super().forward(images.flatten(1) / float(images.detach().max()))

    images = torch.rand(2, 1, 28, 28)
    with pytest.raises((RuntimeError, AssertionError), match=r"meta|item"):
        assert_step_stays_on_device(
            HostReadingModel(784, 2), "wachter", fashion_checkpoint.prior, images
        )


class RecurrentModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(28, 16, batch_first=True), nn.Linear(16, 2)
        self.head.weight.data *= 100

    def forward(self, images):
        return self.head(self.gru(images[:, 0])[0].mean(1))


class CudnnFlagsModel(RecurrentModel):
    def forward(self, images):
        with torch.backends.cudnn.flags(enabled=False):
            return super().forward(images)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("model_class", [RecurrentModel, CudnnFlagsModel])
def test_recurrent_and_cudnn_flag_models_are_supported(fashion_checkpoint, model_class, device):
    result = cfimg.explain(
        model_class(), fashion_checkpoint.samples.images[:3], method="wachter", device=device
    )
    assert result.valid.all()


@pytest.mark.parametrize("before", ["highest", "high", "medium"])
def test_matmul_precision_is_restored(before):
    cudnn = torch.backends.cudnn

    def get_precision_flags():
        return torch.get_float32_matmul_precision(), cudnn.allow_tf32, cudnn.conv.fp32_precision

    torch.set_float32_matmul_precision(before)
    try:
        with strict_float32_mode(CPU):
            assert get_precision_flags() == ("highest", False, "ieee")
        assert get_precision_flags() == (before, True, "tf32")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_mps_requires_available_device(fashion_checkpoint, monkeypatch):
    monkeypatch.setattr(torch.mps, "device_count", lambda: 0)
    with pytest.raises(cfimg.CfimgError, match="no device mps is available"):
        cfimg.explain(
            fashion_checkpoint.model,
            fashion_checkpoint.samples.images[:1],
            method="wachter",
            device="mps",
        )
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    assert (resolve_model_device("mps").type, choose_device("mps")) == ("mps", CPU)


class MemoryLimitedModel(nn.Module):
    def __init__(self, model, max_batch_size):
        super().__init__()
        self.model, self.max_batch_size = model, max_batch_size

    def forward(self, images):
        if len(images) > self.max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return self.model(images)


def test_batch_size_halves_on_oom(fashion_checkpoint):
    images, settings = (
        fashion_checkpoint.samples.images[:24],
        {"prior": fashion_checkpoint.prior, "precision": "float32", "confidence": 0.99},
    )
    result = cfimg.explain(MemoryLimitedModel(fashion_checkpoint.model, 7), images, **settings)
    assert result.settings["batch_size"] == 6
    assert torch.equal(
        result.images,
        cfimg.explain(fashion_checkpoint.model, images, batch_size=6, **settings).images,
    )


def test_chunk_size_halves_on_search_state_oom(fashion_checkpoint, monkeypatch):
    create_state = State.from_offset

    def create_state_or_raise(problem, offset, best):
        if len(offset) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return create_state(problem, offset, best)

    monkeypatch.setattr(State, "from_offset", create_state_or_raise)
    result = cfimg.explain(
        fashion_checkpoint.model, fashion_checkpoint.samples.images[:16], method="wachter"
    )
    assert result.settings["chunk_size"] == 4
    assert result.valid.all()


def test_gpu_batch_size_scales_with_free_memory(fashion_checkpoint, monkeypatch):
    with ModelAdapter(fashion_checkpoint.model, fashion_checkpoint.shape, CPU) as classifier:
        model_workload = classifier.workload
    convolutions = 28 * 28 * 32 * 9 + 14 * 14 * 64 * 288 + 7 * 7 * 64 * 576
    assert model_workload.multiplication_count == convolutions + 3136 * 96 + 96 * 10
    sizes = []
    for free in (0, 2**30, 2**30 + 2**20, 2**31):
        monkeypatch.setattr(workload, "get_free_memory", lambda _, free=free: free)
        sizes.append(model_workload.estimate_batch_size(torch.device("cuda")))
    assert sizes == [1, 256, 256, 512]


class Bfloat16BiasedModel(nn.Module):
    """In bfloat16, adds `error` to the logit of class 8, or raises if `error` is NaN."""

    def __init__(self, model, error):
        super().__init__()
        self.model, self.error = model, error

    def forward(self, images):
        logits = self.model(images)
        if logits.dtype == torch.float32:
            return logits
        if math.isnan(self.error):
            raise RuntimeError("not implemented for 'BFloat16'")
        return logits + self.error * (torch.arange(10) == 8)


@pytest.mark.parametrize("search", ["adam", "dice", "sample"])
def test_validity_uses_float32_despite_bfloat16_error(fashion_checkpoint, search):
    settings = {"prior": fashion_checkpoint.prior, "precision": "bfloat16", "search": search}
    result = cfimg.explain(
        Bfloat16BiasedModel(fashion_checkpoint.model, 2),
        fashion_checkpoint.samples.images[:4],
        8,
        **settings,
    )
    assert result.settings["precision"] == "bfloat16"
    assert result.valid.all()
    torch.testing.assert_close(
        fashion_checkpoint.model(result.images).softmax(1)[:, 8], result.probability
    )


@pytest.mark.parametrize(
    ("error", "count", "has_bfloat16", "expected"),
    [
        (0, 24, True, "bfloat16"),
        (0, 24, False, "float32"),
        (0, 2, True, "float32"),
        (4, 24, True, "float32"),
        (math.nan, 24, True, "float32"),
    ],
)
def test_auto_precision_selects_bfloat16_if_fast_and_accurate(
    fashion_checkpoint, monkeypatch, error, count, has_bfloat16, expected
):
    monkeypatch.setattr(workload, "has_bfloat16", lambda _: has_bfloat16)
    model, images = (
        Bfloat16BiasedModel(fashion_checkpoint.model, error),
        fashion_checkpoint.samples.images[:count],
    )
    result = cfimg.explain(model, images, method="wachter", steps=1, extra_steps=0, device="cpu")
    assert result.settings["precision"] == expected


def test_bfloat16_distance_matches_float32(fashion_checkpoint):
    explain = partial(
        cfimg.explain,
        fashion_checkpoint.model,
        fashion_checkpoint.samples.images[:16],
        method="wachter",
    )
    exact, mixed = (explain(precision=p).distance.mean().item() for p in ("float32", "bfloat16"))
    assert mixed == pytest.approx(exact, rel=0.02)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "settings",
    [{"method": method} for method in METHODS]
    + [{"search": search, "count": 2} for search in ("sample", "dice", "face", "spheres")]
    + [{"robust": 0.1}, {"method": "class", "trim": True}],
    ids=str,
)
def test_cuda_agrees_with_the_cpu(fashion_checkpoint, settings, precision):
    images = fashion_checkpoint.samples.images[:100]
    options = {
        "prior": fashion_checkpoint.prior,
        "data": fashion_checkpoint.samples.images[100:],
        "precision": precision,
    }
    if settings.get("search") in ("face", "spheres") or settings == {"method": "graft"}:
        images, options["precision"] = images[:10], "auto"
    on_cpu, on_gpu, repeated = (
        cfimg.explain(fashion_checkpoint.model, images, device=device, **options | settings)
        for device in ("cpu", "auto", "cuda")
    )
    probabilities = (
        fashion_checkpoint.model(on_gpu.images).softmax(1).gather(1, on_gpu.target[:, None])[:, 0]
    )
    assert on_gpu.settings["device"].startswith("cuda")
    assert torch.equal(on_gpu.images, repeated.images)
    assert torch.equal(on_gpu.images, (on_gpu.images * 255).round() / 255)
    assert torch.equal(on_gpu.valid, probabilities >= 0.99)
    assert on_gpu.valid.float().mean() >= on_cpu.valid.float().mean() - 0.02
    assert on_gpu.distance.mean() == pytest.approx(on_cpu.distance.mean().item(), rel=0.03)


@pytest.mark.cuda
def test_upsampling_model_is_deterministic_on_cuda(fashion_checkpoint):
    model = nn.Sequential(
        nn.Upsample(61, mode="bilinear"), nn.Upsample(28, mode="bilinear"), fashion_checkpoint.model
    )
    images = fashion_checkpoint.samples.images[:64]
    first, second = (cfimg.explain(model, images, method="wachter") for _ in range(2))
    assert torch.equal(first.distance, second.distance)
    assert torch.equal(cfimg.evidence(first, model), cfimg.evidence(second, model))
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.cuda
def test_fit_vae_preserves_cuda_rng_state(fashion_checkpoint):
    torch.cuda.manual_seed(5)
    state = torch.cuda.get_rng_state()
    for device in ("cpu", "cuda"):
        cfimg.fit_vae(
            fashion_checkpoint.prior, fashion_checkpoint.samples.images, epochs=1, device=device
        )
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.cuda
def test_table_on_cuda_matches_cpu():
    prior = cfimg.fit_table(ROWS, immutable="age", non_actionable="score")
    linear = create_loan_model(prior)
    model = nn.Linear(*prior.shape, 1)
    model.weight.data[0], model.bias.data[0] = linear.weight, linear.bias
    on_cpu, on_gpu = (
        cfimg.explain(model, select_rejected_rows(linear, prior), 1, prior=prior, device=device)
        for device in ("cpu", "cuda")
    )
    assert on_gpu.valid.all()
    assert on_gpu.distance.mean() == pytest.approx(on_cpu.distance.mean().item(), rel=0.03)


@pytest.mark.cuda
def test_prior_fitted_on_cuda_matches_cpu(fashion_checkpoint):
    vectors = torch.randn(4, 784)
    on_cpu, on_gpu = (
        cfimg.fit_prior(
            fashion_checkpoint.samples.images, device=device
        ).gaussian.covariance.multiply(vectors)
        for device in ("cpu", "cuda")
    )
    assert (on_cpu - on_gpu).norm() < 1e-3 * on_cpu.norm()


def test_move_tensors_packs_mixed_dtypes(monkeypatch):
    tree = {
        "a": [torch.tensor([True, False, True]), torch.tensor(2.5)],
        "b": torch.arange(6).view(2, 3).T,
    }
    tree |= {"empty": torch.zeros(0, 4, dtype=torch.float64), "text": "unchanged"}
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    moved = move_tensors(tree, "cpu")
    assert moved.pop("text") == tree.pop("text")
    assert moved["b"].data_ptr() != tree["b"].data_ptr()
    torch.testing.assert_close(moved, tree, rtol=0, atol=0)
