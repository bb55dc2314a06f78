"""A result that a program still holds is refused once what it was made from has changed, as a saved one is."""

import itertools
import shutil
from functools import partial

import pytest
import torch
from audits import planted
from PIL import Image

import vitscope
from vitscope import InputError
from vitscope.runs.progress import watching

audit, repair = partial(vitscope.audit, progress=False), partial(vitscope.repair, progress=False)
pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def table(home, tmp_path):
    shutil.copytree(home / "train", tmp_path / "train")
    return shutil.copy(home / "train.csv", tmp_path)


@pytest.fixture
def model(home):
    return vitscope.load(home / "cheat", device="cpu")


def train_further(model):
    for weight in model.blocks[0].parameters():
        weight.data.mul_(-1)


def test_an_audit_of_changed_images_gives_no_repair_and_no_swaps(model, table, tmp_path):
    result = audit(model, table)
    Image.new("RGB", (planted.SIDE, planted.SIDE), "grey").save(tmp_path / "train/7.png")
    for use in repair, vitscope.Swaps:
        with pytest.raises(InputError, match=r"7\.png or its preprocessing has changed since the audit was made"):
            use(result)


def test_an_audit_of_changed_weights_still_gives_swaps_and_nothing_else(model, table, tmp_path):
    result = audit(model, table)
    train_further(model)
    assert len(vitscope.Swaps(result)) == 60
    with pytest.raises(InputError, match=r"cues were found with .* which has changed since"):
        audit(model, table, like=result)
    saving, masking = partial(result.save, tmp_path / "late"), partial(result.mask, tmp_path / "train/7.png", "C0")
    for use in partial(repair, result), saving, masking:
        with pytest.raises(InputError, match=r"The audit.* has other weights"):
            use()
    assert not (tmp_path / "late/audit.json").exists()


def test_nothing_is_saved_with_images_that_have_changed(model, table, tmp_path):
    result = audit(model, table)
    repaired, image = repair(result), Image.open(tmp_path / "train/7.png")
    image.putpixel((30, 30), (0, 0, 0))  # too little for a thumbnail
    image.save(tmp_path / "train/7.png")
    for save in result.save, repaired.save, repaired.save_swaps:
        with pytest.raises(InputError, match=r"7\.png or its preprocessing has changed"):
            save(tmp_path / "late")


def test_an_image_that_is_rewritten_during_the_audit_is_noticed(model, table, tmp_path):
    def rewrite(title, done, total):
        if title.startswith("Swapping"):  # in one step, or a thread that reads ahead could find half a file
            Image.new("RGB", (planted.SIDE, planted.SIDE), "grey").save(tmp_path / "grey.png")
            (tmp_path / "grey.png").replace(tmp_path / "train/7.png")

    with watching(rewrite), pytest.raises(InputError, match=r"7\.png or its preprocessing has changed"):
        audit(model, table, tmp_path / "out")


def test_a_dataset_with_random_transforms_is_refused_before_any_work(model):
    class Shifted(torch.utils.data.Dataset):
        drawn, reads = planted.examples(24, "own"), itertools.count()

        def __len__(self):
            return len(self.drawn)

        def __getitem__(self, index):
            return self.drawn[index].source.rotate(next(self.reads)), self.drawn[index].label

    with pytest.raises(InputError, match=r"differs each time that it is read.* random transforms"):
        audit(model, Shifted())


def test_cues_that_another_model_found_serve_a_model_that_was_trained_further(model, home, table):
    result = audit(model, table, cue_model=home / "backbone")
    train_further(model)
    assert audit(model, table, like=result).reuses_cues


def test_a_repair_a_probe_and_a_circuit_are_not_saved_for_other_weights(model, table, tmp_path):
    features = vitscope.train_features(model, table, layers=1, features=16, k=4, steps=2, progress=False)
    circuit = vitscope.circuit(features, tmp_path / "train/7.png", model=model, nodes=2, progress=False)
    results = repair(audit(model, table)), vitscope.fit_probe(model, table, progress=False), circuit
    train_further(model)
    for result in results:
        with pytest.raises(InputError, match="has other weights"):
            result.save(tmp_path / "late")
    assert not list(tmp_path.glob("late/*.json"))


def test_the_head_is_part_of_what_was_audited(model, table):
    result = audit(model, table)
    with torch.no_grad():
        model.head.weight.neg_()
    with pytest.raises(InputError, match="now has another head"):
        repair(result)
