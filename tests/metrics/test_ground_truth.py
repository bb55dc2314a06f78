"""Pairs of images that differ in one region, on a model whose use of each region is known."""

import io

import numpy as np
import pytest
import talkers
import torch
import toys
from PIL import Image
from scipy.stats import spearmanr
from toys import spot

import vitscope
from vitscope import InputError
from vitscope.data.example import Example
from vitscope.data.images import SAMPLE, read_image
from vitscope.data.preprocess import Preprocess
from vitscope.metrics.ground_truth import changed_region

READ, UNREAD = (slice(24, 32), slice(0, 8)), (slice(0, 8), slice(24, 32))  # class 1's patch, and nobody's
# (the place of the mark, its grey level). Class 0's patch is 180, so the last two marks flip the prediction.
MARKS = [(UNREAD, 250), (READ, 140), (READ, 165), (READ, 200), (READ, 250)]


@pytest.fixture
def pairs(tmp_path):
    clean = np.full((32, 32, 3), 124, np.uint8)
    clean[8:16, 16:24] = 180
    Image.fromarray(clean).save(tmp_path / "clean.png")
    rows = ["image,label,clean", "clean.png,0,"]
    for number, (place, level) in enumerate(MARKS):
        marked = clean.copy()
        marked[place] = level
        Image.fromarray(marked).save(tmp_path / f"{number}.png")
        rows.append(f"{number}.png,0,clean.png")
    (tmp_path / "pairs.csv").write_text("\n".join(rows))
    return tmp_path / "pairs.csv"


def scored(data, methods, **options):
    return vitscope.evaluate(toys.one_patch_reader(), data, methods, "ground-truth", progress=False, **options)


def test_a_true_map_lights_the_mark_that_flips_the_prediction_and_no_other(pairs):
    methods = {"true": "input-x-grad", "object": lambda *_: spot(1, 2), "flat": lambda *_: torch.ones(4, 4)}
    result = scored(pairs, methods | {"fooled": lambda *_: spot(0, 3) + spot(3, 0)})
    assert result.scores("cue-density", "true") == {"3.png": pytest.approx(16), "4.png": pytest.approx(16)}
    means = {name: summary.mean for name, summary in result.ranking("cue-density").items()}
    assert means == pytest.approx({"true": 16, "fooled": 8, "flat": 1, "object": 0})
    # Below 180, a mark on class 1's patch leaves class 0 as it was.
    assert result.scores("ignored-density", "true") == {"0.png": 0, "1.png": 0, "2.png": 0}
    assert result.scores("ignored-density", "fooled")["0.png"] == pytest.approx(8)
    assert result.scores("cue-effect", "true")["4.png"] == pytest.approx((250 - 124) / 255 / 0.25, rel=1e-4)


def test_the_correlation_is_spearmans(pairs):
    def brightness(model, pixels, target):
        return pixels.mean(0) - 0.3

    result = scored(pairs, {"bright": brightness, "dark": lambda *args: -brightness(*args)}, target=1)
    effects, shares = (list(result.scores(name, "bright").values()) for name in ("cue-effect", "cue-relevance"))
    expected = spearmanr(effects, shares).statistic
    ranking = result.ranking("cue-correlation")
    assert 0 < expected < 1 and ranking["bright"].images == 5
    assert (ranking["bright"].mean, ranking["dark"].mean) == pytest.approx((expected, -expected))


def test_it_runs_by_default_where_there_are_clean_images_and_notices_a_new_one(pairs, tmp_path):
    result = vitscope.evaluate(toys.one_patch_reader(), pairs, "input-x-grad", steps=2, out=tmp_path / "out")
    assert result.metrics == ["ground-truth", "srg"] and "cue-density" in (tmp_path / "out/report.html").read_text()
    Image.open(tmp_path / "3.png").save(tmp_path / "clean.png")  # class 1 wins on the clean image too now
    again = scored(pairs, "input-x-grad", steps=2, out=tmp_path / "out")
    assert "4.png" in result.scores("cue-density", "input-x-grad").keys() - again.scores("cue-density", "input-x-grad")


@pytest.mark.parametrize("quality", [None, 95, 75])
def test_the_region_is_found_through_jpeg_noise(quality):
    clean = read_image(SAMPLE).resize((224, 224))
    marked = clean.copy()
    marked.paste("#2040e0", (30, 150, 69, 189))
    if quality:
        marked.save(file := io.BytesIO(), "jpeg", quality=quality)
        marked = Image.open(file)
    preprocess = Preprocess((224, 224), (224, 224))
    region = changed_region(preprocess(marked), preprocess(clean), preprocess)
    assert region[150:189, 30:69].all() and region.sum() <= (1.15 if quality else 1) * 39**2


def test_compression_alone_is_no_region_but_a_faint_mark_is():
    clean, preprocess = read_image(SAMPLE).resize((224, 224)), Preprocess((224, 224), (224, 224))
    clean.save(file := io.BytesIO(), "jpeg", quality=90)
    assert not changed_region(preprocess(Image.open(file)), preprocess(clean), preprocess).any()
    faint = np.array(clean)
    faint[20:50, 20:50] += 4
    assert changed_region(preprocess(Image.fromarray(faint)), preprocess(clean), preprocess).sum() == 30**2


def test_a_vision_language_model_is_scored_on_its_canvas():
    examples = []
    for level in (0, 120, 255):
        marked = talkers.photo().copy()
        marked.paste((level, 0, 255 - level), (0, 0, 20, 20))
        examples.append(Example(str(level), marked, clean=talkers.photo()))
    model, options = talkers.model("llava"), {"prompt": "Who?", "answer": "a cat"}
    effects = vitscope.evaluate(model, examples, "random", "ground-truth", **options).scores("cue-effect", "random")
    marked, clean = (
        vitscope.explain(model, photo, check=False, **options).score for photo in (marked, talkers.photo())
    )
    assert effects["255"] == pytest.approx(marked - clean, abs=1e-4) and marked != clean


def test_bad_pairs_are_named(pairs, tmp_path):
    Image.new("RGB", (40, 32)).save(tmp_path / "clean.png")
    with pytest.raises(InputError, match=r"0\.png and its clean image differ in size"):
        scored(pairs, "random")
    pairs.write_text("image,clean\n0.png,gone.png")
    with pytest.raises(InputError, match=r"gone\.png does not exist"):
        scored(pairs, "random")
    pairs.write_text("image,clean\n0.png,yes\n1.png,0")  # a flag, not a path
    assert vitscope.evaluate(toys.one_patch_reader(), pairs, "random", steps=2).metrics == ["srg"]
    with pytest.raises(InputError, match="needs pairs of images"):
        scored(pairs, "random")
