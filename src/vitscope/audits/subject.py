"""Where the subject lies. A model is supposed to depend on it, so only what lies outside it can be a shortcut.

A locator outlines it in every image. It is taught by the user's masks, by their drawing (`outlining.py`), or by an
image-text model that looks for their words (`naming.py`). With none of these, it is taught by a guess: photographers
keep the subject in the middle.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from vitscope.audits.cue_maps import Codebook, Layout, Pattern, object_cells
from vitscope.audits.frames import is_part_of_frame
from vitscope.audits.locator import UNKNOWN, Lesson
from vitscope.data.example import Example
from vitscope.data.preprocess import Preprocess

SubjectBy = Literal["masks", "drawing", "model-labelled", "place"]

MOST_TAUGHT = 48  # images
MASKS_PENALTY, GUESS_PENALTY = 0.03, 3.0
MIDDLE, EDGE = 0.22, 0.42  # distances from the centre, as shares of a side
ON_SUBJECT = 0.5  # the share of a cue that must lie inside the subject, for it to be a part of it
MARK_ON_SUBJECT = 0.35  # the same for a mark, whose cells include a margin


def lesson_from_masks(examples: Sequence[Example], preprocess: Preprocess, grid: Sequence[int]) -> Lesson | None:
    """Return None if no image has a mask."""
    masked = [index for index, example in enumerate(examples) if example.regions][:MOST_TAUGHT]
    cells = [object_cells(examples[index], examples[index].read(preprocess), preprocess, grid) for index in masked]
    return Lesson(masked, torch.tensor(np.array(cells, np.int8)), MASKS_PENALTY) if masked else None


def lesson_from_place(images: int, grid: Sequence[int]) -> Lesson:
    rows, columns = torch.meshgrid(*((torch.arange(side) + 0.5) / side - 0.5 for side in grid), indexing="ij")
    cells = torch.full(tuple(grid), UNKNOWN)
    cells[rows.hypot(columns) < MIDDLE] = 1
    cells[rows.abs().maximum(columns.abs()) > EDGE] = 0
    taught = list(range(min(images, 2 * MOST_TAUGHT)))
    return Lesson(taught, cells.expand(len(taught), -1, -1), GUESS_PENALTY)


def with_roles(
    layout: Layout, codebook: Codebook, patterns: Sequence[Pattern], by: SubjectBy, miniatures: Tensor
) -> Layout:
    """Return the layout with the cues that are part of the subject, and with the marks that count as pasted.

    A faint mark counts as pasted unless it lies on the subject, whose edge it may then be. A pasted mark may lie on top
    of the subject. It is a part only of a subject that the user gave, and only if it is most of that subject. The
    pieces of a frame around the subject also belong to the background.
    """
    subject = layout.subject_cells
    inside = {pattern: subject[layout.cells([pattern])].mean() for pattern in patterns}
    pasted = codebook.pasted | {mark for mark in codebook.faint if inside.get(mark, 1) <= MARK_ON_SUBJECT}

    def is_part(pattern: Pattern) -> bool:
        if pattern.kind != "mark":
            return pattern.kind == "region" and inside[pattern] > ON_SUBJECT
        if by == "place" and pattern in codebook.pasted | codebook.faint:
            return False
        cells = layout.cells([pattern])
        is_most_of_subject = (cells & subject).sum() > ON_SUBJECT * subject[cells.any((1, 2))].sum()
        return bool(is_most_of_subject or (pattern not in pasted and inside[pattern] > MARK_ON_SUBJECT))

    outside = [mark for mark in pasted if inside.get(mark, 1) <= MARK_ON_SUBJECT]
    in_frame = frozenset(
        mark for mark in outside if is_part_of_frame(layout.cells([mark]), layout.shows(mark), miniatures)
    )
    return replace(layout, subject=frozenset(filter(is_part, patterns)), pasted=pasted, in_frame=in_frame)
