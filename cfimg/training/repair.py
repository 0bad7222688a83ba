"""`repair`, which fine-tunes a copy of a classifier to ignore the findings of an audit."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from cfimg.api.findings import Finding
from cfimg.data.pixels import to_float
from cfimg.data.splits import Split
from cfimg.edits.combination import get_application_order, get_components
from cfimg.edits.donor_edits import DonorEdit
from cfimg.errors import CfimgError, require, summarize_error
from cfimg.models.adapter import ModelAdapter
from cfimg.models.networks import Network
from cfimg.options.fields import require_known
from cfimg.options.models import ModelOptions
from cfimg.options.repair import RepairOptions
from cfimg.runtime.devices import choose_device, fork_rng_state
from cfimg.runtime.torch_state import strict_float32_mode, use_default_tensor_type
from cfimg.training.batches import create_batch_loader
from cfimg.training.job import Job

_MIN_STEPS, _MIN_EPOCHS = 750, 2
_MAX_LR, _MAX_LR_PARAMETER_COUNT = 2e-3, 500_000  # a larger model gets a lower rate
_MAX_DONORS = 256  # per class


@use_default_tensor_type()
def repair(
    model: nn.Module,
    findings: Finding | Sequence[Finding],
    images: Any,
    labels: Any = None,
    **options: Any,
) -> nn.Module:
    """Return a copy of `model`, in evaluation mode, fine-tuned to ignore the cues of `findings`.

    Args:
        model: The audited module. It is not changed. The copy takes the same inputs.
        findings: The findings or candidates that are shortcuts rather than the true signal.
        images, labels: The training images, as for `audit`. Keep others to check the result.
        options: `epochs`, `lr`, `consistency`, `batch_size`, `seed` and `device`; and fields of
            `ModelOptions`, such as `normalise`, which default to those of the audit.
    """
    require_known(options, [*RepairOptions.get_fields(), *ModelOptions.get_fields()])
    settings = RepairOptions.from_dict(options)
    model_options = {k: v for k, v in options.items() if k not in RepairOptions.get_fields()}
    job = Job(choose_device(settings.device), settings.seed)
    return run_repair(model, findings, images, labels, settings, model_options, job)


def run_repair(
    model: nn.Module,
    findings: Finding | Sequence[Finding],
    images: Any,
    labels: Any,
    options: RepairOptions,
    model_options: dict[str, Any],
    job: Job,
) -> Any:
    """Implement `repair`. It resumes from `job.directory`, if that is set."""
    findings = findings if isinstance(findings, Sequence) else [findings]
    require(
        findings and all(isinstance(finding, Finding) for finding in findings),
        "findings must be one or more items of audit.findings: choose those that are shortcuts",
    )
    context = findings[0].context
    require(
        all(
            (f.context.shape, f.context.classes) == (context.shape, context.classes)
            for f in findings
        ),
        "findings are of audits with different classes or image shapes: use those of one model",
    )
    with fork_rng_state(job.device), strict_float32_mode(job.device):
        repaired = _copy_module(model)
        classifier, data = context.load_classifier(
            repaired, images, labels, job.device, model_options
        )
        require(
            classifier.is_differentiable,
            "repair requires gradients: remove any no_grad, detach or NumPy step from the model",
        )
        data = data.select(data.labels >= 0)
        trained = classifier.module
        device = next(trained.parameters()).device
        state = job.run_cached(
            "repair",
            lambda: _fine_tune(classifier, findings, data, options, replace(job, device=device)),
        )
        trained.to(device).load_state_dict(state)
        classifier.model.load_state_dict(state)  # `trained` may be a copy, in float32 on `device`
    for module in repaired.modules():
        module.training = False  # `eval` raises on an exported module
    if isinstance(repaired, Network):
        repaired.accuracy = None
    return repaired


def _copy_module(model: Any) -> nn.Module:
    require(
        isinstance(model, nn.Module) and any(p.is_floating_point() for p in model.parameters()),
        f"model must be an nn.Module with parameters to fine-tune, got {type(model).__name__}",
    )
    try:
        return copy.deepcopy(model)
    except (RuntimeError, TypeError) as error:
        raise CfimgError(
            f"the model cannot be copied ({summarize_error(error)}), and repair never changes it: "
            "remove any pruning hooks or attributes that copy.deepcopy rejects"
        ) from error


def _fine_tune(
    classifier: ModelAdapter,
    findings: Sequence[Finding],
    data: Split,
    options: RepairOptions,
    job: Job,
) -> dict[str, Tensor]:
    from cfimg.training.invariance import InvarianceModule
    from cfimg.training.loop import fit_module  # Lightning takes seconds to import

    @cache
    def sample_class(label: int) -> Tensor:
        images = data.select(data.labels == label).sample(_MAX_DONORS, job.seed).images
        require(
            len(images), f"images has none of class {findings[0].context.classes[label]}: add some"
        )
        return to_float(images)

    cues: dict[Any, list[Any]] = {}
    edits = [(edit, f.source, f.target) for f in findings for edit in get_components(f.edit)]
    for edit, source, target in sorted(edits, key=lambda item: get_application_order(item[0])):
        # Two shifts of one attribute would add up, so each step applies one of them.
        key = edit if isinstance(edit, DonorEdit) else (type(edit), frozenset((source, target)))
        intervention = edit.create_intervention(sample_class(source), sample_class(target))
        cues.setdefault(key, []).append((intervention, target))
    parameters = {
        p: p.requires_grad for p in classifier.module.parameters() if p.is_floating_point()
    }
    parameter_count = sum(parameter.numel() for parameter in parameters)
    # Batch-normalized networks need, and tolerate, higher rates than transformers do.
    has_batch_norm = any(isinstance(m, nn.BatchNorm2d) for m in classifier.module.modules())
    size_ratio = min(1, _MAX_LR_PARAMETER_COUNT / parameter_count)
    lr = options.lr or _MAX_LR * (math.sqrt(size_ratio) if has_batch_norm else size_ratio)
    loader = create_batch_loader(data, options.batch_size, job.seed)
    epochs = options.epochs or max(_MIN_EPOCHS, math.ceil(_MIN_STEPS / len(loader)))
    counts = data.labels.bincount(minlength=classifier.class_count)
    module = InvarianceModule(classifier, [*cues.values()], counts, lr, options.consistency)
    for parameter in parameters:
        parameter.requires_grad_(True)
    with classifier, torch.enable_grad():
        fit_module(job, "repair", module, epochs, loader)
    for parameter, requires_grad in parameters.items():
        parameter.requires_grad_(requires_grad).grad = None
    return classifier.module.state_dict()
