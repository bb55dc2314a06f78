"""The Heatmap view: one image's top classes, its heatmaps, and their checks."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from PIL import Image

from vitscope.api.explain import explain
from vitscope.api.occlude import read_target
from vitscope.app.jobs import Reply
from vitscope.app.pictures import Photo
from vitscope.app.predictions import step_size
from vitscope.app.workbench import MAIN, Workbench
from vitscope.data.example import prepare
from vitscope.data.synsets import short
from vitscope.drawing.commands import model_flags
from vitscope.drawing.figures import data_uri
from vitscope.drawing.heatmaps import outlined, overlay
from vitscope.drawing.pages import short_path
from vitscope.errors import InputError
from vitscope.explanations.answer_explanation import AnswerExplanation
from vitscope.explanations.explanation import Explanation
from vitscope.metrics.hiding import StepwiseChecker, ranks_classes, top_classes
from vitscope.metrics.predictions import Grader
from vitscope.models.model import Model
from vitscope.sparse.ids import is_feature_id
from vitscope.targets.resolving import Target, class_index
from vitscope.targets.viewers import viewer_of
from vitscope.vlm.question import Question

CACHED = 12  # explanations, which the slider and the words of an answer reuse
SIDES = 448, 560  # the minimum and maximum length of an overlay's longer side, in pixels


@dataclass(frozen=True)
class ImageQuestion:
    """The keys of an image and of a model."""

    image: str
    model: str = MAIN


@dataclass(frozen=True)
class MapQuestion(ImageQuestion):
    """The further fields are the arguments of `vitscope.explain`. The target is text, as on the command line."""

    target: str | None = None
    method: str | None = None
    prompt: str | None = None
    answer: str | None = None
    tiles: bool = True

    def options(self, bench: Workbench) -> dict[str, Any]:
        """Return the keyword arguments that `explain` and `occlude` share."""
        features = bench.features if is_feature_id(self.target) else None
        asked = {"prompt": self.prompt, "answer": self.answer, "tiles": self.tiles}
        return asked | {"features": features, "seed": bench.seed, "progress": False}

    def words(self, bench: Workbench) -> list[str]:
        """Return the command-line arguments that `explain` and `occlude` share."""
        words = [bench.images.word(self.image), *model_flags(bench.model(self.model))]
        words += bench.features_flags() if is_feature_id(self.target) and bench.features else []
        for name in ("target", "method", "prompt", "answer"):
            words += [] if getattr(self, name) is None else [f"--{name}", getattr(self, name)]
        return words + ["--no-tiles"] * (not self.tiles)


def classes(bench: Workbench, question: ImageQuestion) -> Reply:
    """Return the image with the part that the model sees, its top classes, and its true class."""
    model, example = bench.model(question.model), bench.images.example(question.image)
    image = prepare(bench.images.source(question.image), model.preprocess)
    photo = Photo.of(image, model.preprocess)
    rows = []
    if ranks_classes(model):
        outputs = viewer_of(model).view(image).model.predict(image.pixels[None])[0]
        true_class = Grader(model, [example]).classes.get(example.label)
        listed = top_classes(model, outputs)
        listed += [true_class] if listed and true_class is not None and true_class not in listed else []
        rows = [
            {
                "target": class_word(model, index),
                "label": short(Target(index).label(model)),
                "score": outputs[index].item(),
                "probability": Target(index).probability(model, outputs),
            }
            for index in listed
        ]
    return {
        "name": short_path(example.name),
        "label": bench.label_of(example),
        "model": bench.title_of(question.model),
        "picture": data_uri(photo.drawn()),
        "seen": photo.share_seen,
        "classes": rows,
    }


def heatmap(bench: Workbench, question: MapQuestion) -> Reply:
    whole, shown = explained(bench, question)
    reply = {
        "label": shown.label if isinstance(shown, AnswerExplanation) else short(shown.label),
        "score": shown.score,
        "probability": shown.probability,
        "method": shown.made_by,
        "model": bench.title_of(question.model),
        "picture": data_uri(_overlay(shown)),
        "aspect": shown.photo.width / shown.photo.height,
        "commands": [bench.command("explain", *question.words(bench))],
    }
    if isinstance(whole, AnswerExplanation) and isinstance(shown, AnswerExplanation):
        tokens = whole.answer_tokens
        spans = [word.span for word in whole.words]
        words = [{"text": "".join(tokens[start:stop]), "target": f"#{start}:{stop}"} for start, stop in spans]
        reply |= {"words": words, "image_share": shown.image_share}
    return reply


def check(bench: Workbench, question: MapQuestion) -> Reply:
    """Run the check that `explain` prints under a picture. It is a separate request, so the heatmap shows sooner."""
    model, (_, shown) = bench.model(question.model), explained(bench, question)
    asked = Question(question.prompt, question.answer, question.tiles)
    view, _, target = read_target(model, bench.images.source(question.image), question.target, bench.features, asked)
    checker = StepwiseChecker(view.model, view.pixels, view.images_per_pass(step_size(model)), bench.seed)
    checked = checker(shown.relevance, target, shown.score)
    return {"figures": checked.figures, "verdict": checked.verdict, "warns": checked.is_warning}


def class_word(model: Model, index: int) -> str:
    """Return a target text that names only this class, even on one side of "vs".

    The label alone may not do, since labels can repeat or be numbers.
    """
    for word in (short((model.labels or [])[index]), str(index)):
        with suppress(InputError):
            is_plain = word == word.strip() and word not in ("", "top") and "vs" not in word.split()
            if is_plain and not is_feature_id(word) and class_index(model, word, partial=True) == index:
                return word
    return str(index).zfill(max(map(len, model.labels or [])) + 1)


def explained(bench: Workbench, question: MapQuestion) -> tuple[Explanation, Explanation]:
    """Return the cached explanation, and the part of it that was asked for.

    They differ for a vision-language model, where the explanation of the whole answer holds that of every word.
    """
    model, source = bench.model(question.model), bench.images.source(question.image)
    part = question.target if model.output_kind == "answer" else None
    target = None if part else question.target
    asked = question.prompt, question.answer, question.tiles
    key = question.image, question.model, target, question.method, asked
    cached = bench.explanations.pop(key, None)
    if cached is None:
        cached = explain(model, source, target, question.method, check=False, **question.options(bench))
    bench.explanations[key] = cached
    while len(bench.explanations) > CACHED:
        bench.explanations.popitem(last=False)
    return cached, cached.part(part) if part and isinstance(cached, AnswerExplanation) else cached


def _overlay(explanation: Explanation) -> Image.Image:
    photo, longer = explanation.photo, max(explanation.photo.size)
    scale = min(max(longer, SIDES[0]), SIDES[1]) / longer
    size = max(round(photo.width * scale), 1), max(round(photo.height * scale), 1)
    picture = overlay(photo.resize(size), explanation.relevance.numpy())
    return outlined(picture, None if explanation.outline is None else explanation.outline.numpy())
