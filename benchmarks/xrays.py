"""Chest X-rays whose two classes come from two collections, audited and repaired."""

import argparse
import csv
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedGroupKFold
from torch import Tensor, nn

import cfimg
from benchmarks.common import describe_hardware
from benchmarks.cues import train_classifier
from cfimg.models.networks import Network, NetworkSpec, create_timm_model
from cfimg.report.tables import format_markdown_table
from cfimg.runtime.files import get_data_root

SIDE = 64
_BORDER_WIDTH, _SWAP_REPEATS = SIDE // 8, 2


class Scans(NamedTuple):
    images: Tensor
    labels: Tensor
    patients: list[str]


@cache
def load_xrays(side: int = SIDE) -> tuple[Scans, Scans, Scans]:
    """Return training (50%), validation (10%) and test (40%) images, split by patient."""
    directory = Path(get_data_root(), "chest-xray-sources")
    rows = list(csv.DictReader((directory / "labels.csv").read_text().splitlines()))
    pixels = [Image.open(directory / row["file"]).convert("L").resize((side, side)) for row in rows]
    images = torch.from_numpy(np.stack(pixels))[:, None] / 255
    labels = torch.tensor([row["label"] == "covid" for row in rows]).long()
    patients = np.array([row["patient"] for row in rows])
    splitter = StratifiedGroupKFold(10, shuffle=True, random_state=0)
    folds = [fold for _, fold in splitter.split(patients, labels, patients)]
    train, validation, test = (
        Scans(images[indices], labels[indices], patients[indices].tolist())
        for indices in map(np.concatenate, (folds[:5], folds[5:6], folds[6:]))
    )
    return train, validation, test


def replace_border(images: Tensor, replacements: Tensor) -> Tensor:
    """Return `images` with the outer eighth of each side, which holds no lung, replaced."""
    result, inner = replacements.clone(), slice(_BORDER_WIDTH, -_BORDER_WIDTH)
    result[..., inner, inner] = images[..., inner, inner]
    return result


def predict_classes(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(batch).argmax(1) for batch in images.split(64)])


def format_border_swaps(model: nn.Module, scans: Scans) -> str:
    """Return, for each direction, the flip rates with the other class's border and the same's.

    The donors are random images, and no code of the audit is involved.
    """
    generator, cells = torch.Generator().manual_seed(0), []
    is_correct = predict_classes(model, scans.images) == scans.labels
    for source in (0, 1):
        images = scans.images[is_correct & (scans.labels == source)].repeat(_SWAP_REPEATS, 1, 1, 1)
        rates = []
        for label in (1 - source, source):
            donors = scans.images[scans.labels == label]
            donors = donors[torch.randint(len(donors), (len(images),), generator=generator)]
            flips = predict_classes(model, replace_border(images, donors)) != source
            rates.append(f"{flips.float().mean():.2f}")
        cells.append(" / ".join(rates))
    return ", ".join(cells)


def format_balanced_accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> str:
    return f"{balanced_accuracy_score(labels, predict_classes(model, images)):.1%}"


def train_linear_head(
    architecture: str, images: Tensor, labels: Tensor, input_side: int | None = None
) -> nn.Module:
    """Return a frozen pretrained backbone with a logistic regression on its features."""
    size_options = {"img_size": input_side} if input_side else {}
    body = create_timm_model(architecture, pretrained=True, num_classes=2, **size_options)
    mean, std = (list(body.pretrained_cfg[key]) for key in ("mean", "std"))
    spec = NetworkSpec(architecture, 3, 2, mean, std, [input_side] * 2 if input_side else None)
    network = Network(spec, tuple(images.shape[1:]), body).eval().requires_grad_(False)
    features = torch.cat(
        [
            body.forward_head(body.forward_features(network.preprocess_images(b)), pre_logits=True)
            for b in images.split(32)
        ]
    )
    scale, center = features.std(0) + 0.1 * features.std(0).mean(), features.mean(0)
    regression = LogisticRegression(alpha=20, class_weight="balanced", max_iter=1000)
    regression.fit((features - center) / scale, labels)
    weight = torch.tensor(regression.coef_[0]).float() / scale
    bias, signs = regression.intercept_[0] - weight @ center, torch.tensor([-0.5, 0.5])
    body.get_classifier().load_state_dict({"weight": signs[:, None] * weight, "bias": signs * bias})
    return network


MODELS: dict[str, Callable[[Tensor, Tensor], nn.Module]] = {
    "CNN": train_classifier,
    "ResNet-18": partial(train_linear_head, "timm/resnet18.a1_in1k"),
    "ViT-S": partial(train_linear_head, "timm/vit_small_patch14_dinov2.lvd142m", input_side=70),
}


def evaluate_model(
    name: str, model: nn.Module, should_repair: bool, epochs: int | None
) -> dict[str, str]:
    train, _, test = load_xrays()
    audit = cfimg.audit(model, test.images, test.labels, groups=test.patients, progress=False)
    findings = sorted((f for f in audit.findings if f.name == "border"), key=lambda f: f.source)
    cells = {
        "model": name,
        "border findings": ", ".join(f"{f.flips:.2f} / {f.control:.2f}" for f in findings),
        "manual swap": format_border_swaps(model, test),
        "accuracy": format_balanced_accuracy(model, test.images, test.labels),
    } | dict.fromkeys(("swap after repair", "accuracy after repair", "border masked"), "")
    if should_repair and findings:
        repaired = cfimg.repair(model, findings, train.images, train.labels, epochs=epochs)
        masked_train, masked_test = (replace_border(s.images, 0 * s.images) for s in (train, test))
        masked_model = MODELS[name](masked_train, train.labels)
        cells["swap after repair"] = format_border_swaps(repaired, test)
        cells["accuracy after repair"] = format_balanced_accuracy(
            repaired, test.images, test.labels
        )
        cells["border masked"] = format_balanced_accuracy(masked_model, masked_test, test.labels)
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repair", nargs="*", default=["CNN", "ResNet-18"], choices=MODELS)
    parser.add_argument("--epochs", type=int, help="of each repair")
    arguments, train, rows = parser.parse_args(), load_xrays()[0], []
    for name, train_model in MODELS.items():
        torch.manual_seed(0)
        model = train_model(train.images, train.labels)
        rows.append(evaluate_model(name, model, name in arguments.repair, arguments.epochs))
    print(f"{describe_hardware('auto')}\n\n{format_markdown_table(rows)}")


if __name__ == "__main__":
    main()
