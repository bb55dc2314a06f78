"""A feature's id. L9#2371 is feature 2371 of block 9, and both are counted from 0."""

import re
from typing import NamedTuple

from vitscope.errors import InputError

_PATTERN = re.compile(r"\s*L(\d{1,4})#(\d{1,9})\s*", re.IGNORECASE | re.ASCII)


class FeatureId(NamedTuple):
    layer: int
    number: int

    def __str__(self) -> str:
        return f"L{self.layer}#{self.number}"

    @classmethod
    def parse(cls, text: "str | FeatureId") -> "FeatureId":
        if not (match := _PATTERN.fullmatch(str(text))):
            raise InputError(f"{text!r} is not a feature id. Write the feature's block and number, as in L9#2371.")
        return cls(int(match[1]), int(match[2]))


def is_feature_id(value: object) -> bool:
    return isinstance(value, FeatureId) or (isinstance(value, str) and bool(_PATTERN.fullmatch(value)))
