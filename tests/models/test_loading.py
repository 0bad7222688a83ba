"""A model loaded by name or path returns the same logits as its library's pipeline."""

import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from torch import nn

from cfimg import CfimgError
from cfimg.models.loading import load_model
from cfimg.options.models import ModelOptions

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

IMAGES = [
    Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 7, 3), dtype="u1")).resize(size)
    for size in [(333, 500), (401, 97), (224, 224)]
]


def load_with_options(model, needs_preprocessing=True, **options):
    return load_model(model, ModelOptions(**options), needs_preprocessing)


def compute_logits(model):
    pixels = np.stack([model.preprocessing.apply(image, "") for image in IMAGES])
    return model.module(torch.from_numpy(pixels) / 255)


def assert_same_logits(loaded, model, transform):
    expected = model.eval()(torch.stack([transform(image) for image in IMAGES]))
    actual = compute_logits(loaded)
    torch.testing.assert_close(
        getattr(actual, "logits", actual),
        getattr(expected, "logits", expected),
        rtol=1e-4,
        atol=1e-4,
    )


def assert_same_as_timm(loaded, model):
    assert_same_logits(loaded, model, create_transform(**resolve_model_data_config(model)))


def assert_same_as_transformers(loaded, name):
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    assert_same_logits(loaded, model, lambda p: processor(p, return_tensors="pt").pixel_values[0])


def create_model(channels=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(channels, 2, 3), nn.Flatten(), nn.Linear(72, 3)).eval()


def test_cached_timm_model_matches_timm(monkeypatch):
    from safetensors.torch import save_file

    model = timm.create_model("test_vit.r160_in1k")
    save_file(model.state_dict(), "model.safetensors")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda _, name: name)
    loaded = load_with_options("timm/test_vit.r160_in1k")
    assert_same_as_timm(loaded, model)
    assert loaded.synonyms[281] == ["tabby", "tabby cat", "n02123045"]
    assert [loaded.classes[index] for index in (134, 517)] == ["crane (134)", "crane (517)"]
    assert len(set(loaded.classes)) == 1000
    assert load_with_options(loaded.module) == loaded
    with pytest.raises(CfimgError, match="normalizes its input already"):
        load_with_options(loaded.module, normalise="imagenet")


def test_cached_torchvision_model_matches_torchvision(monkeypatch):
    weights = torchvision.models.get_weight("SqueezeNet1_1_Weights.DEFAULT")
    model = torchvision.models.squeezenet1_1()
    monkeypatch.setenv("TORCH_HOME", "home")
    Path("home/hub/checkpoints").mkdir(parents=True)
    torch.save(model.state_dict(), Path("home/hub/checkpoints", Path(weights.url).name))
    assert_same_logits(load_with_options("torchvision/squeezenet1_1"), model, weights.transforms())
    smaller = load_with_options("torchvision/squeezenet1_1.IMAGENET1K_V1", size=112)
    assert_same_logits(smaller, model, weights.transforms(crop_size=112, resize_size=128))


@pytest.mark.parametrize(
    ("processor_name", "settings"),
    [
        ("ViT", {"size": {"height": 33, "width": 40}}),
        ("ConvNext", {"size": {"shortest_edge": 33}, "crop_pct": 0.875}),
        ("Bit", {"size": {"shortest_edge": 40}, "crop_size": {"height": 33, "width": 33}}),
    ],
)
def test_hugging_face_directory_matches_transformers(processor_name, settings):
    transformers = pytest.importorskip("transformers")
    labels = {0: "cat, puss", 1: "dog"}
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    config.id2label = labels
    transformers.ResNetForImageClassification(config).save_pretrained("saved")
    with pytest.raises(CfimgError, match=r"give normalise .* size .* crop"):
        load_with_options("saved")
    getattr(transformers, f"{processor_name}ImageProcessor")(**settings).save_pretrained("saved")
    loaded = load_with_options("saved")
    assert_same_as_transformers(loaded, "saved")
    assert (loaded.classes, loaded.synonyms[0][1]) == (["cat", "dog"], "puss")

    module = transformers.AutoModelForImageClassification.from_pretrained("saved")
    with pytest.raises(CfimgError, match="normalise="):
        load_with_options(module)
    assert_same_as_transformers(load_with_options(module, normalise=True), "saved")
    module.resnet.save_pretrained("saved")
    with pytest.raises(CfimgError, match="scores would be random"):
        load_with_options("saved")


@pytest.mark.slow
def test_pretrained_timm_model_matches_timm():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    assert_same_as_timm(load_with_options("timm/resnet18.a1_in1k"), model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_hub_model_matches_transformers(name):
    pytest.importorskip("transformers")
    loaded = load_with_options(name)
    assert_same_as_transformers(loaded, name)
    assert loaded.classes[281] == "tabby"


def test_timm_module_requires_normalise():
    model = timm.create_model("test_resnet", num_classes=2)
    for module in (model, nn.DataParallel(model), torch.compile(model, backend="eager")):
        with pytest.raises(CfimgError, match="normalise="):
            load_with_options(module)
    wrapped = nn.Sequential(model)
    assert load_with_options(wrapped).module is wrapped
    loaded = load_with_options(model, normalise="own")
    loaded.module.eval()
    assert model.training
    assert loaded.classes is None
    assert_same_as_timm(loaded, model)


@pytest.mark.parametrize(
    ("normalise", "mean", "std"),
    [
        (False, 0, 1),
        ((0.5, [0.25]), 0.5, 0.25),
        ({"mean": torch.full((3, 1, 1), 0.5), "std": np.full(3, 2)}, 0.5, 2),
        ("imagenet", timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ],
)
def test_normalise_accepts_each_format(normalise, mean, std):
    model, images = create_model(), torch.rand(2, 3, 8, 8)
    expected = model(torchvision.transforms.Normalize(mean, std)(images))
    torch.testing.assert_close(
        load_with_options(model, normalise=normalise).module(images), expected
    )


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", ["model.pt2", "factory{}.py:build"])
def test_missing_metadata_error_lists_all_options(name, channels):
    model, name = create_model(channels), name.format(channels)
    if name.endswith("pt2"):
        torch.export.save(torch.export.export(model, (torch.rand(3, channels, 8, 8),)), name)
    else:
        torch.save(model, "pickled")
        code = "import torch\nbuild = lambda: torch.load('pickled', weights_only=False)"
        Path(name.partition(":")[0]).write_text(code)
    size = "" if name.endswith("pt2") else r"size \(.*\) and "
    with pytest.raises(CfimgError, match=rf"give normalise \([^)]*\) and {size}crop"):
        load_with_options(name)
    assert (
        load_with_options(name, needs_preprocessing=False, normalise="none").preprocessing is None
    )

    Path("names.txt").write_text("a\nb\nc\n")
    loaded = load_with_options(name, normalise=(0.5, 0.2), size=8, crop=0.8, classes="names.txt")
    transforms = torchvision.transforms
    transform_list = [transforms.Grayscale()] * (channels == 1) + [
        transforms.Resize(10, Image.BICUBIC)
    ]
    transform_list += [
        transforms.CenterCrop(8),
        transforms.ToTensor(),
        transforms.Normalize(0.5, 0.2),
    ]
    assert_same_logits(loaded, model, transforms.Compose(transform_list))
    assert loaded.classes == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("resnet50", {}, "there is no model 'resnet50': give timm/NAME"),
        ("timm/resnet51", {}, "timm has no model"),
        ("timm/resnet18.nothing", {}, "check the name"),
        ("timm/vit_small_patch14_dinov2.lvd142m", {}, "features, not classes"),
        ("timm/efficientnet_b7", {}, "past the limit"),
        ("timm/resnet18", {"classes": ["a", "b"]}, "give all 1000"),
        ("torchvision/resnet18.V9", {}, "use IMAGENET1K_V1"),
        ("models/absent.pt2", {}, "there is no file"),
        ("weights.pt", {}, "file.py:function"),
        (".", {}, "has no config.json"),
        ("owner/name", {}, r"pip install 'cfimg\[huggingface\]'"),
        (nn.Identity(), {"normalise": "own"}, "no normalization metadata"),
        (nn.Identity(), {"normalise": [1, 2, 3]}, r"normalise must be \(mean, std\)"),
        (nn.Identity(), {"normalise": "none", "mean": 0, "std": 1}, "one or the other"),
        (nn.Identity(), {"mean": 0.5}, "one value or three"),
        (nn.Identity(), {"crop": 0.9}, "give size too"),
        (nn.Identity(), {"size": 8, "needs_preprocessing": False}, "size has no effect"),
    ],
)
def test_invalid_model_raises_one_line_error(model, options, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    torch.save(create_model().state_dict(), "weights.pt")
    with pytest.raises(CfimgError, match=message) as raised:
        load_with_options(model, **options)
    assert "\n" not in str(raised.value)


def test_torchscript_file_error_names_torch_export():
    with zipfile.ZipFile("scripted.pt", "w") as archive:
        for member in ("data.pkl", "constants.pkl", "code/__torch__.py"):
            archive.writestr(f"scripted/{member}", b"")
    with pytest.raises(CfimgError, match=r"TorchScript file.*torch\.export\.save"):
        load_with_options("scripted.pt", normalise="none")
