"""ImageNet-S (Gao et al.) in its official layout: SPLIT/WNID/*.JPEG beside SPLIT-segmentation/WNID/*.png."""

from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from vitscope.data.example import IGNORE, INSIDE, OUTSIDE, Example, Region
from vitscope.data.images import SUFFIXES
from vitscope.data.synsets import is_synset
from vitscope.data.tables import read_text
from vitscope.errors import InputError

IGNORED_ID = 1000


def find_split(folder: Path) -> Path | None:
    """The folder of images, if `folder` is an ImageNet-S root or one of its splits."""
    return next(
        (split for split in (folder / "validation", folder.absolute()) if split.name and _masks(split).is_dir()), None
    )


def read_imagenet_s(split: Path) -> list[Example]:
    present = sorted(path.name for path in split.glob("*") if is_synset(path.name))
    # Ids count along the whole synset list, so a copy with only some classes needs the list beside it.
    listed = next(iter(sorted(split.parent.glob("ImageNetS_categories_im*.txt"))), None)
    synsets = sorted(read_text(listed).split()) if listed else present
    examples = []
    for synset in present:
        if synset not in synsets:
            raise InputError(f"{synset} is not in {listed}. Keep only the list of this split there.")
        for image in sorted((split / synset).iterdir()):
            if image.suffix.lower() in SUFFIXES and not image.name.startswith("."):
                mask = _masks(split) / synset / f"{image.stem}.png"
                region = Region(mask, synset, decoder=partial(_decode, synsets.index(synset) + 1))
                examples.append(Example(f"{synset}/{image.name}", image, synset, regions=(region,)))
    return examples


def _masks(split: Path) -> Path:
    return split.with_name(f"{split.name}-segmentation")


def _decode(class_id: int, image: Image.Image) -> np.ndarray:
    colours = np.asarray(image.convert("RGB")).astype(np.int32)
    ids = colours[..., 0] + 256 * colours[..., 1]
    return np.select([ids == class_id, ids == IGNORED_ID], [INSIDE, IGNORE], OUTSIDE).astype(np.uint8)
