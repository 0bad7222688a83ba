"""Outliers under the default threshold, and the validity and speed of regression."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch

import cfimg
from benchmarks.common import describe_hardware, format_mean_l2, measure_time
from cfimg.checkpoints import Checkpoint
from cfimg.data.pixels import to_float
from cfimg.outliers import find_nearest_images
from cfimg.report.tables import format_markdown_table

IMAGE_COUNT = 200


def measure_outliers(name: str, confidence: float | None) -> list[dict[str, str]]:
    """Return a row per method. Held-out images set the cutoff, independently of `is_outlier`."""
    checkpoint = cfimg.load(name)
    data = checkpoint.load_data()
    train, held_out = data.train, data.test or data.validation
    cutoff = find_nearest_images(held_out.images, train, 1)[0].quantile(0.99)
    logits = torch.cat([checkpoint.model(to_float(c.images)) for c in train.get_chunks(256)])
    images, rows = held_out.sample(IMAGE_COUNT, seed=0).images, []
    distances = torch.cdist(to_float(images).flatten(1), to_float(train.images).flatten(1))
    for method in ("joint", "class", "diffusion"):
        options: dict[str, Any] = {"prior": checkpoint.prior, "data": train, "progress": False}
        result = cfimg.explain(
            checkpoint.model, images, method=method, confidence=confidence, **options
        )
        is_valid = [
            result.objective.select([i] * len(train)).is_valid(logits) for i in range(len(images))
        ]
        nearest = distances.where(torch.stack(is_valid), torch.inf).amin(1)
        is_outlier = find_nearest_images(result.images, train, 1)[0] > cutoff
        is_predicted = checkpoint.model(result.images).argmax(1) == result.target
        rows.append(
            {
                "checkpoint": Path(name).name,
                "method": method,
                "outliers": f"{is_outlier.float().mean():.1%}",
                "target predicted": f"{is_predicted.float().mean():.1%}",
                "L2": format_mean_l2(result.change),
                "nearest valid": f"{nearest.mean():.2f}",
            }
        )
    return rows


def measure_regression(regressor: Checkpoint, classifier: Checkpoint) -> list[dict[str, str]]:
    """Return a row per method, for an increase by 1. `classifier` is the baseline for the time."""
    images, rows = regressor.load_data().test.images, []
    target = cfimg.TargetRange(min=1, relative=True)
    for method in ("wachter", "joint"):
        explain = partial(cfimg.explain, method=method, progress=False)
        options = {"prior": classifier.prior, "data": classifier.load_data().train}
        margins = explain(classifier.model, images[:1], **options).settings["margins"]  # type: ignore[arg-type]
        _, baseline = measure_time(
            partial(explain, classifier.model, images, prior=classifier.prior, margins=margins), 5
        )
        result, seconds = measure_time(
            partial(explain, regressor.model, images, target, prior=regressor.prior), 5
        )
        assert regressor.oracle
        change = regressor.oracle(result.images) - regressor.oracle(result.references)
        in_range = regressor.model(result.images) >= regressor.model(result.references) + 1
        rows.append(
            {
                "method": method,
                "in range": f"{in_range.float().mean():.1%}",
                "oracle rises by 0.5": f"{(change >= 0.5).float().mean():.1%}",
                "time, relative to the classifier": f"{seconds / baseline:.2f}",
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classifiers", nargs="+", help="checkpoints with a denoiser")
    parser.add_argument("--confidence", type=float)
    parser.add_argument("--regressor", help="a checkpoint for the first classifier's images")
    arguments = parser.parse_args()
    print(describe_hardware("cpu"))
    rows = [
        row
        for name in arguments.classifiers
        for row in measure_outliers(name, arguments.confidence)
    ]
    print(format_markdown_table(rows), flush=True)
    if arguments.regressor:
        checkpoints = map(cfimg.load, (arguments.regressor, arguments.classifiers[0]))
        print(format_markdown_table(measure_regression(*checkpoints)))


if __name__ == "__main__":
    main()
