"""Several edits applied together."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cfimg.edits.edit import NARROWED_GAP_FRACTION, ClassPair, Edit

_MAX_COMPONENTS, _SELECTION_IMAGE_COUNT = 3, 32
_MAX_PASTED_AREA = 0.5  # replacing more of an image flips any model


class Combination(Edit):
    """Applies `edits` in order. Its control applies their controls."""

    name, is_broad = "combination", True

    def __init__(self, edits: Sequence[Edit], pair: ClassPair) -> None:
        self.edits = sorted(edits, key=get_application_order)
        first, *others = (edit.description.rstrip(",") for edit in self.edits)
        others = [text[:1].lower() + text[1:] for text in others]
        self.description = ", then ".join([first, *others]) + ","
        images = torch.cat([x[:_SELECTION_IMAGE_COUNT] for x in (pair.sources, pair.targets)])
        self.score_stds = [float(edit.score(images).std()) + 1e-9 for edit in self.edits]

    def apply(self, images: Tensor) -> Tensor:
        for edit in self.edits:
            images = edit.apply(images).clamp(0, 1)
        return images

    def apply_control(self, images: Tensor) -> Tensor:
        for edit in self.edits:
            images = edit.apply_control(images).clamp(0, 1)
        return images

    def score(self, images: Tensor) -> Tensor:
        """Return the sum of the components' scores, each in units of its standard deviation."""
        scores = zip(self.edits, self.score_stds, strict=True)
        return torch.stack([edit.score(images) / std for edit, std in scores]).sum(0)


def get_components(edit: Edit) -> list[Edit]:
    return edit.edits if isinstance(edit, Combination) else [edit]


def get_application_order(edit: Edit) -> tuple[bool, float]:
    """Sort shifts first and pastes last, so that nothing is added on top of a donor's values."""
    return edit.region is not None, edit.separation


def combine_best_edits(edits: Sequence[Edit], pair: ClassPair) -> Iterator[Combination]:
    """Yield the best two of `edits` together, and the best three.

    They are ranked by the mean logit margin that they add, since cues that act only together flip
    no prediction alone.
    """
    sources = pair.get_sources(_SELECTION_IMAGE_COUNT)
    margins = {
        edit: pair.compute_margins(edit.apply(sources))
        for edit in edits
        if edit.is_combinable and not any(_is_confounded(edit, other, pair) for other in edits)
    }
    if any((values > 0).all() for values in margins.values()):  # nothing is left to flip
        return
    selected: list[Edit] = []
    pasted = torch.zeros(sources.shape[2:], dtype=torch.bool)
    for edit in sorted(margins, key=lambda edit: -float(margins[edit].mean())):
        if edit.region is not None:
            is_mostly_new = pasted[edit.region].float().mean() < 0.5
            if not is_mostly_new or (pasted | edit.region).float().mean() > _MAX_PASTED_AREA:
                continue
            pasted |= edit.region
        selected.append(edit)
        if len(selected) > 1:
            yield Combination(selected, pair)
        if len(selected) == _MAX_COMPONENTS:
            return


def _is_confounded(edit: Edit, other: Edit, pair: ClassPair) -> bool:
    """Return whether the class gap that `edit` is fitted to is partly due to `other`'s attribute.

    A color cast also changes the saturation, so applying both edits would count it twice.
    """
    return (
        edit.separation < other.separation < math.inf
        and edit.compute_residual_gap(other, pair) < NARROWED_GAP_FRACTION
    )
