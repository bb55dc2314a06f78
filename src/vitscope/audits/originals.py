"""The audited images, as swaps and pictures read them. They ask for each several times, so a run keeps some."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vitscope.audits.cue_maps import object_mask
from vitscope.data.example import Example
from vitscope.data.preprocess import Preprocess

MOST_KEPT = 2**28  # bytes, which hold 1,783 photos of 224×224


class Original(NamedTuple):
    """One image at the model's input size.

    Attributes:
        pixels: The model's input.
        clean: That of its clean version, if it has one and that was asked for.
        subject: The union of its masks, if it has any.
    """

    pixels: Tensor
    clean: Tensor | None
    subject: Tensor | None


class Originals:
    """Reads the `examples` by their index. To notice that an image has changed, read the example itself.

    Attributes:
        looks: The measurements that `ClassLooks` has made, by the image and by the cells that it measured.
    """

    def __init__(self, examples: Sequence[Example], preprocess: Preprocess) -> None:
        self.examples, self.preprocess = examples, preprocess
        self.looks: dict[tuple[int, bytes], dict[int, np.ndarray]] = {}
        self._kept: dict[tuple[int, bool], Original] = {}
        self._locks: defaultdict[int, Lock] = defaultdict(Lock)
        self._room = 0

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Within this block, keep the images that are read first. Donors are random, so no others would be better."""
        self._room = MOST_KEPT
        try:
            yield
        finally:
            self._room = 0
            self._kept.clear()
            self._locks.clear()

    def as_seen(self, index: int) -> Image.Image:
        return self.preprocess.restore(self.reader(index)().pixels)

    def reader(self, index: int, with_clean: bool = False) -> Callable[[], Original]:
        """Return a function that any thread may call for the image."""
        example = self.examples[index]
        with_clean = with_clean and example.clean is not None
        if kept := self._kept.get((index, with_clean)):
            return partial(self._converted, kept, self._from_kept)
        return example.for_any_thread(partial(self._read_once, index, with_clean))

    def _read_once(self, index: int, with_clean: bool) -> Original:
        """A swap and its control are composed at the same time, and need the same recipient."""
        with self._locks[index] if self._room > 0 else nullcontext():
            if kept := self._kept.get((index, with_clean)):
                return self._converted(kept, self._from_kept)
            original = self._read(self.examples[index], with_clean)
            if self._room > 0:
                kept = self._kept[index, with_clean] = self._converted(original, self._to_keep)
                self._room -= sum(part.nbytes for part in kept if part is not None)
            return original

    def _read(self, example: Example, with_clean: bool) -> Original:
        image = example.read(self.preprocess)
        clean = example.read_clean(image, self.preprocess).pixels if with_clean else None
        return Original(image.pixels, clean, object_mask(example, image, self.preprocess) if example.regions else None)

    @staticmethod
    def _converted(original: Original, convert: Callable[[Tensor], Tensor]) -> Original:
        pixels, clean, subject = original
        return Original(convert(pixels), None if clean is None else convert(clean), subject)

    def _to_keep(self, pixels: Tensor) -> Tensor:
        """Return the 8-bit colours if they give exactly these pixels, and otherwise a copy."""
        colours = (255 * self.preprocess.to_unit(pixels)).round().byte()
        return colours if torch.equal(self._from_kept(colours), pixels) else pixels.clone()

    def _from_kept(self, kept: Tensor) -> Tensor:
        return kept.clone() if kept.is_floating_point() else self.preprocess.from_unit(kept / 255)
