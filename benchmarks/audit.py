"""The audit and the verdict on models with planted cues, compared with Captum's attributions."""

import argparse
import statistics
import sys
from typing import NamedTuple

import torch
from captum.attr import IntegratedGradients, Occlusion
from torch import Tensor

import cfimg
from benchmarks.common import describe_hardware
from benchmarks.cues import CUES, Cue, CueModel, train_cue_model
from cfimg.report.tables import format_markdown_table

_MIN_LEARNED_FLIP_RATE = 0.5  # true flip rate from which a model counts as having learned the cue
_ATTRIBUTION_IMAGE_COUNT, _VERDICT_IMAGE_COUNT = 24, 64
_MAX_IGNORED_DIFFERENCE = 0.3  # flips minus control, above which an ignored cue is a false finding
_MAX_LOCAL_CUE_AREA = 0.2  # as a fraction of the image


class AuditScores(NamedTuple):
    """The flip rates are true, reported at the cue's location, and reported at any location."""

    true_flip_rate: float
    reported_flip_rate: float
    is_ranked_first: bool
    any_location_flip_rate: float
    is_reported: bool
    is_flagged: bool
    peak_hit_rates: list[float]


def score_audit(cue: Cue, case: CueModel) -> AuditScores:
    clean = case.clean[:_ATTRIBUTION_IMAGE_COUNT]
    marked = cue.add_to(clean, torch.ones(len(clean)))
    cue_mask = (marked != clean).any(1)
    findings = cfimg.audit(case.model, case.images, case.labels).findings
    same_type = [f for f in findings if f.name == cue.name]
    # A region matches only if at least 25% of it overlaps the cue.
    matches = [
        f for f in same_type if f.region is None or cue_mask.any(0)[f.region].float().mean() >= 0.25
    ]
    verdict = cfimg.explain(
        case.model, case.images[:_VERDICT_IMAGE_COUNT], method="wachter"
    ).verdict()
    return AuditScores(
        case.true_flip_rate,
        max((f.flips for f in matches if f.target == 1), default=0),
        bool(findings) and any(f is findings[0] for f in matches),
        max((f.flips for f in same_type if f.target == 1), default=0),
        any(f.flips - f.control > _MAX_IGNORED_DIFFERENCE for f in matches),
        verdict.suggests_shortcut,
        _compute_peak_hit_rates(case, marked, cue_mask)
        if cue_mask.float().mean() <= _MAX_LOCAL_CUE_AREA
        else [],
    )


def _compute_peak_hit_rates(case: CueModel, marked: Tensor, cue_mask: Tensor) -> list[float]:
    """Return the fraction of maps that peak on the cue, for Integrated Gradients and occlusion."""

    def compute_log_odds(images: Tensor) -> Tensor:
        return case.model(images).diff()[:, 0]

    mean, window = case.clean.mean(0, keepdim=True), (marked.shape[1], 3, 3)
    maps = (
        IntegratedGradients(compute_log_odds).attribute(marked, mean, n_steps=24),
        Occlusion(compute_log_odds).attribute(marked, window, (window[0], 2, 2), mean),
    )
    dilated_mask = torch.max_pool2d(cue_mask.float(), 3, 1, 1).flatten(1)
    return [float(dilated_mask.gather(1, m.sum(1).flatten(1).argmax(1, True)).mean()) for m in maps]


def evaluate_cue(cue: Cue, seed_count: int) -> dict[str, str]:
    exposed, controls = (
        [score_audit(cue, train_cue_model(cue, seed, is_predictive)) for seed in range(seed_count)]
        for is_predictive in (True, False)
    )
    print(cue.title, *exposed, *controls, sep="\n  ", file=sys.stderr, flush=True)
    learners = [scores for scores in exposed if scores.true_flip_rate >= _MIN_LEARNED_FLIP_RATE]
    errors = [s.reported_flip_rate - s.true_flip_rate for s in learners]
    excess = max(s.reported_flip_rate - s.true_flip_rate for s in controls)
    any_location_excess = max(s.any_location_flip_rate - s.true_flip_rate for s in controls)
    cells = {
        "cue": f"{cue.title}, {cue.data}, {cue.purity:.0%}",
        "ranked first": f"{sum(scores.is_ranked_first for scores in learners)}/{len(learners)}",
        "worst error": f"{max(errors, key=abs, default=0):+.2f}",
        "false findings": f"{sum(scores.is_reported for scores in controls)}/{len(controls)}",
        "controls' worst excess": f"{excess:+.2f}",
        "same, at any location": f"{any_location_excess:+.2f}",
        "verdict flags": " / ".join(
            str(sum(scores.is_flagged for scores in group)) for group in (learners, controls)
        ),
    }
    for index, title in enumerate(("Integrated Gradients", "occlusion")):
        rates = (
            statistics.fmean(scores.peak_hit_rates[index] for scores in group)
            for group in (learners or exposed, controls)
        )
        cells[title] = (
            " / ".join(f"{rate:.0%}" for rate in rates)
            if exposed[0].peak_hit_rates
            else "not local"
        )
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cues", default="report", choices=CUES)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{arguments.cues} cues, {arguments.seeds} seeds; {describe_hardware('auto')}\n")
    print(
        format_markdown_table([evaluate_cue(cue, arguments.seeds) for cue in CUES[arguments.cues]])
    )


if __name__ == "__main__":
    main()
