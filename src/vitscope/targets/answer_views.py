"""A vision-language model's view of a photo. Its targets are words, which can be located only after it has answered."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from torch import Tensor

from vitscope.data.example import Example, Input, Region
from vitscope.data.preprocess import Size
from vitscope.data.synsets import readable, short
from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.targets.resolving import Target
from vitscope.targets.views import View, Viewer
from vitscope.vlm.model import Dialogue, VisionLanguageModel
from vitscope.vlm.question import NO_QUESTION, Question
from vitscope.vlm.words import find_span


@dataclass(frozen=True)
class AnswerPart(Target):
    """`words` is anything that `find_span` takes.

    None means the first label inserted in the answer, or else all of it.
    """

    words: Any = None


@dataclass(frozen=True, eq=False)
class AnswerView(View):
    """A view through the answer to `question`. `names` maps each label to the words that name it in the answer."""

    model: Dialogue
    question: Question
    names: Mapping[str, str]
    before_names: str  # the text of the answer that precedes those words

    @property
    def context(self) -> tuple[Any, ...]:
        return self.model.prompt_ids, self.model.answer_ids

    def images_per_pass(self, batch_size: int) -> int:
        return 1

    def targets_per_pass(self, batch_size: int) -> int | None:
        return None

    def locate(self, target: Target) -> Target:
        words = cast(AnswerPart, target).words
        if words is None and self.names:
            return next(iter(self._label_targets().values()))
        return words_target(self.model, words)

    def default_target(self, example: Example, use_class: bool) -> Target | None:
        return self.locate(AnswerPart())

    def region_targets(self, example: Example, region: Region) -> list[Target]:
        return [target for label, target in self._label_targets().items() if label == region.label]

    def clean_pixels(self, example: Example) -> Tensor:
        origin = self.model.origin
        photo = example.read_clean(example.read(origin.preprocess), origin.preprocess)
        return AnswerViewer(origin).view(photo, replace(self.question, answer=self.model.answer)).pixels

    def with_weights(self, other: Model) -> Model:
        return self.model.derive(module=other.module)

    def _label_targets(self) -> dict[str, Target]:
        tokens, targets = self.model.labels, {}
        # The words may occur earlier too.
        start = find_span(tokens, self.before_names).stop if self.names and self.before_names.strip() else 0
        for label, name in self.names.items():
            first, stop = (start + index for index in find_span(tokens[start:], name))
            targets[label], start = Target(span=(first, stop)), stop
        return targets


@dataclass(frozen=True)
class AnswerViewer(Viewer):
    """Puts the question to a vision-language model, and views the photo through its answer."""

    model: VisionLanguageModel

    def view(self, image: Input, question: Question = NO_QUESTION, example: Example | None = None) -> AnswerView:
        self.check_question(question)
        names = label_names(question, example) if example else {}
        before, _, after = (question.answer or "").partition("{}")
        answer = before + " and ".join(names.values()) + after if names else question.answer
        dialogue = self.model.ask(image, cast(str, question.prompt), answer, question.tiles, question.max_tokens)
        dialogue = dialogue.derive(checkpoint=question.checkpoint)
        return AnswerView(dialogue, Input(dialogue.pixels, dialogue.photo), question, names, before)

    def parse_target(self, wanted: Any) -> AnswerPart:
        return wanted if isinstance(wanted, AnswerPart) else AnswerPart(words=wanted)

    def check_question(self, question: Question) -> None:
        if question.prompt is None:
            raise InputError(f"{self.model.name} needs a prompt. Give one, as in --prompt 'What animal is this?'.")

    def supported_question(self, question: Question) -> Question:
        return question

    def check_labels(self, examples: Sequence[Example], question: Question, as_targets: bool, regions: bool) -> None:
        for example in examples:
            label_names(question, example)

    def check_layer(self, layer: int) -> None:
        raise InputError(
            f"The tokens of {self.model.name} are arranged in tiles and windows, so no layer is mapped onto the photo. "
            "Leave out the layer."
        )

    def block_stacks(self) -> dict[str, int]:
        name = self.model.name
        return {f"{name}, vision tower": 0, f"{name}, language model": len(self.model.blocks)}

    def tower_grid(self, size: Sequence[int]) -> Size:
        return (self.model.origin if isinstance(self.model, Dialogue) else self.model).grid(size)


def words_target(dialogue: Dialogue, words: Any) -> Target:
    """The sum of the logits of a part of the answer."""
    span = find_span(dialogue.labels, words)
    return Target(span=(span.start, span.stop))


def label_names(question: Question, example: Example) -> dict[str, str]:
    """Return the words for each label that replaces {} in the answer: the objects' labels, or else the image's."""
    if "{}" not in (question.answer or ""):
        return {}
    labels: Sequence[Any] = [region.label for region in example.regions if region.label] or [example.label]
    if labels == [None]:
        raise InputError(f"{example.name} has no label for the {{}} in the answer. Give it one, or drop the {{}}.")
    return {label: short(readable(label)).replace("_", " ") for label in map(str, labels)}
