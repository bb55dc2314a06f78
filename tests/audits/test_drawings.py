"""A subject or a cue that the user drew."""

import shutil

import numpy as np
import pytest
from audits import planted
from PIL import Image

import vitscope
from vitscope.audits.drawings import DrawnImage, Stroke
from vitscope.data.example import prepare


def truth(number):
    """The masks of a training image's disc and of its mark."""
    return planted.draw(label := planted.LABELS[number % 2], label, number)[1:]


def iou(mask, other):
    return (mask & other).sum() / (mask | other).sum()


@pytest.fixture
def subject(home, cheat, tmp_path):
    clicks = {home / f"train/{number}.png": [(0.5, 0.5, True), (0.5, 0.08, False)] for number in range(2)}
    return planted.write_drawing(tmp_path / "subject.json", cheat.preprocess, clicks)


def test_strokes_land_on_the_cells_of_the_models_crop(tiny):
    """Of a 120×40 photo, the model sees columns 44 to 76 and rows 4 to 36."""
    strokes = [
        Stroke(inside=True, points=[(0, 0.55), (1, 0.55)]),
        Stroke(inside=False, points=[(46 / 120, 0.55)]),
        Stroke(inside=False, points=[(74 / 120, 0.15)]),
        Stroke(inside=True, points=[(0.1, 0.15)]),
    ]
    image = prepare(Image.new("RGB", (120, 40)), tiny.preprocess)
    cells = DrawnImage(image="", name="", strokes=strokes).cells(image, tiny.preprocess, (4, 4))
    assert cells.tolist() == [[-1, -1, -1, 0], [-1] * 4, [0, 1, 1, 1], [-1] * 4]


def test_the_audit_takes_the_outlines_that_the_outliner_shows(home, cheat, subject, quick, tmp_path):
    marks = {home / f"train/{n}.png": [(*planted.middle(truth(n)[1]), n % 2 == 1)] for n in range(6)}
    cue = planted.write_drawing(tmp_path / "green.json", cheat.preprocess, marks)
    outliner, images = vitscope.Outliner(cheat, home / "train.csv"), [home / f"train/{n}.png" for n in range(10, 20)]
    discs, squares = outliner.masks(subject, images).numpy(), outliner.masks(cue, images, is_cue=True).numpy()
    assert min(iou(mask, truth(number)[0]) for number, mask in enumerate(discs, 10)) > 0.7
    assert not squares[::2].any() and min(iou(squares[n], truth(10 + n)[1]) for n in range(1, 10, 2)) > 0.3

    vitscope.audit(cheat, home / "train.csv", tmp_path / "audit", subject=subject, cue=cue, limit=40, progress=False)
    cue.unlink()
    audit = vitscope.load_audit(tmp_path / "audit", progress=False)
    by_kind = {cue.kind: cue for cue in audit.cues}
    assert (audit.subject, audit.subject_by, by_kind["scene"].ticked) == (None, "drawing", True)
    assert by_kind["given"].dependence == "yes" and by_kind["given"].goes_with[0].label == "red"
    assert np.array_equal(audit.mask(images[1], by_kind["given"].id), squares[1])
    assert np.array_equal(audit._findings.survey.codebook.subject.weight, outliner.locators(subject, []).subject.weight)


def test_a_correction_changes_the_outlines_of_other_images(home, cheat, tmp_path):
    def covers_marks(*more):
        clicks = {home / "train/1.png": [(0.5, 0.5, True), (0.5, 0.08, False), *more]}
        drawing = planted.write_drawing(tmp_path / "subject.json", cheat.preprocess, clicks)
        (mask,) = vitscope.Outliner(cheat, home / "train.csv").masks(drawing, [home / "train/11.png"])
        return mask.numpy()[truth(11)[1]].mean() > 0.3

    mark = planted.middle(truth(1)[1])
    assert covers_marks((*mark, True)) and not covers_marks((*mark, False))


def test_a_drawing_follows_its_images_and_never_lands_on_others(home, cheat, subject, tmp_path):
    data, shown = shutil.copytree(home / "train", tmp_path / "copy"), [home / "train/9.png"]
    (data / "0.png").rename(data / "renamed.png")
    before = vitscope.Outliner(cheat, home / "train.csv").masks(subject, shown)
    assert vitscope.Outliner(cheat, data).masks(subject, shown).equal(before)
    shutil.copy(data / "5.png", data / "1.png")
    with pytest.raises(vitscope.InputError, match=r"drawn on 1\.png, which has changed"):
        vitscope.Outliner(cheat, data).masks(subject, shown)


def test_a_bad_drawing_is_refused_in_one_line(home, cheat, audited, subject, tmp_path):
    half = planted.write_drawing(tmp_path / "half.json", cheat.preprocess, {home / "train/0.png": [(0.5, 0.5, True)]})
    for given, message in (
        (half, "Mark something that is not the subject"),
        (tmp_path / "missing.json", "Cannot read"),
        (home / "audit/audit.json", "format 2"),
        (home / "cheat/probe.json", "probe.json"),
        (home / "train", "neither words nor a drawing"),
    ):
        with pytest.raises(vitscope.InputError, match=message):
            vitscope.audit(cheat, home / "train.csv", subject=given, progress=False)
    with pytest.raises(vitscope.InputError, match="Audit again with --subject"):
        vitscope.repair(audited, subject=str(subject), progress=False)
