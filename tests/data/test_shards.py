"""Data of Hugging Face's `datasets`, parquet files and WebDataset shards. No test reaches the hub."""

import io
import json
import sys
import tarfile
from functools import partial

import datasets
import pytest
from PIL import Image

import vitscope
from vitscope import Data, InputError
from vitscope.data.dataset import named_splits, read_data
from vitscope.data.images import read_image

NAMES = ["teapot", "goldfish"]
FEATURES = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=NAMES)})


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def encoded(number):
    """An image's grey is its number."""
    Image.new("L", (8, 8), number).save(content := io.BytesIO(), "png")
    return content.getvalue()


def dataset(numbers):
    columns = {"img": [{"bytes": encoded(n), "path": None} for n in numbers], "label": [n % 2 for n in numbers]}
    return datasets.Dataset.from_dict(columns, FEATURES)


def write_archive(path, numbers, label_file):
    with tarfile.open(path, "w:gz" if path.name.endswith("gz") else "w") as archive:
        for n in numbers:
            label = NAMES[n % 2] if label_file == "cls" else json.dumps({"class": NAMES[n % 2], "width": 8})
            for name, content in {
                f"._{n}.png": b"fork",
                f"{n}.png": encoded(n),
                f"{n}.{label_file}": label.encode(),
            }.items():
                member = tarfile.TarInfo(f"part/{name}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def numbers(data, limit=None, **options):
    """Of the images, which are read backwards. Each must have its own label, and a name of its own."""
    examples = read_data(Data(data, **options), limit)
    found = [read_image(example.source()).getpixel((0, 0))[0] for example in examples[::-1]][::-1]
    assert [example.label for example in examples] == [NAMES[number % 2] for number in found]
    assert len({example.name for example in examples}) == len(found)
    return found


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "set/data").mkdir(parents=True)
    parts = {"train-00000-of-00002": range(5), "train-00001-of-00002": range(5, 9), "test-00000-of-00001": range(9, 12)}
    for name, part in parts.items():
        dataset(part).to_parquet(tmp_path / f"set/data/{name}.parquet", batch_size=2)
    return tmp_path / "set"


def test_objects_of_datasets(tmp_path):
    both = datasets.DatasetDict(train=dataset(range(6)), validation=dataset(range(6, 9)))
    assert numbers(both["train"].select([4, 1]).with_format("torch")) == [4, 1]
    assert numbers(both) == [6, 7, 8] and numbers(both, split="all") == list(range(9))
    assert named_splits(both) == {"train", "val"}
    both.save_to_disk(tmp_path / "saved")
    assert numbers(tmp_path / "saved", split="train") == list(range(6))
    stream = both["train"].to_iterable_dataset(num_shards=2)
    assert numbers(stream) == list(range(6)) and len(numbers(stream, limit=4)) == 4


def test_a_withheld_label_is_none():
    withheld = datasets.Dataset.from_dict({"img": [{"bytes": encoded(0), "path": None}], "label": [-1]}, FEATURES)
    assert read_data(withheld)[0].label is None


def test_parquet_in_the_layout_of_the_hub(repository):
    assert numbers(repository) == numbers(repository / "data/test-00000-of-00001.parquet") == [9, 10, 11]
    assert numbers(repository, split="train") == numbers(repository / "data/train-*.parquet") == list(range(9))
    assert set(numbers(repository, 2, split="all")) < set(numbers(repository, 5, split="all"))
    assert not isinstance(read_data(repository), list)


def test_a_hub_name(repository, monkeypatch):
    local = datasets.load_dataset_builder

    def builder(name, config):
        if (name, config) != ("someone/pets", "small"):
            raise FileNotFoundError(f"Dataset '{name}' doesn't exist on the Hub")
        return local(str(repository))

    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    assert numbers("someone/pets:small") == [9, 10, 11]
    with pytest.raises(InputError, match="does not exist here, and could not be read from the hub"):
        read_data("someone/pest")


def test_a_hub_name_with_plain_files(photos, monkeypatch):
    for function in ("load_dataset_builder", "load_dataset"):
        local = partial(getattr(datasets, function), "imagefolder", data_dir=str(photos))
        monkeypatch.setattr(datasets, function, lambda *_, local=local: local())
    examples = read_data("someone/photos")
    assert [example.label for example in examples] == ["goldfish"] * 6 + ["teapot"] * 6
    assert read_image(examples[6].source()) == read_image(photos / "teapot/0.png")


@pytest.mark.parametrize(("suffix", "label_file"), [("tar", "cls"), ("tar", "json"), ("tar.gz", "cls")])
def test_webdataset_shards(tmp_path, suffix, label_file):
    for name, part in {"train/0": range(3), "train/1": range(3, 7), "test/0": range(7, 9)}.items():
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        write_archive(tmp_path / f"set/{name}.{suffix}", part, label_file)
    assert numbers(tmp_path / f"set/train/*.{suffix}") == numbers(tmp_path / "set/train") == list(range(7))
    assert numbers(tmp_path / "set") == [7, 8]


@pytest.mark.parametrize("name", ["a.parquet", "a.tar"])
def test_a_broken_shard_and_a_missing_extra(tmp_path, monkeypatch, name):
    (tmp_path / name).write_text("cut off")
    with pytest.raises(InputError, match=f"Cannot read the shard .*{name}"):
        read_data(tmp_path / name)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match="'datasets' extra"):
        read_data(tmp_path / name)


def test_commands_run_on_shards(run, tiny, tiny_folder, repository):
    code, out, err = run("explain", repository, "--model", tiny_folder, "--method", "random", "--json")
    assert code == 0 and "goldfish (2), teapot (1)" in err and "Split: test" in err
    assert [entry["true_label"] for entry in json.loads(out)["written"]] == ["goldfish", "teapot", "goldfish"]
    assert vitscope.fit_probe(tiny, repository, progress=False).images == 9
    assert vitscope.train_features(tiny, repository, features=16, k=2, steps=2, progress=False).details["images"] == 7
