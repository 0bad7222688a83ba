"""The metrics, compared with reference implementations."""

import dataclasses

import pytest
import torch
from torch import nn

import cfimg
from cfimg.data.splits import Split
from cfimg.outliers import find_nearest_images


def test_metrics_match_definitions(fashion_checkpoint):
    data, labels = fashion_checkpoint.samples.images[10:], fashion_checkpoint.samples.labels[10:]
    result = cfimg.explain(
        fashion_checkpoint.classifier,
        fashion_checkpoint.samples.images[:10],
        prior=fashion_checkpoint.prior,
    )
    metrics = cfimg.measure(
        result,
        fashion_checkpoint.classifier,
        oracle=fashion_checkpoint.oracle,
        data=data,
        labels=labels,
    )

    predicted = fashion_checkpoint.classifier(data / 255).argmax(1)
    for index, (image, target) in enumerate(zip(result.images, result.target, strict=True)):
        distances = (data.double() / 255 - image).flatten(1).norm(dim=1)
        change = (image - result.references[index]).flatten()
        expected = {
            "l1": change.norm(1),
            "l2": change.norm(2),
            "linf": change.norm(torch.inf),
            "oracle": fashion_checkpoint.oracle(image[None]).argmax() == target,
            "ynn": (predicted[distances.argsort()[:5]] == target).float().mean(),
            "implausibility": distances[labels == target].sort().values[:5].mean(),
        }
        for name, value in expected.items():
            assert metrics[name][index].item() == pytest.approx(float(value), rel=1e-4), name


def test_redundancy_is_exact_with_enough_probes_and_unbiased_with_few():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 36, 2))
    model[1].weight.data *= 10
    result = cfimg.explain(model, torch.rand(6, 3, 6, 6), method="wachter", confidence=0.52)
    expected = torch.zeros(6)
    for index, y, x in (result.change != 0).any(1).nonzero():
        reverted = result.images[index].clone()
        reverted[:, y, x] = result.references[index, :, y, x]
        expected[index] += model(reverted[None]).argmax() == result.target[index]

    assert 0 < expected.sum() < (result.change != 0).any(1).sum()
    assert torch.equal(cfimg.measure(result, model, probes=99)["redundancy"], expected)
    estimates = [cfimg.measure(result, model, probes=6, seed=s)["redundancy"] for s in range(200)]
    torch.testing.assert_close(torch.stack(estimates).mean(0), expected, atol=1.5, rtol=0)


def test_redundancy_skips_negligible_pixels():
    model = nn.Sequential(nn.Flatten(), nn.Linear(100, 1))
    model[1].weight.data = torch.full((1, 100), 0.01).index_fill(1, torch.tensor([3, 40, 77]), 10)
    model[1].bias.data.fill_(-26)
    result = cfimg.score(
        model, torch.zeros(1, 1, 10, 10), torch.ones(1, 1, 10, 10), 1, task="binary"
    )
    for seed in range(5):
        assert cfimg.measure(result, model, probes=3, seed=seed)["redundancy"].tolist() == [97]


def test_diversity_is_mean_pairwise_distance(fashion_checkpoint):
    result = cfimg.explain(
        fashion_checkpoint.classifier, fashion_checkpoint.samples.images[:4], method="wachter"
    )
    result = dataclasses.replace(result, index=torch.tensor([0, 0, 0, 1]))
    values = cfimg.measure(result, fashion_checkpoint.classifier, probes=0)["diversity"]
    a, b, c, _ = result.images
    assert values[0].item() == pytest.approx(
        ((a - b).norm() + (a - c).norm() + (b - c).norm()).item() / 3
    )
    assert values[3].isnan()


def test_nearest_neighbors_span_chunks():
    data, queries = torch.randint(256, (2, 2500, 1, 4, 4), dtype=torch.uint8)
    distances, indices = find_nearest_images(queries[:20], Split.from_tensors(data), 5)
    expected = torch.cdist(queries[:20].flatten(1).double(), data.flatten(1).double()).topk(
        5, largest=False
    )
    assert torch.equal(indices, expected.indices)
    torch.testing.assert_close(distances, expected.values.float() / 255)
