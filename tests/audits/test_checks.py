"""The checks of the data and on test images, through `audit`."""

import csv
import json
import pickle
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pydantic
import pytest
from audits import planted
from audits.planted import LABELS
from audits.test_pages import cut_off, prose
from PIL import Image
from pydantic import TypeAdapter

import vitscope
from vitscope.audits.schema import AuditFile, audit_schema
from vitscope.data.dataset import read_data
from vitscope.data.listing import other_cells_of

audit = partial(vitscope.audit, progress=False)
MISLABELLED = 7


def write(table, rows):
    table.write_text("\n".join(",".join(row) for row in [("image", "label", "hospital", "patient_id"), *rows]))
    return table


@pytest.fixture(scope="module")
def faulty(tmp_path_factory, cheat):
    """Red images are larger and come from one hospital. There is a wrong label, two duplicates, and three leaks."""
    folder = tmp_path_factory.mktemp("faulty")

    def saved(example, name, patient, label=None, side=None):
        side = side or {"red": 96, "blue": 64}[example.label]
        example.source.resize((side, side)).save(folder / name)
        return name, label or example.label, "/mnt/data/sites/north" if example.label == "red" else "south", patient

    train, test = planted.examples(60, "own"), planted.examples(60, "mixed", first=100)
    rows = [saved(each, each.name, f"p{at}", "blue" if at == MISLABELLED else None) for at, each in enumerate(train)]
    rows += [saved(train[0], "again.png", "p0"), saved(train[2], "relabelled.png", "p2", "red", side=128)]
    tested = [saved(each, each.name, "p9" if at == 0 else f"q{at // 2}") for at, each in enumerate(test)]
    tested += [saved(train[3], "copied.png", "q90"), saved(train[4], "resized.png", "q91", side=128)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vitscope.audits.auditing.SWAP_PASSES", 300)
        tables = write(folder / "train.csv", rows), write(folder / "test.csv", tested)
        return audit(cheat, tables[0], folder / "audit", test=tables[1]), folder


def names(paths):
    return [Path(path).name for path in paths]


def test_a_property_that_gives_the_class_away_is_found(faulty):
    result, _ = faulty
    found = {each.name: each for each in result.properties}
    assert found["image size"].predicts_label and found["column “hospital”"].predicts_label
    assert not found["file format"].predicts_label and "column “patient_id”" not in found
    assert next(cue.look for cue in result.cues if cue.id == found["image size"].cue) == "sharpness"


def test_duplicates_with_conflicting_labels_come_first(faulty):
    found = [(names(each.images), each.labels, each.conflicting, each.exact) for each in faulty[0].duplicates]
    assert found == [
        (["2.png", "relabelled.png"], ["blue", "red"], True, False),
        (["0.png", "again.png"], ["blue", "blue"], False, True),
    ]


def test_leaks_are_named_and_the_accuracy_is_given_without_them(faulty, cheat):
    result, folder = faulty
    assert [(each.image, each.test_image, each.kind) for each in result.leaks] == [
        (str(folder / "3.png"), str(folder / "copied.png"), "exact copy"),
        (str(folder / "4.png"), str(folder / "resized.png"), "near copy"),
        (str(folder / "9.png"), str(folder / "100.png"), "same case"),
    ]
    test = read_data(folder / "test.csv")
    assert result.test.all.accuracy == vitscope.compare(cheat, cheat, test, progress=False).before.accuracy
    assert result.test.unseen.accuracy == vitscope.compare(cheat, cheat, test[1:60], progress=False).before.accuracy
    assert (result.test.images, result.test.unseen_images) == (62, 59)


def test_a_repair_is_not_tested_on_an_audited_patient(faulty, quick):
    assert vitscope.repair(faulty[0], test=faulty[1] / "test.csv", progress=False).test_copies == 3


def test_a_wrong_label_is_doubted(faulty):
    doubted = {Path(each.image).name: (each.label, each.suggested) for each in faulty[0].doubtful_labels}
    assert doubted == {f"{MISLABELLED}.png": ("blue", "red"), "relabelled.png": ("red", "blue")}


def test_the_weak_slices_are_the_images_with_the_other_class_s_mark(faulty):
    result, _ = faulty
    assert sorted(each.label for each in result.slices) == sorted(LABELS)
    for found in result.slices:
        numbers = np.array([int(Path(image).stem) for image in found.images])
        assert (numbers % 2 != numbers // 2 % 2).all() and len(numbers) >= 14
        assert found.kind == "cue" and found.cue.id in ("C0", "C1") and found.accuracy < 0.2 < 0.8 < found.elsewhere
        assert found.nearest and set(found.nearest) <= {str(each.file) for each in result._findings.survey.examples}


def test_the_findings_are_written_as_tables_and_open_again(faulty):
    result, folder = faulty

    def rows(name):
        return list(csv.DictReader((folder / "audit" / name).read_text(encoding="utf-8-sig").splitlines()))

    assert names(row["test_image"] for row in rows("leaks.csv")) == ["copied.png", "resized.png", "100.png"]
    assert [row["image"] for row in rows("doubtful_labels.csv")] == [each.image for each in result.doubtful_labels]
    assert [row["copies_group"] for row in rows("duplicates.csv")] == ["1", "1", "2", "2"]
    assert len(rows("slices.csv")) == sum(len(each.images) for each in result.slices)
    assert len(rows("cues.csv")) == 62
    assert result.problems == ["depends", "leak", "slice", "property", "duplicate", "label"]
    assert json.dumps(vitscope.load_audit(folder / "audit", progress=False)) == json.dumps(result)


def test_the_page_shows_each_finding_and_fits_paper_and_a_phone(faulty, browser, tab):
    page = faulty[1] / "audit/audit.html"
    script = 'return [$$("#checks a").map((link) => !!$(link.hash)), drawn().every(Boolean), $$("#leaks img").length]'
    assert browser(page, script) == [[True] * 5, True, 6]
    assert "1 exact copy, 1 near copy and 1 image of an audited patient" in prose(page)
    assert str(faulty[1]) not in prose(page) and "/mnt/data" not in prose(page)
    assert f"--test {faulty[1] / 'test.csv'}" in browser(page, 'return $("#command").textContent')
    assert cut_off(tab(page.as_uri())) == []


def test_a_check_that_found_nothing_takes_one_line_and_one_that_did_not_run_says_so(audited, home):
    assert audited.checked == ["properties", "duplicates", "doubtful_labels"] and "duplicate" not in audited.problems
    page = (home / "audit/audit.html").read_text(encoding="utf-8")
    assert 'id="duplicates"' not in page and "Leaks Not checked. Give --test." in prose(home / "audit/audit.html")
    assert sorted(path.name for path in (home / "audit").glob("*.csv")) == [
        "cues.csv",
        "doubtful_labels.csv",
        "duplicates.csv",
    ]


def test_the_tables_of_an_earlier_audit_go_but_one_with_notes_stays(faulty, audited, tmp_path):
    folder = shutil.copytree(faulty[1] / "audit", tmp_path / "audit")
    noted = (folder / "slices.csv").read_bytes().replace(b"description", b"description,notes", 1)
    (folder / "slices.csv").write_bytes(noted)
    audited.save(folder)
    assert not (folder / "leaks.csv").exists() and (folder / "slices.csv").read_bytes() == noted


def test_the_findings_follow_their_images_to_a_new_place_and_show_no_changed_one(faulty, cheat, quick, tmp_path):
    old = shutil.copytree(faulty[1], tmp_path / "old")
    audit(cheat, old / "train.csv", old / "audit", test=old / "test.csv", like=faulty[0], limit=61)
    new = old.rename(tmp_path / "new")

    def saved_again():
        opened = vitscope.load_audit(new / "audit", progress=False)
        opened.save(tmp_path / "again")
        return opened, prose(tmp_path / "again/audit.html")

    opened, words = saved_again()
    assert (opened.leaks[0].image, opened.leaks[0].test_image) == (str(new / "3.png"), str(new / "copied.png"))
    assert "Test: exact copy" in words and "The audit left out 1 image of your data" in words
    Image.new("RGB", (64, 64)).save(new / "copied.png")
    opened, words = saved_again()
    assert len(opened.leaks) == 3 and "Test: exact copy" not in words


def test_without_labels_or_new_test_images_those_checks_are_not_run(cheat, quick):
    data = planted.examples(24, "own")
    result = audit(cheat, [replace(each, label=None) for each in data], test=data)
    assert result.checked == ["leaks", "duplicates"] and result.test.unseen is None
    assert "says nothing about new images" in result._repr_html_()


def test_a_test_table_is_read_with_the_column_flags(home, run, quick, tmp_path):
    for name in ("train.csv", "test.csv"):
        (tmp_path / name).write_text((home / name).read_text().replace("image,label,group", "image,tint,shape"))
    flags = "--root", home, "--label-column", "tint", "--group-column", "shape", "--like", home / "audit", "--json"
    code, out, _ = run(
        "audit", tmp_path / "train.csv", "--model", home / "cheat", "--test", tmp_path / "test.csv", *flags
    )
    assert code == 0 and len(json.loads(out)["test"]["all"]["groups"]) == 4


def test_a_table_s_other_columns_are_kept_without_those_that_repeat_the_label(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    (tmp_path / "table.csv").write_text("image,label,class_name,group,age\na.png,0,cat,indoors,3")
    example = pickle.loads(pickle.dumps(read_data(tmp_path / "table.csv")[0]))
    assert other_cells_of(example) == {"age": "3", "group": "indoors"}


@pytest.mark.skipif(pydantic.VERSION.startswith("2.11."), reason="it leaves out the docstrings of dataclasses")
def test_the_documented_schema_is_current():
    documented = Path(__file__).parents[2] / "docs/audit.schema.json"
    assert json.loads(documented.read_text(encoding="utf-8")) == audit_schema(), "Run python -m vitscope.audits.schema"


def test_the_schema_describes_the_file(faulty):
    written = (faulty[1] / "audit/audit.json").read_text(encoding="utf-8")
    assert set(json.loads(written)) == {*audit_schema()["properties"], "survey"}
    assert TypeAdapter(AuditFile).validate_json(written).leaks == faulty[0].leaks
