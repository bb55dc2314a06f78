"""A look's edit moves its measurement, and only what a whole image has in common is a class's look."""

import io
from importlib.resources import files

import numpy as np
import pytest
from audits import planted
from PIL import Image, ImageFilter

from vitscope.audits.class_looks import ClassLooks
from vitscope.audits.cue_maps import CueMaps, Layout
from vitscope.audits.looks import LEVEL, LOOKS, Compression, Picture
from vitscope.audits.originals import Originals
from vitscope.data.example import Example, prepare
from vitscope.data.preprocess import Preprocess

SIDE, GRID = 224, (14, 14)
PREPROCESS = Preprocess((SIDE, SIDE), (SIDE, SIDE))
TONE, SHARPNESS, NOISE, COMPRESSION = LOOKS


@pytest.fixture(scope="module", params=["chelsea", "coffee"])
def photo(request):
    return Image.open(files("vitscope.data") / f"samples/{request.param}.png").convert("RGB").resize((SIDE, SIDE))


def picture(photo):
    return Picture(prepare(photo, PREPROCESS), PREPROCESS, GRID)


def measured(look, photo):
    return look.measure(picture(photo), np.ones(GRID, bool))


def moved(look, photo, shift):
    """How far the edit moves the look's own measurement, once the image has 8 bits again."""
    colours = look.shifted(picture(photo), picture(photo).colours, np.asarray(shift), seed=0)
    edited = Image.fromarray((255 * colours.clip(0, 1)).round().astype(np.uint8).transpose(1, 2, 0))
    return measured(look, edited) - measured(look, photo)


def noisy(photo, deviation):
    grain = np.random.default_rng(1).normal(0, deviation, (SIDE, SIDE, 3))
    return Image.fromarray((np.asarray(photo) + grain).clip(0, 255).round().astype(np.uint8))


def as_jpeg(photo, quality):
    photo.save(content := io.BytesIO(), "jpeg", quality=quality)
    return Image.open(content)


def test_an_edit_of_the_tone_moves_it_by_the_shift(photo):
    shift = [-0.05, -0.04, 0.01, 0.03, -0.03]
    assert moved(TONE, photo, shift) == pytest.approx(shift, abs=LEVEL)


def test_an_edit_blurs_or_sharpens_about_as_much_as_a_gaussian_blur_differs(photo):
    blurred = photo.filter(ImageFilter.GaussianBlur(0.8))
    shift = measured(SHARPNESS, blurred) - measured(SHARPNESS, photo)
    assert (shift < -SHARPNESS.least).all() and SHARPNESS.adjective(shift) == "blurrier"
    assert moved(SHARPNESS, photo, shift) == pytest.approx(shift, rel=0.25)
    assert moved(SHARPNESS, blurred, -shift) == pytest.approx((-shift).clip(max=np.log(SHARPNESS.MOST_GAIN)), rel=0.25)


def test_an_edit_adds_or_removes_about_as_much_noise_as_the_shift(photo):
    grainy = noisy(photo, 12)
    shift = measured(NOISE, grainy) - measured(NOISE, photo)
    assert shift.sum() == pytest.approx((12 * LEVEL) ** 2, rel=0.2) and NOISE.adjective(shift) == "noisier"
    assert moved(NOISE, photo, shift).sum() == pytest.approx(shift.sum(), rel=0.2)
    assert moved(NOISE, grainy, -shift).sum() == pytest.approx(-shift.sum(), rel=0.2)


@pytest.mark.parametrize("quality", [50, 20, 10])
def test_compression_is_measured_as_the_quality_and_can_be_added_or_removed(photo, quality):
    step = Compression.QUALITIES.index(quality)
    assert measured(COMPRESSION, photo) == 0
    assert measured(COMPRESSION, as_jpeg(photo, quality)) == pytest.approx([step], abs=1)
    assert moved(COMPRESSION, photo, [step]) == pytest.approx([step], abs=1)
    assert moved(COMPRESSION, as_jpeg(photo, quality), [-step]) <= -step / 2


def class_looks(subject, background):
    """Two classes of 30 drawings. The second has these colours added to its discs and to its backgrounds."""
    rng, classes, examples = np.random.default_rng(0), np.arange(60) % 2, []
    disc = np.hypot(planted.Y - 31.5, planted.X - 31.5) < 20
    for number, label in enumerate(classes):
        colours = rng.normal(120, 8, (*disc.shape, 3)) + rng.normal(0, 4)
        colours += label * np.where(disc[..., None], subject, background)
        examples.append(Example(str(number), Image.fromarray(colours.round().astype(np.uint8))))
    outlines = np.broadcast_to(disc[2::4, 2::4], (60, 16, 16)).astype(np.int8)
    empty = np.zeros(outlines.shape, np.uint8)
    maps = CueMaps(empty, empty, outlines, empty, np.full_like(outlines, -1), empty > 0)
    originals = Originals(examples, Preprocess(disc.shape, disc.shape))
    return ClassLooks(Layout(maps, frozenset(), frozenset()), originals, classes)


RED, BLUE, CYAN, NONE = (50, 0, 0), (0, 0, 50), (-50, 0, 0), (0, 0, 0)


@pytest.mark.parametrize(("subject", "background"), [(NONE, NONE), (RED, NONE), (NONE, BLUE), (RED, CYAN)])
def test_a_coloured_subject_or_background_is_no_cast(subject, background):
    looks = class_looks(subject, background)
    assert np.abs(looks.shift(0, 0, 1)[:-1]).max() < TONE.least  # the cells on the edge do add contrast to both parts


def test_a_cast_is_found_under_a_coloured_subject_and_is_swapped_in_both_directions():
    looks = class_looks((50, 0, 25), (0, 0, 25))
    there, back = (looks.shifts([0], *pair)[0] for pair in ((0, 1), (1, 0)))
    assert there[0] == pytest.approx(TONE.BRIGHTNESS * np.log(147 / 122) / 3, rel=0.3)
    assert there[3] > 0 > there[2] and back == pytest.approx(-there, abs=2 * TONE.least)
    assert looks.shifts(range(4), 0, 2) == {}


def test_a_look_separates_classes_that_differ_in_it():
    assert class_looks(BLUE, BLUE).separation(0) == 1
    assert class_looks(NONE, NONE).separation(0) < 0.4


def test_a_cast_is_named_and_moves_no_other_look():
    looks = class_looks((0, 0, 25), (0, 0, 25))
    assert (TONE.adjective(looks.shift(0, 0, 1)), TONE.adjective(looks.shift(0, 1, 0))) == ("bluer", "more yellow")
    assert all(looks.shifts(range(4), image, image + 1).keys() == {0} for image in range(10))
