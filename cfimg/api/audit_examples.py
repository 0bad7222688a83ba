"""What a finding keeps of its images: examples of the edit, and where the cue occurs unedited."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cfimg.api.audit_trials import ClassifiedImages, EditTrial
from cfimg.data.pixels import to_float, to_uint8
from cfimg.domains.images import ImageDomain
from cfimg.edits.edit import map_chunks
from cfimg.metrics.proportion import Proportion
from cfimg.objectives import ClassObjective
from cfimg.record import Record
from cfimg.runtime.path_names import shorten_paths

_EXAMPLE_COUNT, _EXTREME_COUNT = 8, 4


@dataclass(frozen=True)
class Examples:
    """uint8 images [N, C, H, W] before and after an edit, with predictions and probabilities [N].

    `probabilities` are those of the target class, after the edit.
    """

    before: Tensor
    after: Tensor
    names: list[str]
    source_probabilities: Tensor
    probabilities: Tensor
    is_flipped: Tensor

    @classmethod
    def from_trial(cls, trial: EditTrial, sample: ClassifiedImages) -> "Examples":
        indices, logits = trial.indices[:_EXAMPLE_COUNT], trial.logits[:_EXAMPLE_COUNT]
        before = sample.images[indices]
        return cls(
            before,
            to_uint8(trial.edit.apply(to_float(before)).clamp(0, 1)),
            shorten_paths([sample.names[index] for index in indices]),
            sample.logits[indices].softmax(1)[:, trial.source],
            logits.softmax(1)[:, trial.target],
            logits.argmax(1) == trial.target,
        )

    def to_record(self, name: str, source: int, target: int, classes: list[str]) -> Record:
        zeros = torch.zeros(len(self.names), dtype=torch.long)
        return Record(
            stored_images=self.after,
            stored_references=self.before,
            valid=self.is_flipped,
            probability=self.probabilities,
            distance=(to_float(self.after) - to_float(self.before)).flatten(1).norm(dim=1),
            reason=["" if flip else "the prediction does not flip" for flip in self.is_flipped],
            index=torch.arange(len(zeros)),
            source=zeros + source,
            source_probability=self.source_probabilities,
            objective=ClassObjective(zeros + target, confidence=0.5),
            steps=zeros,
            already=zeros.bool(),
            settings={"method": name},
            domain=ImageDomain(tuple(self.before.shape[1:])),
            classes=classes,
            names=self.names,
        )


@dataclass(frozen=True)
class CueProfile:
    """The cue in unedited held-out images of both classes, including misclassified ones.

    An image shows the cue if its score exceeds the midpoint of the two classes' medians.

    Attributes:
        aligned_accuracy, conflicting_accuracy: Where the cue agrees with the label, and where not.
        images: uint8 [2 k, C, H, W]. The k with the lowest scores, then the k with the highest.
        labels, predictions: [2 k]. Their true and predicted classes.
    """

    aligned_accuracy: Proportion
    conflicting_accuracy: Proportion
    images: Tensor
    labels: Tensor
    predictions: Tensor

    @classmethod
    def from_trial(
        cls, trial: EditTrial, sample: ClassifiedImages, is_held_out: Tensor
    ) -> "CueProfile | None":
        """Return None if there is no image of the target class."""
        is_in_pair = (sample.labels == trial.source) | (sample.labels == trial.target)
        indices = (is_in_pair & is_held_out).nonzero()[:, 0]
        if not (is_target := sample.labels[indices] == trial.target).any():
            return None
        scores = map_chunks(trial.edit.score, sample.images[indices])
        shows_cue = scores > (scores[is_target].median() + scores[~is_target].median()) / 2
        aligned, conflicting = (
            sample.compute_proportion(sample.is_correct[subset], subset)
            for subset in (indices[shows_cue == is_target], indices[shows_cue != is_target])
        )
        order, count = indices[scores.argsort(stable=True)], min(_EXTREME_COUNT, len(indices) // 2)
        extremes = torch.cat([order[:count], order[-count:]])
        predictions = sample.logits[extremes].argmax(1)
        return cls(
            aligned, conflicting, sample.images[extremes], sample.labels[extremes], predictions
        )
