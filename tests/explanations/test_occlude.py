"""`occlude`, on a model that reads one known patch."""

import json

import pytest
import torch
import toys
import zoo

import vitscope

IMAGE = torch.full((3, 32, 32), 2.0)


@pytest.fixture(scope="module")
def reader():
    return toys.one_patch_reader()


def test_the_top_patch_is_the_one_that_the_model_reads(reader):
    result = vitscope.occlude(reader, IMAGE, 0, "input-x-grad", top=1, steps=2)
    assert result.patches == [6] and result.target.scores == pytest.approx((2, 0), abs=1e-5)
    assert result.curves.most_first == pytest.approx([2, 0, 0], abs=1e-5)
    assert result.curves.least_first == pytest.approx([2, 2, 0], abs=1e-5)


def test_the_command(run, tiny_folder, photos, tmp_path):
    flags = "--model", tiny_folder, "--patches", "3-5,12", "--donor", photos / "goldfish/0.png", "--steps", 2
    code, out, _ = run("occlude", photos / "teapot/0.png", *flags, "--out", "out")
    assert code == 0 and "4 of 16 patches taken from another image" in out and "least relevant first" in out
    stored = json.loads((tmp_path / "out/occlusion.json").read_text())
    assert (stored["format_version"], stored["patches"]) == (1, [3, 4, 5, 12])
    assert (tmp_path / "out/occlusion.png").is_file()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to hide"),
        ({"patches": "1", "top": 1}, "only one of them"),
        ({"top": -1}, "top is -1. Give 0 or more"),
        ({"top": 17}, "has 16 patches"),
        ({"steps": 1}, "steps is 1. Give 2 or more"),
        ({"patches": "a"}, "not a patch number"),
        ({"patches": [16]}, "no patch 16"),
    ],
)
def test_bad_choices_are_named(reader, options, message):
    with pytest.raises(vitscope.InputError, match=message):
        vitscope.occlude(reader, IMAGE, **options)


def test_a_heatmap_of_another_size_is_refused(reader):
    larger = vitscope.explain(toys.reader(lambda x: x.mean((2, 3)), 64), zoo.pixels(size=(64, 64))[0], 0, "random")
    with pytest.raises(vitscope.InputError, match="another size"):
        vitscope.occlude(reader, IMAGE, 0, larger, top=1)
