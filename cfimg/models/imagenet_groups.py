"""Names for common groups of ImageNet-1k classes."""

from collections.abc import Sequence

# The groups are disjoint. Members are class indices, or inclusive ranges of them.
_GROUPS = {
    "bear": "294-297",
    "bicycle": "444,671",
    "bird": "7-24,80-100,127-146",
    "boat": "472,554,576,625,814,914",
    "bus": "654,779,874",
    "butterfly": "321-326",
    "car": "407,436,468,511,609,627,656,661,751,817",
    "cat": "281-285",
    "dog": "151-268",
    "elephant": "385,386",
    "fish": "0-6,389-397",
    "fox": "277-280",
    "frog": "30-32",
    "lizard": "38-48",
    "monkey": "370-382",
    "rabbit": "330-332",
    "snake": "52-68",
    "spider": "72-77",
    "truck": "555,569,675,717,734,864,867",
    "turtle": "33-37",
    "wolf": "269-271",
}
_CLASS_COUNT, _IDENTIFYING_CLASSES = 1000, {0: "tench", 281: "tabby", 999: "toilet"}


def get_imagenet_groups(synonyms: Sequence[Sequence[str]]) -> dict[str, list[str]]:
    """Return the members of each named group, or nothing if the classes are not ImageNet-1k's."""
    is_imagenet = len(synonyms) == _CLASS_COUNT and all(
        word in " ".join(synonyms[index]).casefold() for index, word in _IDENTIFYING_CLASSES.items()
    )
    return {name: members.split(",") for name, members in _GROUPS.items() if is_imagenet}
