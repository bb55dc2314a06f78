"""The Audit view's first step: the user draws on a few images, and sees the outlines that this gives on the others."""

import random
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from vitscope.app.jobs import Reply
from vitscope.app.pictures import SIDE, Photo
from vitscope.app.workbench import Workbench
from vitscope.audits.drawings import Drawing, Stroke
from vitscope.audits.outlining import UnfinishedDrawing
from vitscope.audits.pictures import CUE_COLOUR, SUBJECT_COLOUR
from vitscope.audits.trials import in_turn
from vitscope.data.example import Example
from vitscope.data.image_ids import contents_of
from vitscope.drawing.figures import data_uri
from vitscope.drawing.pages import short_path
from vitscope.errors import InputError

PAGE = 12  # images
SMALL_SIDE = 224


@dataclass(frozen=True)
class OutlinesQuestion:
    """The name of the cue, or None for the subject; the image to draw on; and the page of the others, from 1 on."""

    cue: str | None = None
    image: str | None = None
    page: int = 1


@dataclass(frozen=True)
class StrokeQuestion:
    """A new stroke on an image, or which of its strokes to remove."""

    image: str
    change: Stroke | Literal["undo", "clear"]
    cue: str | None = None


def stroke(bench: Workbench, question: StrokeQuestion) -> Reply:
    """An image that has left the data can still be cleared."""
    change = question.change

    def edit(strokes: list[Stroke]) -> list[Stroke]:
        if isinstance(change, Stroke):
            return [*strokes, change]
        return strokes[:-1] if change == "undo" else []

    name = "" if change == "clear" else short_path(bench.images.example(question.image).name)
    bench.drawings.change(question.cue, question.image, name, edit)
    return {}


def outlines(bench: Workbench, question: OutlinesQuestion) -> Reply:
    drawing, preprocess = bench.drawings.current.read(question.cue), bench.auditable.preprocess
    page, pages, others = _page_of_images(bench, question.page)
    drawn = {contents_of(each.image): each for each in drawing.images}
    keys = [bench.images.key(example) for example in others]
    chosen = question.image or keys[0]

    photos, pixels, errors = {}, {}, {}
    for key in (shown := _once_each([*keys, *(each.image for each in drawing.images), chosen])):
        try:
            image = bench.images.read(key, preprocess)
            photos[key], pixels[key] = Photo.of(image, preprocess), image.pixels
        except InputError as error:
            errors[key] = str(error)
    masks, hint = _masks(bench, question.cue, drawing, pixels)
    colour = SUBJECT_COLOUR if question.cue is None else CUE_COLOUR

    def card(key: str, side: int) -> Reply:
        marked = drawn.get(contents_of(key))
        strokes = [each.model_dump() for each in marked.strokes] if marked else []
        if key in errors:
            return {"image": key, "strokes": strokes, "name": marked.name if marked else "", "error": errors[key]}
        example, picture = bench.images.example(key), photos[key].drawn(side, (masks[key], colour) if masks else None)
        return {
            "image": key,
            "strokes": strokes,
            "name": short_path(example.name),
            "label": bench.label_of(example),
            "picture": data_uri(picture),
            "aspect": picture.width / picture.height,
        }

    return {
        "chosen": card(next(key for key in shown if contents_of(key) == contents_of(chosen)), SIDE),
        "images": [card(key, SMALL_SIDE) for key in shown],
        "page": page,
        "pages": pages,
        "hint": hint,
        "has_masks": any(example.regions for example in others),
        "cues": [file.stem for file in bench.drawings.current.cues],
    }


def _masks(
    bench: Workbench, cue: str | None, drawing: Drawing, pixels: dict[str, Tensor]
) -> tuple[dict[str, Tensor], str | None]:
    """Return each image's outline, or else why there are none."""
    if not (drawing.images and pixels):
        return {}, None
    try:
        masks = bench.outliner.masks(bench.drawings.current.file(cue), list(pixels.values()), is_cue=cue is not None)
    except UnfinishedDrawing as error:
        return {}, error.next_step
    except InputError as error:  # the images stay on the page, so that the user can correct the drawing
        return {}, str(error)
    return dict(zip(pixels, masks, strict=True)), None


def _page_of_images(bench: Workbench, wanted: int) -> tuple[int, int, list[Example]]:
    """Return the page's number, the number of pages, and its images. They are random, and take the classes in turn."""
    examples, by_label = bench.to_audit, dict[str, list[Example]]()
    for example in random.Random(bench.seed).sample(list(examples), len(examples)):
        by_label.setdefault(str(example.label), []).append(example)
    pages = -(-len(examples) // PAGE)
    page = min(max(wanted, 1), pages)
    return page, pages, in_turn(list(by_label.values()))[(page - 1) * PAGE : page * PAGE]


def _once_each(keys: list[str]) -> list[str]:
    """Of the keys of an image and of its copies, keep the first."""
    first: dict[str, str] = {}
    for key in keys:
        first.setdefault(contents_of(key), key)
    return list(first.values())
