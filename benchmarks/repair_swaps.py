"""Does a repair lose anything by stopping its swaps early? Each is run as it is by default, and with every swap.

The models are probes on DINOv2-S at 140 pixels. In the test photos, the cue says nothing about the class.
"""

import math
import random
from collections.abc import Sequence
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


def stamped(examples: Sequence[Example], labels: Sequence[str], in_training: bool) -> list[Example]:
    """Sort the classes into two by turns. In training each has its own stamp, and elsewhere a random one."""
    rng, made = random.Random(0), []
    for example in examples:
        label = labels.index(example.label) % 2
        side = label if in_training else rng.randrange(2)
        image = STAMPS.plant(Photo(squared(example.source), label), side, rng)
        made.append(Example(example.name, image, f"class {label}", None if in_training else f"stamp {side}"))
    return made


def with_stamps(train: Path, test: Path) -> tuple[list[Example], list[Example], str]:
    labels = sorted({example.label for example in read_data(train)})
    return stamped(read_data(train), labels, True), stamped(read_data(test), labels, False), "mark"


def with_rare_stamps(train: Path, test: Path) -> tuple[list[Example], list[Example], str]:
    """The classes stay as they are. Only two of them have a stamp in training."""
    labels = sorted({example.label for example in read_data(train)})
    rng, made = random.Random(0), []
    for path in (train, test):
        made.append([])
        for example in read_data(path):
            side = labels.index(example.label) if path == train else rng.randrange(3)
            photo = Photo(squared(example.source), 0)
            image = STAMPS.plant(photo, side, rng) if side < 2 else photo.image
            made[-1].append(Example(example.name, image, example.label, None if path == train else f"stamp {side}"))
    return *made, "mark"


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
