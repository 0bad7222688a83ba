"""The default search compared with the paper's, and with its own 500-step run."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

import cfimg
from benchmarks.common import measure_time
from benchmarks.speed.cases import BenchmarkCase, load_all_small_cases
from cfimg.methods.geometric import MethodContext
from cfimg.methods.joint import create_joint_geometry
from cfimg.options.methods import JointOptions
from cfimg.result import Result

_IMAGE_COUNT, _LONG_RUN_IMAGE_COUNT, _VALIDITY_IMAGE_COUNT = 128, 32, 512


def compute_reencoded_distance(case: BenchmarkCase, result: Result) -> float:
    """Return the mean distance of the quantized images, rather than of the search's points."""
    geometry = create_joint_geometry(
        MethodContext(case.prior, JointOptions(result.settings["alpha"]), torch.device("cpu"))
    )
    centers = geometry.compute_center(geometry.space.encode(result.references))
    return float(geometry.compute_distance(geometry.space.encode(result.images), centers).mean())


def _measure_joint(case: BenchmarkCase, paper_seconds: float) -> dict[str, str]:
    """Return the speed-up, validity, oracle agreement and excess distance of the default search."""
    explain = partial(case.select_first(_IMAGE_COUNT).explain, method="joint", precision="float32")
    seconds = measure_time(explain, repeats=7)[1]
    result = case.select_first(_VALIDITY_IMAGE_COUNT).explain(method="joint", precision="float32")
    long_run = case.select_first(_LONG_RUN_IMAGE_COUNT).explain(method="joint", steps=500)
    excess = result.distance[:_LONG_RUN_IMAGE_COUNT].sum() / long_run.distance.sum() - 1
    agreement = cfimg.measure(result, case.model, oracle=case.oracle, probes=0)["oracle"].mean()
    return {
        "speed-up": f"{paper_seconds / seconds:.0f}×",
        "valid": f"{case.select_first(len(result)).is_valid(result.images).float().mean():.1%}",
        "oracle agreement": f"{agreement:.0%}",
        "over 500 steps": f"{excess:+.0%}",
    }


def compare_with_paper(device: torch.device) -> Iterator[dict[str, str]]:
    """joint against paper-adam in float32. A pair is for a prior with labels / without."""
    for full_case in load_all_small_cases(device):
        case = full_case.select_first(_IMAGE_COUNT)
        explain_paper = partial(case.explain, search="paper-adam")
        explain_paper(steps=2)  # warm-up
        paper_result, paper_seconds = measure_time(explain_paper)
        unlabeled = cfimg.Prior(case.prior.domain, {"gaussian": case.prior.tensors["gaussian"]})
        records = [
            _measure_joint(replace(full_case, prior=prior), paper_seconds)
            for prior in (case.prior, unlabeled)
        ]
        result, auto_seconds = measure_time(partial(case.explain, method="joint"), repeats=3)
        uses_bfloat16 = result.settings["precision"] == "bfloat16"
        results = result, paper_result
        yield {
            "classifier": case.title,
            "paper's seconds": f"{paper_seconds:.0f}",
            **{key: " / ".join(record[key] for record in records) for key in records[0]},
            "with bfloat16": f"{paper_seconds / auto_seconds:.0f}×" if uses_bfloat16 else "",
            "paper's validity": f"{case.is_valid(paper_result.images).float().mean():.1%}",
            "distance, and paper's": ", ".join(f"{r.distance.mean():.2f}" for r in results),
            "re-encoded": ", ".join(f"{compute_reencoded_distance(case, r):.1f}" for r in results),
        }
