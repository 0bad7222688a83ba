"""Worst-group accuracy after `cfimg.repair`, beside JTT, DFR and training without the shortcut."""

import argparse
import statistics
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

import cfimg
from benchmarks.common import describe_hardware
from benchmarks.cues import CUES, Cue, load_binary_dataset, train_classifier
from benchmarks.group_robustness import (
    GroupedImages,
    compute_worst_group_accuracy,
    train_dfr,
    train_jtt,
)
from benchmarks.xrays import load_xrays
from cfimg.report.tables import format_markdown_table

_PURITY = 0.99
# The defaults of `repair` were tuned on the validation images of "development".
CUE_TITLES = {
    "development": ("corner tag", "brighter", "noise", "blur"),
    "report": ("side stripe", "dimmer", "grain", "sharpened"),
}

Labeled = tuple[Tensor, Tensor]


class Task(NamedTuple):
    """The cue marks class 1 in `train` and `audited`. The other sets show each image both ways."""

    train: Labeled
    uncorrelated: Labeled
    audited: Labeled
    validation: GroupedImages
    test: GroupedImages


def create_task(cue: Cue, data: str) -> Task:
    if data == "xrays":
        train, validation, test = ((scans.images, scans.labels) for scans in load_xrays(28))
    else:
        columns = (x.tensor_split([2000, 2400]) for x in load_binary_dataset(data))
        train, validation, test = zip(*columns, strict=True)

    def add_cue(split: Labeled, purity: float) -> Labeled:
        has_cue = replace(cue, purity=purity).sample_presence(split[1])
        return cue.add_to(split[0], has_cue), split[1]

    def create_groups(images: Tensor, labels: Tensor) -> GroupedImages:
        order = torch.randperm(len(labels)).repeat_interleave(2)
        has_cue = torch.arange(len(order)) % 2
        return GroupedImages(cue.add_to(images[order], has_cue), 2 * labels[order] + has_cue)

    correlated, uncorrelated = add_cue(train, _PURITY), add_cue(train, 0.5)
    # The validation images alone are too few for an audit to measure a weak global cue.
    images, labels = map(torch.cat, zip(correlated, add_cue(validation, _PURITY), strict=True))
    audited = images, labels
    return Task(correlated, uncorrelated, audited, create_groups(*validation), create_groups(*test))


def select_findings(audit: cfimg.Audit, cue: Cue) -> list[cfimg.Finding]:
    """Choose as a user who knows the cue would: the findings of its type, or else the first."""
    return [finding for finding in audit.findings if finding.name == cue.name] or audit.candidates[
        :1
    ]


def compare_methods(cue: Cue, data: str, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    task = create_task(cue, data)
    model = train_classifier(*task.train)
    findings = select_findings(cfimg.audit(model, *task.audited, progress=False), cue)
    models = {
        "before": model,
        "repair": cfimg.repair(model, findings, *task.train, seed=seed),
        "no correlation": train_classifier(*task.uncorrelated),
        "JTT": train_jtt(*task.train, task.validation),
        "DFR": train_dfr(model, task.validation),
    }
    return {name: compute_worst_group_accuracy(m, task.test) for name, m in models.items()}


def find_cue(title: str) -> Cue:
    return next(cue for cues in CUES.values() for cue in cues if cue.title == title)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cues", default="report", choices=CUE_TITLES)
    parser.add_argument("--data", nargs="+", default=["fashion", "xrays"])
    parser.add_argument("--seeds", type=int, default=1)
    arguments, rows = parser.parse_args(), []
    for data in arguments.data:
        for title in CUE_TITLES[arguments.cues]:
            runs = [compare_methods(find_cue(title), data, seed) for seed in range(arguments.seeds)]
            means = {name: f"{statistics.fmean(run[name] for run in runs):.1%}" for name in runs[0]}
            rows.append({"cue": f"{title}, {data}"} | means)
            print(rows[-1], flush=True)
    print(f"\n{arguments.cues} cues, {arguments.seeds} seeds; {describe_hardware('auto')}\n")
    print(format_markdown_table(rows))


if __name__ == "__main__":
    main()
