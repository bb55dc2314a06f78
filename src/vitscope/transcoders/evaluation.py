"""Scoring a transcoder: can it replace the MLPs, and which blocks' features contribute to each MLP's output?

One pass of the original model over a batch gives the codes of every block. They give the fit, the contributions, each
replacement model's outputs from its window onward, and the ablations of the last MLP's source blocks. Each batch is
reduced to sums, which are written to a journal at once, so that a stopped run can resume.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.data.dataset import read_pixels
from vitscope.data.example import Example
from vitscope.data.image_keys import images_stamp
from vitscope.data.listing import check_no_doubts
from vitscope.errors import InputError
from vitscope.models.identity import hash_modules
from vitscope.models.layers import choose_window
from vitscope.models.mlps import watch_mlps
from vitscope.models.model import Model
from vitscope.models.requirements import check_finite
from vitscope.runs.keys import digest
from vitscope.runs.run import Run
from vitscope.targets.labels import known_classes
from vitscope.tracing.hooks import Hooks
from vitscope.transcoders import contributions
from vitscope.transcoders.cascade import TOKENS, Replacement
from vitscope.transcoders.config import TranscoderEvaluationConfig
from vitscope.transcoders.contributions import Fit, Sums
from vitscope.transcoders.evaluation_result import Effect, FitByLayer, ReplacementEffect, TranscoderEvaluation
from vitscope.transcoders.layer import KINDS
from vitscope.transcoders.transcoder import Transcoder


def _substitutes(transcoder: Transcoder, controls: Sequence[str], diagonal: Transcoder | None) -> dict[str, Transcoder]:
    """What replaces the MLPs, by name. The mean control uses the means that the transcoder holds."""
    named = dict.fromkeys(["transcoder", *controls], transcoder)
    if "diagonal" in controls:
        named["diagonal"] = transcoder.diagonal() if diagonal is None else diagonal
        if any(len(layer.decoders) > 1 for layer in named["diagonal"].values()):
            raise InputError(
                "The transcoder for the diagonal control has cross-layer decoders. Train it with --diagonal."
            )
    return named


class Evaluator:
    """Holds a replacement model for each window and kind of token, with the transcoder and with each control.

    `diagonal` is a transcoder that was trained for the diagonal control, if there is one.
    """

    def __init__(
        self, model: Model, transcoder: Transcoder, diagonal: Transcoder | None, config: TranscoderEvaluationConfig
    ) -> None:
        self.model, self.transcoder, self.config = model, transcoder, config
        self.substitutes = _substitutes(transcoder, config.controls, diagonal)
        self.diagonal_control = "masked" if diagonal is None else "trained"
        depth = len(model.blocks)
        last_five_and_all = range(max(depth - 5, 0), depth), None
        windows = [choose_window(model, window) for window in config.windows or last_five_and_all]
        tokens = config.tokens or (TOKENS if model.num_prefix_tokens else ["all"])
        self.replacements: dict[tuple[str, str, str], Replacement] = {}
        for window, kind, (name, substitute) in product(windows, tokens, self.substitutes.items()):
            blocks = f"{window.start}-{window.stop - 1}" if window else "none"
            self.replacements[blocks, kind, name] = Replacement.of(
                model, substitute.coders, window, kind, substitute.key, mean=name == "mean"
            )

    @property
    def classifies(self) -> bool:
        return bool(self.model.labels) and self.model.num_outputs > 1

    def evaluate(self, run: Run, examples: Sequence[Example]) -> TranscoderEvaluation:
        """Score the images. A second run in the same folder reuses the batches of the first."""
        batch_size, seed = self.config.batch_size, self.config.seed
        journal = run.journal("transcoder", run.folder and self._fingerprint(), seed, lasting=True)
        if self.classifies:
            check_no_doubts(examples)
        classes = known_classes(self.model, examples)
        if classes is None and self.classifies and examples[0].label is not None:
            run.say("Accuracy is not reported, because some of the labels are not among the model's classes.")

        def batches() -> Iterator[Sums]:
            for start in range(0, len(examples), batch_size):
                batch = examples[start : start + batch_size]
                truth = None if classes is None else classes[start : start + batch_size]
                key = digest(start, images_stamp(batch, self.model.preprocess), truth)
                stored = journal.get(key, partial(self._batch, batch, truth, seed + start))
                yield {name: torch.tensor(values, dtype=torch.float64) for name, values in stored.items()}
                advance(len(batch))

        with run.bar("Evaluating", len(examples)) as advance:
            sums = contributions.add_up(batches())
        return self._result(sums, len(examples), labelled=classes is not None)

    def _fingerprint(self) -> str:
        layers = dict.fromkeys(layer for substitute in self.substitutes.values() for layer in substitute.values())
        changes = [replacement.provenance.change for replacement in self.replacements.values()]
        return digest(self.model.fingerprint(), hash_modules(*layers), changes)

    @torch.no_grad()
    def _batch(self, batch: Sequence[Example], classes: Tensor | None, seed: int) -> dict[str, Any]:
        """The sums over one batch of images, as lists for the journal."""
        model, transcoder = self.model, self.transcoder
        pixels, last = read_pixels(batch, model.preprocess), transcoder[len(transcoder) - 1]
        with Hooks() as hooks:
            inputs, outputs = watch_mlps(model, hooks, list(transcoder))
            states = model.hidden_states(pixels, list(transcoder))
        check_finite(model, states, [example.name for example in batch])
        codes = {index: layer.codes(inputs[index]) for index, layer in transcoder.items()}
        original = model.read_out(states[last.index], pixels.shape)
        replaced = [replacement.resume(pixels, states, codes) for replacement in self.replacements.values()]

        read, ablated = model.structure.read_among(states[last.index].shape[1]), []
        parts = contributions.parts_of(last, codes, len(pixels))[:, :, read]  # (sources + 1, images, tokens, width)
        shares = contributions.shares(parts)[:-1].mean(2).T  # (images, sources)
        for kept in contributions.ablation_masks(shares, torch.Generator().manual_seed(seed)).values():
            prediction = (parts[:-1] * kept.T[..., None, None]).sum(0) + parts[-1]
            tokens = states[last.index].to(prediction, copy=True)
            tokens[:, read] += last.gain * (prediction - outputs[last.index][:, read])
            ablated.append(model.read_out(tokens, pixels.shape))

        sums = contributions.batch_sums(transcoder.coders, codes, outputs, model.num_prefix_tokens > 0)
        effects = [_effect(model, original, changed, classes) for changed in (original, *replaced, *ablated)]
        sums["effects"] = torch.stack(effects)
        sums["top_source"] = torch.bincount(shares.argmax(1) + last.sources.start, minlength=len(transcoder))
        return {name: value.tolist() for name, value in sums.items()}

    def _result(self, sums: Sums, images: int, labelled: bool) -> TranscoderEvaluation:
        top_source = (sums.pop("top_source") / images).tolist()
        defined = 4 if labelled else 3 if self.classifies else 1  # the number of an Effect's fields that apply
        original, *effects = (sums.pop("effects")[:, :defined] / images).tolist()
        replaced, ablated = effects[: len(self.replacements)], effects[len(self.replacements) :]
        ablations = contributions.ablation_masks(torch.zeros(1, 1), torch.Generator())
        fits = {"all": contributions.fit_scores(sums)}
        if self.model.num_prefix_tokens:
            fits |= {kind: contributions.fit_scores(sums, [place]) for place, kind in enumerate(KINDS)}
        first = self.transcoder[0]
        return TranscoderEvaluation(
            model=self.model.name,
            images=images,
            transcoder={"features": first.features, "k": first.k, **self.transcoder.details},
            fit={kind: FitByLayer(layers, _mean_fit(layers)) for kind, layers in fits.items()},
            original=Effect(*original),
            replacements=[
                ReplacementEffect(*effect, window=window, tokens=tokens, by=by)
                for (window, tokens, by), effect in zip(self.replacements, replaced, strict=True)
            ],
            contributions=contributions.matrices(sums),
            ablations={name: Effect(*effect) for name, effect in zip(ablations, ablated, strict=True)},
            top_source=top_source,
            diagonal_control=self.diagonal_control,
        )


def _effect(model: Model, original: Tensor, changed: Tensor, classes: Tensor | None) -> Tensor:
    """(4,): each field of `Effect`, summed over the images."""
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
