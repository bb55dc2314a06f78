"""ImageNet's classes, from the tables that timm ships."""

import re
from functools import cache


@cache
def imagenet_classes() -> dict[str, str]:
    """Synset id to description for the 1,000 classes, in class order."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo("imagenet-1k")
    return {synset: info.label_name_to_description(synset) for synset in info.label_names()}


def is_synset(name: str) -> bool:
    return re.fullmatch(r"n\d{8}", name) is not None


def readable(label: str) -> str:
    """An ImageNet synset id as its description; any other label as it is."""
    return imagenet_classes().get(label, label) if is_synset(label) else label


def short(label: str) -> str:
    """Return the first of an ImageNet class's synonyms. Any other label is kept intact, since its commas may matter."""
    return label.split(",")[0].strip() if "," in label and _first_two(label) in _synonyms() else label


@cache
def _synonyms() -> set[tuple[str, ...]]:
    from timm.data import ImageNetInfo

    return {
        *map(_first_two, ImageNetInfo("imagenet-22k").label_descriptions()),
        *map(_first_two, imagenet_classes().values()),
    }


def _first_two(label: str) -> tuple[str, ...]:
    return tuple(name.strip().replace("_", " ").casefold() for name in label.split(",")[:2])
