"""The options of `explain` and `occlude`."""

from collections.abc import Iterable
from dataclasses import dataclass

from vitscope.attribution.config import QuestionConfig
from vitscope.errors import InputError
from vitscope.runs.config import BatchConfig, SampleConfig, option

GPU_BATCH = 16  # the largest default. Main memory holds up to three batches of photos, at their full size.


@dataclass(frozen=True, kw_only=True)
class ExplainConfig(QuestionConfig, BatchConfig):
    """For `vitscope.explain`."""

    seed: int = option(0, "The seed for methods and checks that draw at random, and for ties.", minimum=0)
    layer: int | None = option(None, "Map the relevance of the tokens after this block, counted from 0.")
    check: bool | None = option(
        None, "Test each heatmap by hiding its most relevant half, and other halves. Default: for one image."
    )


@dataclass(frozen=True, kw_only=True)
class GalleryConfig(SampleConfig, ExplainConfig):
    """For the command `explain`, which writes a picture for each image."""

    batch_size: int = 4  # the command has a flag of its own, whose default depends on the model
    save_raw: bool = option(False, "Also write each picture's arrays, as an .npz file.")
    only: str | None = option(
        None, "With labelled data, 'wrong' keeps only the wrong predictions, and 'right' only the correct ones."
    )


@dataclass(frozen=True, kw_only=True)
class OccludeConfig(ExplainConfig):
    """For `occlude`. The inherited options are those of the heatmap that ranks the patches."""

    layer: int | None = None
    check: bool | None = False
    checkpoint: bool | None = None
    patches: str | Iterable[int] | None = option(
        None, "The patches to hide, counted row by row from 0, such as 3-7,12.", flag_type=str | None
    )
    top: int | None = option(None, "Instead of --patches, hide this many of the most relevant patches.", minimum=0)
    steps: int | None = option(None, "Plot the score as more and more is hidden, in this many steps.", minimum=2)

    def __post_init__(self) -> None:
        if self.patches is None and self.top is None and self.steps is None:
            raise InputError("There is nothing to hide. Give --patches 3-7,12 or --top 20, or --steps for a curve.")
        if self.patches is not None and self.top is not None:
            raise InputError("--patches and --top both choose the patches to hide. Give only one of them.")
        super().__post_init__()
