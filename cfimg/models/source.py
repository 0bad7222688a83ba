"""A model's loader and the metadata that is available before loading."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from cfimg.data.preprocessing import Preprocessing
from cfimg.models.black_box import Model
from cfimg.models.contract import OutputContract


@dataclass(frozen=True)
class ModelSource:
    """A function that loads a model, and the model's optional metadata.

    Attributes:
        mean, std: Normalization statistics for inputs in [0, 1].
        synonyms: The names of each class, the preferred name first.
        shape: The input's (C, H, W), if `preprocessing` is unknown.
        output: The key or index of the scores, if the model returns several values.
        contract: The output semantics that the metadata declares.
    """

    load: Callable[[], Model]
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)
    preprocessing: Preprocessing | None = None
    synonyms: list[list[str]] | None = None
    shape: tuple[int, ...] = ()
    output: str | None = None
    contract: OutputContract = field(default_factory=OutputContract)


def get_display_names(synonyms: Sequence[Sequence[str]]) -> list[str]:
    """Return each class's first name. Duplicates, such as ImageNet's `crane`, get an index."""
    counts = Counter(names[0] for names in synonyms)
    return [
        names[0] if counts[names[0]] == 1 else f"{names[0]} ({index})"
        for index, names in enumerate(synonyms)
    ]
