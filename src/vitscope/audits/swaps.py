"""A swap keeps an image's subject and label, and replaces some of its cues with those of a donor image.

Wherever either image shows one of those cues, the pixels come from the donor. Before that, the donor's own subject,
and any mark that is not being swapped, is painted over with a mirror image of its surroundings.
"""

import random
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from vitscope.audits.cue_maps import ARTEFACT, SCENE, Layout, Pattern, object_mask, shown_in, to_mask, typical_area
from vitscope.data.example import Example
from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError

SMALL = 0.2  # an artefact that covers less of the image may lie on top of the subject, like a mark
LEAST_SUBJECT = 0.02  # with a smaller subject, swapping the background could remove what the label refers to
MOST_RIM = 0.4  # the largest share of a subject that is trimmed off
DONORS_SEEN = 3  # of this many random donors, the one with the least to paint over is used


class Swap(NamedTuple):
    """One swap, with images given by their index.

    Attributes:
        recipient: The image that keeps its subject.
        donor: The image that supplies the cues. If it is the recipient itself, it is mirrored.
        like: For a control, the donor of the real swap. It gives the cue's position if the control's donor has no cue.
        trimmed: Whether to trim the subject's rim, where some of the old background would give the class away.
    """

    recipient: int
    donor: int
    like: int | None = None
    trimmed: bool = False


class _Parts(NamedTuple):
    """One image, and masks of its pixels."""

    pixels: Tensor
    clean: Tensor  # the image without the artefact, if the artefact is being swapped
    kept: Tensor  # stays in a recipient, and is painted over in a donor image
    behind: Tensor  # swapped, unless the other image keeps it
    on_top: Tensor  # always swapped


class Swapper:
    """Makes the swaps of a set of cues.

    Attributes:
        shows: For each image, whether it shows any of the cues.
        can_receive: For each image, whether enough of its subject would be left after a swap.
    """

    def __init__(
        self, layout: Layout, patterns: Collection[Pattern], examples: Sequence[Example], preprocess: Preprocess
    ) -> None:
        self._examples, self._preprocess, self._patterns = examples, preprocess, set(patterns)
        small = {pattern for pattern in patterns if pattern.kind == "mark"}
        if ARTEFACT in patterns and typical_area(layout.areas([ARTEFACT])) < SMALL:
            small.add(ARTEFACT)
        large = self._patterns - small
        self._subject, self._held = layout.subject_cells, layout.cells(layout.pasted - small)
        self._parts_of_subject, self._on_top = layout.cells(large & layout.subject), layout.cells(small)
        self._behind = layout.cells(large) | (SCENE in patterns)
        if ARTEFACT in patterns:  # marks that were found on the artefact are swapped with it
            self._held &= ~layout.maps.artefacts.any((1, 2), keepdims=True)
        self._subject_areas = self._subject.mean((1, 2))
        self.shows = np.any([shown_in(layout.areas([pattern])) for pattern in patterns], axis=0)
        self.can_receive = (self._subject_areas >= LEAST_SUBJECT) | (large <= layout.subject)

    def pick_donor(self, candidates: np.ndarray, rng: random.Random) -> int:
        seen = [int(rng.choice(candidates)) for _ in range(DONORS_SEEN if SCENE in self._patterns else 1)]
        return min(seen, key=lambda donor: (not self.can_receive[donor], self._subject_areas[donor]))

    def changes(self, swap: Swap) -> bool:
        return bool(self.can_receive[swap.recipient] and self.shows[[swap.recipient, swap.donor]].any())

    def example(self, swap: Swap) -> Example:
        """Return the swapped image as an example. Its pixels are computed only when it is read."""
        recipient, donor = self._examples[swap.recipient], self._examples[swap.donor]
        return Example(f"{recipient.name} with {donor.name}", partial(self.pixels, swap), recipient.label)

    def pixels(self, swap: Swap) -> Tensor:
        recipient, donor = self._parts(swap.recipient), self._parts(swap.donor)
        if donor.pixels.shape != recipient.pixels.shape:
            raise InputError("The images differ in size, so they cannot be swapped. Give them as files or PIL images.")
        if swap.donor == swap.recipient:
            donor = _Parts(*(part.flip(-1) for part in donor))
        place = self._parts(swap.like) if swap.like is not None and not self.shows[swap.donor] else donor
        margin = max(donor.pixels.shape[1:]) // self._subject.shape[1]
        kept = _trimmed(recipient.kept, margin) if swap.trimmed else recipient.kept
        taken = (recipient.behind | place.behind) & ~kept | place.on_top
        if recipient.clean is recipient.pixels:
            taken |= recipient.on_top
        hidden = _grown(donor.kept, margin) & ~donor.on_top & ~self._mask(self._parts_of_subject, swap.donor, taken)
        return torch.where(taken, painted_over(donor.pixels, hidden), recipient.clean)

    def _parts(self, index: int) -> _Parts:
        example = self._examples[index]
        image = example.read(self._preprocess)
        subject, held, parts_of_subject, behind, on_top = (
            self._mask(cells, index, image.pixels)
            for cells in (self._subject, self._held, self._parts_of_subject, self._behind, self._on_top)
        )
        if example.regions:
            subject = object_mask(example, image, self._preprocess)
        has_clean = ARTEFACT in self._patterns and example.clean is not None
        clean = example.read_clean(image, self._preprocess).pixels if has_clean else image.pixels
        return _Parts(image.pixels, clean, (subject & ~parts_of_subject | held) & ~on_top, behind, on_top)

    @staticmethod
    def _mask(cells: np.ndarray, index: int, like: Tensor) -> Tensor:
        return to_mask(cells[index], like.shape)


def _grown(mask: Tensor, pixels: int) -> Tensor:
    side = 2 * pixels + 1
    across = F.max_pool2d(mask[None].float(), (1, side), 1, (0, pixels))
    return F.max_pool2d(across, (side, 1), 1, (pixels, 0))[0].bool()


def _trimmed(mask: Tensor, pixels: int) -> Tensor:
    """Shrink the mask by this many pixels, or by fewer if it would lose more than `MOST_RIM` of its area."""
    depths = torch.from_numpy(distance_transform_edt(mask.numpy()))
    return depths > min(pixels, float(depths[mask].quantile(MOST_RIM))) if mask.any() else mask


def painted_over(pixels: Tensor, hidden: Tensor) -> Tensor:
    """Give each `hidden` pixel of (3, H, W) the colour of its reflection about the nearest visible pixel."""
    if hidden.all():
        return pixels.mean((1, 2), keepdim=True).expand_as(pixels)
    nearest = torch.from_numpy(distance_transform_edt(hidden.numpy(), return_distances=False, return_indices=True))
    last = torch.tensor(hidden.shape).view(2, 1, 1) - 1
    beyond = 2 * nearest - torch.from_numpy(np.indices(hidden.shape))
    reflected = (last - (last - beyond.abs()).abs()).clamp_min(0)  # also reflect at the image's edges
    rows, columns = torch.where(hidden[reflected[0], reflected[1]], nearest, reflected)
    return pixels[:, rows, columns]
