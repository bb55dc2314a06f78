"""Features that meet their own model under another preprocessing."""

import re
import shlex
import warnings

import pytest
import torch
import zoo

import vitscope
from vitscope import InputError
from vitscope.data.images import SAMPLE, read_image


def advised_options(error):
    """The arguments of `load` for the flags that a message names."""
    words = shlex.split(re.search("Load it with (.+), or", str(error.value))[1].replace("=", " "))
    return {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}


def heatmap(model, features, image=SAMPLE):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return vitscope.explain(model, image, "L1#1", features=features).relevance


def test_another_normalisation_is_refused_with_the_flags_that_restore_it(tiny, tiny_folder, tiny_features):
    with pytest.raises(InputError, match="another normalisation") as error:
        heatmap(vitscope.load(tiny_folder, mean=0, std=1), tiny_features)
    advised = vitscope.load(tiny_folder, device="cpu", **advised_options(error))
    photo = read_image(SAMPLE)
    assert torch.allclose(advised.preprocess(photo), tiny.preprocess(photo), atol=1e-5)
    heatmap(advised, tiny_features)


def test_another_size_is_refused_where_stored_scores_are_used(tiny_folder, tiny_features, tmp_path):
    with pytest.raises(InputError, match="another input size") as error:
        vitscope.build_atlas(tiny_features, [SAMPLE], tmp_path, model=vitscope.load(tiny_folder, image_size=48))
    vitscope.circuit(tiny_features, SAMPLE, nodes=2, model=vitscope.load(tiny_folder, **advised_options(error)))


@pytest.mark.parametrize(
    "options", [{"resize": "squash"}, {"resample": "nearest"}, {"image_size": 48}, {"mean": 2000, "std": 1000}]
)
def test_a_features_heatmap_takes_another_picture_of_the_same_kind(
    options, tiny, tiny_folder, tiny_features, monkeypatch
):
    for module in "hider", "patching":  # or else the two models would have different blank images
        monkeypatch.setattr(f"vitscope.attribution.{module}.mean_colour", lambda _: torch.zeros(()))
    model = vitscope.load(tiny_folder, device="cpu", **options)
    pixels = zoo.pixels(1, size=model.preprocess.size)[0]
    assert torch.equal(*(heatmap(each, tiny_features, pixels) for each in (model, tiny)))
