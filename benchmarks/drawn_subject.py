"""How well a few clicks outline the subject: the IoU with the trimaps of pets on which nobody clicked.

The clicks are simulated from the trimaps, on eight random photos. A "careful" user clicks once in the middle of the pet
and once in the middle of the background. A "careless" one clicks on two random pixels of each. A trimap's border counts
as pet. The method was chosen on every third photo, so those are left out.
"""

import argparse
import random
import tempfile
from pathlib import Path

import numpy as np
from scipy.ndimage import distance_transform_edt
from torch import Tensor

import vitscope
from vitscope.audits.cue_maps import object_mask
from vitscope.audits.drawings import Drawing, DrawnImage, Stroke
from vitscope.data.dataset import read_data
from vitscope.data.example import Example
from vitscope.data.image_ids import image_id

DRAWN, DRAWS = 8, 10


def clicks(area: np.ndarray, user: str, rng: random.Random) -> list[tuple[int, int]]:
    """Return the (row, column) of each click within the area."""
    if not area.any():
        return []
    if user == "careless":
        return rng.choices(list(map(tuple, np.argwhere(area).tolist())), k=2)
    depth = distance_transform_edt(np.pad(area, 1))[1:-1, 1:-1]
    return [divmod(int(depth.argmax()), area.shape[1])]


def drawn_on(example: Example, mask: Tensor, model: vitscope.Model, user: str, rng: random.Random) -> DrawnImage:
    left, top, right, bottom = model.preprocess.box_in_shares(example.read(model.preprocess).photo)
    height, width = mask.shape
    strokes = [
        Stroke(inside=inside, points=[(left + (right - left) * x / width, top + (bottom - top) * y / height)])
        for inside in (True, False)
        for y, x in clicks(mask.numpy() == inside, user, rng)
    ]
    return DrawnImage(image=image_id(example, model.preprocess), name=example.name, strokes=strokes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with pets/")
    parser.add_argument("--model", default="google/vit-base-patch16-224")
    args = parser.parse_args()
    table, model = args.data / "pets/masks.csv", vitscope.load(args.model)
    examples = [example for number, example in enumerate(read_data(table)) if number % 3]
    truths = [object_mask(example, example.read(model.preprocess), model.preprocess) for example in examples]
    outliner = vitscope.Outliner(model, table)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "subject.json")
        for user in "careful", "careless":
            means = []
            for rng in map(random.Random, range(DRAWS)):
                chosen = rng.sample(range(len(examples)), DRAWN)
                Drawing(images=[drawn_on(examples[at], truths[at], model, user, rng) for at in chosen]).save(file)
                others = [at for at in range(len(examples)) if at not in chosen]
                pairs = zip(outliner.masks(file, [examples[at].source for at in others]), others, strict=True)
                means.append(np.mean([(mask & truths[at]).sum() / (mask | truths[at]).sum() for mask, at in pairs]))
            print(f"| {user} | {np.mean(means):.3f} | {min(means):.3f} | {max(means):.3f} |", flush=True)


if __name__ == "__main__":
    main()
