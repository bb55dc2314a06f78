"""The audit's checks on real data, beside cleanlab and cleanvision, and what they cost.

- brain: file facts that give a class away, and test files that are byte copies of training files.
- imagenette: false alarms on clean data, and then flipped labels and planted copies. This needs the two peers:
  pip install cleanlab cleanvision
- waterbirds, leaves: weak slices. Waterbirds is audited without its group column.
- scale: time and memory of the checks on 100,000 made-up embeddings, with as many crops of real photos.

The models are DINOv2-S at 140 pixels: a probe, or for leaves one whose last three blocks are fine-tuned.
"""

import argparse
import csv
import random
import resource
import shutil
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import torch
from PIL import Image
from real_shortcuts import labelled
from verdict_models import SIZE, model_for

import vitscope
from vitscope.audits.checks.checking import check_images
from vitscope.audits.checks.doubtful_labels import DOUBTED, second_opinions
from vitscope.audits.checks.image_sets import ImageSet
from vitscope.audits.observing import Descriptors
from vitscope.audits.previews import Previews, read_previews
from vitscope.data.copies import SIDE, first_copies
from vitscope.data.dataset import read_data
from vitscope.data.example import Example
from vitscope.metrics.localisation import ranking_precision
from vitscope.runs.run import Run

FLIPPED, PLANTED, MADE_UP = 0.05, 100, 100_000


def probe(data: object, out: Path, limit: int | None = None) -> vitscope.Model:
    if not (out / "probe/probe.json").exists():
        vitscope.fit_probe(vitscope.load("facebook/dinov2-small", image_size=SIZE), data, out / "probe", limit=limit)
    return vitscope.load(out / "probe")


def audited(model: vitscope.Model, train: object, test: object, out: Path) -> vitscope.Audit:
    """Audit, and print the checks' lines and their share of the time. The checks are timed by running them again."""
    started = time.process_time()
    audit = vitscope.audit(model, train, out / "audit", test=test)
    whole, survey = time.process_time() - started, audit._findings.survey
    with Run(None, "audit", progress=False) as run:
        started = time.process_time()
        tested = ImageSet.for_testing(run, survey, audit._findings.test.examples, 8)
    test_pass, started = time.process_time() - started, time.process_time()
    check_images(survey, audit.cues, tested)
    checks = time.process_time() - started
    print(*(part for part in audit.view() if isinstance(part, str)), sep="\n")
    print(
        f"The checks add {checks / (whole - test_pass - checks):.1%} to the audit, beyond the pass over the test set."
    )
    print("AUCs:", ", ".join(f"{each.name} {each.auc:.2f}" for each in audit.properties), flush=True)
    return audit


def brain(data: Path, out: Path) -> None:
    train, test = data / "brain/train", data / "brain/test"
    audit = audited(probe(train, out), train, test, out)
    contents = {path.read_bytes() for path in train.glob("*/*")}
    copies = {str(path) for path in test.glob("*/*") if path.read_bytes() in contents}
    print(f"Byte copies found: {len(copies & {leak.test_image for leak in audit.leaks})} of {len(copies)}")


def imagenette(data: Path, out: Path) -> None:
    train = data / "imagenette/train"
    model = probe(train, out, limit=200)
    survey = audited(model, train, data / "imagenette/val", out)._findings.survey
    for seed in range(3):
        flipped_labels(survey.descriptors.embeddings, survey.classes, seed)
    planted_copies(model, train, out / "with-copies")


def flipped_labels(embeddings: torch.Tensor, classes: torch.Tensor, seed: int) -> None:
    """cleanlab gets held-out probabilities from scikit-learn's logistic regression, as in its own guide."""
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    rng, count = np.random.default_rng(seed), int(classes.max()) + 1
    is_flipped = rng.permutation(len(classes)) < FLIPPED * len(classes)
    labels = (classes.numpy() + is_flipped * rng.integers(1, count, len(classes))) % count
    ours = second_opinions(embeddings, torch.from_numpy(labels), np.arange(len(labels)))
    fitted = cross_val_predict(LogisticRegression(max_iter=1000), embeddings.float(), labels, method="predict_proba")
    doubts = ours.of_suggested, -torch.from_numpy(get_label_quality_scores(labels, fitted))
    precisions = [ranking_precision(each, torch.from_numpy(is_flipped).double()) for each in doubts]
    listed = (ours.of_suggested > DOUBTED).numpy()
    print(
        f"Flipped labels, seed {seed}: average precision {precisions[0]:.3f}, cleanlab {precisions[1]:.3f}. "
        f"{listed.sum()} are listed, with {(listed & is_flipped).sum()} of the {is_flipped.sum()} flipped ones."
    )


def planted_copies(model: vitscope.Model, train: Path, folder: Path) -> None:
    """Each copy is resized to between a half and one and a half times its size, and saved at a quality of 50 to 95."""
    from cleanvision import Imagelab

    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(train, folder)
    rng, planted = random.Random(0), set()
    for path in rng.sample(sorted(folder.glob("*/*")), PLANTED):
        image, scale, copy = Image.open(path).convert("RGB"), rng.uniform(0.5, 1.5), path.with_suffix(".copy.jpg")
        image.resize([round(scale * side) for side in image.size]).save(copy, quality=rng.randint(50, 95))
        planted.add(frozenset([str(path), str(copy)]))

    def report(name: str, groups: Collection[Collection[str]]) -> None:
        pairs = {
            frozenset([first, second]) for group in groups for first in group for second in group if first < second
        }
        print(f"{name}: {len(pairs & planted)} of {PLANTED} planted copies, and {len(pairs - planted)} other pairs")

    examples = read_data(folder)
    with Run(None, "audit", progress=False) as run:
        firsts = first_copies(read_previews(run, model, examples).miniatures)
    report("vitscope", [[str(examples[at].file) for at in np.flatnonzero(firsts == each)] for each in set(firsts)])
    lab = Imagelab(data_path=str(folder), verbose=False)
    lab.find_issues({"near_duplicates": {}, "exact_duplicates": {}}, n_jobs=1, verbose=False)
    report("cleanvision", [*lab.info["near_duplicates"]["sets"], *lab.info["exact_duplicates"]["sets"]])


def waterbirds(data: Path, out: Path) -> None:
    folder = data / "waterbirds"
    train, test = (
        [Example(each.name, each.source, each.label) for each in read_data(folder / table)]
        for table in ("train.csv", "test.csv")
    )
    rows = csv.DictReader((folder / "test.csv").read_text().splitlines())
    groups = {str(folder / row["image"]): f"{row['label']} on {row['group']}" for row in rows}
    for found in audited(probe(train, out), train, test, out).slices:
        print(f"{found.description}: {dict(Counter(map(groups.get, found.images)))}")


def leaves(data: Path, out: Path) -> None:
    train = data / "leaves/train"
    labels = sorted(path.name for path in train.iterdir())
    model = model_for(out.parents[1] / "leaves/model-0.safetensors", labelled(train, labels), labels, 12, 3, seed=0)
    for found in audited(model, train, data / "leaves/field", out).slices:
        print(f"{found.description}: {found.cue}")


def scale(data: Path, out: Path) -> None:
    """A small real audit supplies the cues. A tenth as many test images are added to the made-up audited ones."""
    cells = vitscope.sample_data(out / "cells")
    if not (out / "audit").exists():
        vitscope.audit(probe(cells.train, out), cells.train, out / "audit")
    audit = vitscope.load_audit(out / "audit")
    real, file = audit._findings.survey, audit._findings.survey.examples[0].file

    rng, photos = random.Random(0), [Image.open(path).convert("L").resize((96, 96)) for path in data.glob("photos/*/*")]

    def made_up(count: int) -> SimpleNamespace:
        classes = torch.arange(count) % 2
        embeddings, backgrounds = (
            torch.randn(count, width, dtype=torch.half) + classes[:, None] for width in (768, 384)
        )
        miniatures = torch.zeros(count, SIDE, SIDE, dtype=torch.half)
        for number in range(count):
            side = rng.randint(30, 80)
            left, top = rng.randint(0, 96 - side), rng.randint(0, 96 - side)
            crop = photos[number % len(photos)].resize((SIDE, SIDE), box=(left, top, left + side, top + side))
            miniatures[number] = torch.tensor(np.array(crop))
        maps = real.layout.maps._make(each[np.arange(count) % len(each)] for each in real.layout.maps)
        return SimpleNamespace(
            examples=[Example(str(number), file, int(label)) for number, label in enumerate(classes)],
            targets=classes,
            predicted=torch.where(torch.rand(count) < 0.9, classes, 1 - classes),
            previews=Previews(torch.zeros(count), miniatures, torch.rand(count), torch.zeros(count)),
            descriptors=Descriptors(embeddings, backgrounds),
            layout=replace(real.layout, maps=maps),
        )

    before, images, test = psutil.Process().memory_info().rss / 1e9, made_up(MADE_UP), made_up(MADE_UP // 10)
    started = time.process_time()
    copies = first_copies(images.previews.miniatures)
    survey = replace(real, **vars(images), copies=copies, background_classes=images.targets)
    check_images(survey, audit.cues, ImageSet.audited(replace(real, **vars(test))))
    seconds = time.process_time() - started
    print(f"{seconds:.0f} s. Peak memory: {_peak():.2f} GB, of which the libraries and the model take {before:.2f}.")


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


PARTS: dict[str, Callable[[Path, Path], None]] = {
    part.__name__: part for part in (brain, imagenette, waterbirds, leaves, scale)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with brain/, imagenette/, waterbirds/ and leaves/")
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--out", type=Path, default=Path("vitscope-out/benchmarks"))
    args = parser.parse_args()
    PARTS[args.part](args.data.resolve(), args.out.resolve() / "checks" / args.part)


if __name__ == "__main__":
    main()
