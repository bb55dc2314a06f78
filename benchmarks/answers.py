"""Heatmaps of a vision-language model's words: their quality, planted cues, and the memory that tiles take."""

import random
import resource
import time
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from suites import arguments, split_pets

import vitscope
from vitscope.data.dataset import sample
from vitscope.data.example import prepare
from vitscope.data.images import read_image
from vitscope.metrics.localisation import area, mass_inside
from vitscope.metrics.statistics import paired_p

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT, ANSWER = "What animal is this?", "The animal is a {}"
WORDS, COLOURS = ("lemon", "river", "tiger", "piano"), ("red", "blue", "green")
SIDE = 512  # pixels of one tile
METHODS = ["gated-reslrp", "reslrp", "attnlrp", "input-x-grad"]
COLUMNS = ["srg", "localisation", "average-precision"]


def pets(data: Path, count: int) -> list:
    """None of these was used for tuning. The set writes the names of cats with a capital."""
    chosen = sample(split_pets(data)[1], count, seed=0)
    return [replace(pet, label="cat" if Path(pet.name).name[0].isupper() else "dog") for pet in chosen]


def quality(model: vitscope.Model, data: Path, out: Path, methods: list[str] = METHODS, count: int = 30) -> None:
    result = vitscope.evaluate(
        model, pets(data, count), methods, steps=3, out=out / "answers", prompt=PROMPT, answer=ANSWER, tiles=False
    )
    print("| Method | SRG | Localisation | Average precision |\n|---|---|---|---|")
    for method in methods:
        cells = []
        for column in COLUMNS:
            own = result.ranking(column)[method]
            p = paired_p(result.scores(column, method), result.scores(column, methods[0]))
            cells.append(f"{own.mean:.2f} ± {own.standard_error:.2f}" + f" (p = {p:.1g})" * (method != methods[0]))
        print(f"| `{method}` | {' | '.join(cells)} |")
    chance = {column.name: result.chance(column) for column in result.columns}
    print(f"| chance | {' | '.join(f'{chance[column]:.2f}' for column in COLUMNS)} |")


def default(model: vitscope.Model, data: Path, out: Path) -> None:
    """The default against its gated candidate, with the blurred fill."""
    quality(model, data, out, ["measured-reslrp", "gated-reslrp"], count=12)


def planted(photo: Image.Image, is_word: bool, rng: random.Random) -> tuple[Image.Image, str, str, torch.Tensor]:
    """Return the photo with a small word or square on it, a question about that, the answer, and the cue's mask."""
    answer, (width, height) = (rng.choice(WORDS), (60, 22)) if is_word else (rng.choice(COLOURS), (28, 28))
    left, top, cued = rng.randrange(SIDE - width), rng.randrange(SIDE - height), photo.copy()
    drawing, mask = ImageDraw.Draw(cued), torch.zeros(SIDE, SIDE, dtype=torch.uint8)
    drawing.rectangle((left, top, left + width - 1, top + height - 1), "white" if is_word else answer)
    if is_word:
        drawing.text((left + width / 2, top + height / 2), answer, "black", ImageFont.load_default(20), "mm")
    mask[top : top + height, left : left + width] = 1
    return cued, "What word is written here?" if is_word else "What colour is the small square?", answer, mask


def cues(model: vitscope.Model, data: Path, out: Path) -> None:
    """A cue counts if the model's own answer names it, and does not without it."""
    rng = random.Random(0)
    for number, pet in enumerate(pets(data, 12)):
        photo = ImageOps.fit(read_image(pet.source), (SIDE, SIDE))
        cued, prompt, word, mask = planted(photo, bool(number % 2), rng)
        inputs = (prepare(image, model.preprocess) for image in (photo, cued))
        before, after = (model.ask(image, prompt, None, False, 8).answer for image in inputs)
        if word in before.lower() or word not in after.lower():
            print(f"{before!r} -> {after!r}: left out, since the cue did not bring {word!r} into it", flush=True)
            continue
        e = vitscope.explain(model, cued, word, prompt=prompt, answer=after, tiles=False, check=False)
        share = mass_inside(e.relevance.relu(), mask)
        picture = e.save(out / f"cue-{number}.png")
        print(f"{before!r} -> {after!r}, {e.candidate}: {share:.0%} on {area(mask):.1%}, {picture}", flush=True)


def tiles(model: vitscope.Model, data: Path, out: Path) -> None:
    for pet in {pet.label: pet for pet in pets(data, 30)}.values():
        started = time.perf_counter()
        answer = ANSWER.format(pet.label)
        e = vitscope.explain(model, pet.source, pet.label, "gated-reslrp", prompt=PROMPT, answer=answer, check=False)
        canvas = replace(model.preprocess, size=e.relevance.shape, resize=e.relevance.shape)
        mask = pet.regions[0].mask(pet.read(model.preprocess), canvas)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"{pet.name}: {tuple(e.relevance.shape)}, {time.perf_counter() - started:.0f} s, peak {peak:.1f} GB, "
            f"localisation {mass_inside(e.relevance.abs(), mask):.2f} (chance {area(mask):.2f}), "
            f"{e.save(out / f'tiles-{pet.label}.png')}",
            flush=True,
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (quality, default, cues, tiles)}
    parser = arguments(__doc__, models=False)
    parser.add_argument("part", choices=parts)
    args = parser.parse_args()
    parts[args.part](vitscope.load(MODEL), args.data, args.out)
