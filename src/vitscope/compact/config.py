"""The options of `compact train`, `compact export`, `compact verify` and `compact study`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from vitscope.compact.recipe import CONDITIONS, DEFAULT, PAPER, SEEDS, Recipe
from vitscope.errors import InputError, check_choice
from vitscope.runs.config import Config, SampleConfig, option

# The lowest value that each check of `compact verify` accepts.
LIMITS = {
    "integer_products": 16,  # one for each linear layer
    "agreement": 0.9997,
    "metric_change": -0.005,
    "map_cosine": 0.9999,
    "rank_correlation": 0.99,
    "top_overlap": 0.95,
    "size_reduction": 0.7,
    "speed_over_eager": 1.0,
}


@dataclass(frozen=True, kw_only=True)
class RecipeConfig(Config):
    """The options that training and a study share."""

    shots: int = option(50, "The number of training images per class.", minimum=1)
    epochs: int | None = option(
        None, f"The number of epochs. Default: {DEFAULT.epochs}, or {PAPER.epochs} with --paper.", minimum=1
    )
    paper: bool = option(False, "Use the paper's training protocol instead of our defaults.")
    batch_size: int | None = option(
        None, f"The number of images in each training step. Default: {DEFAULT.batch_size}.", minimum=1
    )
    limit: int | None = option(None, "Score on a random sample of this many test images.", minimum=1)

    @property
    def recipe(self) -> Recipe:
        recipe = PAPER if self.paper else DEFAULT
        return replace(recipe, epochs=self.epochs or recipe.epochs, batch_size=self.batch_size or recipe.batch_size)


@dataclass(frozen=True, kw_only=True)
class CompactTrainingConfig(RecipeConfig):
    condition: str = option(
        "raso",
        "How to train: baseline (FP32, with no evidence map), adam (classification loss only), sum (plus a loss that "
        "improves the evidence map) or raso (as sum, but that loss never works against the classification).",
    )
    seed: int = option(SEEDS[0], "The seed for the choice of images and for the weights.", minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("condition", self.condition, CONDITIONS)


@dataclass(frozen=True, kw_only=True)
class CompactExportConfig(Config):
    signed: bool = option(False, "Use s8×s8 products, as the paper does. They give the same integers, and are slower.")
    adaptive: bool = option(False, "For a --paper model: use the faster u8×s8 on processors where that is exact.")

    def __post_init__(self) -> None:
        if self.signed and self.adaptive:
            raise InputError("--signed and --adaptive cannot be combined. Give one of them.")

    @property
    def arithmetic(self) -> str | None:
        """None leaves the choice to `export`."""
        if self.signed:
            return "s8"
        return "adaptive" if self.adaptive else None


@dataclass(frozen=True, kw_only=True)
class VerificationConfig(SampleConfig):
    """`limits` replaces some of `LIMITS`. Its flag is --at-least."""

    batch_size: int = option(4, "The number of images in each pass through the model.", minimum=1)
    limits: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.limits or ():
            check_choice("check", name, LIMITS)


@dataclass(frozen=True, kw_only=True)
class StudyConfig(RecipeConfig):
    """The flags of the three lists are --seeds, --condition and --method."""

    maps: int = option(16, "The number of test images per run on which heatmaps are scored. 0 skips that.", minimum=0)
    seeds: Sequence[int] = SEEDS
    conditions: Sequence[str] = tuple(CONDITIONS)
    methods: Sequence[str] = ("gated-reslrp", "grad-rollout", "rollout", "input-x-grad", "random")

    def __post_init__(self) -> None:
        super().__post_init__()
        for condition in self.conditions:
            check_choice("condition", condition, CONDITIONS)
        if not self.seeds or not self.conditions:
            raise InputError("A study has no seed or no condition. Give at least one of each.")

    @property
    def distinct_seeds(self) -> list[int]:
        return list(dict.fromkeys(self.seeds))

    @property
    def ordered_conditions(self) -> list[str]:
        return [name for name in CONDITIONS if name in self.conditions]

    def methods_for(self, condition: str) -> list[str]:
        """Return the heatmap methods to score: the evidence if there is any, and `methods` on the last condition."""
        if not self.maps:
            return []
        evidence = [] if condition == "baseline" else ["evidence"]
        return [*evidence, *self.methods] if condition == self.ordered_conditions[-1] else evidence
