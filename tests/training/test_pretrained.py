"""Loading user-supplied classifier weights from the command line."""

import json
import sys
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import torchvision
from conftest import create_stripes, load_splits, read_png, read_results, save_image

import cfimg
from cfimg.models.networks import Network, NetworkSpec
from cfimg.models.weights import load_network_with_weights
from cfimg.options.training import ClassifierOptions, TrainOptions
from cfimg.training.pretrained import load_pretrained_network

FACTORY = '''
from torch import nn

def build(outputs=2):
    """Exact for stripes, if its input is normalized."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(12 * 16, outputs))
    model[1].bias.data.zero_()
    return model

def build_multi_label():
    return nn.Sequential(*build(3), nn.Sigmoid())
'''
PREPROCESSING_FLAGS = (
    "--size",
    12,
    16,
    "--crop",
    "none",
    "--classifier.mean",
    0.55,
    "--classifier.std",
    0.25,
)
TRAIN = (
    "train",
    "--data",
    "stripes",
    "--oracle.architecture",
    "none",
    "--denoiser.epochs",
    0,
    "--out",
    "ck",
)
TRAIN_CUSTOM_MODEL = (*TRAIN, *PREPROCESSING_FLAGS, "--classifier.architecture", "my_model:build")

pytestmark = pytest.mark.usefixtures("stripes_directory")


@pytest.fixture
def weights():
    """Weights for the class order (down, across), the reverse of the directory order."""
    Path("my_model.py").write_text(FACTORY)
    sys.modules.pop("my_model", None)
    patterns = torch.stack(
        [torch.tensor(create_stripes(k, 0)).flatten() / 255 for k in ("down", "across")]
    )
    return {"1.weight": patterns - patterns.mean(1, keepdim=True), "1.bias": torch.zeros(2)}


def save_lightning(weights, path):
    state = {f"model.{key}": value for key, value in weights.items()} | {
        "loss.weight": torch.ones(2)
    }
    torch.save({"state_dict": state, "epoch": 3, "hyper_parameters": {"lr": 0.1}}, path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("w.pt", torch.save),
        ("w.safetensors", safetensors.torch.save_file),
        ("w.ckpt", save_lightning),
    ],
)
def test_each_weights_format_loads_and_explains(cli, weights, name, save):
    save(weights, name)
    stdout = cli(*TRAIN_CUSTOM_MODEL, "--classifier.weights", name, "--classes", "down", "across")
    assert "accuracy 100.0%" in stdout
    assert "classifier 1/" not in stdout

    cli(
        "generate",
        "--checkpoint",
        "ck",
        "--factory",
        "my_model:build",
        "--target",
        "down",
        "--limit",
        4,
        "--out",
        "o",
    )
    for row in read_results(Path("o")):
        normalized = (read_png(Path("o", row["counterfactual"])).flatten() - 0.55) / 0.25
        assert (weights["1.weight"] @ normalized).softmax(0)[0] >= 0.99


def test_checkpoint_does_not_import_factory(cli, cli_error, weights):
    torch.save(weights, "w.pt")
    cli(*TRAIN_CUSTOM_MODEL, "--classifier.weights", "w.pt", "--classes", "down", "across")
    sys.modules.pop("my_model")
    assert "pass --factory my_model:build" in cli_error("generate", "--checkpoint", "ck")
    assert "my_model" not in sys.modules


def test_wrong_class_order_raises(cli_error, weights):
    torch.save(weights, "w.pt")
    assert "near chance" in cli_error(
        *TRAIN_CUSTOM_MODEL, "--classifier.weights", "w.pt", "--classes", "across", "down"
    )


def test_weights_without_preprocessing_options_raise(cli_error):
    error_message = cli_error(
        *TRAIN, "--classifier.architecture", "timm/resnet18", "--classifier.weights", "w.pt"
    )
    assert (
        "requires --classifier.mean, --classifier.std, --size, --crop, --classes" in error_message
    )


def test_mismatched_or_pickled_weights_raise(cli_error, weights):
    arguments = (*TRAIN_CUSTOM_MODEL, "--classifier.weights", "w.pt", "--classes", "down", "across")
    torch.save({"1.weight": weights["1.weight"]}, "w.pt")
    assert "such as 1.bias" in cli_error(*arguments)
    torch.save(torch.nn.Linear(2, 2), "w.pt")
    assert "could run code" in cli_error(*arguments)


def test_multi_label_model_explains_selected_label(cli, cli_error, weights):
    weight_matrix = torch.cat(
        [torch.zeros(1, 192), weights["1.weight"] - weights["1.weight"].flip(0)]
    )
    torch.save({"1.weight": weight_matrix, "1.bias": torch.zeros(3)}, "w.pt")
    arguments = (
        *TRAIN,
        *PREPROCESSING_FLAGS,
        "--classifier.architecture",
        "my_model:build_multi_label",
        "--classifier.weights",
        "w.pt",
        "--classes",
        "other",
        "down",
        "across",
    )
    assert "multi-label" in cli_error(*arguments)
    cli(*arguments, "--finding", "down")
    cli(
        "generate",
        "--checkpoint",
        "ck",
        "--factory",
        "my_model:build_multi_label",
        "--images",
        "stripes/down/0.png",
        "--target",
        "no down",
        "--out",
        "o",
    )
    for row in read_results(Path("o")):
        normalized = (read_png(Path("o", row["counterfactual"])).flatten() - 0.55) / 0.25
        assert (row["source"], (weight_matrix @ normalized).sigmoid()[1] <= 0.01) == ("down", True)


@pytest.mark.parametrize(
    ("architecture", "build", "channels"),
    [
        ("timm/test_resnet", lambda: timm.create_model("test_resnet", num_classes=1), 3),
        (
            "timm/test_resnet",
            lambda: timm.create_model("test_resnet", num_classes=2, in_chans=1),
            1,
        ),
        ("torchvision/squeezenet1_1", lambda: torchvision.models.squeezenet1_1(num_classes=2), 3),
    ],
)
def test_library_architectures_reproduce_logits(cli, architecture, build, channels):
    model = build().eval()
    torch.save(model.state_dict(), "w.pt")
    Path("names.txt").write_bytes("\ufeffa b\r\nc\r\n".encode())
    flags = (
        "--classifier.architecture",
        architecture,
        "--classifier.weights",
        "w.pt",
        "--classes",
        "names.txt",
    )
    cli(*TRAIN, *PREPROCESSING_FLAGS[3:], *flags, "--data", "stripes/down", "--size", 32)
    checkpoint, images = cfimg.load("ck"), torch.rand(2, 1, 32, 32)
    assert checkpoint.classes == ["a b", "c"]
    expected = model((images.expand(-1, channels, -1, -1) - 0.55) / 0.25)
    torch.testing.assert_close(checkpoint.classifier(images), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["_orig_mod.1.{}", "model._orig_mod.1.{}", "1._orig_mod.{}"])
def test_compiled_model_weights_load(weights, name):
    torch.save({name.format(key[2:]): value for key, value in weights.items()}, "w.pt")
    spec, images = NetworkSpec("my_model:build", 3, 2, [0], [1]), torch.rand(2, 1, 12, 16)
    network = load_network_with_weights(spec, (1, 12, 16), Path("w.pt"))
    torch.testing.assert_close(network(images), images.flatten(1) @ weights["1.weight"].T)


@pytest.mark.parametrize(
    ("name", "aux_logits", "transform_input", "transform_input_option"),
    [
        ("googlenet", True, True, None),
        ("googlenet", False, False, False),
        ("inception_v3", True, True, None),
    ],
)
def test_inception_models_reproduce_logits(
    name, aux_logits, transform_input, transform_input_option
):
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    model = torchvision.models.get_model(
        name, aux_logits=aux_logits, transform_input=transform_input, init_weights=False
    ).eval()
    model.fc = torch.nn.Linear(model.fc.in_features, 2)  # any auxiliary head keeps 1000 classes
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):  # otherwise the logits barely depend on the input
            torch.nn.init.kaiming_uniform_(layer.weight)
    torch.save(model.state_dict(), "w.pt")
    classifier_options = ClassifierOptions(
        f"torchvision/{name}",
        weights="w.pt",
        mean=mean,
        std=std,
        transform_input=transform_input_option,
    )
    options = TrainOptions(
        classes=["a", "b"], size=[75], crop="none", classifier=classifier_options
    )
    network = load_pretrained_network(
        options, load_splits("stripes/down", size=[75]), torch.device("cpu")
    )
    images = torch.rand(2, 1, 75, 75)
    inputs = torchvision.transforms.functional.normalize(images.expand(-1, 3, -1, -1), mean, std)
    torch.testing.assert_close(network(images), model(inputs), rtol=1e-3, atol=1e-3)


def test_googlenet_spec_from_0_2_0_retains_auxiliary_heads():
    stored = torchvision.models.googlenet(num_classes=2, init_weights=False).state_dict()
    body = Network(NetworkSpec("torchvision/googlenet", 3, 2, [0], [1]), (3, 32, 32)).body
    assert (list(body.state_dict()), body.transform_input) == (list(stored), False)


@pytest.mark.slow
def test_timm_pretrained_weights_set_preprocessing(cli):
    for index in range(3):
        save_image(f"unlabeled/{index}.png", torch.randint(256, (240, 300, 3), dtype=torch.uint8))
    cli(
        *TRAIN,
        "--data",
        "unlabeled",
        "--classifier.architecture",
        "timm/resnet18.a1_in1k",
        "--classifier.weights",
        "pretrained",
    )
    manifest = json.loads(Path("ck/checkpoint.json").read_bytes())
    assert (manifest["image_shape"], manifest["preprocessing"]["crop"]) == ([3, 224, 224], 0.95)
    cli(
        "generate",
        "--checkpoint",
        "ck",
        "--images",
        "unlabeled/0.png",
        "--target",
        "goldfish",
        "--method",
        "wachter",
        "--out",
        "o",
    )
    assert read_results(Path("o"))[0]["valid"] == "True"
