"""`AnswerExplanation`: the explanation of a vision-language model's answer."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from vitscope.attribution.answers import TokenRelevance
from vitscope.drawing.figures import png_bytes, save_figure
from vitscope.errors import InputError
from vitscope.explanations.answer_drawing import Word, answer_figure, answer_page
from vitscope.explanations.explanation import Explanation, seen_part
from vitscope.runs.files import write_text
from vitscope.runs.records import Record
from vitscope.runs.saving import saving
from vitscope.tracing.geometry import patch_sums
from vitscope.vlm.model import Dialogue
from vitscope.vlm.words import Span, find_span, pieces, words

IMAGE = "[image]"


@dataclass(frozen=True, eq=False)
class SpanScores(Record):
    """The numbers of one word of an answer, or of any span of its tokens. See `AnswerExplanation` for their meaning."""

    text: str
    score: float
    probability: float
    image_share: float
    candidate: str | None


@dataclass(frozen=True, eq=False, kw_only=True)
class AnswerExplanation(Explanation):
    """A heatmap of why a vision-language model wrote its answer, or a part of it.

    Attributes:
        label: The text that is explained, which is the whole answer or a part.
        score: The sum of the logits of its tokens.
        relevance: The heatmap on the canvas, which is the photo as the model saw it, with its tiles put together.
        patches: The relevance summed over each image token.
        candidate: Which heatmap the default method kept for its tokens: "gated", "ungated" or "gated and ungated".
        prompt: What the model was asked.
        answer: The whole answer.
        span: The tokens of the answer that are explained, as (start, stop).
        answer_tokens: The text of each token of the answer.
        context: (text, relevance) for each token that the model had read. The image's tokens are one entry, "[image]".
        image_share: The share of the absolute relevance of all tokens that falls on the image's tokens.
        parts: An explanation for each token of the span. See also `part` and `words`.
    """

    prompt: str
    answer: str
    span: Span
    answer_tokens: list[str] = field(repr=False)
    context: list[tuple[str, float]] = field(repr=False)
    image_share: float
    parts: Sequence["AnswerExplanation"] = field(default=(), repr=False)
    _tokens: "ExplainedTokens" = field(repr=False)

    def part(self, wanted: str | int | slice) -> "AnswerExplanation":
        """Pick out a part of the answer. The model is not run again.

        Args:
            wanted: A word, several words, a token's index or a slice of tokens.

        Returns:
            The explanation of that part.
        """
        return self._tokens.explanation(find_span(self.answer_tokens, wanted))

    @property
    def words(self) -> list["AnswerExplanation"]:
        """An explanation for each word and punctuation mark of the explained text."""
        return [self._tokens.explanation(span) for span in self._word_spans()]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Draw a grid with a heatmap for each word.

        Args:
            path: The file to write. With the suffix .html, it is a page on which you can click the words.

        Returns:
            The path of that file.
        """
        file = Path(path).expanduser()
        if file.suffix.lower() not in (".html", ".htm"):
            return save_figure(answers_figure([self]), file)
        with saving():
            write_text(file, answers_page([self]))
        return file

    def summary(self) -> dict[str, Any]:
        """Return the texts and numbers, with those of each word, as a dict that `json.dumps` takes."""
        of_answer = {name: getattr(self, name) for name in ("prompt", "answer", "span", "image_share")}
        by_word = [dict(self._tokens.scores_of(span)) for span in self._word_spans()]
        return super().summary() | of_answer | {"words": by_word}

    def _word_spans(self) -> list[Span]:
        start, stop = self.span
        return [Span(start + word.start, start + word.stop) for word in words(self.answer_tokens[start:stop])]

    def _repr_png_(self) -> bytes:
        return png_bytes(answers_figure([self]))


def answers_figure(explanations: Sequence[AnswerExplanation], caption: str = "") -> Figure:
    """Draw explanations of one answer, by any methods and of any parts. `caption` follows the prompt in the title."""
    first = explanations[0]
    return answer_figure(first.photo, f"{first.prompt} {caption}".strip(), _by_method(explanations))


def answers_page(explanations: Sequence[AnswerExplanation]) -> str:
    first = explanations[0]
    return answer_page(first.photo, first.prompt, first.answer_tokens, _by_method(explanations))


def _by_method(explanations: Sequence[AnswerExplanation]) -> list[list[Word]]:
    methods = dict.fromkeys(e.method for e in explanations)
    return [_words_to_draw([e for e in explanations if e.method == method]) for method in methods]


def _words_to_draw(explanations: Sequence[AnswerExplanation]) -> list[Word]:
    by_span = {part.span: part for e in explanations for part in (e, *e.words)}
    by_span |= {e.span: e for e in explanations}  # only these carry checks
    return [
        Word(
            e.span,
            e.label,
            e.method,
            e.candidate,
            e.relevance.numpy(),
            e.probability or 0.0,
            e.image_share,
            e.context,
            e.check,
        )
        for e in by_span.values()
    ]


class ExplainedTokens:
    """The relevance of each explained token of one answer, from which the explanation of any span is summed.

    It keeps no reference to the model.

    Args:
        model: The dialogue that was explained.
        method: The name of the method.
        logits: The logit of each token of the answer.
        probabilities: The probability of each token of the answer.
        relevances: For each token that was explained, by its index, the relevance on the CPU.
    """

    def __init__(
        self,
        model: Dialogue,
        method: str,
        logits: Tensor,
        probabilities: Tensor,
        relevances: Mapping[int, TokenRelevance],
    ) -> None:
        self.logits, self.probabilities, self.relevances = logits, probabilities, relevances
        self.patch = model.structure.patch
        self.prompt_length = len(model.prompt_ids)
        self.is_image = model.is_image.cpu()
        places = self.is_image.nonzero()
        self.image = slice(int(places[0]), int(places[-1]) + 1)  # includes the tokens that separate the tiles
        before = pieces(model.prompt_ids[: self.image.start], model.processor.tokenizer)
        after = pieces(model.prompt_ids[self.image.stop :], model.processor.tokenizer)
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
        self._scores: dict[Span, SpanScores] = {}

    def scores_of(self, span: Span) -> SpanScores:
        """Computed once for each span, since every explanation lists the scores of its words in its JSON."""
        if span not in self._scores:
            tokens = slice(*span)
            text = "".join(self.common["answer_tokens"][tokens]).strip()
            if not all(index in self.relevances for index in range(*span)):
                raise InputError(f"{text!r} lies outside the part that was explained. Explain the whole answer.")
            sizes = self._on_context(span).abs()
            candidates = {self.relevances[index].candidate or "" for index in range(*span)}
            self._scores[span] = SpanScores(
                text=text,
                score=self.logits[tokens].sum().item(),
                probability=self.probabilities[tokens].prod().item(),
                image_share=(sizes[self.is_image[: len(sizes)]].sum() / sizes.sum()).nan_to_num().item(),
                candidate=" and ".join(sorted(candidates)) or None,
            )
        return self._scores[span]

    def explanation(self, span: Span, with_parts: bool = True) -> AnswerExplanation:
        scores, indices = self.scores_of(span), range(*span)
        first, *others = (self.relevances[index].pixels for index in indices)
        relevance = sum(others, first)
        context = self._on_context(span)
        merged = torch.cat([context[: self.image.start], context[self.image].sum()[None], context[self.image.stop :]])
        return AnswerExplanation(
            relevance=relevance,
            patches=patch_sums(relevance, self.patch),
            label=scores.text,
            score=scores.score,
            probability=scores.probability,
            span=span,
            context=list(zip(self.texts, merged.tolist(), strict=False)),
            image_share=scores.image_share,
            candidate=scores.candidate,
            parts=[self.explanation(Span(i, i + 1), with_parts=False) for i in indices] if with_parts else (),
            _tokens=self,
            **self.common,
        )

    def _on_context(self, span: Span) -> Tensor:
        """The span's relevance on each token that the model had read when it wrote the last token of the span."""
        total = torch.stack([self.relevances[index].tokens for index in range(*span)]).sum(0)
        return total[: self.prompt_length + span.stop - 1]
