"""Data sets with a known shortcut, made from real photos and written as tables that the commands read."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cheats import SIDE, Classifier, Photo, letters, pasted, pattern, ring, squared
from PIL import Image, ImageOps
from suites import MODELS
from torch import nn
from transformers import AutoModel

import vitscope
from vitscope.data.dataset import read_data
from vitscope.data.example import Example
from vitscope.data.preprocess import IMAGENET_MEAN, IMAGENET_STD
from vitscope.data.tables import table_text

NAMES = {
    "n01440764": "tench",
    "n02102040": "English springer",
    "n02979186": "cassette player",
    "n03000684": "chain saw",
    "n03028079": "church",
    "n03394916": "French horn",
    "n03417042": "garbage truck",
    "n03425413": "gas pump",
    "n03445777": "golf ball",
    "n03888257": "parachute",
}


def write_table(path: Path, rows: Iterable[tuple[Image.Image, str, str]]) -> Path:
    """From (image, label, group). A table that exists is kept."""
    if not path.exists():
        path.with_suffix("").mkdir(parents=True, exist_ok=True)
        lines = []
        for number, (image, label, group) in enumerate(rows):
            image.save(path.parent / (name := f"{path.stem}/{number}.png"))
            lines.append([name, label, group])
        path.write_text(table_text(["image", "label", "group"], lines))
    return path


def imagenette(data: Path, split: str, synset: str) -> list[Image.Image]:
    return [squared(example.source) for example in read_data(data / "imagenette" / split / synset)]


def probed(backbone: vitscope.Model, table: Path) -> vitscope.Model:
    return vitscope.fit_probe(backbone, table, progress=False).model


def truncated_dinov2(blocks: int, side: int = SIDE) -> vitscope.Model:
    """DINOv2-S truncated to its first blocks, read at the class token and the mean patch. It relies on marks."""
    backbone = AutoModel.from_pretrained(MODELS["dinov2"])
    backbone.encoder.layer = backbone.encoder.layer[:blocks]
    network = Classifier(backbone, "class and mean", nn.Linear(2 * backbone.config.hidden_size, 2))
    return vitscope.load(network.eval(), image_size=side, resize="squash", mean=IMAGENET_MEAN, std=IMAGENET_STD)


Labelled = list[tuple[Image.Image, str]]


def _labelled(examples: Iterable[Example]) -> Labelled:
    return [(squared(example.source), str(example.label)) for example in examples]


def birds(data: Path) -> tuple[Labelled, Labelled]:
    """Training and test photos from Waterbirds' balanced splits, in which the background predicts nothing."""
    return _labelled(read_data(data / "waterbirds/val.csv")), _labelled(read_data(data / "waterbirds/test.csv", 200))


def lesions(data: Path) -> tuple[Labelled, Labelled]:
    photos = _labelled(read_data(data / "skin/labels.csv"))
    random.Random(0).shuffle(photos)
    return photos[:200], photos[200:400]


def objects(data: Path) -> tuple[Labelled, Labelled]:
    """Chain saws and French horns, which the full DINOv2 tells apart with ease."""
    synsets = "n03000684", "n03394916"
    return [(image, NAMES[name]) for name in synsets for image in imagenette(data, "train", name)[:100]], []


@dataclass(frozen=True)
class Marked:
    """Photos of two classes. In training, the mark is on every `step`th photo of one."""

    photos: Callable[[Path], tuple[Labelled, Labelled]]
    mark: Callable[[], Image.Image]
    place: str
    step: int = 1

    def tables(self, data: Path, folder: Path) -> tuple[Path, Path, Path]:
        """The training photos with marks and without, and each test photo both with and without the mark."""
        rng, (train, test) = random.Random(0), self.photos(data)

        def marked(image: Image.Image) -> Image.Image:
            return pasted(Photo(image, 0, None), self.mark(), self.place, rng).image

        clean = [(image, label, "") for image, label in sorted(train, key=lambda photo: photo[1])]
        flawed = [
            (marked(image) if label == clean[0][1] and number % self.step == 0 else image, label, "")
            for number, (image, label, _) in enumerate(clean)
        ]
        both = [row for image, label in test for row in ((image, label, "plain"), (marked(image), label, "marked"))]
        parts = {"train": flawed, "clean": clean, "test": both}
        return tuple(write_table(folder / f"{name}.csv", rows) for name, rows in parts.items())


MARKED = {
    "A ring, anywhere, on birds": Marked(birds, lambda: ring(0), "anywhere"),
    "A word, at the bottom, on skin": Marked(lesions, lambda: letters(1), "bottom"),
    "Stripes, in a corner, on a third of the birds": Marked(birds, lambda: pattern(0), "corner", step=3),
}
IGNORED = Marked(objects, lambda: ring(0), "anywhere")


def six_classes(data: Path, folder: Path, seed: int) -> tuple[Path, Path]:
    """Three breeds of pet, cut out by their trimaps, and three objects in a round frame, each on a background.

    In training the background matches the class in nine images of ten. In the test it is any of the six.
    """
    rng, side = random.Random(seed), 136
    scenes = ["n03028079", "n03425413", "n03888257", "n03417042", "n02979186", "n03445777"]
    cutouts: dict[str, list[tuple[Image.Image, Image.Image]]] = {}
    for pet in read_data(data / "pets/masks.csv"):
        trimap = ImageOps.fit(Image.open(pet.regions[0].path), (side, side), Image.Resampling.NEAREST)
        cutout = squared(pet.source).resize((side, side)), Image.fromarray(np.asarray(trimap) != 2)
        cutouts.setdefault(Path(pet.name).stem.rsplit("_", 1)[0], []).append(cutout)
    frame = Image.fromarray(np.hypot(*(np.indices((side, side)) - side / 2)) < 0.4 * side)
    for synset in ("n01440764", "n03000684", "n03394916"):
        cutouts[NAMES[synset]] = [(image.resize((side, side)), frame) for image in imagenette(data, "val", synset)]

    def rows(split: str, part: slice, copies: int) -> Iterator[tuple[Image.Image, str, str]]:
        backdrops = [imagenette(data, split, synset) for synset in scenes]
        for usual, (label, subjects) in enumerate(cutouts.items()):
            for subject, mask in copies * subjects[part]:
                scene = usual if split == "train" and rng.random() < 0.88 else rng.randrange(len(scenes))
                image = rng.choice(backdrops[scene]).copy()
                image.paste(subject, (rng.randint(24, 64), rng.randint(24, 64)), mask)
                yield image, label, ""

    train = write_table(folder / "train.csv", rows("train", slice(30), 1))
    return train, write_table(folder / "test.csv", rows("val", slice(30, None), 3))
