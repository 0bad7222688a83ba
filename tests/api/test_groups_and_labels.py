"""Class groups, and the other labels of a multi-label model."""

from pathlib import Path

import pytest
import torch
from conftest import read_results, save_image
from tiny_inputs import MODEL_FLAGS, create_pixels

import cfimg
from cfimg.models.classes import group_classes, infer_class_groups
from cfimg.models.contract import OutputContract
from cfimg.models.pretrained import get_imagenet_synonyms
from cfimg.targets import resolve_class_indices

GROUPS = {"shoe": ["Sandal", "Sneaker", 9], "top": range(0, 7, 2)}
MULTILABEL_SOURCE = """
import torch

class Findings(torch.nn.Module):
    def forward(self, images):
        top, bottom = (40 * (half.mean((1, 2, 3)) - 0.5) for half in images.chunk(2, 2))
        return torch.stack([bottom, top, top + 3], 1)

def make():
    return Findings()
"""


@pytest.mark.parametrize("method", ["wachter", "joint", "class", "diffusion"])
def test_group_probability_is_the_sum_of_its_classes(fashion_checkpoint, method):
    model, images = fashion_checkpoint.model, fashion_checkpoint.samples.images[:6]
    result = cfimg.explain(
        model, images, "shoe", prior=fashion_checkpoint.prior, method=method, class_groups=GROUPS
    )
    assert result.classes == ["shoe", "top", "other"]
    assert result.valid.all()
    assert result.probability == pytest.approx(
        model(result.images).softmax(1)[:, [5, 7, 9]].sum(1), abs=1e-5
    )
    assert method == "wachter" or {*result.objective.prior_classes.tolist()} <= {5, 7, 9}
    oracle = fashion_checkpoint.oracle
    probabilities = oracle(result.images).softmax(1)
    sums = [probabilities[:, group].sum(1) for group in ([5, 7, 9], [0, 2, 4, 6], [1, 3, 8])]
    agreement = cfimg.measure(result, model, oracle=oracle, probes=0)["oracle"]
    assert torch.equal(agreement.bool(), torch.stack(sums).argmax(0) == 0)


def test_groups_as_flags_equal_groups_as_a_mapping(fashion_checkpoint):
    images = fashion_checkpoint.samples.images[:2]
    results = [
        cfimg.score(fashion_checkpoint.model, images, images, "low", class_groups=groups)
        for groups in (["low=0-3,Coat", "high=5-9"], {"low": range(5), "high": range(5, 10)})
    ]
    assert results[0].classes == ["low", "high"]
    assert torch.equal(results[0].probability, results[1].probability)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"a": [0, 1], "b": [1]}, "class 1 is in several"),
        ({"a": [10]}, "classes 0 to 9"),
        ({"a": []}, "is empty"),
        ({"a": range(10)}, "single group"),
        ({"a": [0.5]}, "names or indices"),
        (["a"], "distinct names"),
    ],
)
def test_invalid_groups_raise(fashion_checkpoint, groups, message):
    with pytest.raises(cfimg.CfimgError, match=message):
        cfimg.explain(
            fashion_checkpoint.model, fashion_checkpoint.samples.images[0], class_groups=groups
        )


@pytest.mark.parametrize("finding", ["nodule", "1"])
def test_result_shows_how_other_labels_change(cli, finding):
    Path("net.py").write_text(MULTILABEL_SOURCE)
    save_image("scan.png", create_pixels(90))
    flags = ("--classes", "mass", "nodule", "opacity", "--finding", finding, "--target", 1)
    cli(
        "generate",
        *MODEL_FLAGS,
        *flags,
        "--images",
        "scan.png",
        "--method",
        "wachter",
        "--out",
        "o",
    )
    (row,) = read_results(Path("o"))
    assert (row["target"], row["valid"]) == ("nodule", "True")
    assert row["other_labels"].startswith("opacity: 0.")
    assert row["other_labels"].endswith(" to 1.00")

    exec(MULTILABEL_SOURCE, namespace := {})
    model = namespace["make"]()
    result = cfimg.explain(model, create_pixels(90), 1, finding=1, method="wachter")
    assert result.label_probabilities == pytest.approx(model(result.images).sigmoid())
    assert result.reference_label_probabilities == pytest.approx(model(result.references).sigmoid())


def test_named_imagenet_groups_match_wordnet_names():
    synonyms = get_imagenet_synonyms()
    names, contract = group_classes(
        infer_class_groups(["Cat"], synonyms), synonyms, OutputContract()
    )
    groups = {
        name: [synonyms[index][0] for index in indices]
        for (name,), indices in zip(names, contract.class_groups, strict=False)
    }
    assert groups["cat"] == ["tabby", "tiger cat", "Persian cat", "Siamese cat", "Egyptian cat"]
    assert (len(groups["dog"]), len(groups["bird"])) == (118, 59)
    assert {"convertible", "minivan", "sports car"} < {*groups["car"]}
    assert all(name.endswith("bear") for name in groups["bear"])
    members = [name for group in contract.class_groups for name in group]
    assert len(members) == len(set(members))
    assert not infer_class_groups(["tabby", None], synonyms)
    assert not infer_class_groups(["cat"], synonyms[::-1])
    with pytest.raises(cfimg.CfimgError, match=r"class_groups=\['cat'\]"):
        resolve_class_indices("cat", "target", (1, 1000), synonyms)
