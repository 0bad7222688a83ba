"""A planted shortcut: Pullover against Coat, with a small corner mark on the coats."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import cfimg
from cfimg.data.pixels import to_float
from cfimg.data.splits import Split, create_permutation
from cfimg.models.networks import Network, NetworkSpec
from cfimg.objectives import compute_class_log_odds
from cfimg.options import NetworkOptions
from cfimg.report.figures import serialize_figure
from cfimg.report.grid import draw_grid
from cfimg.report.labels import format_method_key
from cfimg.report.tables import format_markdown_table
from cfimg.training.batches import create_batch_loader
from cfimg.training.classifier import ClassifierModule
from cfimg.training.job import Job
from cfimg.training.loop import fit_module

CLASSES = ["Pullover", "Coat"]
MARK = (..., slice(1, 4), slice(1, 4))


def select_two_classes(split: Split, names: list[str]) -> tuple[Tensor, Tensor]:
    pullover, coat = (split.labels == names.index(name) for name in CLASSES)
    return split.select(pullover | coat).images, coat[pullover | coat].long()


def add_mark(images: Tensor, has_mark: Tensor) -> Tensor:
    images = images.clone()
    images[MARK] = torch.where(has_mark.bool().view(-1, 1, 1, 1), 255, images[MARK])
    return images


def train_classifier(name: str, images: Tensor, labels: Tensor) -> nn.Module:
    torch.manual_seed(0)
    network = Network(NetworkSpec("cnn", 1, 2, [0.4], [0.35]), (1, 28, 28))
    module = ClassifierModule(network, labels.bincount(), NetworkOptions(noise=0.15))
    fit_module(
        Job(torch.device("cpu"), 0),
        name,
        module,
        4,
        create_batch_loader(Split.from_tensors(images, labels), 64, seed=0),
    )
    return network.requires_grad_(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("figures"))
    arguments = parser.parse_args()
    data = cfimg.load("fashion-mnist").load_data()
    images, labels = select_two_classes(data.train, data.classes)
    prior = cfimg.fit_prior(add_mark(images, labels), labels)
    models = {
        "learned": train_classifier("learned", add_mark(images, labels), labels),
        # Marks on a random half of the images are independent of the class.
        "ignored": train_classifier(
            "ignored", add_mark(images, create_permutation(len(images), 0) % 2), labels
        ),
    }
    test_images, test_labels = select_two_classes(data.test.sample(len(data.test), 0), data.classes)
    test_images, test_labels = (
        add_mark(test_images, test_labels)[: arguments.images],
        test_labels[: arguments.images],
    )

    records = []
    for name, model in models.items():
        results = [
            cfimg.explain(
                model, test_images, 1 - test_labels, prior=prior, method=method, trim=trim
            )
            for method, trim in (("joint", False), ("class", False), ("class", True))
        ]
        accuracy = (model(to_float(test_images)).argmax(1) == test_labels).float().mean()
        attributions = [cfimg.evidence(result, model) for result in results]
        for result, attribution in zip(results, attributions, strict=True):
            is_changed = result.steps > 0
            log_odds_gain = compute_class_log_odds(
                model(result.images), result.target
            ) - compute_class_log_odds(model(result.references), result.target)
            change, magnitude = result.change[is_changed].square(), attribution[is_changed].abs()
            sum_error = (attribution.sum((1, 2)) / log_odds_gain - 1)[is_changed].abs().max()
            records.append(
                {
                    "the mark is": name,
                    "accuracy": f"{accuracy:.1%}",
                    "method": format_method_key(result.settings),
                    "valid": f"{result.valid.float().mean():.1%}",
                    "squared change on it": f"{compute_fraction_on_mark(change[:, 0]):.1%}",
                    "evidence on it": f"{compute_fraction_on_mark(magnitude):.1%}",
                    "worst sum error": f"{sum_error:.1%}",
                }
            )
        grid = draw_grid(results[1:], row_count=3, attribution_maps=attributions[1:])
        (arguments.out / f"shortcut-{name}.png").write_bytes(serialize_figure(grid))
    print(format_markdown_table(records))


def compute_fraction_on_mark(magnitudes: Tensor) -> Tensor:
    """Return the mean fraction of `magnitudes` [N, H, W] that lies on the mark."""
    return (magnitudes[MARK].sum((1, 2)) / magnitudes.sum((1, 2))).mean()


if __name__ == "__main__":
    main()
