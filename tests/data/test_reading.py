import functools
import http.server
import shutil

import numpy as np
import pytest
import torch
import torchvision
from helpers import serving
from PIL import Image

from vitscope import InputError
from vitscope.data.dataset import read_data
from vitscope.data.example import IGNORE, INSIDE, OUTSIDE, Region, plain_mask, prepare
from vitscope.data.images import SAMPLE, read_image
from vitscope.data.preprocess import Preprocess
from vitscope.data.tables import write_table

COLOURS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
CLEAN = 'image,label\nsub/é.png,cat\nb.png,"dog, big"\n'


def test_every_kind_of_source_gives_the_same_image(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(COLOURS)).save(tmp_path / "turned.png", exif=exif)
    for source in (COLOURS, COLOURS.transpose(2, 0, 1), Image.fromarray(COLOURS), tmp_path / "turned.png"):
        assert np.array_equal(read_image(source), COLOURS)


def test_sixteen_bits_and_transparency():
    grey = COLOURS[..., 0]
    assert np.array_equal(np.asarray(read_image(Image.fromarray(grey.astype(np.uint16) * 257)))[..., 1], grey)
    assert read_image(Image.new("RGBA", (2, 2), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)


def test_a_url(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=SAMPLE.parent)
    with serving(handler) as address:
        assert read_image(f"{address}/{SAMPLE.name}") == read_image(SAMPLE)
        with pytest.raises(InputError, match=r"Cannot download .*404"):
            read_image(f"{address}/missing.png")


@pytest.mark.parametrize(
    "source", [COLOURS / 255, np.zeros((2, 2, 2), np.uint8), 7, torch.zeros(32, 32), torch.full((3, 8, 8), torch.nan)]
)
def test_what_is_not_an_image(source):
    with pytest.raises(InputError):
        prepare(source, Preprocess((8, 8), (8, 8)))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode("cp1252"),
        "My photos;\n\n Image ;LABEL\nsub\\é.png;cat\n;\nb.png;dog, big\n".encode(),
        "Image, label, and more\nimage;label\nsub/é.png;cat\nb.png;dog, big".encode(),
        "label\timage\ncat\tsub/é.png\ndog, big\tb.png".encode(),
    ],
)
def test_a_csv_as_spreadsheets_save_it(tmp_path, content):
    (tmp_path / "data.csv").write_bytes(content)
    found = [(example.source, example.label) for example in read_data(tmp_path / "data.csv")]
    assert found == [(tmp_path / "sub/é.png", "cat"), (tmp_path / "b.png", "dog, big")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,label\na,b", "no 'image' column"),
        ("image,label\na,b,c", "line 2: more cells"),
        ("image,label\n,b", "line 2"),
        ("image\n", "no images"),
    ],
)
def test_a_bad_csv(tmp_path, content, message):
    (tmp_path / "data.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_data(tmp_path / "data.csv")


def test_folders_datasets_and_samples(photos):
    (photos / "teapot/._0.png").write_text("resource fork")
    (photos / "Thumbs.db").write_text("")
    labels = ["goldfish"] * 6 + ["teapot"] * 6
    assert [example.label for example in read_data(photos)] == labels
    (photos / "teapot/._0.png").unlink()
    assert [example.label for example in read_data(torchvision.datasets.ImageFolder(photos))] == labels
    pairs = read_data(torch.utils.data.TensorDataset(torch.zeros(2, 3, 8, 8), torch.tensor([4, 1])))
    assert [example.label for example in pairs] == [4, 1]
    few, more = ({example.name for example in read_data(photos, limit)} for limit in (4, 8))
    assert len(few) == 4 and few < more


def test_medmnist(tmp_path):
    np.savez(tmp_path / "set.npz", test_images=np.zeros((3, 28, 28), np.uint8), test_labels=np.array([[1], [0], [1]]))
    assert [example.label for example in read_data(tmp_path / "set.npz")] == ["1", "0", "1"]
    with pytest.raises(InputError, match="train_images"):
        read_data(tmp_path / "set.npz", split="train")


@pytest.mark.parametrize(
    ("values", "inside"), [([0, 255, 7], [0, 1, 1]), ([1, 2, 3], [1, 0, 1]), ([0, 1, 2], [0, 1, 1])]
)
def test_masks_and_trimaps(values, inside):
    assert plain_mask(Image.fromarray(np.array([values], np.uint8))).tolist() == [inside]


def test_a_mask_gets_the_photos_resize_and_crop(tmp_path):
    photo = np.zeros((40, 100, 3), np.uint8)
    photo[10:30, 50:64] = 255
    Image.fromarray(photo).save(tmp_path / "mask.png")
    preprocess = Preprocess((16, 16), (20, 20), "cover", mean=(0, 0, 0), std=(1, 1, 1))
    seen = prepare(photo, preprocess)
    assert torch.equal(Region(tmp_path / "mask.png").mask(seen, preprocess) == INSIDE, seen.pixels[0] > 0.5)
    assert preprocess.box(seen.photo) == (34, 4, 66, 36)


def test_imagenet_s(tmp_path):
    synsets = [f"n{number:08d}" for number in range(300)]
    (tmp_path / "ImageNetS_categories_im300.txt").write_text("\n".join(reversed(synsets)))
    ids = np.array([[260, 4, 1000, 0]])  # 260 has the red of 4
    for folder, name, colours in (
        ("validation", "a.JPEG", np.zeros((1, 4, 3))),
        ("validation-segmentation", "a.png", np.dstack([ids % 256, ids // 256, 0 * ids])),
    ):
        (tmp_path / folder / synsets[259]).mkdir(parents=True)
        Image.fromarray(colours.astype(np.uint8)).save(tmp_path / folder / synsets[259] / name)
    preprocess = Preprocess((1, 4), (1, 4))

    def mask(folder):
        (example,) = read_data(folder)
        assert example.label == synsets[259]
        return example.regions[0].mask(example.read(preprocess), preprocess).tolist()

    assert mask(tmp_path) == mask(tmp_path / "validation") == [[INSIDE, OUTSIDE, IGNORE, OUTSIDE]]
    (tmp_path / "ImageNetS_categories_im300.txt").unlink()
    for synset in synsets[:3]:
        (tmp_path / "validation" / synset).mkdir()
    assert mask(tmp_path) == [[OUTSIDE, INSIDE, IGNORE, OUTSIDE]]  # without the list, the folders are counted


def test_written_cells_are_never_formulas(tmp_path):
    write_table(tmp_path / "out.csv", ["name", "score"], [["=SUM(A1)", -1.5]])
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == "'=SUM(A1),-1.5"


def test_splits_are_not_classes(photos, tmp_path):
    shutil.copytree(photos, tmp_path / "set/train")
    shutil.copytree(photos / "teapot", tmp_path / "set/val/teapot")
    assert {example.label for example in read_data(tmp_path / "set", split="train")} == {"teapot", "goldfish"}
    assert {example.label for example in read_data(tmp_path / "set")} == {"teapot"}


def test_a_datasets_own_label_transform(photos):
    dataset = torchvision.datasets.ImageFolder(photos, target_transform=lambda index: np.array([7 - index]))
    assert [example.label for example in read_data(dataset)] == [7] * 6 + [6] * 6
