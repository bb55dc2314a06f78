"""The parts of a data set, under the many names that people give them."""

import re
from collections.abc import Collection

from vitscope.data.listing import some
from vitscope.data.spelling import spelling_key
from vitscope.errors import InputError

ALL = "all"
_PATTERNS = {"train": "train(ing)?", "val": "val(id(ation)?)?|dev", "test": "test(ing)?"}
_AFFIX = "(seg|set|split|data(set)?|images?|imgs?)"


def standard_split(name: str) -> str | None:
    """Return "train", "val" or "test" for a name such as Training or test_images, or None."""
    for split, pattern in _PATTERNS.items():
        if re.fullmatch(rf"({_AFFIX}[ _-])?({pattern})([ _-]?{_AFFIX})?", spelling_key(name)):
            return split
    return None


def choose_splits(where: object, present: Collection[str], asked: str | None, usual: str) -> list[str]:
    """Return the splits to read. The user's `asked` must exist. If the command's `usual` does not, another is used."""
    if asked is not None:
        if chosen := [name for name in present if asked == ALL or _key(name) == _key(asked)]:
            return chosen
        if asked != ALL:
            remedy = f"Give --split one of {some(present)}." if present else "Leave --split out."
            raise InputError(f"{where} has no split {asked!r}. {remedy}")
    for split in (_key(usual), *(("test", "val") if usual == "train" else ("val", "test")), "train"):
        if chosen := [name for name in present if _key(name) == split]:
            return chosen
    return list(present)


def split_notes(present: Collection[str], chosen: Collection[str]) -> list[str]:
    if others := [name or "(empty)" for name in present if name not in chosen]:
        return [f"Split: {some(chosen)}; use --split for {some(others)} or {ALL}."]
    return [f"Splits: all of {some(present)}; use --split to choose one."] if len(present) > 1 else []


def _key(name: str) -> str:
    return standard_split(name) or spelling_key(name)
