"""Selecting edits on one half of the images, and measuring flip rates on the other half."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations

import torch
from torch import Tensor

from cfimg.data.pixels import to_float
from cfimg.data.sources import SampleRecord
from cfimg.data.splits import hold_out_validation
from cfimg.edits import donor_edits, global_edits, patch_edits
from cfimg.edits.combination import Combination, combine_best_edits, get_components
from cfimg.edits.edit import (
    CLOSED_GAP_FRACTION,
    DOMINANT_SEPARATION_RATIO,
    MIN_FLIP_RATE_DIFFERENCE,
    NARROWED_GAP_FRACTION,
    ClassPair,
    Edit,
    compute_edited_logits,
    compute_score_gap,
    map_chunks,
)
from cfimg.metrics.proportion import Proportion
from cfimg.models.adapter import ModelAdapter

EDITS: tuple[type[Edit], ...] = (
    patch_edits.Region,
    patch_edits.Patch,
    global_edits.Brightness,
    global_edits.Contrast,
    global_edits.Sharpness,
    global_edits.Noise,
    global_edits.Tint,
    global_edits.Saturation,
    patch_edits.Border,
    patch_edits.Center,
    patch_edits.Grid,
    donor_edits.Histogram,
    donor_edits.Spectrum,
)
MIN_IMAGES_PER_CLASS = 10  # counts only correctly classified images
_MIN_IMAGES_PER_HALF = 3
_MAX_FIT_IMAGES = 160  # per class
_MAX_PAIRS, _MIN_BUDGET_FRACTION = 20, 0.4
_FLIP_RATE_TOLERANCE = 0.2  # a cause's flip rate may be this far below its side effect's
_MIN_ADDED_FLIP_RATE = 0.1  # by which a broad edit must be able to exceed one that it contains


@dataclass(frozen=True)
class ClassifiedImages:
    """Labeled images and a classifier's outputs, on the CPU.

    Attributes:
        images: uint8 [N, C, H, W].
        logits: [N, K].
        groups: [N]. Equal for images that are not independent, such as one patient's.
    """

    classifier: ModelAdapter
    images: Tensor
    labels: Tensor
    logits: Tensor
    names: list[str]
    groups: Tensor

    @property
    def is_correct(self) -> Tensor:
        return self.logits.argmax(1) == self.labels

    def find_correct(self, label: int, is_allowed: Tensor) -> Tensor:
        """Return the indices of a class's correctly classified images, among `is_allowed` [N]."""
        return (self.is_correct & (self.labels == label) & is_allowed).nonzero()[:, 0]

    def compute_proportion(self, outcomes: Tensor, indices: Tensor) -> Proportion:
        """Return the proportion of `outcomes`, which are those of the images at `indices`."""
        return Proportion.from_outcomes(outcomes.tolist(), self.groups[indices].tolist())


@dataclass(frozen=True)
class EditTrial:
    """The result of one edit on held-out images of class `source`.

    Attributes:
        indices, logits: [N] and [N, K]. The held-out images, and their logits after the edit.
        flips, control: How often the edit, or its control, yields `target`.
        is_explained: Whether another edit accounts for its flips.
    """

    edit: Edit
    source: int
    target: int
    indices: Tensor
    logits: Tensor
    flips: Proportion
    control: Proportion
    is_explained: bool = False

    @property
    def flip_rate_difference(self) -> float:
        return self.flips.value - self.control.value

    @property
    def is_finding(self) -> bool:
        return (
            not self.is_explained
            and self.flip_rate_difference >= MIN_FLIP_RATE_DIFFERENCE
            and self.interval_gap > 0
        )

    @property
    def interval_gap(self) -> float:
        """The distance between the confidence intervals, which is lower for fewer images."""
        return self.flips.interval[0] - self.control.interval[1]


def run_trial(
    edit: Edit, source: int, target: int, sample: ClassifiedImages, indices: Tensor
) -> EditTrial:
    """Apply `edit` and its control to the images at `indices`."""

    def compute_logits(transform: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        return compute_edited_logits(sample.classifier, transform(images))

    logits, control_logits = (
        map_chunks(
            partial(compute_logits, transform),
            sample.images[indices],
        )
        for transform in (edit.apply, edit.apply_control)
    )
    flips, control = (
        sample.compute_proportion(values.argmax(1) == target, indices)
        for values in (logits, control_logits)
    )
    return EditTrial(edit, source, target, indices, logits, flips, control)


class EditEvaluator:
    """Splits a shuffled `sample` in halves, by group, and evaluates edits on it.

    Attributes:
        is_held_out: Bool [N]. The images on which nothing is fitted or selected.
        class_indices: The correctly classified images of each class that has enough of them.
    """

    def __init__(self, sample: ClassifiedImages, seed: int) -> None:
        self._sample, self._seed = sample, seed
        columns = (values.tolist() for values in (sample.labels, sample.is_correct, sample.groups))
        records = [
            SampleRecord("", (f"{label} {is_correct}",), group=str(group))
            for label, is_correct, group in zip(*columns, strict=True)
        ]
        splits = hold_out_validation(records, 0.5, seed)
        self.is_held_out = torch.tensor([split == "validation" for split in splits])
        self.class_indices = {}
        for label in sample.labels.unique().tolist():
            halves = [sample.find_correct(label, m) for m in (self.is_held_out, ~self.is_held_out)]
            sizes = [*map(len, halves)]
            if sum(sizes) >= MIN_IMAGES_PER_CLASS and min(sizes) >= _MIN_IMAGES_PER_HALF:
                self.class_indices[label] = torch.cat(halves)

    def select_pairs(self, source: int | None, target: int | None) -> list[tuple[int, int]]:
        """Return (source, target) pairs, by ascending mean logit difference.

        If both arguments are None, each target is paired only with its nearest source.
        """
        mean_logits = {
            label: self._sample.logits[indices].mean(0)
            for label, indices in self.class_indices.items()
        }
        allowed = (
            (a, b)
            for a, b in permutations(self.class_indices, 2)
            if source in (None, a) and target in (None, b)
        )
        ordered = sorted(
            allowed, key=lambda pair: float(mean_logits[pair[0]][[*pair]].diff().neg())
        )
        if source is None and target is None:
            nearest = {pair[1]: pair for pair in reversed(ordered)}
            ordered = [pair for pair in ordered if nearest[pair[1]] == pair]
        return ordered[:_MAX_PAIRS]

    def evaluate_edits(
        self, pairs: Sequence[tuple[int, int]], edits: Sequence[type[Edit]]
    ) -> Iterator[list[EditTrial]]:
        """Yield each pair's trials: one for each applicable edit, and for their combinations."""
        budget_fraction = max(_MIN_BUDGET_FRACTION, min(1, 2 / len(pairs)))
        for classes in dict.fromkeys(map(frozenset, pairs)):
            pair_results = [
                self._evaluate_pair(*pair, edits, budget_fraction)
                for pair in pairs
                if {*pair} == classes
            ]
            causes = [(t, p) for trials, p in pair_results for t in trials if not t.edit.is_broad]
            for trials, pair in pair_results:
                yield [
                    replace(trial, is_explained=True)
                    if trial.is_finding
                    and (
                        any(_is_redundant(trial, other, pair) for other in trials)
                        if trial.edit.is_broad
                        else any(_is_side_effect(*cause, trial, pair) for cause in causes)
                    )
                    else trial
                    for trial in trials
                ]

    def _evaluate_pair(
        self, source: int, target: int, edits: Sequence[type[Edit]], budget_fraction: float
    ) -> tuple[list[EditTrial], ClassPair]:
        sample = self._sample
        sources, targets = (
            to_float(sample.images[sample.find_correct(label, ~self.is_held_out)[:_MAX_FIT_IMAGES]])
            for label in (source, target)
        )
        pair = ClassPair(sample.classifier, sources, targets, target, self._seed, budget_fraction)
        fitted = [*filter(None, (edit_class.fit(pair) for edit_class in edits))]
        fitted += [*combine_best_edits(fitted, pair)]
        indices = sample.find_correct(source, self.is_held_out)
        return [run_trial(edit, source, target, sample, indices) for edit in fitted], pair


def _is_redundant(broad: EditTrial, other: EditTrial, pair: ClassPair) -> bool:
    """Return whether `broad` contains the finding `other`, and adds little to it.

    A single broad edit is redundant only if `other` leaves next to nothing to flip. It always
    carries some of a cue that has no fixed region.
    """
    if other is broad or not other.is_finding:
        return False
    if isinstance(broad.edit, Combination):
        return {*get_components(other.edit)} < {
            *broad.edit.edits
        } and broad.flip_rate_difference - other.flip_rate_difference < _MIN_ADDED_FLIP_RATE
    return (
        not other.edit.is_broad
        and other.flips.value >= 1 - _MIN_ADDED_FLIP_RATE
        and (
            other.edit.region is None
            or compute_score_gap(other.edit, broad.edit, pair) < NARROWED_GAP_FRACTION
        )
    )


def _is_side_effect(
    cause: EditTrial, cause_pair: ClassPair, effect: EditTrial, effect_pair: ClassPair
) -> bool:
    """Return whether `effect` flips predictions only as a side effect of `cause`.

    This holds if `cause` closes the class gap of `effect` better than the reverse (sharpening adds
    noise), or if it narrows that gap and has a much higher class separation.
    """
    cause_is_weaker = (
        cause.flip_rate_difference < effect.flip_rate_difference - _FLIP_RATE_TOLERANCE
        and cause.edit.name != effect.edit.name
    )
    if type(cause.edit) is type(effect.edit) or cause_is_weaker:
        return False
    residual_gap = effect.edit.compute_residual_gap(cause.edit, cause_pair)
    cause_separation, effect_separation = cause.edit.separation, effect.edit.separation
    # A patch edit: pasting a bright background must not mask the brightness edit.
    if math.isinf(cause_separation):
        return residual_gap < CLOSED_GAP_FRACTION and (
            math.isinf(effect_separation)
            or cause.flip_rate_difference > effect.flip_rate_difference
        )
    if cause_separation > DOMINANT_SEPARATION_RATIO * effect_separation:
        return residual_gap < NARROWED_GAP_FRACTION
    comparable = (
        cause.target == effect.target
        and DOMINANT_SEPARATION_RATIO * cause_separation >= effect_separation
    )
    return comparable and residual_gap < min(
        CLOSED_GAP_FRACTION, cause.edit.compute_residual_gap(effect.edit, effect_pair)
    )
