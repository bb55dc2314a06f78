"""The options of the `transcoder` commands."""

from collections.abc import Sequence
from dataclasses import dataclass

from vitscope.data.comma_lists import parse_names
from vitscope.errors import check_choice
from vitscope.runs.config import SampleConfig, option
from vitscope.sparse.config import TrainingConfig

ACTIVATIONS = ("relu-topk", "abs-topk", "jumprelu")
CONTROLS = ("mean", "diagonal")


@dataclass(frozen=True, kw_only=True)
class TranscoderTrainingConfig(TrainingConfig):
    activation: str = option("relu-topk", "The features' activation function: relu-topk, abs-topk or jumprelu.")
    features: int | None = option(
        None, "The number of features in each block. Default: eight times the width.", minimum=1
    )
    k: int | None = option(
        None, "The number of active features on each token. Default: a third of the width, up to 128.", minimum=1
    )
    steps: int | None = option(
        None, "The number of training steps, of 1,024 tokens each. Default: 1.5 passes over the data.", minimum=1
    )
    class_weight: int = option(8, "Train on the class token this many times as often as on a patch.", minimum=1)
    diagonal: bool = option(False, "Train a control, in which a block's features predict only that block's MLP.")
    from_neurons: bool = option(True, "Initialise up to half of the features from the MLP's own neurons.")

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, ACTIVATIONS)
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class TranscoderEvaluationConfig(SampleConfig):
    """The flags for `windows` and `controls` have forms of their own, so the command declares them."""

    batch_size: int = option(4, "The number of images in each pass through the model.", minimum=1)
    tokens: Sequence[str] | None = option(
        None,
        "The tokens on which the MLPs are replaced: class, patches or all. It may be repeated. Default: each in turn.",
        flag_type=list[str] | None,
        parse=parse_names,
    )
    windows: Sequence[str | int | Sequence[int] | None] | None = None
    controls: Sequence[str] = CONTROLS

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.controls:
            check_choice("control", name, CONTROLS)


@dataclass(frozen=True, kw_only=True)
class InspectionConfig(SampleConfig):
    limit: int | None = option(500, "Use a random sample of this many images of --data.", minimum=1)
    tokens: str = option("all", "The tokens whose activations are compared between images: class, patches or all.")
    top: int = option(20, "The number of features to list.", minimum=1)
    neighbours: int = option(5, "The number of most similar images to list for each block.", minimum=1)
