"""`audit`, which finds interpretable edits that flip the prediction of a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from cfimg.api.audit_examples import CueProfile
from cfimg.api.audit_trials import (
    EDITS,
    MIN_IMAGES_PER_CLASS,
    ClassifiedImages,
    EditEvaluator,
    EditTrial,
)
from cfimg.api.findings import Audit, AuditContext, Finding, compute_checksums
from cfimg.api.labeled_images import classify_images, load_labeled_images
from cfimg.data.image_inputs import is_path_or_pil_image
from cfimg.edits.edit import MIN_FLIP_RATE_DIFFERENCE, Edit
from cfimg.errors import require
from cfimg.metrics.proportion import Proportion
from cfimg.models.black_box import Model
from cfimg.models.loading import load_model
from cfimg.options.audit import AuditOptions
from cfimg.options.fields import require_known
from cfimg.options.models import ModelOptions
from cfimg.report.labels import get_model_metadata
from cfimg.runtime.devices import resolve_model_device
from cfimg.runtime.path_names import shorten_path
from cfimg.runtime.torch_state import use_default_tensor_type
from cfimg.targets import resolve_class_indices


@use_default_tensor_type()
def audit(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    source: int | str | None = None,
    target: int | str | None = None,
    edits: Sequence[type[Edit]] = EDITS,
    splits: Sequence[str] | None = None,
    groups: Any = None,
    progress: bool = True,
    **options: Any,
) -> Audit:
    """Fit each edit to pairs of classes, and rank them by how many held-out predictions flip.

    Args:
        model: As for `explain`. Gradients are not required.
        images: N images in any format that `explain` takes, or a `Dataset` or `DataLoader`.
        labels: [N]. True class of each image, by index or name. Defaults to the dataset's labels.
        source, target: A class name or index that restricts the pairs. By default each class is a
            target, and its source is the nearest class in the model's logits.
        edits: Subclasses of `Edit` to evaluate. Defaults to the built-in ones.
        splits: [N]. Split name of each image, such as "test". Accuracy is reported per split.
        groups: [N]. Patient or other group of each image. A group is never split between the
            half that selects the edits and the half that measures them.
        progress: Whether to print the detected model format, and show a progress bar.
        options: `per_class` (maximum images per class, default 400), `seed`, `device`, and the
            fields of `ModelOptions`, such as `normalise` and `finding`.
    """
    require_known(options, [*AuditOptions.get_fields(), *ModelOptions.get_fields()])
    audit_options = AuditOptions.from_dict(options)
    model_options = ModelOptions.from_dict(options)
    loaded = load_model(
        model, model_options, is_path_or_pil_image(images) or bool(model_options.size)
    )
    device, seed = resolve_model_device(audit_options.device), audit_options.seed
    classifier, data, indices = load_labeled_images(
        loaded, images, labels, device, audit_options.per_class, seed, groups
    )
    if progress:
        print(loaded.format_description(classifier))
    shape = (1, classifier.class_count)
    requested_pair = [
        None if c is None else int(resolve_class_indices(c, "class", shape, loaded.synonyms))
        for c in (source, target)
    ]
    with classifier:
        sample = classify_images(classifier, data)
        evaluator = EditEvaluator(sample, seed)
        pairs, group_count = evaluator.select_pairs(*requested_pair), len(sample.groups.unique())
        require(
            pairs,
            f"audit requires two classes with {MIN_IMAGES_PER_CLASS} correctly classified images "
            f"each, got {int(sample.is_correct.sum())} correct of {len(data)}"
            + f" in {group_count} groups, which are not split" * (group_count < len(data))
            + ": pass more images, or check the labels",
        )
        trials_by_pair = tqdm(
            evaluator.evaluate_edits(pairs, edits),
            "auditing",
            len(pairs),
            False,
            delay=1,
            disable=None if progress else True,
        )
        trials = [trial for pair_trials in trials_by_pair for trial in pair_trials]
    # A broad edit also carries a narrow cue, which is the better description of what is used.
    trials.sort(
        key=lambda t: (
            (t.edit.is_broad, -t.interval_gap) if t.is_finding else (False, -t.flip_rate_difference)
        )
    )
    context = AuditContext(
        data.shape,
        loaded.get_class_names(classifier),
        loaded.preprocessing,
        AuditContext.get_model_type(model),
        AuditContext.select_options(model_options, loaded),
        compute_checksums(sample.images[~evaluator.is_held_out]),
    )
    findings, other_candidates = [], []
    for trial in trials:
        if trial.is_finding:
            profile = CueProfile.from_trial(trial, sample, evaluator.is_held_out)
            findings.append(Finding.from_trial(trial, sample, profile, context))
        else:
            other_candidates.append(Finding.from_trial(trial, sample, None, context))
    metadata = (
        {"Model": shorten_path(model)}
        if isinstance(model, str)
        else get_model_metadata(loaded.module)
    )
    notes = [
        *_describe_coverage(trials, pairs, context.classes, edits),
        *_describe_sample(
            sample, [splits[index] if splits else "given" for index in indices], evaluator, context
        ),
    ]
    return Audit(findings, notes, metadata, [*map(Path, sample.names)], other_candidates)


def _describe_coverage(
    trials: list[EditTrial],
    pairs: list[tuple[int, int]],
    classes: list[str],
    edits: Sequence[type[Edit]],
) -> list[str]:
    """Return the conclusion, what was evaluated, and what was not."""
    tried = {trial.edit.name for trial in trials}
    names = [*dict.fromkeys([*(edit.name for edit in edits), *sorted(tried)])]
    pair_names = ", ".join(f"{classes[a]} to {classes[b]}" for a, b in pairs)
    gaps = ["shapes", "objects that move or change in size", "cues that both classes show here"]
    if untested_count := len(classes) * (len(classes) - 1) - len(pairs):
        gaps.append(f"{untested_count:,} other class pair{'s' * (untested_count > 1)}")
    if omitted := [*dict.fromkeys(edit.name for edit in EDITS if edit.name not in names)]:
        gaps.append(f"the edits {', '.join(omitted)}")
    if inapplicable := [name for name in names if name not in tried]:
        gaps.append(f"{', '.join(inapplicable)}, in which the classes do not differ")
    exception = ", except as a side effect of another" * any(t.is_explained for t in trials)
    return [
        "A finding shows what the model uses, which may be a real feature of the class."
        if any(trial.is_finding for trial in trials)
        else f"Nothing found: no edit that was tried clearly flips {MIN_FLIP_RATE_DIFFERENCE:.0%} "
        f"more images than its control{exception}. This does not rule out a shortcut.",
        f"Evaluated {', '.join(filter(tried.__contains__, names)) or 'no edit'}, on {pair_names}.",
        f"Not tested: {'; '.join(gaps)}.",
    ]


def _describe_sample(
    sample: ClassifiedImages, splits: list[str], evaluator: EditEvaluator, context: AuditContext
) -> list[str]:
    accuracies = {
        split: Proportion.from_outcomes(
            sample.is_correct[torch.tensor([name == split for name in splits])].tolist()
        )
        for split in dict.fromkeys(splits)
    }
    accuracy = ", and ".join(f"{a} of {a.total} {split} images" for split, a in accuracies.items())
    held_out_count, group_count = int(evaluator.is_held_out.sum()), len(sample.groups.unique())
    notes = [
        f"The model correctly classifies {accuracy}.",
        f"Edits were selected on {len(splits) - held_out_count} images, and measured on the other "
        f"{held_out_count}."
        + f" None of the {group_count} groups is in both."
        * (group_count < len(splits)),
    ]
    labels = sample.labels.unique().tolist()
    if skipped := [
        context.classes[n] for n in labels if n >= 0 and n not in evaluator.class_indices
    ]:
        notes.append(
            f"Skipped, with under {MIN_IMAGES_PER_CLASS} correctly classified images or too few "
            f"groups: {', '.join(skipped)}."
        )
    return notes
