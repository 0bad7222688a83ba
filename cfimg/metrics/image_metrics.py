"""Metrics that apply only to images, one value per row."""

import torch
from torch import Tensor

from cfimg.models.adapter import ModelAdapter
from cfimg.record import Record
from cfimg.search.augmentation import AUGMENTATION_NOISE_STD, AffineAugmentation
from cfimg.search.rng import PerSampleGenerator

_CHANGE_THRESHOLD_UINT8 = 8
_COUT_STEP_COUNT = 50
_AUGMENTATION_STREAM = 1_000_003  # a random stream that no search uses


def compute_changed_pixel_fraction(result: Record) -> Tensor:
    """Return the fraction of pixels that change by more than 8/255 in some channel."""
    is_changed = (result.change * 255).round().abs().amax(1) > _CHANGE_THRESHOLD_UINT8
    return is_changed.float().mean((1, 2)).cpu()


def compute_augmented_validity(classifier: ModelAdapter, result: Record, seed: int) -> Tensor:
    """Return 1 where the target is still predicted after a random shift, scaling and noise."""
    outputs = []
    for images in result.images.split(classifier.batch_size):
        indices = torch.zeros(len(images), dtype=torch.long)
        generator = PerSampleGenerator(images, indices, seed, _AUGMENTATION_STREAM)
        augmented = AffineAugmentation(images, generator.sample_uniform(3))(images)
        augmented = augmented + AUGMENTATION_NOISE_STD * generator.sample_normal(*images.shape[1:])
        outputs.append(classifier.compute_outputs(augmented.clamp(0, 1)))
    return result.is_predicted(torch.cat(outputs)).float()


def compute_cout(classifier: ModelAdapter, result: Record) -> Tensor:
    """Return COUT (Khorram and Fuxin, 2022): the area under p(target) minus that under p(source).

    The counterfactual's pixels are pasted into the reference in 50 steps, largest change first.
    """
    images, references = result.images, result.references
    change = (images - references).abs().sum(1, keepdim=True)
    rank = change.flatten(1).argsort(dim=1, descending=True, stable=True).argsort(1).view_as(change)
    classes, differences = torch.stack([result.target, result.source], 1).cpu(), []
    for step in range(_COUT_STEP_COUNT + 1):
        is_pasted = rank * _COUT_STEP_COUNT < step * change.shape[2] * change.shape[3]
        logits = classifier.compute_outputs(images.where(is_pasted, references)).cpu()
        differences.append(-logits.softmax(1).gather(1, classes).diff())
    return torch.trapezoid(torch.cat(differences, 1), dx=1 / _COUT_STEP_COUNT)
