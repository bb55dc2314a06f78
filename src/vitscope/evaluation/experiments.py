"""The experiments of the ResLRP paper (Berend et al., arXiv 2609.17152). Each is a set of methods to score by SRG."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from vitscope.attribution.base import Attribution, Request, times_input
from vitscope.attribution.lrp import ruled_pass
from vitscope.attribution.registry import Method, MethodLike
from vitscope.data.dataset import sample
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.evaluation.cancellation import Sums, channel_gammas
from vitscope.evaluation.config import DiagnoseConfig
from vitscope.rules.mode import Rules
from vitscope.rules.recipe import ATTNLRP, RESLRP
from vitscope.runs.keys import digest

SWEEP = {f"γ = {gamma}": replace(RESLRP, residual_gamma=gamma) for gamma in (0, 0.1, 0.5, 1, 2, 10)}
ABLATIONS = {
    "reslrp": RESLRP,
    "no residual rule": ATTNLRP,
    "no attention rule": replace(RESLRP, attention="plain", language_attention="plain"),
    "no norm rule": replace(RESLRP, norm=False),
}
CHANNELS = {"top 0.5% by C": (0.995, 1.0), "top 25% by C": (0.75, 1.0), "lowest 75% by C": (0.0, 0.75)}


class Experiment(NamedTuple):
    methods: Mapping[str, MethodLike]
    examples: list[Example]


class Split(NamedTuple):
    """The channels are ranked on some images, and that choice of channels is scored on the others."""

    ranking: list[Example]
    scoring: list[Example]


def split_images(examples: list[Example], config: DiagnoseConfig) -> Split:
    """Two random halves for the channel experiment. Without that experiment, no image is held out."""
    if not config.channels:
        return Split(examples, [])
    if len(examples) < 2:
        raise InputError("--channels ranks channels on some images and scores them on others. Give two images or more.")
    ranking = sample(examples, len(examples) // 2, config.seed)
    ranked_on = set(map(id, ranking))
    return Split(ranking, [example for example in examples if id(example) not in ranked_on])


def choose_experiments(
    config: DiagnoseConfig, examples: list[Example], split: Split, sums: list[Sums]
) -> dict[str, Experiment]:
    """The experiments that the config asks for, by name. `sums` were measured on `split.ranking`."""
    experiments = {}
    if config.sweep:
        experiments["sweep"] = Experiment(SWEEP, examples)
    if config.channels:
        chosen = {name: _on_channels(channel_gammas(sums, *quantiles)) for name, quantiles in CHANNELS.items()}
        experiments["channels"] = Experiment({"no channel": ATTNLRP, **chosen, "every channel": RESLRP}, split.scoring)
    if config.ablate:
        experiments["ablate"] = Experiment(ABLATIONS, examples)
    return experiments


def _on_channels(gammas: dict[int, Tensor]) -> Method:
    """AttnLRP, with a residual γ for each channel of each addition."""

    def run(request: Request) -> Attribution:
        on_device = {index: gamma.to(request.model.device) for index, gamma in gammas.items()}
        rules = Rules(request.model, ATTNLRP, on_device)
        return times_input(request, ruled_pass(request, rules), rules)

    return Method(f"channels {digest(*gammas.values())}", run)
