"""The options of `evaluate` and `diagnose`."""

from dataclasses import dataclass

from vitscope.attribution.config import QuestionConfig
from vitscope.errors import check_choice
from vitscope.runs.config import SampleConfig, option
from vitscope.vlm.question import MAX_TOKENS

FILLS = {"mean": "the mean colour", "blur": "a blurred copy of the image", "donor": "those of another image"}


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(QuestionConfig, SampleConfig):
    steps: int = option(10, "The number of steps in which the occlusion metrics hide the whole image.", minimum=2)
    fill: str | None = option(
        None,
        "What replaces hidden patches: the mean colour (mean), a blurred copy (blur) or another image (donor). "
        "Default: blur if measured-reslrp is among the methods, and otherwise mean.",
    )
    max_tokens: int = MAX_TOKENS  # fixed, so it has no flag

    def __post_init__(self) -> None:
        if self.fill is not None:
            check_choice("fill", self.fill, FILLS)
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class DiagnoseConfig(EvaluateConfig):
    """Each experiment is an evaluation, which takes the inherited options."""

    batch_size: int = option(4, "The number of images in each pass through the model.", minimum=1)
    sweep: bool = option(False, "Also score ResLRP with residual γ values from 0 to 10.")
    channels: bool = option(False, "Also score the γ rule on only the channels that cancel most, or least.")
    ablate: bool = option(False, "Also score ResLRP with each of its rules left out in turn.")
    tiles: bool = False  # fixed, so these have no flags
    checkpoint: bool | None = None
    fill: str | None = None
