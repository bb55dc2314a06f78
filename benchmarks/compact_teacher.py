"""What distilling gains on BreastMNIST. The teacher is DINOv2-S at 112 pixels, with a probe on the student's own 100
shots. It labels the other 446 training images, and each model is scored on the test split."""

from pathlib import Path

from suites import MODELS, arguments

import vitscope
from vitscope.compact.scores import classification_scores
from vitscope.compact.splits import read_splits
from vitscope.compact.teacher import Teacher
from vitscope.runs.run import Run

SEEDS = (3,)


def main(data: Path) -> None:
    path, backbone = data / "medmnist/breastmnist.npz", vitscope.load(MODELS["dinov2"], image_size=112)
    print("| Seed | The teacher | The student alone | The distilled student |\n|---|---|---|---|")
    for seed in SEEDS:
        splits = read_splits(path, 50, seed)
        teacher = vitscope.fit_probe(backbone, splits.train, progress=False).model
        matched = Teacher.of(teacher, splits.classes)
        with Run(None, "teacher", progress=False) as run:
            outputs = matched.probabilities(run, splits.test, "Testing")
        scores = [classification_scores(outputs, splits.classes.indices(splits.test)).balanced_accuracy]
        for model in (None, teacher):
            student = vitscope.train_compact(path, seed=seed, teacher=model, progress=False)
            scores.append(student.details["test"]["balanced_accuracy"])
        print(f"| {seed} | {' | '.join(f'{score:.3f}' for score in scores)} |", flush=True)


if __name__ == "__main__":
    main(arguments(__doc__, models=False).parse_args().data)
