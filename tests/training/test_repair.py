"""`repair` on a model that relies on a corner tag instead of a stripe."""

import copy
import json
import re
from functools import cache
from pathlib import Path

import pytest
import torch
from conftest import save_image
from torch import nn

import cfimg
from cfimg.calibration import find_calibration
from cfimg.edits.global_edits import Brightness
from cfimg.edits.patch_edits import Region
from cfimg.training.invariance import InvarianceModule

FAST = {"epochs": 4, "lr": 0.1}


def create_images(labels, has_cue, cue="tag", stripe=0.1):
    generator = torch.Generator().manual_seed(len(labels))
    images = 0.3 + 0.2 * torch.rand(len(labels), 1, 8, 8, generator=generator)
    images[:, :, 4:7] += stripe * (2 * labels.view(-1, 1, 1, 1) - 1)
    if cue == "tag":
        images[has_cue.bool(), :, :2, :2] = 1
    else:
        images[has_cue.bool()] += 0.3
    return images


@cache
def create_task(cue="tag"):
    labels, model = torch.arange(80) % 2, nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    images, weight = create_images(labels, labels, cue), torch.zeros(2, 8, 8)
    weight[1, :2, :2] = 1
    model[1].load_state_dict({"weight": weight.flatten(1), "bias": torch.tensor([2.2, 0])})
    edits = [Region if cue == "tag" else Brightness]
    return model, cfimg.audit(model, images, labels, edits=edits).findings, images, labels


@pytest.mark.parametrize("cue", ["tag", "brightness"])
def test_repair_fixes_conflicting_groups_and_leaves_model_unchanged(cue):
    model, findings, images, labels = create_task(cue)
    state, rng_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    repaired = cfimg.repair(model, findings, images, labels, epochs=10, lr=0.1)
    conflicting = create_images(labels[:60], 1 - labels[:60], cue)
    assert (model(conflicting).argmax(1) == labels[:60]).float().mean() < 0.1
    assert (repaired(conflicting).argmax(1) == labels[:60]).float().mean() > 0.9
    assert findings[0].evaluate(repaired, images, labels).flips < 0.1
    assert (type(repaired), repaired.training, model.training) == (nn.Sequential, False, True)
    assert all(torch.equal(state[key], value) for key, value in model.state_dict().items())
    assert torch.equal(rng_state, torch.get_rng_state())


def test_repair_keeps_dtype_frozen_flags_and_audited_options():
    _, _, images, labels = create_task()
    model = (
        nn.Sequential(nn.Flatten(), nn.Linear(64, 1), nn.Sigmoid()).double().requires_grad_(False)
    )
    model[1].weight.zero_()[0, :2] = 0.2
    model[1].bias.fill_(-0.1)
    options = {"normalise": (0.5, 0.25), "classes": ["a", "b"]}
    finding = cfimg.audit(model, images, labels, edits=[Region], target=1, **options).findings[0]
    with torch.inference_mode():
        repaired = cfimg.repair(model, finding, images, ["ab"[n] for n in labels], **FAST)
    assert (repaired[1].weight.dtype, repaired[1].weight.requires_grad) == (torch.float64, False)
    probabilities = repaired((create_images(labels, 1 - labels).double() - 0.5) / 0.25)[:, 0]
    assert ((probabilities > 0.5) == labels).float().mean() > 0.9


def test_repair_rejects_invalid_input():
    model, findings, images, labels = create_task()
    for message, arguments in {
        "findings must be": (model, [], images, labels),
        "must be an nn.Module": (model.forward, findings, images, labels),
        "none of class 1": (model, findings, images, 0 * labels),
        "has 3 classes": (nn.Sequential(model, nn.Linear(2, 3)), findings, images, labels),
    }.items():
        with pytest.raises(cfimg.CfimgError, match=message):
            cfimg.repair(*arguments)


def test_command_refuses_before_training(cli_error):
    cfimg.Audit([]).save("empty")
    flags = ("repair", "--audit", "empty", "--checkpoint", "fashion-mnist")
    assert "cannot be stored" in cli_error("repair", "--model", "timm/resnet18", "--findings", 1)
    assert "requires --findings" in cli_error(*flags)
    assert "has 0 candidates" in cli_error(*flags, "--findings", 1)
    Path("link").symlink_to(cfimg.checkpoints.find_checkpoint("fashion-mnist"))
    assert "never overwrites" in cli_error(*flags, "--findings", 1, "--out", "link", "--overwrite")
    assert not Path("checkpoints").exists()


@pytest.mark.slow
def test_command_writes_usable_checkpoint_and_resumes(cli, cli_error, monkeypatch):
    labels, lines = torch.arange(160) % 2, ["file,label,patient"]
    for index, image in enumerate(create_images(labels, labels, stripe=0.05)):
        save_image(f"set/{index}.png", (255 * image[0]).byte().numpy())
        lines.append(f"{index}.png,{'ab'[index % 2]},p{index % 80}")
    Path("set/labels.csv").write_text("\n".join(lines))
    epochs = ("--classifier.epochs", 6, "--oracle.epochs", 1, "--denoiser.epochs", 0)
    cli("train", "--data", "set", *epochs, "--out", "mine")
    assert "groups is in both" in cli("audit", "--checkpoint", "mine", "--out", "audit")
    original = {path: path.read_bytes() for path in Path("mine").glob("*.*") if path.is_file()}
    flags = [
        "repair",
        "--checkpoint",
        "mine",
        "--audit",
        "audit",
        "--findings",
        "1",
        "--epochs",
        "8",
    ]
    printed = cli(*flags, "--out", "repaired")
    before, after = re.search(r"region: flip rate +\| +(\d+)%.*?\| +(\d+)%", printed).groups()
    assert int(before) > 80 > 20 > int(after)
    assert "A new audit" in printed
    assert "--overwrite" in cli_error(*flags, "--out", "repaired")

    repaired = cfimg.load("repaired")
    conflicting = create_images(labels[:60], 1 - labels[:60], stripe=0.05)
    assert (repaired.model(conflicting).argmax(1) == labels[:60]).float().mean() > 0.9
    with repaired.prior.domain.create_adapter(repaired.model, torch.device("cpu")) as adapter:
        assert find_calibration(adapter, [repaired.prior])
        assert not find_calibration(adapter, [cfimg.load("mine").prior])
    cli("generate", "--checkpoint", "repaired", "--limit", 1, "--method", "joint")

    def interrupt_third_epoch(module):
        if module.current_epoch == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(InvarianceModule, "on_train_epoch_start", interrupt_third_epoch)
        assert cfimg.cli.main([*flags, "--out", "resumed"]) == 130
    assert "repair: resuming" in cli(*flags, "--out", "resumed")
    manifests = [
        json.loads(Path(n, "checkpoint.json").read_text()) for n in ("repaired", "resumed")
    ]
    assert manifests[0] == manifests[1]
    assert all(path.read_bytes() == content for path, content in original.items())
