import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from stored.make_examples import behaviour, make

import vitscope

ARCHIVES = sorted(Path(__file__).parent.glob("formats-*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def old(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path / "old")
    monkeypatch.chdir(tmp_path / "old")
    return tmp_path / "old"


def test_what_was_stored_opens_and_computes_the_same(old):
    expected, found = json.loads((old / "behaviour.json").read_text()), behaviour()
    assert found["texts"] == expected["texts"]
    for name, values in expected["numbers"].items():
        assert found["numbers"][name] == pytest.approx(values, rel=1e-3, abs=1e-3), name


def test_a_newer_format_is_refused(old):
    for name, opener in {"features": vitscope.load_features, "transcoder": vitscope.load_transcoder}.items():
        check_refused(old / name / f"{name}.json", opener)
    for name in ("replacement", "edit", "probe", "compact"):
        check_refused(old / name / f"{name}.json", vitscope.load)


def check_refused(index, opener):
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 99}))
    with pytest.raises(vitscope.InputError, match="Upgrade"):
        opener(index.parent)


def fields(path):
    if path.suffix == ".npz":
        return set(np.load(path))
    text = path.read_text(encoding="utf-8")
    return set(json.loads(text)) if path.suffix == ".json" else set(text.splitlines()[0].split(","))


def test_todays_reports_have_every_field_of_the_old_ones(old, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make()
    reports = [*old.glob("reports/*"), old / "edit/report.json", old / "compact/metrics.json"]
    assert len(reports) > 12
    for path in reports:
        assert path.suffix == ".txt" or fields(path) <= fields(path.relative_to(old)), path.name
