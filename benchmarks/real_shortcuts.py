"""Audit and repair fine-tuned models on data sets whose shortcuts nobody planted.

The model is DINOv2-S at 140 pixels, with its last three blocks trained for four epochs. The repair is given no test
images. They are scored afterwards, as a mean over the classes.

- leaves: in the laboratory photos, rust alone lies on black. The test images are photos from fields.
- brain: MRI slices, of which one class comes from another source. The test set holds copies of training images.

leaves_subject.json is a drawing of the leaves' subject, from the workbench. Its clicks are model-labelled.

The script uses only the public functions, so it scores any release: put that release's src/ on PYTHONPATH.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from verdict_models import model_for, predictions

import vitscope


class DataSet(NamedTuple):
    subject: str
    test: str


DATA_SETS = {"leaves": DataSet("a leaf", "field"), "brain": DataSet("a brain", "test")}


def labelled(folder: Path, labels: Sequence[str]) -> list[tuple[Image.Image, int]]:
    files = [(path, number) for number, label in enumerate(labels) for path in sorted((folder / label).iterdir())]
    return [(Image.open(path).convert("RGB"), number) for path, number in files]


def by_class(model: vitscope.Model, images: Sequence[tuple[Image.Image, int]]) -> str:
    classes = np.array([label for _, label in images])
    correct = predictions(model, [image for image, _ in images]) == classes
    accuracies = [correct[classes == label].mean() for label in np.unique(classes)]
    return f"{np.mean(accuracies):.3f} ({', '.join(f'{accuracy:.2f}' for accuracy in accuracies)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with leaves/ and brain/")
    parser.add_argument("name", choices=DATA_SETS)
    parser.add_argument("--out", type=Path, default=Path("vitscope-out/benchmarks"))
    parser.add_argument("--seed", type=int, action="append", help="0, 1 and 2 by default")
    parser.add_argument("--limit", type=int, help="audit only this many images, and do not repair")
    parser.add_argument("--subject", help="other words, or a drawing such as benchmarks/leaves_subject.json")
    args = parser.parse_args()
    folder, (subject, test) = args.data / args.name, DATA_SETS[args.name]
    labels = sorted(path.name for path in (folder / "train").iterdir())
    for seed in args.seed or range(3):
        file, pages = args.out / f"{args.name}/model-{seed}.safetensors", args.out / args.name / vitscope.__version__
        model = model_for(file, labelled(folder / "train", labels), labels, blocks=12, tuned=3, seed=seed)
        out = pages / f"audit-{seed}-{args.limit or 'all'}"
        audit = vitscope.audit(
            model, folder / "train", out, subject=args.subject or subject, limit=args.limit, seed=seed
        )
        print(f"Seed {seed}: {audit.verdict}", flush=True)
        if args.limit is None:
            repair = vitscope.repair(audit, seed=seed)
            repair.save(pages / f"repaired-{seed}")
            images = labelled(folder / test, labels)
            print(
                f"{repair.verdict}\n| {seed} | {by_class(model, images)} | {by_class(repair.model, images)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
