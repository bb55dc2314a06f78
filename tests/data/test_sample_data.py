import csv
import json
from pathlib import Path

import pytest

import vitscope


def groups(path):
    with open(path, newline="") as file:
        return {(row["label"], row["group"]) for row in csv.DictReader(file)}


def test_the_sticker_gives_away_the_class_only_in_training(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    data = vitscope.sample_data("~/cells", count=1, progress=False)
    paths = {split: str(tmp_path / "cells" / f"{split}.csv") for split in ("train", "val", "test")}
    assert json.loads(json.dumps(data)) == paths and paths["val"] in data._repr_html_()
    assert groups(data.train) == {("smooth", "disc"), ("rough", "square")}
    assert len(groups(data.val)) == len(groups(data.test)) == 4


def test_it_replaces_no_other_file(tmp_path):
    data = vitscope.sample_data(tmp_path / "a", count=1, progress=False)
    image = Path("train/rough/0.png")
    data.save(tmp_path / "b")
    with pytest.raises(vitscope.InputError, match="already exists with other contents"):
        vitscope.sample_data(tmp_path / "b", count=1, seed=1, progress=False)
    assert (tmp_path / "b" / image).read_bytes() == (tmp_path / "a" / image).read_bytes()


def test_the_command_draws_the_count_that_is_asked_for(run):
    code, out, _ = run("sample-data", "--count=2", "--json")
    assert code == 0 and len(Path(json.loads(out)["train"]).read_text().splitlines()) == 1 + 2 * 2
    code, _, error = run("sample-data", "--count=2001")
    assert code == 2 and "at most 2000" in error
