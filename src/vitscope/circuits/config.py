"""The options of `circuit`, `circuit-eval` and `shortcuts`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from vitscope.errors import InputError, check_choice
from vitscope.runs.config import Config, option

Discovery = Literal["edges", "nodes", "random"]
Units = Literal["features", "neurons"]


@dataclass(frozen=True, kw_only=True)
class LayersConfig(Config):
    layers: str | int | Sequence[int] | None = option(
        None, "The blocks to use, counted from 0: 2,6,10 or 8-11. Default: all with features.", flag_type=str | None
    )


@dataclass(frozen=True, kw_only=True)
class DiscoveryConfig(Config):
    """How the nodes of a circuit are chosen."""

    discovery: Discovery = option(
        "edges",
        "Which nodes to keep. edges: those that feed the next block's kept nodes most. nodes: the most important "
        "ones. random: random ones, as a control.",
        flag_type=str,
    )
    units: Units = option(
        "features", "What the nodes are: features, or neurons (the channels of the residual stream).", flag_type=str
    )
    plain_gradients: bool = option(False, "Use ordinary gradients in place of LibraGrad's.")
    pass_through: bool = option(False, "Let gradients flow back through the error nodes too.")
    integrated: bool = option(
        True,
        "Rank each node by its estimated effect at two points: in the full model, and with most other features "
        "switched off. --no-integrated uses only the first.",
    )
    seed: int = option(0, "The seed for random discovery and for sampling images.", minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("kind of units", self.units, get_args(Units))
        check_choice("discovery", self.discovery, get_args(Discovery))


@dataclass(frozen=True, kw_only=True)
class CircuitConfig(DiscoveryConfig, LayersConfig):
    nodes: int = option(10, "The number of nodes to keep in each block.", minimum=1)
    explain: float | None = option(
        None, "In place of --nodes, search for the smallest circuit with this faithfulness, such as 0.8."
    )
    flat_baseline: bool | None = option(
        None, "Use one baseline for all patches. Default: only if the target is a position detector."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.explain is not None and not 0 < self.explain <= 1:
            raise InputError(f"explain is {self.explain}. Give a faithfulness above 0 and up to 1, such as 0.8.")


# The ways of finding a circuit that `circuit-eval` can compare.
METHODS = {
    "edges": DiscoveryConfig(),
    "nodes": DiscoveryConfig(discovery="nodes"),
    "edges-plain": DiscoveryConfig(plain_gradients=True),
    "nodes-plain": DiscoveryConfig(discovery="nodes", plain_gradients=True),
    "edges-pass-through": DiscoveryConfig(pass_through=True),
    "edges-unintegrated": DiscoveryConfig(integrated=False),
    "neurons": DiscoveryConfig(units="neurons"),
    "random": DiscoveryConfig(discovery="random"),
}


@dataclass(frozen=True, kw_only=True)
class CircuitEvalConfig(LayersConfig):
    """`methods` are keys of METHODS. `sizes` are numbers of nodes per block, in ascending order."""

    methods: Sequence[str] = ("edges", "nodes", "edges-plain", "neurons", "random")
    sizes: Sequence[int] = (4, 16, 64, 256)
    published: bool = option(
        True, "Also score ten sizes from 0.1% to all of the features, following Kim et al. This doubles the time."
    )
    limit: int | None = option(None, "Use a random sample of this many images.", minimum=1)
    seed: int = option(0, "The seed for that sample, and for random circuits.", minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.sizes or self.sizes[0] < 1 or not self.methods:
            raise InputError("There is nothing to score. Give at least one method, and sizes of 1 or more.")
        for name in self.methods:
            check_choice("method", name, METHODS)


@dataclass(frozen=True, kw_only=True)
class ShortcutsConfig(LayersConfig):
    top: int = option(10, "The number of features to list for each class.", minimum=1)
    suggest: int = option(200, "If the data have groups, the most features to suggest in remove.txt.", minimum=1)
    limit: int | None = option(None, "Use a random sample of this many images.", minimum=1)
    seed: int = option(0, "The seed for that sample.", minimum=0)
