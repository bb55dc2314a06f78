"""The options of the `features` commands."""

from collections.abc import Sequence
from dataclasses import dataclass

from vitscope.data.comma_lists import parse_numbers
from vitscope.errors import InputError
from vitscope.runs.config import SampleConfig, option
from vitscope.sparse.config import TrainingConfig, check_k_fits

DEFAULT_MAX_FVU = 0.15
NESTED_METHOD = "chained-2"  # in keys, so that work from another kind of nested training is never taken for this one
_LAYERS = "The blocks, counted from 0, as in 2,6,10 or 8-11."
_STEPS = "The number of training steps, of 2,048 tokens each."
_LIMIT = "Use a random sample of this many images."


@dataclass(frozen=True, kw_only=True)
class FeatureTrainingConfig(TrainingConfig):
    layers: str | int | Sequence[int] | None = option(None, f"{_LAYERS} Default: all.", flag_type=str | None)
    features: int | None = option(
        None, "The number of features in each block. Default: four times its width, or fewer for few images.", minimum=1
    )
    k: int | None = option(
        None,
        "The number of active features on each token. Default: as few as meet --max-fvu, except that nested training "
        "gives the model's last block two thirds of its width.",
        minimum=1,
    )
    steps: int | None = option(None, f"{_STEPS} Default: three passes over the data, or five if not nested.", minimum=1)
    max_fvu: float | None = option(
        None,
        "Choose each block's k so that at most this fraction of the variance is unexplained. Giving it switches "
        f"nesting off, unless you add --nested. Default: {DEFAULT_MAX_FVU}.",
    )
    nested: bool | None = option(
        None,
        "Train for circuits: a few features alone must reconstruct most of each image, and the model must keep its "
        "outputs with all blocks replaced at once. Default: on, unless you give --k or --max-fvu.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.fvu_limit < 1:
            raise InputError(f"max_fvu is {self.max_fvu}. Give a fraction between 0 and 1, such as 0.15.")
        if self.k and self.features:
            check_k_fits(self.k, self.features)

    @property
    def is_nested(self) -> bool:
        return self.k is None and self.max_fvu is None if self.nested is None else self.nested

    @property
    def fvu_limit(self) -> float:
        return DEFAULT_MAX_FVU if self.max_fvu is None else self.max_fvu


@dataclass(frozen=True, kw_only=True)
class SweepConfig(TrainingConfig):
    layers: str | int | Sequence[int] | None = option(None, f"{_LAYERS} Default: the middle one.", flag_type=str | None)
    features: Sequence[int] | None = option(
        None,
        "The numbers of features to try, as in 384,768,1536. Default: one, two and four times the block's width.",
        flag_type=str | None,
        parse=parse_numbers,
    )
    k: Sequence[int] | None = option(
        None,
        "The numbers of active features to try, as in 16,48,144. Default: three values that suit the width.",
        flag_type=str | None,
        parse=parse_numbers,
    )
    steps: int | None = option(None, f"{_STEPS} Default: five passes over the data.", minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(count < 1 for count in (*(self.features or ()), *(self.k or ()))):
            raise InputError("Every value of --features and --k must be 1 or more. Correct them.")


@dataclass(frozen=True, kw_only=True)
class DetectorsConfig(SampleConfig):
    limit: int | None = option(200, _LIMIT, minimum=1)
    layers: str | int | Sequence[int] | None = option(
        None, f"{_LAYERS} Default: all that have features.", flag_type=str | None
    )


@dataclass(frozen=True, kw_only=True)
class AtlasConfig(SampleConfig):
    limit: int | None = option(2000, _LIMIT, minimum=1)
    layers: str | int | Sequence[int] | None = option(
        None, f"{_LAYERS} Default: all that have features.", flag_type=str | None
    )
    name_limit: int | None = option(
        None,
        "With --name-with, name only this many random features and neurons in each block. Default: 16 on a CPU, and "
        "otherwise all.",
        minimum=1,
    )


@dataclass(frozen=True, kw_only=True)
class ImportConfig(SampleConfig):
    limit: int | None = option(200, _LIMIT, minimum=1)
    layer: int | None = option(
        None, "The block whose output a single autoencoder reads. It overrides what the files say.", minimum=0
    )
