import json
import random
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from audits import planted
from PIL import Image
from scipy.stats import fisher_exact
from toys import reader

import vitscope
from vitscope.api.audit_models import token_reader
from vitscope.audits import audit_text
from vitscope.audits.association import LEVEL, associations
from vitscope.audits.auditing import SWAP_PASSES
from vitscope.audits.remaining import DONORS, SUBJECTS
from vitscope.audits.swaps import Swap, painted_over
from vitscope.audits.training_set import LEAST_PASSES
from vitscope.audits.trials import plan
from vitscope.data.example import Region
from vitscope.metrics.statistics import wilson
from vitscope.tracing import forward

audit = partial(vitscope.audit, progress=False)
MARKUP = "<img src=x onerror=document.title='ran'>"


def test_the_planted_marks_come_first_and_their_masks_lie_on_them(audited):
    first, second, *others = audited.cues
    assert audited.outcome == "depends" and "C0" in audited.verdict and not any(cue.suspect for cue in others)
    assert (first.swapped_with, second.swapped_with) == (["C1"], ["C0"])
    for cue in first, second:
        assert cue.kind == "mark" and cue.model_depends_on_it and cue.ticked and cue.images == 30
        assert cue.flip_rate > 0.8 and cue.control_rate < 0.1
        assert cue.interval == wilson(round(cue.flip_rate * cue.swaps), cue.swaps)
        ((label, share, elsewhere),) = (entry.values() for entry in cue.goes_with)
        assert (share, elsewhere) == (1, 0)
        image, disc, square = planted.draw("red", label, seed=999)
        mask = audited.mask(image, [cue.id]).numpy()
        assert mask[square].all() and mask.mean() < 0.12 and mask[disc].mean() < 0.03
        assert not audited.mask(planted.draw("red", None, seed=999)[0], cue.id).any()


def test_a_model_that_ignores_the_marks_is_cleared_and_they_are_still_reported(honest):
    result = audit(honest, planted.examples(160, "own"))
    marks = [cue for cue in result.cues[:2] if cue.kind == "mark" and cue.goes_with]
    assert result.outcome == "cleared" and [cue.dependence for cue in marks] == ["no", "no"]
    assert "in your data, but not used by this model" in result._repr_html_()


def test_too_few_swaps_clear_nothing(honest, quick):
    result = audit(honest, planted.examples(20, "own"))
    assert result.outcome == "undecided" and "cannot rule out" in result.verdict


@pytest.fixture(scope="module")
def scene_reader(home):
    """A probe that relies on the background, and its training images."""
    data = planted.examples(48, "own", cue="scene")
    return planted.probe(home / "backbone", data), data


@pytest.mark.parametrize("by", ["place", "masks", "model-labelled"])
def test_a_background_that_gives_the_class_away_is_found(scene_reader, quick, tmp_path, by):
    model, data = scene_reader
    if by == "masks":
        for number, example in enumerate(data):
            Image.fromarray(planted.draw(example.label, None, number)[1]).save(tmp_path / example.name)
        data = [replace(example, regions=(Region(tmp_path / example.name),)) for example in data]
    named = {"subject": "a disc", "subject_model": planted.namer()} if by == "model-labelled" else {}
    result = audit(model, data, **named)
    scene = next(cue for cue in result.cues if cue.kind == "scene")
    assert result.subject_by == by and scene.suspect and scene.flip_rate > 0.8 > 0.1 > scene.control_rate
    assert scene.ticked == (by != "place")
    assert f"Replacing the background ({scene.id}) with one from another class flipped" in result._repr_html_()
    image, disc, _ = planted.draw("red", None, 999, "blue")
    assert (result.mask(image, scene.id).numpy() != disc).mean() > 0.9
    assert {cue.name for cue in result.cues if cue.part_of_subject} == {named.get("subject")}
    test, ignore = planted.examples(40, "mixed", 100, "scene"), None if scene.ticked else scene.id
    repaired = vitscope.repair(result, ignore=ignore, test=test, progress=False)
    assert repaired.test.before.worst_group < 0.2 and repaired.test.after.worst_group >= 0.9


def test_a_subject_that_fills_the_images_clears_nothing(honest, quick):
    result = audit(honest, planted.examples(60, "none"), subject="anything", subject_model=planted.namer())
    assert result.outcome == "undecided" and "scene" not in {cue.kind for cue in result.cues}
    cleared = [replace(cue, dependence="no", model_depends_on_it=False, suspect=False) for cue in result.cues]
    assert audit_text.outcome(cleared) == "undecided" and "fills the images" in audit_text.verdict(cleared, "masks")


def test_a_clean_column_gives_a_cue_of_its_own(cheat, quick):
    data = [
        replace(example, clean=planted.draw(example.label, None, number)[0])
        for number, example in enumerate(planted.examples(80, "own"))
    ]
    result = audit(cheat, data)
    artefact = next(cue for cue in result.cues if cue.kind == "artefact")
    assert artefact.suspect and artefact.flip_rate > 0.8 and artefact.area < 0.08
    repaired = vitscope.repair(result, ignore=artefact.id, progress=False)
    assert {row.group for row in repaired.held_out.after.groups} == {"original", "swapped", "clean"}
    assert repaired.held_out.after.worst_group > 0.9
    swaps = sum(row.kind == "swapped" and row.is_changed for row in repaired._repaired.rows)
    done = repaired.findings()[0]
    assert f"in {swaps} copies of 80 images" in done and "It also used the clean versions of 40" in done


def test_a_swap_moves_the_marks_and_its_control_keeps_the_class_of_the_mark(audited):
    survey, (top, rival) = audited._findings.survey, audited.cues[:2]
    swapper, classes = survey.swapper(survey.find([top.id, rival.id])), survey.classes.numpy()
    shows = survey.layout.areas(survey.find(top.id)) > 0

    def colours(swap):
        image = np.asarray(survey.model.preprocess.restore(swapper.pixels(swap)))
        return image, {label: (image == colour).all(2).sum() for label, colour in planted.MARKS.items()}

    pairs = plan(swapper, shows, classes, np.ones(60, bool), random.Random(0), 12)
    assert len({swap.recipient for swap, _ in pairs}) == 12
    for swap, control in pairs:
        label, other = planted.LABELS[classes[swap.recipient]], planted.LABELS[classes[swap.donor]]
        original, disc, _ = planted.draw(label, label, swap.recipient)
        image, counts = colours(swap)
        assert counts == {label: 0, other: planted.MARK**2} and (image == original)[disc].mean() > 0.95
        assert colours(control)[1] == {label: planted.MARK**2, other: 0} and control.donor != swap.recipient
    assert colours(Swap(1, 1))[1] == {"red": planted.MARK**2, "blue": 0}


def test_painting_over_mirrors_what_lies_beside():
    row = torch.arange(8.0).expand(3, 1, 8)
    assert painted_over(row, (row[0] >= 3) & (row[0] <= 6))[0, 0].tolist() == [0, 1, 2, 1, 0, 7, 7, 7]
    wide = torch.arange(24.0).view(3, 2, 4)
    assert torch.equal(painted_over(wide, torch.tensor([[False, False, False, True]] * 2)), wide[..., [0, 1, 2, 1]])


def test_an_association_is_fishers_exact_test():
    classes = np.repeat([0, 1], 40)
    for hits in range(8, 24):
        shows = np.concatenate([np.arange(40) < hits, np.arange(40) < 3])
        p = fisher_exact([[hits, 40 - hits], [3, 37]], "greater").pvalue
        expected = [{"label": "a", "share": hits / 40, "elsewhere": 3 / 40}] * bool(p < LEVEL / 2)
        assert associations(shows, classes, "ab") == expected
    assert expected


def test_without_labels_the_predictions_are_used(cheat, quick, tmp_path):
    data = [replace(example, label=None) for example in planted.examples(40, "own")]
    result = audit(cheat, data, tmp_path, classes=["red", "blue"])
    assert result.outcome == "depends" and result.scores is None and not result.mistakes
    assert "predictions were used as labels" in (tmp_path / "audit.html").read_text()
    assert "predictions were used as labels" in vitscope.repair(result, progress=False)._repr_html_()


def test_the_accuracies_and_the_mistakes_are_the_models(cheat, browser, tmp_path, monkeypatch):
    monkeypatch.setattr("vitscope.audits.auditing.SWAP_PASSES", 0)
    model = vitscope.load(cheat, labels=[MARKUP, "red"])
    data = [replace(each, label=planted.LABELS.index(each.label)) for each in planted.examples(40, "mixed", 100)]
    result = audit(model, data, tmp_path)
    confidence, predicted = model.predict(torch.stack([model.preprocess(e.source) for e in data])).softmax(1).max(1)
    wrong = predicted != torch.tensor([example.label for example in data])
    assert result.scores.accuracy == 1 - wrong.sum().item() / 40 and len(result.scores.groups) == 4
    assert sum(row.images for row in result.confusions) == wrong.sum() > 6
    assert [row.probability for row in result.mistakes] == pytest.approx(confidence[wrong].topk(6).values, abs=1e-5)
    script = 'return [$$(".mistakes img").length, $("#confusions").textContent, $("#command").dataset.start]'
    pictures, confusions, command = browser(tmp_path / "audit.html", script)
    assert pictures == 12 and MARKUP in confusions and command.endswith("--data DATA")


def test_a_stored_audit_gives_the_same_and_notices_changes(audited, home, tmp_path):
    loaded = vitscope.load_audit(home / "audit", progress=False)
    assert loaded == audited and json.loads(json.dumps(loaded))["cues"][0]["id"] == "C0"
    image = planted.draw("red", "blue", 999)[0]
    assert torch.equal(loaded.mask(image, "c0, C1"), audited.mask(image, ["C0", "C1"]))

    table = planted.write(tmp_path / "train.csv", planted.examples(62, "own"))
    reopen = partial(vitscope.load_audit, home / "audit", data=table, progress=False)
    assert reopen().images == 60
    moved = shutil.copytree(home / "audit", tmp_path / "moved")
    index = json.loads((moved / "audit.json").read_text())
    (moved / "audit.json").write_text(json.dumps(index | {"survey": index["survey"] | {"data": None}}))
    with pytest.raises(vitscope.InputError, match="made from images in memory"):
        vitscope.load_audit(moved)
    with pytest.raises(vitscope.InputError, match="other weights"):
        reopen(model=reader(lambda x: x[:, :2, 0, 0], 64))
    planted.draw("red", None, 7)[0].save(tmp_path / "train/7.png")
    with pytest.raises(vitscope.InputError, match=r"train/7\.png or its preprocessing has changed"):
        reopen()
    table.write_text(table.read_text().replace("/3.png,red", "/3.png,blue"))
    with pytest.raises(vitscope.InputError, match=r"train/3\.png had the label 'red'"):
        reopen()
    with pytest.raises(vitscope.InputError, match="which is not in the data"):
        reopen(data=home / "test.csv")


def test_another_model_may_supply_the_tokens(home, quick, tmp_path):
    def logits(x):
        green = ((x[:, 1] > 0.9) & (x[:, 0] < -0.9)).float().sum((1, 2))
        return torch.stack([5 - green, green - 5], dim=1)

    model = reader(logits, 48, labels=planted.LABELS, mean=0.5, std=0.5)
    result = audit(model, home / "train.csv", tmp_path, cue_model=home / "backbone")
    assert result.cues[0].kind == "mark" and result.cues[0].flip_rate == 1
    assert vitscope.load_audit(tmp_path, model=model).mask(planted.draw("red", "red", 1)[0], "C0,C1").shape == (48, 48)
    with pytest.raises(vitscope.InputError, match="no linear head"):
        vitscope.repair(result)
    with pytest.raises(vitscope.InputError, match="made for a module in memory"):
        vitscope.load_audit(tmp_path)


def test_the_passes_stay_within_their_budgets(cheat, monkeypatch):
    """With a fifth of the images and of the budget, an audit may take 5 passes an image, as it may on 500 images."""
    call, passes = forward._call, []
    monkeypatch.setattr(forward, "_call", lambda *args: passes.append(len(args[2])) or call(*args))
    monkeypatch.setattr("vitscope.audits.survey.SAMPLE", 48)
    monkeypatch.setattr("vitscope.audits.auditing.SWAP_PASSES", SWAP_PASSES // 5)
    monkeypatch.setattr("vitscope.audits.training_set.LEAST_PASSES", LEAST_PASSES // 5)
    result = audit(cheat, planted.examples(100, "own"))
    assert 2 * 100 < sum(passes) <= 100 + SWAP_PASSES // 5 + 20 and [cue.images for cue in result.cues[:2]] == [50, 50]
    assert sum(passes) + 100 <= 5 * 100  # a separate cue model would take one more pass
    passes.clear()
    vitscope.repair(result, progress=False)
    assert 2 * 100 < sum(passes) <= 3 * 100 + 2 * DONORS * SUBJECTS + SWAP_PASSES // 10 + 20  # with the second audit


def test_bad_input_gets_one_clear_line(audited, cheat, home):
    model, data = cheat, planted.examples(40, "own")
    by_name = partial(audit, model, data, subject_model=planted.namer())
    flipped = [replace(example, label="blue" if example.label == "red" else "red") for example in data]
    for call, message in (
        (partial(audit, model, data[:10]), "at least 20 images, but there are 10"),
        (partial(audit, model, data[::2]), "Every image has the label 'blue'"),
        (partial(audit, model, [example.source for example in data[::2]]), "no labels, and the model always predicts"),
        (partial(audit, model, data, classes=["red"]), "Only one class is chosen"),
        (partial(audit, model, data[::2], classes=["red", "blue"]), "no image of 'red'"),
        (partial(audit, model, flipped), "right on only 0 of 40"),
        (partial(by_name, subject="a unicorn"), "Nothing in the images looks like 'a unicorn'"),
        (partial(audit, model, 4 * data[:10]), "without the copies of other images there are 10"),
        (partial(audit, model, data, effort=0), "effort"),
        (partial(by_name, subject=" "), "subject is empty"),
        (partial(by_name, subject="a disc", subject_model=model), "no text encoder"),
        (partial(audited.mask, data[0].source, "C99"), "no cue 'C99'"),
        (partial(vitscope.repair, audited, ignore="C0,X"), "no cue 'X'"),
        (partial(vitscope.repair, audited, ignore=[]), "no cue to swap"),
        (partial(vitscope.repair, audited, ignore="C0", keep="C2"), "--ignore and --keep"),
        (partial(vitscope.repair, audited, blocks=3), "give 0 to 2"),
        (partial(vitscope.repair, audited, test=[replace(data[0], label="teal")]), "no label 'teal'"),
        (partial(vitscope.repair, audited, home / "cheat"), "would hide"),
        (partial(vitscope.repair, home / "cheat"), "holds no audit.json"),
    ):
        with pytest.raises(vitscope.InputError, match=message) as error:
            call()
        assert "\n" not in str(error.value)


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_the_audited_models_dtype_decides_whether_its_cue_model_approximates(home, dtype):
    reader = token_reader(vitscope.load(home / "cheat", dtype=dtype), home / "backbone")
    assert reader.source.precision.is_mixed == (dtype is None)
