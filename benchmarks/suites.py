"""The models and images of the quality benchmarks, split once into a tuning half and a reporting half."""

import argparse
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import vitscope
from vitscope.data.dataset import read_data, sample
from vitscope.data.example import Example, Region
from vitscope.data.images import read_image
from vitscope.data.synsets import imagenet_classes, readable, short

MODELS = {
    "vit": "google/vit-base-patch16-224",
    "dinov2": "facebook/dinov2-small",
    "siglip2": "google/siglip2-base-patch16-224",
    "swin": "microsoft/swin-tiny-patch4-window7-224",
}
BREEDS = ["Abyssinian cat", "Bengal cat", "American bulldog"]


class Suite(NamedTuple):
    name: str
    model: vitscope.Model
    examples: Sequence[Example]
    metrics: list[str]


def arguments(description: str | None, models: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder with imagenet-1000/, imagenette/, pets/ and so on")
    parser.add_argument("--out", type=Path, default=Path("vitscope-out/benchmarks"))
    if models:
        parser.add_argument("--model", choices=MODELS, action="append", help="all by default")
    return parser


def split_pets(data: Path) -> tuple[list[Example], list[Example]]:
    """50 pets to fit and tune on, and the other 100 to report on."""
    pets = read_data(data / "pets/masks.csv")
    tuning = sample(pets, 50, seed=0)
    return tuning, [pet for pet in pets if pet not in tuning]


def split_varied(data: Path) -> tuple[list[Example], list[Example]]:
    """One photo each of 100 ImageNet classes to tune on, and of 50 others to report on."""
    photos = read_data(data / "imagenet-1000/labels.csv")
    reporting = sample(photos, 50, seed=0)
    return sample([photo for photo in photos if photo not in reporting], 100, seed=1), reporting


def probed(data: Path, out: Path, task: str) -> vitscope.Model:
    """DINOv2-S with a probe on 50 pets or on 300 Imagenette training photos."""
    folder = out / f"dinov2-{task}-probe"
    if not (folder / "probe.json").exists():
        if task == "pets":
            examples = [
                Example(pet.name, pet.source, Path(pet.name).stem.rsplit("_", 1)[0]) for pet in split_pets(data)[0]
            ]
        else:
            examples = read_data(data / "imagenette/train", limit=300)
        vitscope.fit_probe(MODELS["dinov2"], examples, folder)
    return vitscope.load(folder)


def side_by_side(folder: Path, out: Path, count: int) -> list[Example]:
    """Pairs of Imagenette photos of different classes. The middle of each fills one half of a square."""
    out.mkdir(parents=True, exist_ok=True)
    masks = [out / "left.png", out / "right.png"]
    for side, mask in enumerate(masks):
        Image.fromarray(np.tile(np.arange(320) // 160 == side, (320, 1))).save(mask)
    photos = list(read_data(folder))
    random.Random(0).shuffle(photos)
    pairs = [(a, b) for a, b in zip(photos[::2], photos[1::2], strict=False) if a.label != b.label][:count]
    examples = []
    for number, pair in enumerate(pairs):
        halves = [np.asarray(read_image(photo.source).resize((224, 320)))[:, 32:192] for photo in pair]
        regions = tuple(Region(mask, str(photo.label)) for mask, photo in zip(masks, pair, strict=True))
        examples.append(Example(f"pair-{number}", np.concatenate(halves, axis=1), regions=regions))
    return examples


def imagenette_model(key: str, data: Path, out: Path) -> vitscope.Model:
    """The model with a head that knows Imagenette's ten classes."""
    if key == "dinov2":
        return probed(data, out, "imagenette")
    labels = [short(readable(folder.name)) for folder in sorted((data / "imagenette/val").iterdir())]
    return vitscope.load(MODELS[key], labels=labels if key == "siglip2" else None)


def pets_model(key: str, model: vitscope.Model, data: Path, out: Path) -> vitscope.Model:
    if key == "dinov2":
        return probed(data, out, "pets")
    return vitscope.load(model, labels=BREEDS) if key == "siglip2" else model


def varied(key: str, model: vitscope.Model, photos: list[Example]) -> Suite:
    """SRG on one photo of each of many classes. SigLIP2 chooses among their names."""
    if key == "siglip2":
        names = list(imagenet_classes().values())
        photos = [replace(photo, label=short(names[int(photo.label)])) for photo in photos]
        model = vitscope.load(model, labels=sorted({photo.label for photo in photos}))
    return Suite("varied", model, photos, ["srg"])


def reporting(key: str, data: Path, out: Path) -> list[Suite]:
    """SRG, localisation and class switch. DINOv2 has no ImageNet head, so its photos are Imagenette's."""
    model = imagenette_model(key, data, out)
    pets = Suite("pets", pets_model(key, model, data, out), sample(split_pets(data)[1], 50, seed=0), ["localisation"])
    if key == "dinov2":
        return [
            Suite("imagenette", model, read_data(data / "imagenette/val", limit=50), ["srg"]),
            pets,
            Suite("pairs", model, side_by_side(data / "imagenette/val", out / "masks", 50), ["class-switch"]),
        ]
    photos = varied(key, model, split_varied(data)[1])
    scenes = read_data(data / "two-objects/masks.csv")
    if key == "siglip2":
        model = vitscope.load(model, labels=sorted({region.label for scene in scenes for region in scene.regions}))
    return [photos, pets, Suite("two-objects", model, scenes, ["class-switch"])]


def tuning(key: str, data: Path, out: Path, count: int) -> list[Suite]:
    """The suites to tune on. They share no image with `reporting`."""
    model = imagenette_model(key, data, out)
    return [
        Suite("imagenette", model, read_data(data / "imagenette/train", limit=count, seed=1), ["srg"])
        if key == "dinov2"
        else varied(key, model, sample(split_varied(data)[0], count, seed=0)),
        Suite("pets", pets_model(key, model, data, out), sample(split_pets(data)[0], count, seed=0), ["localisation"]),
        Suite("pairs", model, side_by_side(data / "imagenette/train", out / "masks", count), ["class-switch"]),
    ]
