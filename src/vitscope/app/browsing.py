"""The Images view: a list of the data, of the uploads or of an audit's finding, with filters."""

from dataclasses import dataclass, replace
from typing import Literal

from vitscope.app.audits import opened_audit
from vitscope.app.jobs import Reply
from vitscope.app.predictions import ImageList, Predictions
from vitscope.app.workbench import MAIN, Workbench
from vitscope.audits.finding_images import images_of_findings
from vitscope.data.listing import counted
from vitscope.data.synsets import short
from vitscope.drawing.commands import data_words, model_flags
from vitscope.drawing.pages import short_path
from vitscope.errors import InputError
from vitscope.metrics.hiding import ranks_classes
from vitscope.metrics.predictions import KEPT, Outcome

PAGE = 21  # images
UPLOADED = "uploads"


@dataclass(frozen=True)
class Filters:
    """Which images to list.

    Attributes:
        among: "uploads", or the key of one of an audit's findings. By default, the data are listed.
        audit: The name of that audit.
        label: The true class, as it is written in the data.
        predicted: A part of the predicted class's name.
        only: Only the wrong predictions, or only the correct ones.
        least: The lowest confidence, in percent.
        most: The highest confidence, in percent.
        page: The page of the list, counted from 1.
    """

    among: str | None = None
    audit: str = ""
    label: str | None = None
    predicted: str | None = None
    only: Literal["wrong", "right"] | None = None
    least: float | None = None
    most: float | None = None
    page: int = 1

    @property
    def need_predictions(self) -> bool:
        return any(value is not None for value in (self.predicted, self.only, self.least, self.most))

    def keep(self, outcome: Outcome) -> bool:
        if self.only and outcome.correct != KEPT[self.only]:
            return False
        if self.predicted and self.predicted.casefold() not in (outcome.prediction or "").casefold():
            return False
        if self.least is None and self.most is None:
            return True
        least, most = self.least or 0, 100 if self.most is None else self.most
        return outcome.confidence is not None and least <= 100 * outcome.confidence <= most


def images(bench: Workbench, question: Filters) -> Reply:
    """Return one page of the images that pass the filters so far. Each call predicts a few more images."""
    (predictions, title, notes), model = _listed(bench, question), bench.model(MAIN)
    if question.need_predictions and not ranks_classes(model):
        raise InputError(f"{model.name} has no classes to filter by. Clear the filters, or give --labels or a probe.")
    if question.only:
        predictions.grader.check_filter(question.only)
    candidates = [number for number, label in enumerate(predictions.labels) if question.label in (None, label)]
    passing = candidates
    if question.need_predictions:
        predictions.predict_some(candidates)
        outcomes = predictions.outcomes
        passing = [number for number in candidates if number in outcomes and question.keep(outcomes[number])]
    pages = max(-(-len(passing) // PAGE), 1)
    page = min(max(question.page, 1), pages)
    shown = passing[(page - 1) * PAGE : page * PAGE]
    if not question.need_predictions:
        predictions.predict_some(shown)

    has_command = shown and ranks_classes(model) and question.among != UPLOADED
    return {
        "title": title,
        "labels": sorted([name, label] for label, name in predictions.names.items()),
        "images": [_card(predictions, number) | {"note": notes[number] if notes else None} for number in shown],
        "count": len(passing),
        "page": page,
        "pages": pages,
        "pending": len(predictions.pending(candidates if question.need_predictions else shown)),
        "may_grow": question.need_predictions,
        "commands": [_command(bench, question, predictions, shown)] if has_command else [],
    }


def _listed(bench: Workbench, question: Filters) -> ImageList:
    model = bench.model(MAIN)
    if question.among is None:
        return ImageList(bench.predictions)
    if question.among == UPLOADED:
        uploads, earlier = bench.images.uploads(), bench.lists.get(UPLOADED)
        if earlier is None or earlier.predictions.examples != uploads:
            bench.lists[UPLOADED] = ImageList(Predictions(model, bench.images, uploads), "The images that you opened")
        return bench.lists[UPLOADED]
    if (key := f"{question.audit} {question.among}") not in bench.lists:
        audit = opened_audit(bench, question.audit)
        if (found := images_of_findings(audit._findings).get(question.among)) is None:
            raise InputError("That audit has no such finding. Choose one under Repair.")
        predictions = Predictions(model, bench.images, [example for example, _ in found.images])
        title = f"{found.title}. The predictions are those of {short_path(model.name)}."
        if found.missing:
            title += f" Not shown: {counted(found.missing, 'test image')} that the audit can no longer open."
        bench.lists[key] = ImageList(predictions, title, [note for _, note in found.images])
    return bench.lists[key]


def _command(bench: Workbench, question: Filters, predictions: Predictions, shown: list[int]) -> str:
    """Return the command that explains the listed images.

    `explain` only has the `only` filter. With any other filter, the command names the images on this page.
    """
    if replace(question, audit="", only=None, page=1) == Filters():
        words = data_words(bench.data) + (["--only", question.only] if question.only else [])
        words += ["--limit", str(bench.limit)] if bench.limit else []
    else:
        words = [bench.images.word(predictions.key(number)) for number in shown if number not in predictions.errors]
    return bench.command("explain", *words, *model_flags(bench.model(MAIN)))


def _card(predictions: Predictions, number: int) -> Reply:
    key, label = predictions.key(number), predictions.labels[number]
    outcome = predictions.outcomes.get(number, Outcome())
    return {
        "image": key,
        "name": short_path(predictions.example(number).name),
        "label": label and predictions.names[label],
        "prediction": outcome.prediction and short(outcome.prediction),
        "confidence": outcome.confidence,
        "correct": outcome.correct,
        "error": predictions.errors.get(number),
    }
