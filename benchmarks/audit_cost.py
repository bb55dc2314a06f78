"""What `audit` and `repair` cost in forward passes, and their peak memory on ten times the images."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from PIL import Image
from suites import MODELS, arguments
from torch import Tensor
from verdict_models import MEAN, STD, Classifier

import vitscope
from vitscope.data.dataset import read_data, read_pixels
from vitscope.data.example import Example
from vitscope.runs.progress import watching

EVERY = 20  # seconds


def photos(data: Path, count: int) -> list[Example]:
    """Waterbirds' training photos. Beyond their number, they are rotated, since a plain copy would not count."""
    examples = [replace(example, group=None) for example in read_data(data / "waterbirds/train.csv", count)]

    def rotated(number: int, example: Example) -> Example:
        angle = 7 * (number // len(examples))
        return Example(str(number), lambda: Image.open(example.source).rotate(angle), example.label)

    return [*examples, *(rotated(*pair) for pair in islice(enumerate(cycle(examples)), len(examples), count))]


class Timer:
    """Times work on the processor. Every few seconds it pauses that for a forward pass, as a machine's speed drifts."""

    def __init__(self, model: vitscope.Model, pixels: Tensor) -> None:
        self._model, self._pixels = model, pixels

    def __call__(self, work: Callable[[], Any]) -> tuple[Any, float, float, float]:
        """Return the result, its seconds, the seconds of one image's forward pass, and the peak memory so far in GB."""
        passes, started = [self._one_pass()], time.process_time()

        def between_steps(*_: object) -> None:
            if time.process_time() - started > EVERY * len(passes):
                passes.append(self._one_pass())

        with watching(between_steps):
            result = work()
        seconds = time.process_time() - started - sum(passes[1:])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        return result, seconds, fmean(passes) / len(self._pixels), peak

    def _one_pass(self) -> float:
        started = time.thread_time()  # other threads may be reading images
        self._model.predict(self._pixels)
        return time.thread_time() - started


def measure(data: Path, count: int, small: bool, dtype: str | None) -> None:
    """A `small` model has three blocks and a 56-pixel input. Its tokens take as much memory as the full model's."""
    torch.set_num_threads(1)
    if small:
        backbone = vitscope.load(Classifier(3, 2).eval(), image_size=56, resize="squash", mean=MEAN, std=STD)
    else:
        backbone = vitscope.load(MODELS["dinov2"], dtype=dtype)
    model, examples = vitscope.fit_probe(backbone, photos(data, 100), progress=False).model, photos(data, count)
    timed = Timer(model, read_pixels(examples[:8], model.preprocess))
    with TemporaryDirectory() as folder:
        audit, *audited = timed(lambda: vitscope.audit(model, examples, Path(folder, "audit")))
        scene = next(cue.id for cue in audit.cues if cue.kind == "scene")
        _, *repaired = timed(lambda: vitscope.repair(audit, Path(folder, "repaired"), ignore=scene))
    for name, (seconds, one_pass, peak) in {"audit": audited, "repair": repaired}.items():
        cost = "" if small else f"{seconds / count / one_pass:.2f}"
        print(f"| `{name}` | {count} | {seconds:.0f} | {cost} | {peak:.2f} |", flush=True)


def main() -> None:
    parser = arguments(__doc__, models=False)
    parser.add_argument("part", choices=("time", "memory"))
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--dtype", help="float32 keeps the swaps out of bfloat16")
    args = parser.parse_args()
    print(
        "| Command | Images | Processor seconds | Forward passes per image | Peak memory, GB |\n|---|---|---|---|---|"
    )
    for count in (args.images, 10 * args.images) if args.part == "memory" else (args.images,):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(measure, (args.data, count, args.part == "memory", args.dtype))


if __name__ == "__main__":
    main()
