"""Explains a vision-language model's answer, token by token."""

from collections.abc import Sequence
from dataclasses import replace

from vitscope.attribution.answers import AnswerMethod, AnswerPass, TokenRelevance
from vitscope.attribution.registry import Method
from vitscope.errors import InputError
from vitscope.explanations.answer_explanation import AnswerExplanation, ExplainedTokens
from vitscope.metrics.check import Checker
from vitscope.runs.progress import progress_bar
from vitscope.targets.resolving import Target
from vitscope.vlm.model import Dialogue
from vitscope.vlm.words import Span


def explain_answer(
    model: Dialogue, targets: Sequence[Target], method: Method, seed: int, progress: bool, checker: Checker | None
) -> list[AnswerExplanation]:
    """One explanation for each target. A token that belongs to several targets is explained only once."""
    spans = [Span(*target.span or (0, model.num_outputs)) for target in targets]
    indices = sorted({index for span in spans for index in range(*span)})
    if not isinstance(method.run, AnswerMethod):
        raise InputError(
            f"{method.name} cannot explain an answer. Use it in evaluate, where it gives the chance level."
        )
    relevances = {}
    with progress_bar("Explaining the answer", len(indices), progress) as advance:
        run = AnswerPass(model, model.pixels, method.run, seed)
        groups = [range(index, index + 1) for index in indices]
        for index, relevance in zip(indices, run.relevances(groups), strict=True):
            relevances[index] = TokenRelevance(relevance.pixels.cpu(), relevance.tokens.cpu(), relevance.candidate)
            advance(1)
    tokens = ExplainedTokens(model, method.name, run.scores.detach().cpu(), run.probabilities.cpu(), relevances)
    explanations = [tokens.explanation(span) for span in spans]
    if checker is None:
        return explanations
    return [replace(e, check=checker(e.relevance, Target(span=e.span), e.score)) for e in explanations]
