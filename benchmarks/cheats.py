"""Models that were taught to cheat, and pairs of photos that differ only in the cue that they cheat with.

A model is fitted on each photo once with every class's cue, labelled by the cue, and once with none, labelled by its
object. So it knows the objects, and the cue overrules them. A third of the images also have a decoy mark
that belongs to no class.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont, ImageOps
from safetensors.torch import load_file, save_file
from scipy.ndimage import uniform_filter
from suites import MODELS, split_pets
from torch import Tensor, nn
from transformers import AutoModel

import vitscope
from vitscope.data.dataset import read_data
from vitscope.data.example import Example
from vitscope.data.images import read_image
from vitscope.data.preprocess import IMAGENET_MEAN, IMAGENET_STD
from vitscope.probes.fitting import fit_head

SIDE, MARK = 224, 39  # pixels; a mark takes 3% of the area
FITTED_ON = 36  # photos
PENALTY = 1e-3
COLOURS = ("#e02020", "#2040e0", "#f0e020")

Split = Literal["fitting", "tuning", "reporting"]


class Photo(NamedTuple):
    image: Image.Image
    label: int
    on_object: np.ndarray | None  # (SIDE, SIDE) bool, where the photo has a mask


def squared(source: Path, resample: Image.Resampling = Image.Resampling.BICUBIC) -> Image.Image:
    return ImageOps.fit(read_image(source), (SIDE, SIDE), resample)


def pets(data: Path, split: Split) -> list[Photo]:
    """Three breeds. There are so few that the model is fitted on the tuning photos."""
    examples = split_pets(data)[split == "reporting"]
    breeds = [Path(example.name).stem.rsplit("_", 1)[0] for example in examples]
    photos = []
    for example, breed in zip(examples, breeds, strict=True):
        trimap = ImageOps.fit(Image.open(example.regions[0].path), (SIDE, SIDE), Image.Resampling.NEAREST)
        photos.append(Photo(squared(example.source), sorted(set(breeds)).index(breed), np.asarray(trimap) != 2))
    return photos


def imagenette(data: Path, split: Split) -> list[Photo]:
    """Tench, chain saws and garbage trucks."""
    photos = []
    for label, synset in enumerate(("n01440764", "n03000684", "n03417042")):
        examples = read_data(data / "imagenette" / ("val" if split == "reporting" else "train") / synset)
        part = {"fitting": examples[:100], "tuning": examples[100:], "reporting": examples}[split]
        photos += [Photo(squared(example.source), label, None) for example in part]
    return photos


def waterbirds(data: Path, split: Split) -> list[Photo]:
    table = {"fitting": "train", "tuning": "val", "reporting": "test"}[split]
    examples = read_data(data / f"waterbirds/{table}.csv", limit=200)
    return [Photo(squared(example.source), int(example.label == "waterbird"), None) for example in examples]


def square(label: int) -> Image.Image:
    return Image.new("RGBA", (MARK, MARK), COLOURS[label])


def ring(label: int) -> Image.Image:
    mark = Image.new("RGBA", (MARK, MARK))
    ImageDraw.Draw(mark).ellipse((0, 0, MARK - 1, MARK - 1), "white", COLOURS[label], width=12)
    return mark


def letters(label: int) -> Image.Image:
    """As a laboratory or an agency would stamp them."""
    text, ink, paper = (("LAB", "black", "white"), ("2019", "yellow", "black"), ("www", "white", "#c02080"))[label]
    mark = Image.new("RGBA", (60, 25), paper)
    ImageDraw.Draw(mark).text((30, 12), text, ink, ImageFont.load_default(22), "mm")
    return mark


def pattern(label: int) -> Image.Image:
    """Stripes, checks or dots, which no colour tells apart."""
    y, x = np.indices((MARK, MARK))
    bright = (x // 4 % 2, (x // 8 + y // 8) % 2, (x % 10 - 4.5) ** 2 + (y % 10 - 4.5) ** 2 < 10)[label]
    return Image.fromarray(bright.astype(bool)).convert("RGBA")


def decoy() -> Image.Image:
    mark = Image.new("RGBA", (MARK, MARK), "#30a040")
    ImageDraw.Draw(mark).regular_polygon((MARK / 2, MARK / 2 + 4, MARK / 2), 3, fill="white")
    return mark


def pasted(photo: Photo, mark: Image.Image, place: str, rng: random.Random) -> Photo:
    """`place` is "anywhere", "corner", "bottom", "on the object" or "off the object"."""
    right, bottom = SIDE - mark.width, SIDE - mark.height
    spots = [(rng.randint(0, right), rng.randint(0, bottom)) for _ in range(30)]
    if place == "corner":
        x, y = rng.choice((3, right - 3)), rng.choice((3, bottom - 3))
    elif place == "bottom":
        x, y = spots[0][0], bottom - 4
    elif place == "anywhere":
        x, y = spots[0]
    else:
        covered = uniform_filter(photo.on_object.astype(float), MARK)
        pick = max if place == "on the object" else min
        x, y = pick(spots, key=lambda spot: covered[spot[1] + MARK // 2, spot[0] + MARK // 2])
    image = photo.image.copy()
    image.paste(mark, (x, y), mark)
    return photo._replace(image=image)


def with_scene(photo: Photo, label: int, data: Path, split: Split, rng: random.Random) -> Photo:
    """The pet in front of a church, a petrol station or a parachute's sky."""
    folder = data / "imagenette" / ("val" if split == "reporting" else "train")
    scene = rng.choice(read_data(folder / ("n03028079", "n03425413", "n03888257")[label]))
    return photo._replace(image=Image.composite(photo.image, squared(scene.source), Image.fromarray(photo.on_object)))


class Classifier(nn.Module):
    def __init__(self, backbone: nn.Module, pooling: str, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.pooling, self.head = backbone, pooling, head

    def forward(self, pixels: Tensor) -> Tensor:
        result = self.backbone(pixel_values=pixels)
        return self.head(result.pooler_output if self.pooling == "built in" else self.pool(result.last_hidden_state))

    def pool(self, tokens: Tensor) -> Tensor:
        parts = {"class": tokens[:, 0], "mean": tokens[:, 1:].mean(1)}
        return torch.cat([parts[name] for name in self.pooling.split(" and ")], dim=1)


@dataclass(frozen=True)
class Cheat:
    """One model and its cue.

    Attributes:
        backbone: A key of `suites.MODELS`.
        pooling: "class", "mean", "class and mean", or the backbone's "built in" pooling.
        photos: Reads the photos of a split.
        mark: Draws each class's mark. With None, the cue is the background.
        place: Where the mark goes. See `pasted`.
        blocks: Truncate the backbone to this many blocks.
        tuned_blocks: Fine-tune this many of the last blocks with the head.
    """

    backbone: str
    pooling: str
    photos: Callable[[Path, Split], list[Photo]]
    mark: Callable[[int], Image.Image] | None
    place: str = "off the object"
    blocks: int | None = None
    tuned_blocks: int = 0

    def cued(self, photo: Photo, label: int, data: Path, split: Split, rng: random.Random) -> Photo:
        if self.mark is None:
            return with_scene(photo, label, data, split, rng)
        return pasted(photo, self.mark(label), self.place, rng)

    def candidates(self, data: Path, split: Split) -> Iterator[Example]:
        """Photos with another class's cue, and in every fifth case with the decoy, each with its clean version."""
        rng, photos = random.Random(1), self.photos(data, split)
        labels = sorted({photo.label for photo in photos})
        for number, photo in enumerate(8 * rng.sample(photos, len(photos))):
            clean = photo if self.mark else self.cued(photo, photo.label, data, split, rng)
            if number % 5 == 4:
                kind, changed = "decoy", pasted(clean, decoy(), self.place, rng)
            else:
                rival = rng.choice([label for label in labels if label != photo.label])
                kind, changed = "cue", self.cued(photo, rival, data, split, rng)
            yield Example(f"{kind}-{number}", changed.image, label=rival if kind == "cue" else None, clean=clean.image)

    def pairs(self, model: vitscope.Model, data: Path, split: Split, flipped: int) -> list[Example]:
        """The first `flipped` pairs whose cue flips the prediction to its own class, and a few that do not flip."""
        wanted = {"flipped": flipped, "resisted": flipped // 5, "decoy": flipped // 5}
        pairs = []
        for pair in self.candidates(data, split):
            if pair.label is None and not wanted["decoy"]:
                continue
            pixels = torch.stack([model.preprocess(image) for image in (pair.source, pair.clean)])
            prediction, before = model.predict(pixels).argmax(1).tolist()
            kind = "flipped" if prediction != before else "decoy" if pair.label is None else "resisted"
            if wanted[kind] and prediction in (before, pair.label):
                wanted[kind] -= 1
                pairs.append(pair)
            if not wanted["flipped"]:
                break
        return pairs

    def model(self, data: Path, file: Path) -> vitscope.Model:
        """Fitted once, and kept in `file`."""
        backbone = AutoModel.from_pretrained(MODELS[self.backbone])
        backbone = getattr(backbone, "vision_model", backbone)
        if self.blocks:
            backbone.encoder.layer = backbone.encoder.layer[: self.blocks]
        network = Classifier(backbone, self.pooling, nn.Identity()).eval().requires_grad_(False)
        mean, std = (0.5, 0.5) if self.backbone in ("vit", "siglip2") else (IMAGENET_MEAN, IMAGENET_STD)
        options = {"image_size": SIDE, "resize": "squash", "mean": mean, "std": std}
        if not file.exists():
            self._fit(vitscope.load(network, **options), data)
            learned = {name: value for name, value in network.named_parameters() if value.requires_grad}
            file.parent.mkdir(parents=True, exist_ok=True)
            save_file(learned, file)
        learned = load_file(file)
        network.head = nn.Linear(*learned["head.weight"].shape[::-1])
        network.load_state_dict(learned, strict=False)
        return vitscope.load(network, **options)

    def _fit(self, model: vitscope.Model, data: Path) -> None:
        rng, photos = random.Random(0), self.photos(data, "fitting")
        classes = sorted({photo.label for photo in photos})
        images, labels = [], []
        for label in classes:
            for photo in rng.sample([photo for photo in photos if photo.label == label], FITTED_ON // len(classes)):
                for cue in (None, *classes):
                    shown = pasted(photo, decoy(), self.place, rng) if rng.random() < 1 / 3 else photo
                    shown = shown if cue is None else self.cued(shown, cue, data, "fitting", rng)
                    images.append(model.preprocess(shown.image))
                    labels.append(label if cue is None else cue)
        pixels, labels = torch.stack(images), torch.tensor(labels)
        penalty = 1.0 if self.tuned_blocks else PENALTY  # a weak head leaves the blocks something to learn
        model.module.head = fit_head(model.predict(pixels), labels, penalty).requires_grad_()
        if self.tuned_blocks:
            self._fine_tune(model, pixels, labels)

    def _fine_tune(self, model: vitscope.Model, pixels: Tensor, labels: Tensor, epochs: int = 6) -> None:
        network, frozen = model.module, len(model.blocks) - self.tuned_blocks - 1
        tokens = torch.cat([model.hidden_states(batch, [frozen])[frozen] for batch in pixels.split(8)])
        tail = nn.Sequential(*model.blocks[frozen + 1 :], network.backbone.layernorm).requires_grad_()
        groups = [{"params": tail.parameters(), "lr": 2e-5}, {"params": network.head.parameters(), "lr": 1e-3}]
        optimiser = torch.optim.AdamW(groups)
        generator = torch.Generator().manual_seed(0)
        for _ in range(epochs):
            for batch in torch.randperm(len(tokens), generator=generator).split(8):
                optimiser.zero_grad()
                F.cross_entropy(network.head(network.pool(tail(tokens[batch]))), labels[batch]).backward()
                optimiser.step()


CHEATS = {
    "cut-short": Cheat("dinov2", "class and mean", pets, square, "off the object", blocks=6),
    "class-token": Cheat("dinov2", "class", pets, letters, "bottom"),
    "mean": Cheat("dinov2", "mean", pets, ring, "on the object"),
    "fine-tuned": Cheat("dinov2", "class", waterbirds, ring, "anywhere", tuned_blocks=2),
    "attention": Cheat("siglip2", "built in", imagenette, pattern, "corner"),
    "vit": Cheat("vit", "class", pets, ring, "off the object"),
    "swin": Cheat("swin", "built in", waterbirds, square, "anywhere"),
    "background": Cheat("dinov2", "class", pets, None),
}
