"""Every feature, varying one factor at a time from joint on 100 images and the bundled CNN."""

import csv
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import cfimg
from benchmarks.common import CFIMG_ARGUMENTS, ROOT, measure_time
from benchmarks.speed.cases import (
    RESNET,
    VIT,
    BenchmarkCase,
    load_checkpoint_and_data,
    load_pretrained_case,
    load_small_case,
)
from benchmarks.speed.overheads import run_python
from cfimg.registry import METHODS, Capability


def _format_record(
    title: str, count: int, seconds: float, valid: float | None = None
) -> dict[str, str]:
    return {
        "work": title,
        "images": f"{count:,}",
        "seconds": f"{seconds:.2f}",
        "per second": f"{count / seconds:,.{0 if count > 10 * seconds else 2}f}",
        "valid": "" if valid is None else f"{valid:.1%}",
    }


def _time_explain(title: str, case: BenchmarkCase, **settings: Any) -> dict[str, str]:
    result, seconds = measure_time(partial(case.explain, **settings))
    return _format_record(title, len(result), seconds, float(result.valid.float().mean()))


def time_python_api(device: torch.device) -> Iterator[dict[str, str]]:
    """The Python API, one call each."""
    checkpoint, data = load_checkpoint_and_data("fashion-mnist")
    base = load_small_case("CNN", device).select_first(100)
    result = base.explain()
    for count in (1, 100, 10_000):
        yield _time_explain("joint", load_small_case("CNN", device).select_first(count))
    for architecture, size, count in (
        (RESNET, 28, 100),
        (RESNET, 224, 10),
        (VIT, 224, 4),
    ):
        case = load_pretrained_case(architecture, size, device).select_first(count)
        yield _time_explain(case.name, case)
    for name, method in METHODS.items():
        if Capability.DATA not in method.requires:  # benchmarks.sets times graft
            yield _time_explain(f"method {name}", base, method=name)
    yield _time_explain("method class, trimmed", base, method="class", trim=True)
    yield _time_explain("search sample", base, search="sample", alpha=0.8)
    yield _time_explain("search dice, count 3", base, search="dice", count=3)
    yield _time_explain("search face", base, search="face", data=data.train)
    yield _time_explain(
        "search spheres, method vae", base.select_first(20), search="spheres", method="vae"
    )
    measure = partial(cfimg.measure, result, base.model, oracle=checkpoint.oracle, data=data.train)
    yield _format_record("every metric", 100, measure_time(measure)[1])
    yield _format_record(
        "evidence", 100, measure_time(partial(cfimg.evidence, result, base.model))[1]
    )
    samples = data.test.sample(2000, 0)
    audit = partial(cfimg.audit, base.model, samples.images, samples.labels, device=str(device))
    yield _format_record("audit", len(samples), measure_time(audit)[1])


def time_commands(device: torch.device) -> Iterator[dict[str, str]]:
    """Complete commands, including the metrics, PNGs, grid and report."""
    load_checkpoint_and_data("fashion-mnist")  # downloads the dataset before the timing
    generate = (ROOT / "generate.py", "--device", device, "--split", "test", "--target", "random")
    joint = (*generate, "--method", "joint", "--alpha", 0.99)
    sweep = (*CFIMG_ARGUMENTS, "sweep", "alpha")
    commands = [
        *(("generate.py, joint", (*joint, "--limit", count)) for count in (1, 10_000)),
        ("generate.py, face", (*joint, "--search", "face", "--limit", 5000)),
        ("generate.py, all four defaults", (*generate, "--limit", 100)),
        ("cfimg sweep alpha, 20 trials", sweep),
    ]
    for title, command in commands:
        with tempfile.TemporaryDirectory() as directory:
            _, seconds = measure_time(
                partial(run_python, *command, "--out", "o", directory=directory)
            )
            valid = [
                record["valid"] == "True"
                for path in Path(directory).rglob("results.csv")
                for record in csv.DictReader(path.read_text("utf-8").splitlines())
            ]
        yield _format_record(title, len(valid), seconds, sum(valid) / len(valid))
    other_commands = {
        "cfimg audit": (*CFIMG_ARGUMENTS, "audit", "--device", device),
        "generate.py": (ROOT / "generate.py", "--device", device, "--out", "o"),
        "cfimg export, of that": (*CFIMG_ARGUMENTS, "export", "o", "--out", "figure.pdf"),
    }
    with tempfile.TemporaryDirectory() as directory:
        for title, arguments in other_commands.items():
            _, seconds = measure_time(partial(run_python, *arguments, directory=directory))
            yield _format_record(title, 1, seconds) | {"images": "", "per second": ""}
