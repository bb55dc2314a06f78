"""Describing a cue from its pixels alone: its colour, its place in the image, and for a look, how a class differs."""

import random
from collections.abc import Sequence

import numpy as np
from matplotlib.colors import rgb_to_hsv

from vitscope.audits.association import associations
from vitscope.audits.class_looks import SHARPNESS, ClassLooks, largest_classes
from vitscope.audits.cue_maps import Layout, Pattern, to_mask, typical_area
from vitscope.audits.looks import LOOKS
from vitscope.audits.originals import Originals

HUES = {"red": 15, "orange": 42, "yellow": 70, "green": 165, "cyan": 195, "blue": 255, "purple": 300, "pink": 345}
COLOURS = [*HUES, "brown", "black", "grey", "white"]
EXAMPLES = 8  # the number of images in which a colour is judged


def clear_examples(layout: Layout, pattern: Pattern, count: int, among: np.ndarray | bool = True) -> list[int]:
    """Return some images that show the cue at about its usual size."""
    areas, showing = layout.areas([pattern]), np.flatnonzero(layout.shows(pattern) & among)
    nearest = showing[np.argsort(np.abs(areas[showing] - typical_area(areas)), kind="stable")]
    candidates = nearest[: max(count, len(nearest) // 2)].tolist() if np.ptp(areas) else nearest.tolist()
    return random.Random(0).sample(candidates, min(count, len(candidates)))


def colour_shares(layout: Layout, pattern: Pattern, images: Sequence[int], originals: Originals) -> np.ndarray:
    """Return the share of each of the `COLOURS`, in the cue and outside it, as (2, colours)."""
    counts, cells = np.zeros((2, len(COLOURS))), layout.cells([pattern])
    for index in images:
        colours = np.asarray(originals.as_seen(index))[::2, ::2]
        names, inside = _colour_numbers(colours), to_mask(cells[index], colours.shape[:2]).numpy()
        counts += [np.bincount(names[part], minlength=len(COLOURS)) for part in (inside, ~inside)]
    return np.asarray(counts / counts.sum(1, keepdims=True).clip(min=1))


def has_fixed_colour(layout: Layout, pattern: Pattern, originals: Originals) -> bool:
    """Whether a mark has one and the same colour in nearly all images, as a sticker has and a natural thing has not."""
    cells, has_colour = layout.cells([pattern]), []
    for index in clear_examples(layout, pattern, 2 * EXAMPLES):
        levels = np.asarray(originals.as_seen(index), int) // 16
        shades, inside = levels @ [1, 16, 16**2], to_mask(cells[index], levels.shape[:2]).numpy()
        within, around = (np.bincount(shades[part], minlength=16**3) / max(part.sum(), 1) for part in (inside, ~inside))
        has_colour.append(within > np.maximum(0.02, 4 * around))
    return bool(np.mean(has_colour, axis=0).max() >= 0.75)


def _colour_numbers(colours: np.ndarray) -> np.ndarray:
    hue, saturation, value = np.moveaxis(rgb_to_hsv(colours / 255), -1, 0)
    by_hue = np.digitize(360 * hue, list(HUES.values())) % len(HUES)
    special = {
        "black": value < 0.16,
        "white": (saturation < 0.08) & (value > 0.85),
        "grey": (saturation < 0.18) & (value <= 0.85),
        "brown": (by_hue <= 1) & ((value < 0.6) | (saturation < 0.5)),
    }
    return np.select(list(special.values()), list(map(COLOURS.index, special)), by_hue)


def describe_place(layout: Layout, pattern: Pattern, originals: Originals) -> str:
    """Return words such as "a small green mark in a corner"."""
    inside, outside = colour_shares(layout, pattern, clear_examples(layout, pattern, EXAMPLES), originals)
    cells = layout.cells([pattern])[layout.shows(pattern)]
    if pattern.kind == "mark":  # its cells have a margin, so its colours are those that the rest of the image lacks
        excess = inside - outside
        names = [COLOURS[each] for each in np.argsort(-excess)[:2] if excess[each] > max(0.03, excess.max() / 2)]
        words = ["small" if cells.mean() < 0.15 else "", " and ".join(names), "mark"]
    else:
        words = [COLOURS[inside.argmax()] if inside.max() > 0.5 else "recurring", "area"]
    text = " ".join(filter(None, [*words, _place(cells)]))
    return f"{'an' if text[0] in 'aeiou' else 'a'} {text}"


def _place(cells: np.ndarray) -> str:
    """Where most of these (images, rows, columns) lie."""
    rows, columns = np.meshgrid(*((np.arange(side) + 0.5) / side - 0.5 for side in cells.shape[1:]), indexing="ij")
    top, bottom, left, right = rows < -0.18, rows > 0.18, columns < -0.18, columns > 0.18
    places = {
        "in the top left corner": top & left,
        "in the top right corner": top & right,
        "in the bottom left corner": bottom & left,
        "in the bottom right corner": bottom & right,
        "at the top": top,
        "at the bottom": bottom,
        "in a corner": (top | bottom) & (left | right),
        "on the left": left,
        "on the right": right,
        "in the middle": np.hypot(rows, columns) < 0.35,
        "along the edges": np.maximum(abs(rows), abs(columns)) > 0.3,
    }
    counts = cells.sum(0)
    return next((name for name, place in places.items() if counts[place].sum() > 0.85 * counts.sum()), "in any place")


def describe_background(
    layout: Layout, pattern: Pattern, classes: np.ndarray, labels: Sequence[str], originals: Originals
) -> str:
    """Return "the background", with the frame or the colour that most sets one class's apart, if any does."""
    framed = associations(layout.areas(layout.in_frame) > 0, classes, labels)
    if framed:
        return f"the background with the frame of “{framed[0].label}” images"
    shares = {
        label: colour_shares(layout, pattern, images, originals)[0] * len(images) / EXAMPLES
        for label in largest_classes(classes)
        for images in [clear_examples(layout, pattern, EXAMPLES, classes == label)]
    }
    gaps = {
        (label, colour): share[colour] - np.mean([other[colour] for each, other in shares.items() if each != label])
        for label, share in shares.items()
        for colour in np.flatnonzero(share > 0.5).tolist()
    }
    if not gaps or max(gaps.values()) < 0.35:
        return "the background"
    label, colour = max(gaps, key=gaps.__getitem__)
    return f"the background, including the {COLOURS[colour]} background of “{labels[label]}” images"


def describe_look(looks: ClassLooks, pattern: Pattern, classes: np.ndarray, labels: Sequence[str]) -> str:
    """Return words such as "the tone that makes “cat” images darker", for the class that differs most."""
    look, compared = LOOKS[pattern.number], largest_classes(classes)
    shifts = {
        label: np.mean([looks.shift(pattern.number, other, label) for other in compared if other != label], axis=0)
        for label in compared
    }
    label = max(shifts, key=lambda each: np.abs(shifts[each]).max())
    if np.abs(shifts[label]).max() < 2 * look.least:
        return f"the {look.name}"
    if pattern.number == SHARPNESS and looks.noise_follows_blur:
        words = "sharper and noisier" if shifts[label][-1] > 0 else "blurrier and less noisy"
        return f"the sharpness and noise that make “{labels[label]}” images {words}"
    return f"the {look.name} that makes “{labels[label]}” images {look.adjective(shifts[label])}"
