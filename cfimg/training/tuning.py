"""Choosing a checkpoint's default settings on validation images."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from cfimg.api.explain import explain
from cfimg.data.splits import Split
from cfimg.errors import CfimgError
from cfimg.metrics.per_sample import measure
from cfimg.metrics.realism import compute_texture_distance
from cfimg.models.loading import load_model
from cfimg.options.models import ModelOptions
from cfimg.priors.prior import Prior
from cfimg.ranges import get_default_range
from cfimg.targets import Targets
from cfimg.training.job import Job

_MAX_SMALL_SIDE = 32  # pixels; up to this size, trials are fast and `robust` is not suitable
_FAST_IMAGE_COUNT, _IMAGE_COUNT, _MIN_IMAGE_COUNT = 256, 32, 16
_DECISIVE_SCORE_GAP = (
    0.25  # two standard errors at `_IMAGE_COUNT`; a closer trial takes more images
)
_DONOR_COUNT = 512  # indexing every training image would take minutes
_RMS_BUDGETS = (0.06, 0.045, 0.03, 0.02)
_MIN_AGREEMENT = 0.95  # oracle agreement required to accept a smaller budget
_DISTANCE_PENALTY_WEIGHT = 2.0  # in agreement, per unit of RMS change
_TEXTURE_PENALTY_WEIGHT = 1.0  # in agreement, per unit of `texture_gap`

Settings = dict[str, Any]


class _Trial(NamedTuple):
    """`score` is the oracle agreement minus penalties for RMS change and texture gap."""

    settings: Settings
    agreement: float
    score: float


def choose_defaults(
    classifier: nn.Module,
    oracle: nn.Module | None,
    prior: Prior,
    class_count: int,
    validation: Split,
    train: Split,
    job: Job,
) -> tuple[Settings, Settings]:
    """Return the best arguments for `explain`, and a fallback if those need training images.

    The default is method class or joint. Robust, diffusion or graft replaces it only after scoring
    higher in a trial, which needs an oracle and `_MIN_IMAGE_COUNT` validation images.
    """
    baseline = {"method": "class" if len(prior.classes or ()) == class_count else "joint"}
    is_small = max(prior.shape[1:]) <= _MAX_SMALL_SIDE
    if (
        oracle is None
        or len(validation) < _MIN_IMAGE_COUNT
        or (is_small and prior.denoiser is None)
    ):
        return baseline, {}
    is_fast = is_small and prior.denoiser.wiener is not None  # a pretrained one takes 1 s per image
    target: Targets = get_default_range(classifier) or "random"
    model = load_model(classifier, ModelOptions())  # so that the trials share one adapter

    def run_trial(
        settings: Settings, data: Split | None = None, count: int = _IMAGE_COUNT
    ) -> _Trial:
        images = validation.sample(count, job.seed).images
        name = " ".join(f"{key} {value}" for key, value in settings.items())

        def compute_metrics() -> dict[str, torch.Tensor]:
            common_settings: Settings = {
                "prior": prior,
                "data": data,
                "device": str(job.device),
                "progress": False,
            }
            result = explain(model, images, target, **common_settings | settings)
            metrics = measure(result, classifier, oracle=oracle, probes=0)
            gap = compute_texture_distance(result.images, result.references)
            values = (metrics["oracle"] * result.valid).mean(), metrics["l2"].mean(), gap
            return {"found": torch.tensor(values)}

        agreement, l2, gap = job.run_cached(f"{name} {len(images)}", compute_metrics)[
            "found"
        ].tolist()
        summary = f"oracle agreement {agreement:.0%} at L2 {l2:.1f}, texture gap {gap:.0%}"
        print(f"trying {name}: {summary}, on {len(images)} validation images", flush=True)
        penalty = (
            _DISTANCE_PENALTY_WEIGHT * l2 / math.sqrt(math.prod(prior.shape))
            + _TEXTURE_PENALTY_WEIGHT * gap
        )
        return _Trial(settings, agreement, agreement - penalty)

    trials = [
        run_trial(baseline),
        *([run_trial({"method": "diffusion"})] if prior.denoiser else []),
    ]
    if is_fast and abs(trials[0].score - trials[1].score) < _DECISIVE_SCORE_GAP:
        trials = [run_trial(trial.settings, count=_FAST_IMAGE_COUNT) for trial in trials]
    if is_small:
        return _select_best(trials).settings, {}
    best = _select_best([*trials, _find_smallest_robust_budget(run_trial)])
    try:
        graft = run_trial({"method": "graft"}, train.sample(_DONOR_COUNT, job.seed))
    except CfimgError as error:  # its backbone has to be downloaded
        print(f"graft is not tried: {error}", flush=True)
        return best.settings, {}
    return (graft.settings, best.settings) if graft.score > best.score else (best.settings, {})


def _find_smallest_robust_budget(run_trial: Callable[[Settings], _Trial]) -> _Trial:
    robust = run_trial({"method": "robust", "robust": _RMS_BUDGETS[0]})
    for budget in _RMS_BUDGETS[1:] if robust.agreement >= _MIN_AGREEMENT else ():
        if (smaller := run_trial(robust.settings | {"robust": budget})).agreement < _MIN_AGREEMENT:
            break
        robust = smaller
    return robust


def _select_best(trials: list[_Trial]) -> _Trial:
    return max(trials, key=lambda trial: trial.score)
