"""The audited images, as swaps and pictures read them. They ask for each several times, so a run keeps some."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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

MOST_KEPT = 2**27  # bytes, which hold 891 photos of 224×224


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


class _Store:
    """One block of memory for all kept images. Among the threads' passing allocations, they would fragment the heap."""

    def __init__(self) -> None:
        self.images: dict[tuple[int, bool], Original] = {}
        self.reading: defaultdict[int, Lock] = defaultdict(Lock)
        self.is_full = False
        self._free, self._taking = torch.empty(MOST_KEPT, dtype=torch.uint8), Lock()

    def add(self, key: tuple[int, bool], image: Original) -> None:
        with self._taking:
            self.is_full |= sum(_size(part) for part in image if part is not None) > len(self._free)
            if not self.is_full:
                self.images[key] = Original._make(None if part is None else self._copy(part) for part in image)

    def _copy(self, tensor: Tensor) -> Tensor:
        place, self._free = self._free[: tensor.nbytes], self._free[_size(tensor) :]
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _size(tensor: Tensor) -> int:
    """In bytes, rounded up so that floats may follow."""
    return tensor.nbytes + -tensor.nbytes % torch.float32.itemsize


class Originals:
    """Reads the `examples` by their index. To notice that an image has changed, read the example itself.

    Attributes:
        looks: The measurements that `ClassLooks` has made, by the image and by the cells that it measured.
    """

    def __init__(self, examples: Sequence[Example], preprocess: Preprocess) -> None:
        self.examples, self.preprocess = examples, preprocess
        self.looks: dict[tuple[int, bytes], dict[int, np.ndarray]] = {}
        self._store: _Store | None = None

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Within this block, keep the images that are read first. Donors are random, so no others would be better."""
        self._store = _Store()
        try:
            yield
        finally:
            self._store = None

    def as_seen(self, index: int) -> Image.Image:
        return self.preprocess.restore(self.reader(index)().pixels)

    def reader(self, index: int, with_clean: bool = False) -> Callable[[], Original]:
        """Return a function that any thread may call for the image."""
        example = self.examples[index]
        with_clean = with_clean and example.clean is not None
        if self._store and (kept := self._store.images.get((index, with_clean))):
            return partial(self._converted, kept, self._from_kept)
        if self._store and not self._store.is_full:
            return example.for_any_thread(partial(self._read_and_keep, self._store, index, with_clean))
        return example.for_any_thread(partial(self._read, example, with_clean))

    def _read_and_keep(self, store: _Store, index: int, with_clean: bool) -> Original:
        """A swap and its control are composed at the same time, and need the same recipient."""
        with store.reading[index]:
            if kept := store.images.get((index, with_clean)):
                return self._converted(kept, self._from_kept)
            original = self._read(self.examples[index], with_clean)
            store.add((index, with_clean), self._converted(original, self._to_keep))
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
        """Return the 8-bit colours if they give exactly these pixels, and otherwise the pixels."""
        colours = (255 * self.preprocess.to_unit(pixels)).round().byte()
        return colours if torch.equal(self._from_kept(colours), pixels) else pixels

    def _from_kept(self, kept: Tensor) -> Tensor:
        return kept.clone() if kept.is_floating_point() else self.preprocess.from_unit(kept / 255)
