"""A model's outputs are read as declared, or by their values. Ambiguity raises an error."""

from pathlib import Path

import pytest
import timm
import torch
import torchvision
from conftest import read_results, save_image
from torch import nn

import cfimg
from cfimg.models.loading import load_model
from cfimg.options.models import ModelOptions

IMAGES = torch.randint(50, 200, (6, 1, 8, 8), generator=torch.Generator().manual_seed(0)).byte()


def create_linear(output_count, gain=20, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, output_count)).requires_grad_(False)
    model[1].weight.mul_(gain)
    return model


def explain(model, target=None, images=IMAGES, **options):
    return cfimg.explain(model, images, target, **{"method": "wachter"} | options)


@pytest.mark.parametrize("gain", [0.01, 20])
def test_single_raw_output_requires_task(gain):
    model = create_linear(1, gain)
    model[1].bias.fill_(0.5)  # with the small gain, every output for an image is in [0, 1]
    with pytest.raises(cfimg.CfimgError, match="task='binary' or task='regression'"):
        explain(model)


@pytest.mark.parametrize(
    "head",
    [
        lambda z: z.sigmoid().clamp(1e-4, 1 - 1e-4),
        lambda z: (z.sigmoid() + (2 * z).sigmoid()) / 2,
        lambda z: z.sigmoid().detach(),
        lambda z: z.sigmoid().numpy(),
    ],
)
def test_single_probability_is_recognized_by_value(head):
    linear = create_linear(1)
    data = torch.rand(300, 1, 8, 8).round()
    result = explain(lambda x: head(linear(x)), 0, search="face", data=data, confidence=0.9)
    assert result.settings["output_type"] == "probabilities"
    assert result.valid.all()
    assert (torch.as_tensor(head(linear(result.images))) <= 0.1).all()


def test_validity_comes_from_the_returned_tensor():
    small, large = create_linear(3), create_linear(3, seed=1)

    def run_cascade(images):
        first = small(images).softmax(1)
        return torch.where(first.amax(1, True) > 0.9, first, large(images).softmax(1))

    result = explain(run_cascade, images=torch.rand(40, 1, 8, 8), extra_steps=20)
    expected = run_cascade(result.images).gather(1, result.target[:, None])[:, 0]
    torch.testing.assert_close(result.probability, expected)
    assert result.valid.any()


def test_rounded_probabilities_are_not_renormalized_upwards():
    def round_probabilities(images):
        return (
            (torch.tensor([0.98, *[0.002] * 9]).expand(len(images), -1)).round(decimals=2).numpy()
        )

    result = cfimg.score(round_probabilities, IMAGES, IMAGES, 0)
    assert result.probability.tolist() == pytest.approx([0.98] * 6)
    assert not result.valid.any()


def test_output_type_overrides_the_values():
    linear = create_linear(1)
    result = explain(lambda x: linear(x).sigmoid(), 1, task="binary", output_type="logits")
    assert result.probability.max() <= torch.tensor(1.0).sigmoid()


def test_low_confidence_requires_the_target_to_be_predicted():
    model = create_linear(5, gain=3)
    result = explain(model, "random", torch.rand(40, 1, 8, 8), confidence=0.3)
    assert result.valid.all()
    assert torch.equal(model(result.images).argmax(1), result.target)


def test_finding_works_by_name_in_python_and_on_the_command_line(cli):
    model, names = create_linear(3), ["mass", "nodule", "edema"]
    result = explain(model, 1, finding="nodule", classes=names)
    assert (model(result.images)[:, 1].sigmoid() >= 0.99).all()
    assert result.classes == ["no nodule", "nodule"]

    torch.export.save(torch.export.export(model, (IMAGES / 255,)), "model.pt2")
    save_image("scan.png", IMAGES[0, 0].numpy())
    arguments = ["--model", "model.pt2", "--images", "scan.png"]
    arguments += ["--normalise", "none", "--crop", "none"]
    arguments += ["--classes", *names, "--finding", "nodule", "--target", 1, "--method", "wachter"]
    assert "multilabel logits, finding 1" in cli("generate", *arguments, "--out", "out")
    assert [(r["target"], r["valid"]) for r in read_results(Path("out"))] == [("nodule", "True")]


def create_hugging_face_model(**config):
    transformers = pytest.importorskip("transformers")
    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, **config))


def score_hugging_face_model(model, **options):
    images = IMAGES.expand(-1, 3, -1, -1)
    return cfimg.score(model, images, images, 1, normalise="none", **options)


def test_hugging_face_problem_type_sets_the_task():
    model = create_hugging_face_model(num_labels=3, problem_type="multi_label_classification")
    with pytest.raises(cfimg.CfimgError, match="multi-label: name one finding"):
        score_hugging_face_model(model)
    result = score_hugging_face_model(model, finding=2)
    torch.testing.assert_close(
        result.probability, model.eval()(result.images).logits[:, 2].sigmoid()
    )
    assert (
        score_hugging_face_model(create_hugging_face_model(num_labels=1)).settings["task"]
        == "binary"
    )


def test_timm_label_names_are_used():
    model = timm.create_model("test_resnet")
    model.pretrained_cfg["label_names"] = [f"species {index}" for index in range(1000)]
    for normalise in ("own", "none"):
        assert load_model(model, ModelOptions(normalise=normalise)).classes[3] == "species 3"


@pytest.mark.parametrize(
    ("create_model", "options", "message"),
    [
        (
            lambda: timm.create_model("test_resnet", num_classes=0),
            {"normalise": "none"},
            "features",
        ),
        (lambda: "timm/vit_base_patch32_clip_224.openai", {}, "features"),
        (lambda: "torchvision/vgg16.imagenet1k_features", {}, "features"),
        (lambda: lambda x: {"image_embeds": x.flatten(1)}, {}, "features"),
        (torchvision.models.squeezenet1_1, {}, "give normalise"),
        (nn.Flatten, {"normalise": ([104, 117, 124], [1, 1, 1])}, r"pixels in \[0, 1\]"),
    ],
)
def test_unusable_model_raises(create_model, options, message):
    with pytest.raises(cfimg.CfimgError, match=message):
        explain(create_model(), images=torch.rand(1, 3, 32, 32), **options)
