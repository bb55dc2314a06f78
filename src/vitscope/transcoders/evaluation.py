"""Can a transcoder stand in for the MLPs, and which layers do the work?

One pass of the original model over a batch gives every layer's codes. From those come the fit and the contributions,
each replacement model's outputs from its window onward, and the ablations of the last MLP's source layers. A batch
gives only sums, which are kept as they are made.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.data.dataset import read_pixels
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.models.identity import hash_modules
from vitscope.models.layers import Layers, choose_window
from vitscope.models.mlps import watch_mlps
from vitscope.models.model import Model
from vitscope.models.passes import data_key
from vitscope.models.requirements import check_finite
from vitscope.runs.keys import digest
from vitscope.runs.records import Record, optional
from vitscope.runs.run import Run
from vitscope.targets.labels import known_classes
from vitscope.tracing.hooks import Hooks
from vitscope.transcoders import contributions
from vitscope.transcoders.cascade import TOKENS, Replacement
from vitscope.transcoders.contributions import Contributions, Fit, Sums
from vitscope.transcoders.layer import KINDS
from vitscope.transcoders.transcoder import Transcoder

CONTROLS = ("mean", "diagonal")


@dataclass(frozen=True, eq=False)
class FitByLayer(Record):
    """The fit on one kind of token.

    layers:  each layer's.
    mean:    the mean of those.
    """

    layers: list[Fit]
    mean: Fit


@dataclass(frozen=True, eq=False)
class Effect(Record):
    """What a change does to a model's outputs, as means over the images.

    output_cosine:  between the changed outputs and the original ones.
    agreement:      how often the top class stays the same. Only for a classifier.
    kl:             KL(original ‖ changed), in nats. Only for a classifier.
    accuracy:       only where the images' labels are among its classes.
    """

    output_cosine: float
    agreement: float | None = optional()
    kl: float | None = optional()
    accuracy: float | None = optional()


@dataclass(frozen=True, eq=False, kw_only=True)
class ReplacementEffect(Effect):
    """The `Effect` of one replacement model.

    window:  the blocks that were replaced, as "7-11", or "none".
    tokens:  "class", "patches" or "all".
    by:      "transcoder", or the control "mean" or "diagonal".
    """

    window: str
    tokens: str
    by: str


class Scores(NamedTuple):
    """As `TranscoderEvaluation` documents them."""

    fit: dict[str, FitByLayer]
    original: Effect
    replacements: list[ReplacementEffect]
    contributions: dict[str, dict[str, Contributions]]
    ablations: dict[str, Effect]
    top_source: list[float]


def stand_ins(transcoder: Transcoder, controls: Sequence[str], diagonal: Transcoder | None) -> dict[str, Transcoder]:
    """By name, what takes the MLPs' place. `diagonal` is that control, if one was trained."""
    named = dict.fromkeys(["transcoder", *controls], transcoder)
    if "diagonal" in controls:
        named["diagonal"] = transcoder.diagonal() if diagonal is None else diagonal
        if any(len(layer.decoders) > 1 for layer in named["diagonal"].values()):
            raise InputError("The diagonal control has decoders that cross layers. Train it with --diagonal.")
    return named


class Evaluator:
    """A replacement model for each window, kind of token and stand-in. No windows or tokens mean the usual ones."""

    def __init__(
        self, model: Model, stand_ins: Mapping[str, Transcoder], windows: Sequence[Layers], tokens: Sequence[str]
    ) -> None:
        self.model, self.stand_ins, self.transcoder = model, stand_ins, stand_ins["transcoder"]
        depth = len(model.blocks)
        chosen = [choose_window(model, window) for window in windows or (range(max(depth - 5, 0), depth), None)]
        tokens = tokens or (TOKENS if model.num_prefix_tokens else ["all"])
        self.replacements: dict[tuple[str, str, str], Replacement] = {}
        for window, kind, (name, stand_in) in product(chosen, tokens, stand_ins.items()):
            blocks = f"{window.start}-{window.stop - 1}" if window else "none"
            self.replacements[blocks, kind, name] = Replacement.of(
                model, stand_in.coders, window, kind, stand_in.key, mean=name == "mean"
            )

    @property
    def classifies(self) -> bool:
        return bool(self.model.labels) and self.model.num_outputs > 1

    def evaluate(self, run: Run, examples: Sequence[Example], batch_size: int, seed: int) -> Scores:
        """A second run in the same folder computes no batch again."""
        journal = run.journal("transcoder", run.folder and self._fingerprint(), seed, lasting=True)
        classes = known_classes(self.model, examples)
        if classes is None and self.classifies and examples[0].label is not None:
            run.say("There is no accuracy, since the model has no output for some of the labels.")

        def batches() -> Iterator[Sums]:
            for start in range(0, len(examples), batch_size):
                batch = examples[start : start + batch_size]
                truth = None if classes is None else classes[start : start + batch_size]
                key = digest(start, data_key(batch, self.model), truth)
                stored = journal.get(key, partial(self._batch, batch, truth, seed + start))
                yield {name: torch.tensor(values, dtype=torch.float64) for name, values in stored.items()}
                advance(len(batch))

        with run.bar("Evaluating", len(examples)) as advance:
            sums = contributions.add_up(batches())
        return self._scores(sums, len(examples), labelled=classes is not None)

    def _fingerprint(self) -> str:
        layers = dict.fromkeys(layer for stand_in in self.stand_ins.values() for layer in stand_in.values())
        changes = [replacement.provenance.change for replacement in self.replacements.values()]
        return digest(self.model.fingerprint(), hash_modules(*layers), changes)

    @torch.no_grad()
    def _batch(self, batch: Sequence[Example], classes: Tensor | None, seed: int) -> dict[str, Any]:
        """The sums over some images, as lists."""
        model, transcoder = self.model, self.transcoder
        pixels, last = read_pixels(batch, model.preprocess), transcoder[len(transcoder) - 1]
        with Hooks() as hooks:
            inputs, outputs = watch_mlps(model, hooks, list(transcoder))
            states = model.hidden_states(pixels, list(transcoder))
        check_finite(model, states, [example.name for example in batch])
        codes = {index: layer.codes(inputs[index]) for index, layer in transcoder.items()}
        original = model.read_out(states[last.index], pixels.shape)
        replaced = [replacement.resume(pixels, states, codes) for replacement in self.replacements.values()]

        read, ablated = model.structure.read_tokens, []
        parts = contributions.parts_of(last, codes, len(pixels))[:, :, :read]
        shares = contributions.shares(parts)[:-1].mean(2).T
        for kept in contributions.selections(shares, torch.Generator().manual_seed(seed)).values():
            guess = (parts[:-1] * kept.T[..., None, None]).sum(0) + parts[-1]
            tokens = states[last.index].to(guess, copy=True)
            tokens[:, :read] += last.gain * (guess - outputs[last.index][:, :read])
            ablated.append(model.read_out(tokens, pixels.shape))

        sums = contributions.measure(transcoder.coders, codes, outputs, model.num_prefix_tokens > 0)
        effects = [_effect(model, original, changed, classes) for changed in (original, *replaced, *ablated)]
        sums["effects"] = torch.stack(effects)
        sums["top_source"] = torch.bincount(shares.argmax(1) + last.sources.start, minlength=len(transcoder))
        return {name: value.tolist() for name, value in sums.items()}

    def _scores(self, sums: Sums, images: int, labelled: bool) -> Scores:
        top_source = (sums.pop("top_source") / images).tolist()
        defined = 4 if labelled else 3 if self.classifies else 1  # how many of an Effect's fields
        original, *effects = (sums.pop("effects")[:, :defined] / images).tolist()
        replaced, ablated = effects[: len(self.replacements)], effects[len(self.replacements) :]
        ablations = contributions.selections(torch.zeros(1, 1), torch.Generator())
        fits = {"all": contributions.fit_scores(sums)}
        if self.model.num_prefix_tokens:
            fits |= {kind: contributions.fit_scores(sums, [place]) for place, kind in enumerate(KINDS)}
        return Scores(
            fit={kind: FitByLayer(layers, _mean_fit(layers)) for kind, layers in fits.items()},
            original=Effect(*original),
            replacements=[
                ReplacementEffect(*effect, window=window, tokens=tokens, by=by)
                for (window, tokens, by), effect in zip(self.replacements, replaced, strict=True)
            ],
            contributions=contributions.matrices(sums),
            ablations={name: Effect(*effect) for name, effect in zip(ablations, ablated, strict=True)},
            top_source=top_source,
        )


def _effect(model: Model, original: Tensor, changed: Tensor, classes: Tensor | None) -> Tensor:
    """Each field of `Effect`, summed over the images."""
    original, changed = original.flatten(1).cpu().double(), changed.flatten(1).cpu().double()
    p, q = (y.clamp_min(1e-30).log() if model.link == "identity" else y for y in (original, changed))
    top = changed.argmax(1)
    cosine = F.cosine_similarity(original, changed).sum()
    agreeing = (top == original.argmax(1)).sum()
    kl = F.kl_div(q.log_softmax(1), p.log_softmax(1), log_target=True, reduction="sum")
    correct = (top == (-1 if classes is None else classes)).sum()
    return torch.stack([cosine, agreeing, kl, correct])


def _mean_fit(layers: Sequence[Fit]) -> Fit:
    return Fit(**{name: fmean(fit[name] for fit in layers) for name in layers[0]})
