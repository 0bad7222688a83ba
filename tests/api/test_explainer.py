"""An `Explainer` prepares its model once, and streams any number of images."""

import copy
import dataclasses
from functools import partial

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import cfimg
from cfimg.models import adapter


@pytest.fixture
def model(fashion_checkpoint):
    return copy.deepcopy(fashion_checkpoint.model)


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("method", ["wachter", "joint", "class"])
def test_second_call_adds_at_most_four_forward_passes(
    fashion_checkpoint, model, method, as_function
):
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    explainer = cfimg.Explainer(
        partial(model) if as_function else model, prior=fashion_checkpoint.prior, method=method
    )
    first = explainer.explain(fashion_checkpoint.samples.images[:1])
    calls.clear()
    second = explainer.explain(fashion_checkpoint.samples.images[:1])
    assert torch.equal(first.images, second.images)
    assert second.steps[0] < len(calls) <= second.steps[0] + 4


@pytest.mark.parametrize("kind", ["module", "half precision", "function"])
@pytest.mark.parametrize("search", ["adam", "face"])
def test_changed_weights_rebuild_the_caches(fashion_checkpoint, model, kind, search):
    model = model.half() if kind == "half precision" else model
    options = {
        "prior": fashion_checkpoint.prior,
        "search": search,
        "data": fashion_checkpoint.samples.images,
    }
    wrapped, images = (
        partial(model) if kind == "function" else model,
        fashion_checkpoint.samples.images[:2],
    )
    explainer = cfimg.Explainer(wrapped, **options)
    before = explainer.explain(images, 8)
    for parameter in model.body[-1].parameters():
        parameter.data.copy_(parameter.data.roll(1, 0))  # `.data` bypasses the version counter
    after = explainer.explain(images, 8)
    assert torch.equal(after.images, cfimg.explain(wrapped, images, 8, **options).images)
    assert not torch.equal(after.images, before.images)


def test_generate_adapts_each_model_once(cli, monkeypatch):
    models, find_call_config = [], adapter.find_call_config
    monkeypatch.setattr(
        adapter, "find_call_config", lambda m, *a: models.append(m) or find_call_config(m, *a)
    )
    printed = cli("generate", "--limit", 2)
    assert len(models) == 2  # the classifier and the oracle
    assert printed.count("Model outputs: multiclass logits, 10 classes. Model inputs: [0, 1]") == 1


def to_pil_image(image):
    return Image.fromarray(image[0].numpy())


SOURCES = {
    "dataset": TensorDataset,
    "loader": lambda x, y: DataLoader(TensorDataset(x / 255, y), batch_size=4),
    "PIL pairs": lambda x, y: [(to_pil_image(a), int(b)) for a, b in zip(x, y, strict=True)],
    "dict batches": lambda x, y: DataLoader(
        [{"image": a, "label": b} for a, b in zip(x, y, strict=True)], batch_size=4
    ),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("target", ["random", "correct", [3, 4] * 5])
def test_batches_match_one_call(fashion_checkpoint, source, target):
    images, labels = fashion_checkpoint.samples.images[:10], fashion_checkpoint.samples.labels[:10]
    explainer = cfimg.Explainer(
        fashion_checkpoint.model, prior=fashion_checkpoint.prior, chunk_size=4
    )
    results = list(explainer.explain_batches(SOURCES[source](images, labels), target))
    expected = explainer.explain(images, target, labels=labels)
    assert [len(result) for result in results] == [4, 4, 2]
    for field in ("target", "label", "references", "valid"):
        assert torch.equal(
            torch.cat([getattr(r, field) for r in results]), getattr(expected, field)
        )
    assert len({name for result in results for name in result.names}) == 10


def test_batches_are_read_lazily(fashion_checkpoint):
    class InfiniteDataset(IterableDataset):
        def __iter__(self):
            while True:
                yield from fashion_checkpoint.samples.images

    explainer = cfimg.Explainer(
        fashion_checkpoint.model, prior=fashion_checkpoint.prior, chunk_size=3
    )
    result = next(explainer.explain_batches(InfiniteDataset()))
    assert (len(result), result.label) == (3, None)


@pytest.mark.parametrize("source", SOURCES)
def test_fit_prior_and_audit_take_the_same_sources(source):
    labels = torch.arange(48) % 2
    images = (100 * torch.rand(48, 1, 8, 8) + 100 * labels.view(-1, 1, 1, 1)).byte()
    prior, expected = (
        cfimg.fit_prior(SOURCES[source](images, labels)),
        cfimg.fit_prior(images, labels),
    )
    torch.testing.assert_close(prior.tensors, expected.tensors)
    audit = partial(cfimg.audit, lambda x: 50 * (x.mean((1, 2, 3)) - 0.4), task="binary", source=0)
    assert audit(SOURCES[source](images, labels)).table() == audit(images, labels).table() != []


def test_result_is_immutable_and_stores_uint8(fashion_checkpoint):
    result = cfimg.explain(
        fashion_checkpoint.model,
        fashion_checkpoint.samples.images[:2],
        prior=fashion_checkpoint.prior,
    )
    result.images.zero_()
    assert (result.stored_images.dtype, result.images.dtype) == (torch.uint8, torch.float32)
    assert result.images.any()
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.valid = None


def test_equivalent_robust_arguments_give_same_result(fashion_checkpoint):
    explain = partial(
        cfimg.explain,
        fashion_checkpoint.model,
        fashion_checkpoint.samples.images[:2],
        robust=0.1,
        steps=3,
    )
    variants = [{}, {"method": "robust"}, {"method": "wachter"}, {"search": "robust"}]
    first, *others = (explain(prior=fashion_checkpoint.prior, **variant) for variant in variants)
    assert all(torch.equal(first.images, other.images) for other in others)
