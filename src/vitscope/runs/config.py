"""`Config`: the options of one job. Each is declared once, with its default, its help text and its lowest value.

    @dataclass(frozen=True, kw_only=True)
    class ProbeConfig(SampleConfig):
        multi_label: bool = option(False, "Fit a yes or no for each label.")

The command line makes its flags from these fields (`cli.options.takes`). A public function takes its defaults from
them, builds the config, and hands that to its subject. A config's file imports no torch, so that `--help` is quick.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from vitscope.errors import InputError

T = TypeVar("T")


class OptionInfo(NamedTuple):
    """What is known of an option besides its type and its default.

    Attributes:
        help: A sentence or two for `--help`.
        minimum: The lowest value allowed. None always passes.
        flag_type: The type of the flag, if it is not the field's.
        parse: Turns the flag's value into the field's. It is given the flag's name too, for its error messages.
        panel: The heading under which `--help` lists the flag.
    """

    help: str
    minimum: int | None = None
    flag_type: Any = None
    parse: Callable[[str, Any], Any] | None = None
    panel: str | None = None


def option(
    default: T,
    help: str,
    *,
    minimum: int | None = None,
    flag_type: Any = None,
    parse: Callable[[str, Any], Any] | None = None,
    panel: str | None = None,
) -> T:
    """A field of a `Config` that is also a flag. See `OptionInfo`."""
    return field(default=default, metadata={"option": OptionInfo(help, minimum, flag_type, parse, panel)})


@dataclass(frozen=True, kw_only=True)
class Config:
    """A subclass that checks its options against each other extends `__post_init__`."""

    def __post_init__(self) -> None:
        for entry in fields(self):
            value, info = getattr(self, entry.name), entry.metadata.get("option")
            if info and info.minimum is not None and value is not None and value < info.minimum:
                raise InputError(f"{entry.name} is {value}. Give {info.minimum} or more.")


@dataclass(frozen=True, kw_only=True)
class BatchConfig(Config):
    """For a job that runs a model."""

    batch_size: int = option(8, "The number of images in each pass through the model.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class SampleConfig(BatchConfig):
    """For a job that runs a model over a data set, or over a sample of it."""

    limit: int | None = option(None, "Use a random sample of this many images.", minimum=1)
    seed: int = option(0, "The seed for that sample, and for everything else that is drawn at random.", minimum=0)
