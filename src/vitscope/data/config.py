"""The options of `sample-data`."""

from dataclasses import dataclass

from vitscope.errors import InputError
from vitscope.runs.config import Config, option

MOST_IMAGES = 2000  # for each class; the images are held in memory until all are drawn


def _limited(flag: str, count: int) -> int:
    if count > MOST_IMAGES:
        raise InputError(f"{flag} is {count}. Give at most {MOST_IMAGES}.")
    return count


@dataclass(frozen=True, kw_only=True)
class SampleDataConfig(Config):
    count: int = option(
        24, f"The number of training images of each class, at most {MOST_IMAGES}.", minimum=1, parse=_limited
    )
    seed: int = option(0, "Another seed draws other images.", minimum=0)
