"""A torch Dataset has the labels of its items, and its float tensors must fit the model's preprocessing."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import vitscope
from vitscope import InputError
from vitscope.data.dataset import read_data
from vitscope.data.float_tensors import check_float_tensors
from vitscope.data.images import SAMPLE
from vitscope.data.preprocess import IMAGENET_MEAN, IMAGENET_STD, Preprocess

NAMES = "goldfish", "teapot"


def labels(data):
    return [example.label for example in read_data(data)]


class Relabelled(ImageFolder):
    relabel = staticmethod(int)

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, self.relabel(label)


def test_an_image_folder_follows_its_samples_without_opening_them(photos):
    folder = ImageFolder(photos, loader=pytest.fail)
    random.Random(0).shuffle(folder.samples)
    assert labels(folder) == [path.split("/")[-2] for path, _ in folder.samples] != [NAMES[n] for n in folder.targets]


def test_a_subclass_has_the_labels_of_its_items_and_names_only_if_it_keeps_them(photos):
    folder = Relabelled(photos)
    assert labels(Subset(folder, [0, 11])) == list(NAMES)
    folder.relabel = lambda label: 1 - label
    assert labels(folder) == [1] * 6 + [0] * 6
    assert labels(ConcatDataset([Subset(folder, [11, 0]), Subset(folder, [11])])) == [0, 1, 0]


@pytest.mark.parametrize("numbers", [(1, 0), (1, 849)])
def test_a_folder_whose_samples_are_renumbered_has_no_names_unless_those_follow(photos, numbers):
    folder = ImageFolder(photos)
    folder.samples = [(path, numbers[label]) for path, label in folder.samples]
    assert labels(folder) == [numbers[0]] * 6 + [numbers[1]] * 6
    folder.class_to_idx = dict(zip(NAMES, numbers, strict=True))
    folder.classes = [NAMES[numbers.index(number)] if number in numbers else "other" for number in range(850)]
    assert labels(folder) == labels(ImageFolder(photos))


def test_with_a_limit_only_the_sample_is_read_unless_it_belies_the_listed_labels(photos):
    opened = []
    folder = Relabelled(photos, loader=opened.append)
    sampled = read_data(folder, limit=3)
    assert len(opened) == 3 and [each.label for each in sampled] == [NAMES[int(each.name) // 6] for each in sampled]
    folder.relabel = lambda label: 1 - label
    assert [each.label for each in read_data(folder, limit=3)] == [1 - int(each.name) // 6 for each in sampled]


class Listed(TensorDataset):
    classes = "a", "b"

    def __init__(self, items, targets=None):
        super().__init__(torch.zeros(len(items), 3, 8, 8, dtype=torch.uint8), torch.tensor(items))
        self.targets = targets


@pytest.mark.parametrize(
    ("targets", "expected"),
    [(None, "ba"), (np.array([1, 0]), "ba"), (["b", "a"], "ba"), (torch.tensor([0, 1]), [1, 0])],
)
def test_listed_targets_never_replace_the_items(targets, expected):
    assert labels(Listed([1, 0], targets)) == list(expected)


@pytest.mark.parametrize(("items", "unnamed"), [([0, -1], -1), ([1, 2], 2)])
def test_a_label_without_a_name_stops_only_the_commands_that_use_labels(tiny, items, unnamed):
    assert labels(Listed(items)) == [None, None]
    with pytest.raises(InputError, match=f"has the label {unnamed}, but its `classes` names only 0 to 1"):
        vitscope.fit_probe(tiny, Listed(items), progress=False)


def test_a_data_loader_is_refused(photos):
    with pytest.raises(InputError, match=r"Give its \.dataset"):
        read_data(DataLoader(ImageFolder(photos)))


def crops(*steps, side=32):
    photo = Image.open(SAMPLE).convert("RGB")
    transform = transforms.Compose([transforms.Resize((side, side)), transforms.ToTensor(), *steps])
    return read_data([transform(photo.crop((9 * n, 0, 9 * n + 200, 300))) for n in range(24)])


IMAGENET, HALVES = Preprocess((32, 32), (32, 32)), Preprocess((32, 32), (32, 32), mean=(0.5,) * 3, std=(0.5,) * 3)
AS_IMAGENET, AS_HALVES = transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD), transforms.Normalize(0.5, 0.5)


@pytest.mark.parametrize(
    ("steps", "preprocess"),
    [
        ([], IMAGENET),
        ([], HALVES),
        ([lambda x: 255 * x], IMAGENET),
        ([AS_IMAGENET], HALVES),
        ([AS_HALVES], IMAGENET),
    ],
)
def test_tensors_of_another_normalisation_are_refused(steps, preprocess):
    with pytest.raises(InputError, match=r"not to be normalised as the model's images are.*mean= and std="):
        check_float_tensors(crops(*steps), preprocess)


@pytest.mark.parametrize(
    ("steps", "preprocess"),
    [
        ([AS_IMAGENET], IMAGENET),
        ([AS_HALVES], HALVES),
        ([lambda x: 0.8 + 0.2 * x, AS_HALVES], HALVES),  # as bright as a page or a slide
        ([lambda x: (128 + (127 * x / x.max()).round()) / 255, AS_HALVES], HALVES),  # from about 0 to 1
        ([lambda x: 0.1 * x, AS_IMAGENET], IMAGENET),
        ([], IMAGENET.overridden(mean=0, std=1)),
        ([lambda x: (x - x.mean()) / x.std()], IMAGENET.overridden(mean=0, std=1)),
    ],
)
def test_tensors_that_may_be_right_are_taken(steps, preprocess):
    assert check_float_tensors(crops(*steps), preprocess) is None


def test_the_size_is_that_of_any_tensor_and_of_one_frame():
    with pytest.raises(InputError, match="tensors of 16×16"):
        check_float_tensors([*crops()[:1], *crops(side=16)[:8]], IMAGENET)
    assert check_float_tensors(read_data([torch.zeros(3, 128, 32)]), replace(IMAGENET, frames=4)) is None


@pytest.mark.parametrize("command", [vitscope.fit_probe, vitscope.audit, vitscope.train_features])
def test_no_model_is_fitted_on_tensors_of_another_size(tiny, command):
    data = [(example.source, tiny.labels[number % 2]) for number, example in enumerate(crops(side=16))]
    with pytest.raises(InputError, match=r"tensors of 16×16, but .* as 32×32.* image_size=\(16, 16\)"):
        command(tiny, data, progress=False)
