"""What `evaluate` puts in the place of hidden patches."""

import numpy as np
import pytest
import torch
import zoo
from scipy.ndimage import gaussian_filter

import vitscope
from vitscope.data.example import Example, Input
from vitscope.metrics.fills import donors_of, fill_pixels
from vitscope.targets.views import View

IMAGES = zoo.pixels(3)
EXAMPLES = [Example(f"image-{number}", pixels, label) for number, (pixels, label) in enumerate(zip(IMAGES, [0, 0, 1]))]  # noqa: B905


def left_half(model, pixels, target):
    return (torch.arange(32) < 16).float().expand(32, 32)


def blur(pixels):
    return torch.from_numpy(gaussian_filter(pixels.numpy(), (0, 2, 2), mode="nearest"))


@pytest.mark.parametrize("fill", ["blur", "donor"])
def test_the_curves_are_those_of_that_fill(tiny, fill):
    result = vitscope.evaluate(tiny, EXAMPLES, left_half, "srg", steps=2, fill=fill, progress=False)
    fills = map(blur, IMAGES) if fill == "blur" else [donor.source for donor in donors_of(EXAMPLES, seed=0)]
    for example, filled, curves in zip(EXAMPLES, fills, result.scores("curves", "left_half").values(), strict=True):
        halved = torch.cat([filled[..., :16], example.source[..., 16:]], dim=-1)
        expected = tiny.predict(torch.stack([example.source, halved, filled]))[:, example.label]
        assert curves["most_first"] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_method_that_measures_is_never_scored_with_its_own_fill(tiny, tmp_path):
    def evaluate(methods, metric="srg", **options):
        return vitscope.evaluate(tiny, EXAMPLES, methods, metric, steps=2, out=tmp_path, progress=False, **options)

    alone, beside = evaluate(["reslrp"]), evaluate({"ours": "measured-reslrp", "reslrp": "reslrp"})
    assert (alone["fill"], beside["fill"], beside["measuring"]) == ("mean", "blur", ["ours"])
    for text in (str(beside.view()), (tmp_path / "report.html").read_text()):
        assert "a blurred copy" in text and "ours chooses its heatmap with the mean colour" in text
    fresh = vitscope.evaluate(tiny, EXAMPLES, ["reslrp"], "srg", steps=2, fill="blur", progress=False)
    assert alone.scores("srg", "reslrp") != beside.scores("srg", "reslrp") == fresh.scores("srg", "reslrp")
    with pytest.raises(vitscope.InputError, match="would flatter it"):
        evaluate(None, "sufficiency", fill="mean")
    assert evaluate("measured-reslrp", "saco", fill="mean")["fill"] is None


@pytest.mark.parametrize("labels", ["a" * 20 + "b" * 20, "a" * 20, "b" + "a" * 9, "ab"])
def test_a_donor_has_another_label_if_any_image_has_and_few_images_share_one(labels):
    examples = [Example(str(number), None, label) for number, label in enumerate(labels)]
    donors = donors_of(examples, seed=0)
    for example, donor in zip(examples, donors, strict=True):
        assert donor is not example and (donor.label != example.label or len(set(labels)) == 1)
    assert len({donor.name for donor in donors}) >= 0.5 * min(map(labels.count, labels))


@pytest.mark.parametrize(("fill", "message"), [("donor", "Give two or more"), ("black", "blur")])
def test_a_fill_that_cannot_be_made_is_refused(tiny, fill, message):
    with pytest.raises(vitscope.InputError, match=message):
        vitscope.evaluate(tiny, EXAMPLES[:1], "random", "srg", fill=fill, progress=False)


def test_frames_are_blurred_separately(tiny):
    stacked = Input(torch.cat(tuple(IMAGES[:2]), dim=1), None, frames=2)
    expected = np.concatenate([blur(frame) for frame in IMAGES[:2]], axis=1)
    np.testing.assert_allclose(fill_pixels("blur", View(tiny, stacked), None), expected, atol=1e-4)
