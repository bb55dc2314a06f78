"""A compact model is not scored on copies of its training images."""

import numpy as np
import pytest
import torch
from PIL import Image

import vitscope
from vitscope.compact.held_out import held_out
from vitscope.compact.training_report import training_view
from vitscope.data.dataset import read_data


def noise(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (20, 20, 3), dtype=np.uint8)).resize((80, 80))


def write(folder, seeds, suffix="png"):
    for number, seed in enumerate(seeds):
        (folder / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        noise(seed).save(folder / "ab"[seed % 2] / f"{number}-{seed}.{suffix}")


def train(data, shots):
    return vitscope.train_compact(data, shots=shots, epochs=1, progress=False)


def test_copies_are_left_out_of_the_images_that_were_not_drawn(tmp_path):
    write(tmp_path, [*range(8)] * 3)
    compact = train(tmp_path, shots=1)
    assert (compact.details["test"]["images"], compact.details["test"]["leaks"]) == (18, 4)
    assert "On 18 test images" in training_view(compact, tmp_path)[-1]
    assert "leaves out 4 of" in training_view(compact, tmp_path)[-1]


def test_copies_are_left_out_of_a_test_split_also_if_they_were_saved_again(tmp_path):
    write(tmp_path / "data/train", range(4))
    write(tmp_path / "data/test", [0, 4, 5])
    write(tmp_path / "data/test", [1], "jpg")
    compact = train(tmp_path / "data", shots=2)
    assert (compact.details["test"]["images"], compact.details["test"]["leaks"]) == (2, 2)
    assert "a/0-0.png" not in [each.name for each in held_out(tmp_path / "data", compact.details["trained_on"])]
    options = {"seeds": [3], "conditions": ["baseline"], "shots": 2, "epochs": 1, "maps": 0, "progress": False}
    study = vitscope.study_compact(tmp_path / "data", tmp_path / "study", **options)
    assert np.sum(study.runs[0].confusion) == study.runs[0].leaks == 2
    assert "leaves out 2 of" in study.view()[-1] and study.view()[-1] in (tmp_path / "study/report.html").read_text()


def test_a_class_whose_test_images_are_all_copies_is_refused(tmp_path):
    write(tmp_path / "train", range(4))
    write(tmp_path / "test", [1, 3, 4])
    with pytest.raises(vitscope.InputError, match="Every test image of 'b' is a copy"):
        train(tmp_path, shots=2)


def test_a_class_of_near_copies_is_tested_and_named(tmp_path):
    write(tmp_path / "train", range(4))
    write(tmp_path / "test", [0, 1, 3, 4], "jpg")
    compact = train(tmp_path, shots=2)
    assert [compact.details["test"][key] for key in ("images", "leaks", "alike")] == [3, 1, ["b"]]
    assert "All test images of b are near copies" in training_view(compact, tmp_path)[-1]


def test_near_copies_of_a_training_patient_are_never_kept(tmp_path):
    write(tmp_path, range(2))
    write(tmp_path, range(3), "jpg")
    rows = ["a/0-0.png,a,P0,train", "b/1-1.png,b,P1,train", "b/1-1.jpg,b,P1,test", "a/2-2.jpg,a,P2,test"]
    (tmp_path / "table.csv").write_text("\n".join(["image,label,patient_id,split", *rows]))
    with pytest.raises(vitscope.InputError, match="Every test image of 'b'"):
        train(tmp_path / "table.csv", shots=1)


def test_a_named_split_leaves_out_the_patients_that_were_trained_on(tmp_path):
    write(tmp_path, range(6))
    rows = [f"{'ab'[n % 2]}/{n}-{n}.png,{'ab'[n % 2]},P{n // 4},{'test' if n > 1 else 'train'}" for n in range(6)]
    (tmp_path / "table.csv").write_text("\n".join(["image,label,patient_id,split", *rows]))
    compact = train(tmp_path / "table.csv", shots=1)
    assert (
        len(held_out(tmp_path / "table.csv", compact.details["trained_on"])) == compact.details["test"]["images"] == 2
    )


def test_float_tensors_are_refused():
    with pytest.raises(vitscope.InputError, match="takes no float tensors"):
        train([(torch.rand(3, 8, 8), number % 2) for number in range(6)], shots=1)


def test_labels_that_are_bytes_are_read_as_text(medmnist):
    path = medmnist("named.npz", test_labels=np.array([b"cat", b"dog"]).repeat(4))
    assert {example.label for example in read_data(path)} == {"cat", "dog"}
