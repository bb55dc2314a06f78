"""What distilling gains on BreastMNIST. The teacher is DINOv2-S at 112 pixels, with a probe on the student's own 100
shots. It labels the other 446 training images, and each model is scored on the test images that are no copy of any."""

from pathlib import Path

from suites import MODELS, arguments

import vitscope
from vitscope.compact.leaks import without_leaks
from vitscope.compact.scores import classification_scores
from vitscope.compact.splits import read_splits
from vitscope.compact.teacher import Teacher
from vitscope.compact.training_pipeline import score
from vitscope.data.dataset import read_data
from vitscope.runs.run import Run

SEEDS = (3,)


def main(data: Path) -> None:
    path, backbone = data / "medmnist/breastmnist.npz", vitscope.load(MODELS["dinov2"], image_size=112)
    print("| Seed | Test images | The teacher | The student alone | The distilled student |\n|---|---|---|---|---|")
    for seed in SEEDS:
        splits = read_splits(path, 50, seed)
        test = without_leaks(splits._replace(train=list(read_data(path, split="train")))).test
        teacher = vitscope.fit_probe(backbone, splits.train, progress=False).model
        matched = Teacher.of(teacher, splits.classes)
        with Run(None, "teacher", progress=False) as run:
            outputs = matched.probabilities(run, test, "Testing")
        scores = [classification_scores(outputs, splits.classes.indices(test)).balanced_accuracy]
        for model in (None, teacher):
            student = vitscope.train_compact(path, seed=seed, teacher=model, progress=False)
            scores.append(score(student, test).balanced_accuracy)
        print(f"| {seed} | {len(test)} | {' | '.join(f'{each:.3f}' for each in scores)} |", flush=True)


if __name__ == "__main__":
    main(arguments(__doc__, models=False).parse_args().data)
