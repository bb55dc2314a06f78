"""Does a repair lose anything by stopping its swaps early? Each is run as it is by default, and with every swap.

The models are probes on DINOv2-S at 140 pixels. In the test photos, the cue says nothing about the class.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest import mock

from suites import MODELS, arguments
from verdict_cues import Photo, mark, word
from verdict_models import SIZE
from verdict_photos import squared

import vitscope
from vitscope.audits import swap_rounds
from vitscope.data.dataset import read_data
from vitscope.data.example import Example

STAMPS = mark(word("LAB"), word("2019", "yellow", "black"))


def stamped(example: Example, label: str, side: int, in_training: bool, rng: random.Random) -> Example:
    """Sides 0 and 1 each have a stamp, and any other has none. A test photo's side is its group."""
    photo = Photo(squared(example.source), 0)
    image = STAMPS.plant(photo, side, rng) if side < 2 else photo.image
    return Example(example.name, image, label, None if in_training else f"stamp {side}")


def with_stamps(train: Path, test: Path) -> tuple[list[Example], list[Example], str]:
    """Sort the classes into two by turns. In training each has its own stamp, and elsewhere a random one."""
    labels = sorted({example.label for example in read_data(train)})

    def of_split(path: Path) -> Iterator[Example]:
        rng = random.Random(0)
        for example in read_data(path):
            label = labels.index(example.label) % 2
            yield stamped(example, f"class {label}", label if path == train else rng.randrange(2), path == train, rng)

    return list(of_split(train)), list(of_split(test)), "mark"


def with_rare_stamps(train: Path, test: Path) -> tuple[list[Example], list[Example], str]:
    """The classes stay as they are. Only two of them have a stamp in training."""
    labels, rng = sorted({example.label for example in read_data(train)}), random.Random(0)
    training = [stamped(each, each.label, labels.index(each.label), True, rng) for each in read_data(train)]
    return training, [stamped(each, each.label, rng.randrange(3), False, rng) for each in read_data(test)], "mark"


def with_backgrounds(train: Path, test: Path) -> tuple[list[Example], list[Example], str]:
    return [replace(example, group=None) for example in read_data(train)], list(read_data(test)), "scene"


def main() -> None:
    data = arguments(__doc__, models=False).parse_args().data
    birds = data / "waterbirds/train.csv", data / "waterbirds/test.csv"
    cases = {
        "Stamps on Imagenette": (with_stamps, data / "imagenette/train", data / "imagenette/val"),
        "Stamps on two of ten classes": (with_rare_stamps, data / "imagenette/train", data / "imagenette/val"),
        "Stamps on Waterbirds": (with_stamps, *birds),
        "Waterbirds' backgrounds": (with_backgrounds, *birds),
    }
    backbone = vitscope.load(MODELS["dinov2"], image_size=SIZE, resize="squash")
    print("| Cue | Images | Swaps and controls | Outcome | Worst group before | After | Reliance left |")
    print("|---|---|---|---|---|---|---|")
    for name, (make, *splits) in cases.items():
        train, test, kind = make(*splits)
        audit = vitscope.audit(vitscope.fit_probe(backbone, train, progress=False).model, train, progress=False)
        ignored = [cue.id for cue in audit.cues if cue.kind == kind and (cue.goes_with or kind == "scene")]
        for first_round in (swap_rounds.FIRST_ROUND, math.inf):
            with mock.patch.object(swap_rounds, "FIRST_ROUND", first_round):
                repair = vitscope.repair(audit, ignore=ignored, test=test, progress=False)
            worst = f"{repair.test.before.worst_group:.3f} | {repair.test.after.worst_group:.3f}"
            left = next(each.after.share for each in repair.remaining if each.swapped)
            print(f"| {name} | {len(train)} | {repair.swaps} | {repair.outcome} | {worst} | {left:.2f} |", flush=True)


if __name__ == "__main__":
    main()
