import shutil

import numpy as np
import pytest
from PIL import Image

import vitscope
from vitscope.compact.config import CompactTrainingConfig
from vitscope.compact.distillation import prepare_distillation
from vitscope.compact.splits import Classes, images_of
from vitscope.compact.stored import load_compact
from vitscope.compact.teacher import Teacher
from vitscope.data.dataset import read_data
from vitscope.runs.run import Run


def test_a_teacher_labels_images_that_have_none(run, tiny, photos, medmnist, tmp_path):
    vitscope.fit_probe(tiny, photos, tmp_path / "probe", progress=False)
    (tmp_path / "loose").mkdir()
    for path in photos.glob("*/*"):
        shutil.copy(path, tmp_path / f"loose/{path.parent.name}{path.name}")
    code, out, _ = run("compact", "train", "loose", "--teacher", "probe", "--epochs", 12, "--out", "m")
    assert code == 0 and "On 2 test images, model-labelled" in out
    student = load_compact("m")
    assert student.details["images"] == 10 and student.classes.labels == ["goldfish", "teapot"]
    assert (student(images_of(read_data(photos)))[0][:, 0] > 0).tolist() == [False] * 6 + [True] * 6

    taught = vitscope.train_compact(photos, shots=2, epochs=1, teacher="probe", unlabelled="loose", progress=False)
    assert taught.details["images"] == 4 and taught.details["test"]["images"] == 8  # each copy is a shot or a test
    assert "--teacher" in run("compact", "train", photos, "--unlabelled", "loose")[2]
    with pytest.raises(vitscope.InputError, match=r"the teacher .* has"):
        vitscope.train_compact(medmnist("own.npz", 3), shots=2, teacher="probe")


def test_a_shot_gets_the_average_of_its_label_and_the_teachers_prediction(tiny, photos, tmp_path, monkeypatch):
    for split in ("train", "test"):
        shutil.copytree(photos, tmp_path / "data" / split)
    for path in tmp_path.glob("data/test/*/*"):
        Image.open(path).rotate(180).save(path)
    monkeypatch.setattr(Teacher, "probabilities", lambda _, run, images, title: np.tile([0.25, 0.75], (len(images), 1)))
    monkeypatch.setattr("vitscope.compact.distillation.IMAGES_SEEN", 120)
    with Run(None, "test", progress=False) as run:
        splits, recipe, details = prepare_distillation(
            run, tiny, tmp_path / "data", None, CompactTrainingConfig(shots=1)
        )
    assert splits.classes.labels == ["goldfish", "teapot"] and details["unlabelled"] == 10
    second_class = [0.375 if shot.label == "goldfish" else 0.875 for shot in splits.train[:2]] + [0.75] * 10
    assert splits.soft_labels[:, 1].tolist() == second_class and recipe.epochs == 10


def test_the_teachers_outputs_are_matched_to_the_classes(tiny):
    assert Teacher.of(tiny, Classes.named(["goldfish", "tabby"])).outputs == [4, 0]
    assert Teacher.of(tiny, Classes.named(list("01234"))).outputs == [0, 1, 2, 3, 4]
    for names in (["goldfish", "zebra"], ["tabby", "tabby cat"]):
        with pytest.raises(vitscope.InputError, match=r"the teacher .* has"):
            Teacher.of(tiny, Classes.named(names))
