"""Labels reach the right class, from folders and from Python, and every command says what it read."""

import io
import json
import os
import random
import shutil
import sys

import pytest
import torch
import typer
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

import vitscope
from vitscope import Data, InputError
from vitscope.cli import app, main
from vitscope.data.dataset import read_data, sample
from vitscope.data.synsets import short
from vitscope.targets.labels import classes_of

FLAGS = {"--image-column", "--label-column", "--group-column", "--root", "--split"}


def labels(data):
    return [example.label for example in read_data(data)]


def numbered(photos, numbers):
    files = sorted(photos.glob("*/*.png"))
    rows = [f"{file},{numbers[place % len(numbers)]}" for place, file in enumerate(files)]
    (photos / "table.csv").write_text("\n".join(["file,target", *rows]))
    return photos / "table.csv"


@pytest.mark.parametrize("seed", range(4))
def test_numbers_are_judged_on_the_whole_table(tiny, photos, seed):
    table = numbered(photos, [1, 2, 3, 4, 5])
    with pytest.raises(InputError, match="run from 1 to 5"):
        classes_of(tiny, read_data(table, 1, seed))
    examples = read_data(table, 3, seed)
    named = vitscope.load(tiny, labels="1,2,3,4,5")
    assert classes_of(named, examples).tolist() == [int(example.label) - 1 for example in examples]


def test_a_name_wins_over_an_index(tiny, photos):
    probe = vitscope.fit_probe(tiny, numbered(photos, [1, 2]), progress=False).model
    assert classes_of(probe, read_data(numbered(photos, ["01", "2"]))).tolist() == [0, 1] * 6
    with pytest.raises(InputError, match=r"label 0, but the classes .* are named 1, 2"):
        classes_of(probe, read_data(numbered(photos, [0, 1])))


def test_parts_of_an_image_folder_keep_its_names(photos):
    folder = ImageFolder(photos)
    part = Subset(Subset(folder, [11, 0, 7]), torch.tensor([1, 2]))
    assert labels(part) == ["goldfish", "teapot"]
    assert labels(ConcatDataset([part, Subset(folder, [1])])) == ["goldfish", "teapot", "goldfish"]
    assert read_data(part)[1].source() == folder[7][0]


def test_a_wrapper_keeps_the_names_unless_it_changes_the_labels(photos):
    class Wrapper(torch.utils.data.Dataset):
        def __init__(self, relabel):
            self.subset, self.relabel = Subset(ImageFolder(photos), [11, 0]), relabel

        def __len__(self):
            return len(self.subset)

        def __getitem__(self, index):
            image, label = self.subset[index]
            return image, self.relabel(label)

    assert labels(Wrapper(int)) == ["teapot", "goldfish"] and labels(Wrapper(lambda label: 1 - label)) == [0, 1]


def test_a_probe_on_a_list_of_pairs(tiny, photos):
    pairs = list(ImageFolder(photos))
    fitted = vitscope.fit_probe(tiny, pairs, progress=False)
    assert fitted.model.labels == ["0", "1"] and fitted.images == 12
    assert labels([{"img": image, "labels": torch.tensor([label])} for image, label in pairs]) == [0] * 6 + [1] * 6


def test_spellings_of_classes_and_splits(photos, tmp_path):
    for folder in ("Training/teapot", "Training/goldfish", "Testing/teapot"):
        shutil.copytree(photos / folder.split("/")[1], tmp_path / "set" / folder)
    assert labels(tmp_path / "set") == ["teapot"] * 6
    assert len(labels(Data(tmp_path / "set", split="train"))) == 12
    assert len({example.name for example in read_data(Data(tmp_path / "set", split="all"))}) == 18
    if not (photos / "Teapot").exists():  # where letter case tells folders apart
        shutil.copytree(photos / "teapot", photos / "Teapot")
        assert labels(photos).count("teapot") == labels(photos).count("Teapot") == 6


def test_a_class_that_cannot_be_read_is_named(photos, monkeypatch):
    (photos / "kettle").symlink_to(photos / "unmounted")
    with pytest.raises(InputError, match="kettle is a link"):
        read_data(photos)
    (photos / "kettle").unlink()
    scandir = os.scandir

    def refusing(path):  # root may read any folder
        if str(path).endswith("teapot"):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    with pytest.raises(InputError, match="teapot: Permission denied"):
        read_data(photos)


def test_only_synonyms_are_shortened():
    assert [short(label) for label in ("carcinoma, ductal", "tabby, tabby cat")] == ["carcinoma, ductal", "tabby"]


def test_a_sample_is_the_one_that_stored_runs_drew():
    for count, limit in ((1000, 10), (7, 5), (3, 9)):
        assert sample(range(count), limit, 3) == sorted(random.Random(3).sample(range(count), count)[:limit])


def test_explain_takes_a_folder_or_a_table(tiny, photos):
    for data in (photos, numbered(photos, [3]), Data(photos / "table.csv", label_column="none")):
        assert len(vitscope.explain(tiny, data, method="random", progress=False)) == 12


def test_every_command_that_reads_data_has_its_options():
    def commands(group):
        for command in group.commands.values():
            yield from commands(command) if hasattr(command, "commands") else [command]

    reading = [
        each for each in commands(typer.main.get_command(app)) if {"data", "images"} & {p.name for p in each.params}
    ]
    assert len(reading) > 20
    assert not [each.name for each in reading if FLAGS - {name for param in each.params for name in param.opts}]


def test_a_command_says_what_it_read(run, tiny_folder, photos):
    rows = [f"{file.parent.name}/{file.stem},{file.parent.name},x,seen" for file in photos.glob("*/*.png")]
    (photos.parent / "table.csv").write_text("\n".join(["key,kind,label,notes", *rows]))
    options = "--model", tiny_folder, "--label-column", "kind", "--group-column", "label", "--root", photos, "--json"
    code, out, err = run("probe", "table.csv", *options, "--limit", 10)
    assert code == 0 and json.loads(out)["labels"] == ["goldfish", "teapot"]
    assert err.splitlines()[0] == (
        "Read table.csv: 12 images in 2 classes: goldfish (6), teapot (6). Columns: key (images), kind (labels), "
        "label (group). Ignored columns: notes. A random sample of 10 is used."
    )
    (photos / "teapot/labels.csv").write_text("")
    err = run("explain", photos / "teapot", "--model", tiny_folder, "--method", "random", "--limit", 1)[2]
    assert "6 images, with no labels. Ignored files that are not images: labels.csv" in err
    assert run("explain", "--split", "test")[0] == 2


def test_output_in_a_windows_code_page(tiny_folder, tmp_path, monkeypatch):
    Image.new("RGB", (8, 8)).save(tmp_path / "猫.png")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252", write_through=True))
    explain = ["explain", tmp_path / "猫.png", "--model", tiny_folder, "--method", "random", "--out", tmp_path / "out"]
    for command in (["methods"], explain):
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, command)))
        assert not stopped.value.code
    assert rb"\u732b" in written.getvalue()


@pytest.mark.parametrize("command", ["train", "sweep"])
def test_too_many_features_are_refused_at_once(run, tiny_folder, photos, command):
    code, _, err = run("features", command, photos, "--model", tiny_folder, "--features", 10**11)
    assert code == 2 and "Give fewer --features" in err and "Collecting" not in err
