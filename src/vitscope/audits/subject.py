"""Deciding which cues form the subject of the images. A model is supposed to depend on those."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from statistics import median
from tomllib import loads

import numpy as np
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vitscope.audits.config import SUBJECT_MODEL
from vitscope.audits.cue_maps import NO_MASK, Layout, Pattern, shown_in, to_mask, typical_area
from vitscope.audits.swaps import LEAST_SUBJECT
from vitscope.data.example import Example
from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.models.passes import collect
from vitscope.runs.run import Run

CUTOUTS = 4  # the number of examples of each cue that the image-text model sees
CENTRAL = 1.05  # the `_centrality` above which a region may be the subject
PERIPHERAL = 0.7  # the `_centrality` below which a mark cannot be a detail of the subject
ON_SUBJECT = 0.5  # the share of a region that must lie inside the masks


def guess_subject(layout: Layout, patterns: Sequence[Pattern]) -> Layout:
    """Use the images' masks if they have any. Otherwise use position: photographers keep the subject in the middle."""
    masked = layout.maps.objects[:, 0, 0] != NO_MASK
    regions = [pattern for pattern in patterns if pattern.kind == "region"]
    subject = {region for region in regions if _centrality(layout, region) > CENTRAL}
    for region in regions:
        if (cells := layout.cells([region])[masked]).any():
            inside = layout.maps.objects[masked][cells].mean() > ON_SUBJECT
            subject = subject | {region} if inside else subject - {region}
    # A region is also the subject if most of its images have no other, as in a close-up or a texture.
    empty = replace(layout, subject=frozenset(subject)).subject_cells.mean((1, 2)) < LEAST_SUBJECT
    subject |= {region for region in regions if empty[shown_in(layout.areas([region]))].mean() > 0.5}
    return with_parts(layout, subject, patterns)


def _centrality(layout: Layout, pattern: Pattern) -> float:
    """How often the cue covers the central five eighths of the width and height. An even spread gives 1."""
    counts = layout.cells([pattern]).sum(0)
    top, left = (round(side * 3 / 16) for side in counts.shape)
    return float(counts[top:-top, left:-left].mean() / counts.mean())


def with_parts(layout: Layout, subject: set[Pattern], patterns: Sequence[Pattern]) -> Layout:
    """Return the layout with this subject, plus the natural marks that lie on it, such as an eye."""
    on_subject = replace(layout, subject=frozenset(subject)).subject_cells
    natural = [pattern for pattern in patterns if pattern.kind == "mark" and pattern not in layout.pasted]
    central = [mark for mark in natural if _centrality(layout, mark) > PERIPHERAL]
    parts = {mark for mark in central if on_subject[layout.cells([mark])].mean() > 0.35}  # its mask has a margin
    return replace(layout, subject=frozenset(subject | parts))


def clear_examples(layout: Layout, pattern: Pattern, count: int) -> list[int]:
    """Return some images that show the cue at about its usual size."""
    areas = layout.areas([pattern])
    showing = np.flatnonzero(shown_in(areas))
    nearest = showing[np.argsort(np.abs(areas[showing] - typical_area(areas)), kind="stable")]
    candidates = nearest[: max(count, len(nearest) // 2)].tolist()
    return random.Random(0).sample(candidates, min(count, len(candidates)))


def check_subject_model(namer: Model) -> None:
    if namer.text is None or namer.head is not None:
        raise InputError(
            f"{namer.name} has no text encoder to find a subject with. Use a model such as {SUBJECT_MODEL}."
        )


def name_cues(
    run: Run,
    namer: Model,
    subject: str,
    layout: Layout,
    patterns: Sequence[Pattern],
    examples: Sequence[Example],
    preprocess: Preprocess,
) -> tuple[Layout, dict[Pattern, str]]:
    """Match cut-outs of each cue against `subject` and a list of other names. Return the new layout and the names."""
    assert namer.text is not None
    others = loads(files("vitscope.audits").joinpath("vocabulary.toml").read_text(encoding="utf-8"))["names"]
    names = [subject, *others]
    texts = F.normalize(namer.text.head([f"a photo of {name}." for name in names]).weight.detach()).cpu()
    shown = [(pattern, index) for pattern in patterns for index in clear_examples(layout, pattern, CUTOUTS)]
    side = namer.preprocess.size[::-1]
    cutouts = [
        Example(str((cue, index)), _cutout(examples[index], layout.cells([cue])[index], preprocess).resize(side))
        for cue, index in shown
    ]
    embeddings = collect(run, namer, cutouts, 8, "Naming the cues", namer.predict)
    cosines = F.normalize(embeddings) @ texts.T
    scores = {pattern: cosines[[owner == pattern for owner, _ in shown]].mean(0) for pattern in patterns}
    matching = _matching(scores, subject)
    named = {pattern: names[0 if pattern in matching else 1 + int(row[1:].argmax())] for pattern, row in scores.items()}
    main_parts = {pattern for pattern in matching if pattern.kind == "region" or pattern in layout.pasted}
    layout = with_parts(layout, main_parts | _unrecognised_parts(layout, scores), patterns)
    return layout, named | dict.fromkeys(layout.subject, subject)


def _matching(scores: Mapping[Pattern, Tensor], subject: str) -> set[Pattern]:
    matching = {pattern for pattern, row in scores.items() if row[0] >= row[1:].max()}
    if not any(pattern.kind == "region" for pattern in matching):
        raise InputError(f"No cue looks like {subject!r}. Name what the images show in simpler words, as in 'a bird'.")
    if matching == scores.keys():
        raise InputError(
            f"Every cue looks like {subject!r}, so nothing is left to swap. "
            "Name only the object, or choose the cues yourself."
        )
    return matching


def _unrecognised_parts(layout: Layout, scores: Mapping[Pattern, Tensor]) -> set[Pattern]:
    """A cut-out belly or tail does not look like a bird, but it is central, and more bird-like than most regions."""
    cosines = {pattern: float(row[0]) for pattern, row in scores.items() if pattern.kind == "region"}
    usual = median(cosines.values())
    return {region for region, cosine in cosines.items() if cosine > usual and _centrality(layout, region) > CENTRAL}


def _cutout(example: Example, cells: np.ndarray, preprocess: Preprocess) -> Image.Image:
    """Return the cue alone on a grey square that just fits it."""
    photo = preprocess.restore(example.read(preprocess).pixels)
    mask = Image.fromarray(to_mask(cells, photo.size[::-1]).numpy())
    left, top, right, bottom = box = mask.getbbox() or (0, 0, *photo.size)
    side = max(right - left, bottom - top)
    square = Image.new("RGB", (side, side), "grey")
    square.paste(photo.crop(box), ((side - right + left) // 2, (side - bottom + top) // 2), mask.crop(box))
    return square
