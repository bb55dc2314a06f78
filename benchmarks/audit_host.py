"""The work of an audit and its repair outside the networks, which a GPU cannot speed up.

The calling thread also drives the networks, so a GPU idles during its part. Other threads can work meanwhile. The
times are processor time, so they do not depend on the number of cores. The audited model has one block.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from audit_cost import photos
from PIL import Image
from suites import arguments
from torch.utils.data import Dataset
from verdict_models import MEAN, STD, Classifier

import vitscope
from vitscope.data import example
from vitscope.tracing import forward

FORMS = "files", "dataset", "large"
LARGE = 2000, 1500  # pixels


class Photos(Dataset[tuple[Image.Image, Any]]):
    """A user's own data set, which vitscope reads only in the calling thread."""

    def __init__(self, examples: list[example.Example]) -> None:
        self._examples = examples

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> tuple[Image.Image, Any]:
        return Image.open(self._examples[index].source), self._examples[index].label


@dataclass
class Spent:
    """How often a photo was preprocessed, and the calling thread's seconds inside a network."""

    photos: int = 0
    in_networks: float = 0.0


@contextmanager
def counting() -> Iterator[Spent]:
    spent, prepare, call = Spent(), example.prepare, forward._call

    def counted_prepare(source: Any, *others: Any) -> example.Input:
        spent.photos += not isinstance(source, torch.Tensor)
        return prepare(source, *others)

    def timed_call(*given: Any) -> torch.Tensor:
        started = time.thread_time()
        outputs = call(*given)
        spent.in_networks += time.thread_time() - started
        return outputs

    with patch.object(example, "prepare", counted_prepare), patch.object(forward, "_call", timed_call):
        yield spent


def report(form: str, command: str, images: int, work: Callable[[], Any]) -> Any:
    process, thread = time.process_time(), time.thread_time()
    with counting() as spent:
        result = work()
    process, thread = time.process_time() - process, time.thread_time() - thread
    cells = spent.photos / images, thread - spent.in_networks, process - thread
    print(f"| {form} | `{command}` |", *(f"{cell:.1f} |" for cell in cells), flush=True)
    return result


def in_form(form: str, examples: list[example.Example], folder: Path) -> Any:
    if form != "large":
        return Photos(examples) if form == "dataset" else examples
    enlarged = [(folder / f"{number}.jpg", each.label) for number, each in enumerate(examples)]
    for each, (path, _) in zip(examples, enlarged, strict=True):
        Image.open(each.source).convert("RGB").resize(LARGE).save(path, quality=90)
    return enlarged


def measure(form: str, model: vitscope.Model, examples: list[example.Example], folder: Path) -> None:
    data, count = in_form(form, examples, folder), len(examples)
    audit = report(form, "audit", count, lambda: vitscope.audit(model, data, folder / "audit", progress=False))
    scene = next(cue.id for cue in audit.cues if cue.kind == "scene")
    report(form, "repair", count, lambda: vitscope.repair(audit, folder / "repaired", ignore=scene, progress=False))


def main() -> None:
    parser = arguments(__doc__, models=False)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS, help="'large' is files of 3 megapixels")
    parser.add_argument("--images", type=int, default=1000)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    backbone = vitscope.load(Classifier(1, 2).eval(), image_size=224, mean=MEAN, std=STD)
    model = vitscope.fit_probe(backbone, photos(args.data, 100), progress=False).model
    print("| Data | Command | Reads of each photo | Calling thread, s | Other threads, s |\n|---|---|---|---|---|")
    for form in args.forms:
        with TemporaryDirectory() as folder:
            measure(form, model, photos(args.data, args.images), Path(folder))


if __name__ == "__main__":
    main()
