"""One pass over the images: the predictions, and where the cues and the subject lie, as learned from a sample."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitscope.audits.class_looks import ClassLooks
from vitscope.audits.config import AuditConfig
from vitscope.audits.cue_maps import ARTEFACT, SCENE, Codebook, CueMaps, Layout, Pattern, to_mask
from vitscope.audits.earlier import Earlier
from vitscope.audits.given_cues import GivenCue
from vitscope.audits.locator import Locator
from vitscope.audits.naming import SEGMENTED, Namer
from vitscope.audits.observing import Descriptors, Observed, head_to_watch, observe, read_tokens
from vitscope.audits.originals import Originals
from vitscope.audits.outlining import Drawn
from vitscope.audits.previews import Previews, read_previews
from vitscope.audits.subject import SubjectBy, lesson_from_masks, lesson_from_place, with_roles
from vitscope.audits.survey_checks import check_classes, check_count, check_predictions
from vitscope.audits.swaps import Swapper
from vitscope.audits.tasks.task import Predictions, Task
from vitscope.audits.telltale import suggested_classes
from vitscope.audits.tokens import CHUNK, TokenReader, Tokens
from vitscope.audits.trials import in_turn
from vitscope.data.copies import first_copies
from vitscope.data.dataset import read_pixels
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.models.passes import collect
from vitscope.runs.keys import digest
from vitscope.runs.run import Run

SAMPLE = 512  # the number of images from whose tokens the cues are learned
LEAST_SHOWN = 3  # the number of images that must show a cue


class Hints(NamedTuple):
    """What the user has said about the images, ready for use.

    Attributes:
        given: Their own cues.
        namer: Looks for what they put in words.
        drawn: Locates what they drew.
    """

    given: Sequence[GivenCue]
    namer: Namer | None = None
    drawn: Drawn = Drawn(None, {})


@dataclass(frozen=True)
class Survey:
    """What one pass over the images found, with everything that is needed to locate and swap their cues.

    Attributes:
        reader: The audited model, and the source of the tokens.
        task: What its head predicts.
        originals: The images.
        labelled: Whether they have labels.
        targets: Each image's label, or its prediction if there are no labels.
        predicted: Each image's prediction.
        confidence: The probability of that prediction.
        correct: Whether that prediction is correct.
        previews: Small copies of the images.
        copies: For each image, the index of the first one that is a copy of it.
        codebook: Locates the cues and the subject.
        layout: Where they lie.
        patterns: The pattern of each cue, by its id.
        background_classes: The class that each image's background suggests by itself. An audit of format 1 has none.
        head_features: The inputs of the model's head, if they were kept.
        odds: The margin of each correct prediction. Only the swaps of an audit need them, so they are not stored.
        descriptors: A vector for each image and for its background. Only the checks need them, so nor are they.
    """

    reader: TokenReader
    task: Task
    originals: Originals
    labelled: bool
    targets: Tensor
    predicted: Tensor
    confidence: Tensor
    correct: Tensor
    previews: Previews
    copies: np.ndarray
    codebook: Codebook
    layout: Layout
    patterns: dict[str, Pattern]
    background_classes: Tensor | None
    head_features: Tensor | None = None
    odds: Tensor | None = None
    descriptors: Descriptors | None = None

    @property
    def model(self) -> Model:
        return self.reader.model

    @property
    def examples(self) -> Sequence[Example]:
        return self.originals.examples

    @cached_property
    def classes(self) -> Tensor:
        return self.task.classes(self.targets)

    @cached_property
    def distinct(self) -> np.ndarray:
        """Whether each image is the first of its copies in its class. Only that one has a vote in any statistic."""
        return np.asarray(_voters(self.copies, self.classes) == np.arange(len(self.copies)))

    @cached_property
    def looks(self) -> ClassLooks:
        return ClassLooks(self.layout, self.originals, self.classes.numpy())

    def check_cue_places(self) -> None:
        """In an audit of format 1, a model that takes no batches gave the same tokens for all the images of a batch."""
        if self.background_classes is None and not self.reader.token_source.structure.takes_batches:
            raise InputError(
                f"This audit is from a version that misplaced the cues of {self.model.name}. Run it again."
            )

    def swapper(self, patterns: Iterable[Pattern]) -> Swapper:
        return Swapper(self.layout, list(patterns), self.originals, self.looks)

    def find(self, ids: str | Iterable[str]) -> set[Pattern]:
        """Look up cues by their ids, given as a list or as one string such as "C3,C7"."""
        words = " ".join([ids] if isinstance(ids, str) else map(str, ids)).replace(",", " ").upper().split()
        for word in words:
            if word not in self.patterns:
                raise InputError(f"This audit has no cue {word!r}. Its cues are C0 to C{len(self.patterns) - 1}.")
        return {self.patterns[word] for word in words}

    def mask(self, example: Example, patterns: Iterable[Pattern]) -> Tensor:
        """Return where these cues lie in any image."""
        pixels = example.read(self.model.preprocess).pixels
        located = self.codebook.locate(self.reader.tokens(pixels[None]))
        maps = CueMaps.of(located, [example], self.model.preprocess, self.codebook.given)
        return to_mask(replace(self.layout, maps=maps).cells(patterns, 0), pixels.shape)

    def with_subject(self, subject: str, namer: Namer, batch_size: int) -> "Survey":
        """Return the survey with the outlines of another subject. This takes one more pass over the images."""
        run = namer.run
        taught = [self.examples[index] for index in _sample(self.classes, self.copies, seed=0)[:SEGMENTED]]
        tokens = self.reader.tokens(read_pixels(taught, self.model.preprocess))
        locator = run.group.broadcast(Locator.fit(tokens, namer.subject_lesson(subject, taught, tokens)))

        def read(pixels: Tensor) -> Tensor:
            return locator.locate(self.reader.tokens(pixels)).to(torch.int8)

        outlines = collect(
            run, self.model, self.examples, batch_size, "Outlining the subject", read, digest(locator.weight)
        )
        layout = replace(self.layout, maps=self.layout.maps._replace(outlines=outlines.numpy()))
        found = common(layout, self.codebook.patterns)
        layout = with_roles(layout, self.codebook, found, "model-labelled", self.previews.miniatures)
        return replace(self, codebook=replace(self.codebook, subject=locator), layout=layout)

    def beside_subject(self) -> set[Pattern]:
        """Return the cues with a place that together cover everything but the subject."""
        given = [pattern for pattern in self.codebook.patterns if pattern.kind == "given"]
        return set(common(self.layout, [SCENE, ARTEFACT, *self.layout.stickers, *given])) - self.layout.subject


def common(layout: Layout, patterns: Iterable[Pattern]) -> list[Pattern]:
    """Return the patterns that at least a few images show."""
    return [pattern for pattern in patterns if layout.shows(pattern).sum() >= LEAST_SHOWN]


def subject_source(examples: Sequence[Example], config: AuditConfig) -> SubjectBy:
    if config.subject:
        return "drawing" if config.subject_drawing else "model-labelled"
    return "masks" if any(example.regions for example in examples) else "place"


def take_survey(
    run: Run,
    reader: TokenReader,
    task: Task,
    examples: Sequence[Example],
    hints: Hints,
    config: AuditConfig,
    earlier: Earlier | None = None,
) -> Survey:
    """Predict the images, and locate the subject and the cues. Those get their ids later, once they are ranked."""
    check_count(len(examples), "there are")
    model, labelled = reader.model, any(example.label is not None for example in examples)
    targets = task.targets(examples) if labelled else None
    labels = None if targets is None else task.classes(targets)
    if labels is not None:
        check_classes(labels, task, "Every image has the label")
    previews = read_previews(run, model, examples)
    copies = first_copies(previews.miniatures)
    check_count(len(set(copies)), "without the copies of other images there are")
    known = torch.zeros(len(examples)) if labels is None else labels
    order = _sample(known, copies, config.seed)
    if earlier:
        codebook = earlier.codebook
        head = head_to_watch(model, len(examples))
        observed = observe(run, reader, task, codebook, examples, config.batch_size, "Locating cues", head)
    else:
        first = sorted(order, key=lambda index: not examples[index].regions)[:SAMPLE]
        codebook, observed = _learn_and_observe(run, reader, task, examples, first, labels, hints, config)

    predicted, confidence, _ = observed.predictions
    targets = predicted.clone() if targets is None else targets
    classes = task.classes(targets)
    check_predictions(task, targets[order], predicted[order])
    maps = CueMaps.of(observed.located, examples, model.preprocess, codebook.given)
    layout = replace(earlier.layout, maps=maps) if earlier else Layout(maps, frozenset(), codebook.pasted)
    found = common(layout, codebook.patterns)
    if not earlier:
        layout = with_roles(layout, codebook, found, subject_source(examples, config), previews.miniatures)
    patterns = {str(pattern): pattern for pattern in found}
    suggested = torch.zeros_like(classes)
    suggested[order] = suggested_classes(observed.descriptors.backgrounds[order], classes[order])
    originals = Originals(examples, model.preprocess)
    run.hold(originals.keeping())
    return Survey(
        reader=reader,
        task=task,
        originals=originals,
        labelled=labelled,
        targets=targets,
        predicted=predicted,
        confidence=confidence,
        correct=task.is_correct(predicted, targets),
        previews=previews,
        copies=copies,
        codebook=codebook,
        layout=layout,
        patterns=patterns,
        background_classes=suggested[_voters(copies, known)],
        head_features=observed.head_features if observed.head_features.numel() else None,
        odds=task.correct_margins(observed.predictions, targets),
        descriptors=observed.descriptors,
    )


def _learn_and_observe(
    run: Run,
    reader: TokenReader,
    task: Task,
    examples: Sequence[Example],
    first: list[int],
    labels: Tensor | None,
    hints: Hints,
    config: AuditConfig,
) -> tuple[Codebook, Observed]:
    """Learn the cues from the `first` images, and locate them in all. No image goes through a model twice."""
    sampled, rest = [examples[index] for index in first], sorted(set(range(len(examples))) - set(first))
    head = head_to_watch(reader.model, len(examples))
    predictions, head_features, tokens = read_tokens(run, reader, task, sampled, config.batch_size, head)
    classes = predictions.predicted if labels is None else labels[first]
    codebook = _learn(run, tokens, sampled, classes, reader.model, hints, config)
    chunks = zip(tokens.chunks(), *(tensor.split(CHUNK) for tensor in (head_features, *predictions)), strict=True)
    parts = [Observed.of(Predictions(*rows), features, chunk, codebook) for chunk, features, *rows in chunks]
    del tokens, chunks
    if rest:
        others = [examples[index] for index in rest]
        parts.append(observe(run, reader, task, codebook, others, config.batch_size, "Locating cues", head))
    return codebook, Observed.joined(parts, torch.tensor(first + rest).argsort())


def _voters(copies: np.ndarray, classes: Tensor) -> np.ndarray:
    """For each image, return the first copy that has the same class."""
    first: dict[tuple[int, int], int] = {}
    return np.array([first.setdefault(pair, at) for at, pair in enumerate(zip(copies, classes.tolist(), strict=True))])


def _sample(classes: Tensor, copies: np.ndarray, seed: int) -> list[int]:
    """Return the distinct images in a random order that takes the classes in turn."""
    return in_turn(shuffled_by_class(np.unique(_voters(copies, classes)).tolist(), classes, random.Random(seed)))


def shuffled_by_class(images: Sequence[int], classes: Tensor, rng: random.Random) -> list[list[int]]:
    """Return these images in a random order, as one list for each class."""
    members: dict[int, list[int]] = {}
    for image in rng.sample(images, len(images)):
        members.setdefault(int(classes[image]), []).append(image)
    return list(members.values())


def _learn(
    run: Run,
    tokens: Tokens,
    examples: Sequence[Example],
    classes: Tensor,
    model: Model,
    hints: Hints,
    config: AuditConfig,
) -> Codebook:
    """Learn to locate the cues and the subject. One process does so, and the others get its result."""
    grid, (given, namer, drawn) = tokens.late.shape[1:3], hints
    if namer and config.subject_words:
        lesson = namer.subject_lesson(config.subject_words, examples, tokens)
    else:
        lesson = lesson_from_masks(examples, model.preprocess, grid) or lesson_from_place(len(examples), grid)
    words = {number: cue.text for number, cue in enumerate(given) if cue.form == "words"}
    lessons = {number: namer.cue_lesson(text, examples, grid) for number, text in words.items()} if namer else {}
    run.say("Finding cues")
    codebook = None
    if run.group.is_main:
        found = Codebook.fit(tokens, classes, min(max(len(examples) // 12, 10), 24), config.seed)
        learned = {number: Locator.fit(tokens, each) for number, each in lessons.items()} | drawn.cues
        codebook = replace(found, subject=drawn.subject or Locator.fit(tokens, lesson), given=given, learned=learned)
    shared = run.group.broadcast(codebook)
    assert shared is not None
    return shared
