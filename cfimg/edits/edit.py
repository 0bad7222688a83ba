"""The `Edit` base class, and the class pair that an edit is fitted to."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from cfimg.data.pixels import quantize, to_float
from cfimg.models.adapter import ModelAdapter
from cfimg.search.augmentation import gaussian_blur_relative
from cfimg.search.rng import PerSampleGenerator

MIN_FLIP_RATE_DIFFERENCE = 0.2  # edit minus control, for a reported finding
# Maximum residual fraction of a class gap that counts as closed, and as narrowed.
CLOSED_GAP_FRACTION, NARROWED_GAP_FRACTION = 0.35, 0.7
DOMINANT_SEPARATION_RATIO = 4.0  # from which one attribute's class difference outweighs another's
_CHUNK_SIZE = 512
_CONTROL_SMOOTHING = 0.06  # blur σ, as a fraction of the image side

# Maps images [N, C, H, W] and two bool [N], whether each image is of the target class and whether
# it should look so, to images that show the cue of the requested class.
Intervention = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class ClassPair:
    """Correctly classified images of two classes, excluding the held-out ones.

    Attributes:
        sources, targets: [N, C, H, W] in [0, 1].
        target: Class index of `targets`.
        budget_fraction: In [0, 1]. Fraction of its default compute that an edit may use.
        cache: Values that several edits share.
    """

    classifier: ModelAdapter
    sources: Tensor
    targets: Tensor
    target: int
    seed: int
    budget_fraction: float = 1.0
    cache: dict[str, Any] = field(default_factory=dict)

    def get_sources(self, count: int) -> Tensor:
        """Return the first `count` sources, or fewer under a reduced budget."""
        return self.sources[: round(count * self.budget_fraction)]

    def predicts_target(self, edited: Tensor) -> Tensor:
        """Return bool [N]: whether each image, quantized to 8 bits, is classified as `target`."""
        return compute_edited_logits(self.classifier, edited).argmax(1) == self.target

    def compute_margins(self, edited: Tensor) -> Tensor:
        """Return [N]: the logit of `target` minus the largest other logit."""
        logits = compute_edited_logits(self.classifier, edited)
        others = logits.index_fill(1, torch.tensor(self.target), -math.inf)
        return (logits[:, self.target] - others.amax(1)).nan_to_num(0.0, 1e3, -1e3)


def compute_edited_logits(classifier: ModelAdapter, edited: Tensor) -> Tensor:
    """Return CPU logits [N, K] of `edited`, clamped and quantized to 8 bits."""
    return classifier.compute_outputs(quantize(edited.clamp(0, 1))).cpu()


def map_chunks(function: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Apply a row-wise `function` to uint8 `images`, as CPU floats, in bounded memory."""
    return torch.cat([function(to_float(chunk.cpu())) for chunk in images.split(_CHUNK_SIZE)])


class Edit:
    """A transformation applied to every image. A subclass defines `name`, `fit` and `apply`.

    Its attributes are saved with an audit, if they are tensors, numbers, text or lists of those.

    Attributes:
        name: Type of edit.
        description: Subject of the report's sentence, such as "Brightening".
        region: Bool mask [H, W] of the edited pixels, or None if they are not fixed.
        separation: Class difference in the edited attribute, in standard errors.
        is_broad: Whether it changes many cues at once. It then ranks below the narrow edits.
        is_combinable: Whether it is tried together with other edits.
    """

    name = "edit"
    description = "The edit"
    region: Tensor | None = None
    seed, separation = 0, math.inf
    is_broad, is_combinable = False, True

    @classmethod
    def fit(cls, pair: ClassPair) -> "Edit | None":
        """Return the edit from source to target, or None if the classes do not differ in it."""
        raise NotImplementedError

    def apply(self, images: Tensor) -> Tensor:
        """Edit CPU `images` [N, C, H, W] in [0, 1]. The caller clamps and quantizes the result."""
        raise NotImplementedError

    def apply_control(self, images: Tensor) -> Tensor:
        """Apply a control perturbation: by default smooth noise with the edit's L2 norm."""
        edit_norm = self._compute_change_norm(images)
        noise = gaussian_blur_relative(
            self.create_generator(images).sample_normal(1, *images.shape[2:]), _CONTROL_SMOOTHING
        )
        noise = (noise - noise.mean((2, 3), keepdim=True)).expand_as(images)
        scale = edit_norm / noise.flatten(1).norm(dim=1).clamp_min(1e-9)
        return images + scale.view(-1, 1, 1, 1) * noise

    def score(self, images: Tensor) -> Tensor:
        """Return [N], higher where an image shows the cue as the target class does.

        By default it is minus the L2 norm of the edit, which is 0 if the cue is already there.
        """
        return -self._compute_change_norm(images)

    def _compute_change_norm(self, images: Tensor) -> Tensor:
        return (self.apply(images).clamp(0, 1) - images).flatten(1).norm(dim=1)

    def create_intervention(self, sources: Tensor, targets: Tensor) -> Intervention:
        """Return the augmentation of `repair`, given training images of both classes.

        By default it adds the cue to images of the other classes, and cannot remove it.
        """

        def add_cue(images: Tensor, is_target: Tensor, shows_cue: Tensor) -> Tensor:
            edited = self.with_random_seed().apply(images)
            return edited.where((shows_cue & ~is_target).view(-1, 1, 1, 1), images)

        return add_cue

    def with_random_seed(self) -> Self:
        """Return a copy that draws other noise and donors for the same images."""
        edit = copy.copy(self)
        edit.seed = int(torch.randint(2**31, ()))
        return edit

    def compute_residual_gap(self, other: "Edit", pair: ClassPair) -> float:
        """Return the fraction of the class gap in this attribute that remains after `other`."""
        return 1.0

    def create_generator(self, images: Tensor) -> PerSampleGenerator:
        return PerSampleGenerator(images, torch.zeros(len(images), dtype=torch.long), self.seed)


def compute_score_gap(edit: Edit, other: Edit, pair: ClassPair) -> float:
    """Return the fraction of the class gap in the median `edit.score` that `other` leaves."""
    sources = pair.sources[:96]
    before, after, target = (
        edit.score(quantize(images.clamp(0, 1))).median()
        for images in (sources, other.apply(sources), pair.targets)
    )
    return float(((target - after) / (target - before)).abs().nan_to_num(1.0))
