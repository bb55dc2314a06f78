"""`AnswerExplanation`: the explanation of a vision-language model's answer."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from vitscope.attribution.answers import AnswerMethod, AnswerPass
from vitscope.attribution.registry import Method
from vitscope.drawing.figures import png_bytes, save_figure
from vitscope.errors import InputError
from vitscope.explanations.answer_drawing import Word, answer_figure, answer_page
from vitscope.explanations.explanation import Explanation, seen_part
from vitscope.metrics.check import Checker
from vitscope.runs.files import write_text
from vitscope.runs.progress import progress_bar
from vitscope.targets.resolving import Target
from vitscope.tracing.geometry import patch_sums
from vitscope.vlm.model import Dialogue
from vitscope.vlm.words import Span, find_span, pieces, words

IMAGE = "[image]"


@dataclass(frozen=True, eq=False, kw_only=True)
class AnswerExplanation(Explanation):
    """Why a model wrote `label`, which is its whole `answer` or a part. `score` is the sum of its tokens' logits.

    relevance:    on the canvas: the photo at the size at which the model sees it, with its tiles put together.
    patches:      summed for each image token.
    prompt:       what the model was asked.
    answer:       its whole answer, of which `answer_tokens` has the text of each token.
    span:         the tokens of the answer that are explained, as (start, stop).
    context:      (text, relevance) for each token before them. The image's tokens are one entry, "[image]".
    image_share:  their share of the magnitude of all tokens' relevance.
    parts:        the same for each token of the span. See also `part` and `words`.
    """

    prompt: str
    answer: str
    span: Span
    answer_tokens: list[str] = field(repr=False)
    context: list[tuple[str, float]] = field(repr=False)
    image_share: float
    parts: Sequence["AnswerExplanation"] = field(default=(), repr=False)
    _tokens: "_Tokens" = field(repr=False)

    def part(self, wanted: str | int | slice) -> "AnswerExplanation":
        """The explanation of a part of the answer. It needs no further pass.

        wanted: a word, several words, a token's index or a slice of tokens.
        """
        return self._tokens.explanation(find_span(self.answer_tokens, wanted))

    @property
    def words(self) -> list["AnswerExplanation"]:
        """One for each word and mark of the part that is explained."""
        start, stop = self.span
        spans = (Span(start + word.start, start + word.stop) for word in words(self.answer_tokens[start:stop]))
        return [self._tokens.explanation(span) for span in spans]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Draw a grid with a heatmap for each word.

        path: the picture's file. With the suffix .html it is a page on which to click the words.
        """
        file = Path(path).expanduser()
        if file.suffix.lower() not in (".html", ".htm"):
            return save_figure(answers_figure([self]), file)
        write_text(file, answers_page([self]))
        return file

    def summary(self) -> dict[str, Any]:
        """Its texts and numbers, and those of each word, as JSON."""
        names = "prompt", "answer", "span", "image_share"
        each = [
            {"text": word.label, "score": word.score, "probability": word.probability, "image_share": word.image_share}
            for word in self.words
        ]
        return super().summary() | {name: getattr(self, name) for name in names} | {"words": each}

    def _repr_png_(self) -> bytes:
        return png_bytes(answers_figure([self]))


def answers_figure(explanations: Sequence[AnswerExplanation], caption: str = "") -> Figure:
    """Explanations of one answer, by any number of methods and for any parts. `caption` follows the prompt."""
    first = explanations[0]
    return answer_figure(first.photo, f"{first.prompt} {caption}".strip(), _by_method(explanations))


def answers_page(explanations: Sequence[AnswerExplanation]) -> str:
    first = explanations[0]
    return answer_page(first.photo, first.prompt, first.answer_tokens, _by_method(explanations))


def _by_method(explanations: Sequence[AnswerExplanation]) -> list[list[Word]]:
    methods = dict.fromkeys(e.method for e in explanations)
    return [_shown([e for e in explanations if e.method == method]) for method in methods]


def _shown(explanations: Sequence[AnswerExplanation]) -> list[Word]:
    by_span = {part.span: part for e in explanations for part in (e, *e.words)}
    by_span |= {e.span: e for e in explanations}  # these carry the checks
    return [
        Word(e.span, e.label, e.method, e.relevance.numpy(), e.probability or 0.0, e.image_share, e.context, e.check)
        for e in by_span.values()
    ]


def explain_answer(
    model: Dialogue, targets: Sequence[Target], method: Method, progress: bool, checker: Checker | None = None
) -> list[AnswerExplanation]:
    """One explanation for each target. A token is explained once, however many of them hold it."""
    spans = [Span(*target.span or (0, model.num_outputs)) for target in targets]
    indices = sorted({index for span in spans for index in range(*span)})
    if not isinstance(method.run, AnswerMethod):
        raise InputError(f"{method.name} says nothing about an answer. Use it in evaluate, as the chance level.")
    tokens = _Tokens(model, method.name)
    with progress_bar("Explaining the answer", len(indices), progress) as advance:
        run = AnswerPass(model, model.pixels, method.run)
        tokens.scores, tokens.probabilities = run.scores.detach().cpu(), run.probabilities.cpu()
        for index, relevance in zip(indices, run.relevances([[index] for index in indices]), strict=True):
            tokens.maps[index], tokens.inputs[index] = relevance.pixels.cpu(), relevance.tokens.cpu()
            advance(1)
    explanations = [tokens.explanation(span) for span in spans]
    if checker is None:
        return explanations
    return [replace(e, check=checker(e.relevance, Target(span=e.span), e.score)) for e in explanations]


class _Tokens:
    """Each explained token's relevance. That of a span is the sum over its tokens. It does not hold the model."""

    scores: Tensor
    probabilities: Tensor

    def __init__(self, model: Dialogue, method: str) -> None:
        self.maps: dict[int, Tensor] = {}
        self.inputs: dict[int, Tensor] = {}
        self.patch, self.is_image, self.prompt_length = (
            model.structure.patch,
            model.is_image.cpu(),
            len(model.prompt_ids),
        )
        places = self.is_image.nonzero()
        self.image = slice(int(places[0]), int(places[-1]) + 1)  # with the tokens that separate its tiles
        before, after = (
            pieces(ids, model.processor.tokenizer)
            for ids in (model.prompt_ids[: self.image.start], model.prompt_ids[self.image.stop :])
        )
        self.texts = [*before, IMAGE, *after, *model.labels]
        box = model.preprocess.box(model.photo)
        self.common: dict[str, Any] = {
            "method": method,
            "image": model.preprocess.restore(model.pixels),
            "index": None,
            "box": box,
            "photo": seen_part(model.photo, box),
            "prompt": model.prompt,
            "answer": model.answer,
            "answer_tokens": model.labels,
        }

    def explanation(self, span: Span, with_parts: bool = True) -> AnswerExplanation:
        indices = range(*span)
        label = "".join(self.common["answer_tokens"][slice(*span)]).strip()
        if not all(index in self.maps for index in indices):
            raise InputError(f"{label!r} lies outside the part that was explained. Explain the whole answer.")
        relevance = self.maps[span.start] if len(indices) == 1 else sum(self.maps[index] for index in indices)
        assert isinstance(relevance, Tensor)
        read = torch.stack([self.inputs[index] for index in indices]).sum(0)[: self.prompt_length + span.stop - 1]
        merged = torch.cat([read[: self.image.start], read[self.image].sum()[None], read[self.image.stop :]])
        sizes = read.abs()
        return AnswerExplanation(
            relevance=relevance,
            patches=patch_sums(relevance, self.patch),
            label=label,
            score=self.scores[slice(*span)].sum().item(),
            probability=self.probabilities[slice(*span)].prod().item(),
            span=span,
            context=list(zip(self.texts, merged.tolist(), strict=False)),
            image_share=(sizes[self.is_image[: len(read)]].sum() / sizes.sum()).nan_to_num().item(),
            parts=[self.explanation(Span(i, i + 1), False) for i in indices] if with_parts else (),
            _tokens=self,
            **self.common,
        )
