"""A swap keeps an image's subject and label, and replaces some of its cues with those of a donor image.

Wherever either image shows one of those cues, the pixels come from the donor. Before that, the donor's own subject,
and any mark that is not being swapped, is painted over with a mirror image of its surroundings.

A subject that fills the frame has no background to replace, or to give. As a recipient, it is cut to the outline of
the donor's subject. As a donor, it makes the recipient's subject fill the frame too.
"""

import random
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt, maximum_filter
from torch import Tensor

from vitscope.audits.class_looks import COMPRESSION, NOISE, SHARPNESS, ClassLooks
from vitscope.audits.cue_maps import ARTEFACT, LEAST_BACKGROUND, SCENE, SMALL, Layout, Pattern, to_mask, typical_area
from vitscope.audits.originals import Original, Originals
from vitscope.data.example import Composed, Example, Input
from vitscope.errors import InputError

LEAST_SUBJECT = 0.02  # with a smaller subject, swapping the background could remove what the label refers to
LEAST_LEFT = 0.4  # the share of the frame that must remain of a subject that filled it
LEAST_VISIBLE = 0.03  # the share of a donor from which the rest of it can be painted over
MOST_RIM = 0.4  # the largest share of a subject that is trimmed off
DONORS_SEEN = 3  # of this many random donors, the one with the least to paint over is used


class Swap(NamedTuple):
    """One swap, with images given by their index.

    Attributes:
        recipient: The image that keeps its subject.
        donor: The image that supplies the cues. If it is the recipient itself, it is mirrored.
        like: The donor of the other half of a `Pair`. If this one's has no cue, that one's place is replaced.
        trimmed: Whether to trim the subject's rim, where some of the old background would give the class away.
        opposed: For a control, whether to shift the looks as far as the real swap does, in the opposite direction.
        returned: For a control, whether to shift the sharpness and the noise as the real swap does, and then back.
    """

    recipient: int
    donor: int
    like: int | None = None
    trimmed: bool = False
    opposed: bool = False
    returned: bool = False


class Pair(NamedTuple):
    """A swap with a donor of another class, and its control with one of the same class. Both have the same seams."""

    swap: Swap
    control: Swap

    @classmethod
    def of(cls, recipient: int, donor: int, control: int, *, trimmed: bool = False, opposed: bool = False) -> "Pair":
        return cls(Swap(recipient, donor, control, trimmed), Swap(recipient, control, donor, trimmed, opposed))


class _Parts(NamedTuple):
    """One image, and masks of its pixels."""

    pixels: Tensor
    clean: Tensor  # the image without the artefact, if the artefact is being swapped
    kept: Tensor  # stays in a recipient, and is painted over in a donor image
    behind: Tensor  # swapped, unless the other image keeps it
    on_top: Tensor  # always swapped
    released: Tensor  # a cue that is swapped even inside the subject's outline


class Swapper:
    """Makes the swaps of a set of cues.

    Attributes:
        shows: For each image, whether it shows any of the cues that have a place.
        can_receive: For each image, whether enough of its subject would be left after a swap.
    """

    def __init__(self, layout: Layout, patterns: Collection[Pattern], originals: Originals, looks: ClassLooks) -> None:
        self._originals, self._examples, self._class_looks = originals, originals.examples, looks
        self._looks = sorted(pattern.number for pattern in patterns if pattern.kind == "look")
        self._patterns = {pattern for pattern in patterns if pattern.kind != "look"}
        small = {pattern for pattern in patterns if pattern.kind == "mark" or pattern in layout.stickers}
        if ARTEFACT in patterns and typical_area(layout.areas([ARTEFACT])) < SMALL:
            small.add(ARTEFACT)
        large = self._patterns - small
        # What the user named as a cue is no subject, even where it lies inside the subject's outline.
        released = {pattern for pattern in large if pattern in layout.subject or pattern.kind == "given"}
        self._layout, self._small, self._large, self._released = layout, small, large, released
        self._subject_areas = layout.subject_cells.mean((1, 2))
        self.shows = np.any([np.zeros(len(self._examples), bool), *map(layout.shows, self._patterns)], axis=0)
        self.can_receive = (self._subject_areas >= LEAST_SUBJECT) | (large <= released)

    def pick_donor(self, candidates: np.ndarray, rng: random.Random) -> int:
        seen = [int(rng.choice(candidates)) for _ in range(DONORS_SEEN if SCENE in self._patterns else 1)]
        return min(seen, key=lambda donor: (not self.can_receive[donor], self._subject_areas[donor]))

    def changes(self, swap: Swap) -> bool:
        return self._moves_cues(swap) or bool(self._shifts(swap))

    def example(self, swap: Swap) -> Example:
        """Return the swapped image as an example. Its pixels are computed only when it is read."""
        recipient, donor = self._examples[swap.recipient], self._examples[swap.donor]
        return Example(f"{recipient.name} with {donor.name}", Composed(partial(self._start, swap)), recipient.label)

    def pixels(self, swap: Swap) -> Tensor:
        return self._start(swap)()

    def measure_ahead(self, recipients: Iterable[int]) -> None:
        """Measure the looks of these images in several threads, if their swaps will need that."""
        if self._looks:
            self._class_looks.measure_ahead(recipients)

    def _start(self, swap: Swap) -> Callable[[], Tensor]:
        """Get hold of the images. Any thread may call the result, which does the work."""
        shifts, moves_cues, needed = self._shifts(swap), self._moves_cues(swap), {swap.recipient}
        if moves_cues:
            needed |= {swap.donor, self._place_from(swap)}
        readers = {index: self._originals.reader(index, ARTEFACT in self._patterns) for index in needed}
        recipient = self._examples[swap.recipient]
        read_photo = recipient.reader(self._originals.preprocess) if COMPRESSION in shifts else None

        def compose() -> Tensor:
            images = {index: read() for index, read in readers.items()}
            pixels = self._with_donors_cues(swap, images) if moves_cues else images[swap.recipient].pixels
            if shifts:
                image = read_photo() if read_photo else Input(images[swap.recipient].pixels, None)
                pixels = self._class_looks.edited(image, pixels, shifts, seed=swap.recipient + swap.donor)
                if swap.returned:
                    pixels = self._class_looks.edited(image, pixels, _negated(shifts), seed=swap.recipient)
            return pixels

        return compose

    def _place_from(self, swap: Swap) -> int:
        """The image whose cues say what is replaced."""
        return swap.donor if swap.like is None or self.shows[swap.donor] else swap.like

    def _moves_cues(self, swap: Swap) -> bool:
        involved = [image for image in (swap.recipient, swap.donor, swap.like) if image is not None]
        return bool(self.can_receive[swap.recipient] and self.shows[involved].any())

    def _shifts(self, swap: Swap) -> dict[int, np.ndarray]:
        if swap.opposed and swap.like is not None:
            return _negated(self._shifts(Swap(swap.recipient, swap.like)))
        if swap.returned and swap.like is not None:
            shifts = self._shifts(Swap(swap.recipient, swap.like))
            return {look: shift for look, shift in shifts.items() if look in (SHARPNESS, NOISE)}
        return self._class_looks.shifts(self._looks, swap.recipient, swap.donor)

    def _with_donors_cues(self, swap: Swap, images: Mapping[int, Original]) -> Tensor:
        parts = {index: self._parts(index, image) for index, image in images.items()}
        recipient, donor = parts[swap.recipient], parts[swap.donor]
        if donor.pixels.shape != recipient.pixels.shape:
            raise InputError("The images differ in size, so they cannot be swapped. Give them as files or PIL images.")
        if swap.donor == swap.recipient:
            donor = _Parts(*(part.flip(-1) for part in donor))
        place = donor if self._place_from(swap) == swap.donor else parts[self._place_from(swap)]
        margin = max(donor.pixels.shape[1:]) // self._layout.subject_cells.shape[1]

        is_trimmed = swap.trimmed and not self._examples[swap.recipient].regions  # a mask is exact
        kept = _trimmed(recipient.kept, margin) if is_trimmed else recipient.kept
        outside = place.behind & ~place.kept
        if self._subject_areas[swap.recipient] > 1 - LEAST_BACKGROUND and _area(outside) < 1 - LEAST_LEFT:
            kept = kept & ~outside
        taken = (recipient.behind | place.behind) & ~kept | place.on_top
        if recipient.clean is recipient.pixels:
            taken |= recipient.on_top

        hidden = _grown(donor.kept, margin) & ~donor.on_top & ~donor.released
        if _area(~hidden & ~donor.on_top) >= LEAST_VISIBLE:
            return torch.where(taken, painted_over(donor.pixels, hidden), recipient.clean)
        filled = painted_over(recipient.clean, _grown(taken, margin // 2))
        return torch.where(donor.on_top, donor.pixels, filled)

    def _parts(self, index: int, image: Original) -> _Parts:
        """Make one image's masks. Storing them for all images and cues would take too much memory."""
        layout = self._layout
        # Marks that were found on the artefact are swapped with it.
        is_on_artefact = ARTEFACT in self._patterns and layout.maps.artefacts[index].any()
        grids = (
            layout.subject_cells[index],
            layout.cells(() if is_on_artefact else layout.stickers - self._small, index),
            layout.cells(self._released, index),
            layout.cells(self._large, index) | (SCENE in self._patterns),
            layout.cells(self._small, index),
        )
        subject, held, released, behind, on_top = (to_mask(cells, image.pixels.shape) for cells in grids)
        subject = subject if image.subject is None else image.subject
        clean = image.pixels if image.clean is None else image.clean
        return _Parts(image.pixels, clean, (subject & ~released | held) & ~on_top, behind, on_top, released)


def _negated(shifts: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    return {look: -shift for look, shift in shifts.items()}


def _area(mask: Tensor) -> float:
    return float(mask.float().mean())


def _grown(mask: Tensor, pixels: int) -> Tensor:
    return torch.from_numpy(maximum_filter(mask.numpy(), 2 * pixels + 1, mode="constant"))


def _trimmed(mask: Tensor, pixels: int) -> Tensor:
    """Shrink the mask by this many pixels, or by fewer if it would lose more than `MOST_RIM` of its area."""
    if mask.all() or not mask.any():
        return mask
    depths = torch.from_numpy(distance_transform_edt(mask.numpy()))
    return depths > min(pixels, float(depths[mask].quantile(MOST_RIM)))


def painted_over(pixels: Tensor, hidden: Tensor) -> Tensor:
    """Give each `hidden` pixel of (3, H, W) the colour of its reflection about the nearest visible pixel."""
    if hidden.all():
        return pixels.mean((1, 2), keepdim=True).expand_as(pixels)
    is_hidden, last = hidden.numpy(), np.array(hidden.shape, np.int32)[:, None, None] - 1
    nearest = distance_transform_edt(is_hidden, return_distances=False, return_indices=True)  # a visible one is its own
    reflected = 2 * nearest - np.indices(is_hidden.shape, np.int32)
    reflected = (last - np.abs(last - np.abs(reflected))).clip(0)  # also reflect at the image's edges
    to_nearest, to_reflected = (rows * hidden.shape[1] + columns for rows, columns in (nearest, reflected))
    sources = np.where(is_hidden.take(to_reflected), to_nearest, to_reflected)
    return torch.from_numpy(pixels.flatten(1).numpy().take(sources, axis=1))
