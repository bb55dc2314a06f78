"""Reading any DATA argument into examples, and examples into batches."""

import glob
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from operator import call
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from vitscope.data.arrays import is_array, is_taken_as_stored, units_advice
from vitscope.data.directories import list_folder, list_table_file
from vitscope.data.example import Example, Input
from vitscope.data.funnybirds import is_funnybirds, read_funnybirds
from vitscope.data.hub import is_hub_name, is_hub_object, list_hub_object, list_repository
from vitscope.data.imagenet_s import find_split, read_imagenet_s
from vitscope.data.images import is_url, measured, open_image
from vitscope.data.in_memory import list_items
from vitscope.data.label_sets import Fractional, Several
from vitscope.data.levels import Survey, UnknownLevels, common_levels
from vitscope.data.listing import Listing, Naming, check_no_doubts
from vitscope.data.medmnist import read_npz, splits_of
from vitscope.data.preprocess import Preprocess
from vitscope.data.shards import read_shards
from vitscope.data.source import NO_COLUMN, Data, flag
from vitscope.data.splits import ALL, choose_splits, split_notes, standard_split
from vitscope.data.suffixes import is_data_file, is_shard, is_table
from vitscope.data.table_files import from_records
from vitscope.data.table_rows import list_table
from vitscope.data.torch_datasets import length_of, list_dataset
from vitscope.errors import InputError, check_counts
from vitscope.runs.processes import is_follower
from vitscope.runs.progress import progress_bar, say
from vitscope.runs.workers import WORKERS, in_workers

T = TypeVar("T")
_QUEUED = 2  # images for each thread, beyond those that are needed next
_LEVELS_SAMPLE = 16  # images that are opened to see whether a data set has more than 8 bits


def read_data(
    data: Any, limit: int | None = None, seed: int = 0, split: str | None = None, *, progress: bool = False
) -> Sequence[Example]:
    """Return the examples of any data that docs/data.md describes.

    The result is a list, except for all the examples of shards or of a stream, which are made on demand.

    Args:
        data: The data, or a `Data` with options.
        limit: Take a seeded random sample of this size, so that a sorted folder does not yield a single class.
        seed: The seed for that sample.
        split: The split to read, if the data has it and `Data.split` is not set. The default is val, or else test. For
            an .npz, it is test.
        progress: Whether to print what was read.
    """
    check_counts(limit=limit)
    data = Data.of(data)
    if _is_read(data.source):
        return data.source if limit is None else sample(data.source, limit, seed)
    listing = _listing(data, split, limit, seed, progress)
    name = str(data.source) if isinstance(data.source, str | os.PathLike) else "the data"
    if not listing:
        where = "The data" if name == "the data" else name
        raise InputError(f"{where} holds no images. Give a folder of images, class folders, a table or shards.")
    if is_collection(data):
        listing = _with_options(listing, data, name)
        if progress and not is_follower():
            say(listing.summary(name, limit))
    return listing if listing.streamed and limit is None else sample(listing, limit, seed)


def gather(
    sources: Sequence[str | Path | Data], limit: int | None = None, seed: int = 0, *, progress: bool = False
) -> Sequence[Example]:
    """Return the images in any mix of files, URLs and data sets. Among several, a missing file fails only when read."""
    if len(sources) == 1:
        return read_data(sources[0], limit, seed, progress=progress)
    examples: list[Example] = []
    for data in map(Data.of, sources):
        missing = not os.path.exists(data.source) and not is_shard(data.source) and not is_hub_name(data.source)
        examples += [Example(str(data.source), data.source)] if missing else read_data(data, progress=progress)
    return sample(examples, limit, seed)


def is_collection(data: Any) -> bool:
    """Whether this is a collection of images, and not a single image."""
    source = Data.of(data).source
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, Dataset | list | tuple | Listing) or is_hub_object(source) or _is_data_frame(source)
    is_folder = os.path.isdir(os.path.expanduser(source))
    return not is_url(source) and (is_folder or is_data_file(source) or is_hub_name(source))


def named_splits(data: Any) -> set[str]:
    """Return which of "train", "val" and "test" the data has. The set is empty unless "train" is among them."""
    data = Data.of(data)
    if data.split is not None or not isinstance(data.source, str | os.PathLike | dict):
        return set()
    path = Path() if isinstance(data.source, dict) else Path(data.source).expanduser()
    is_npz = path.suffix.lower() == ".npz" and path.is_file()  # listing an .npz would unpack its images
    names = splits_of(path) if is_npz else _listing(data, None, 1, 0).splits
    present = set(filter(None, map(standard_split, names)))
    return present if "train" in present else set()


def sample(items: Sequence[T], limit: int | None, seed: int) -> list[T]:
    """At most `limit` items in their own order. With one seed, a larger sample contains a smaller one."""
    if limit is None:
        return list(items)
    check_counts(limit=limit)
    # The first steps of a Fisher-Yates shuffle. `random.sample` nests only if it shuffles all, which takes memory.
    generator, moved, chosen = random.Random(seed), dict[int, int](), []
    for left in range(len(items), max(len(items) - limit, 0), -1):
        drawn = generator.randrange(left)
        chosen.append(moved.get(drawn, drawn))
        moved[drawn] = moved.get(left - 1, left - 1)
    return [items[i] for i in sorted(chosen)]


def halves(examples: Sequence[Example], seed: int) -> tuple[list[Example], list[Example]]:
    """Split the examples at random in two, with half of each label and group in each part."""
    shuffled = random.Random(seed).sample(list(examples), len(examples))
    ordered = sorted(shuffled, key=lambda example: (str(example.label), str(example.group)))
    return ordered[::2], ordered[1::2]


def check_labels(examples: Sequence[Example]) -> None:
    """Raise unless every image has exactly one label."""
    check_no_doubts(examples)
    if unlabelled := [example.name for example in examples if example.label is None]:
        raise InputError(f"{unlabelled[0]} has no label. Use class folders, or a table and its --label-column.")
    if several := next((example for example in examples if isinstance(example.label, Several)), None):
        raise InputError(
            f"{several.name} has the labels {several.label}. Give each image one, or use probe --multi-label."
        )
    if measured := next((example for example in examples if isinstance(example.label, Fractional)), None):
        raise InputError(
            f"{measured.name} has the label {measured.label}, which is not a class. Give an index or a name."
        )


def check_files(
    examples: Sequence[Example], preprocess: Preprocess, masks: bool, progress: bool, twins: bool = False
) -> None:
    """Read every file once, so that a bad one stops a long run at its start."""

    def check(example: Example) -> None:
        if isinstance(example.source, os.PathLike):
            image = example.read(preprocess)
            for region in example.regions if masks else ():
                region.mask(image, preprocess)
            if twins and example.clean is not None:
                example.read_clean(image, preprocess)

    with progress_bar("Checking the files", len(examples), progress) as advance:
        for _, checked in in_workers(check, examples):
            checked.result()
            advance(1)


def with_levels_of(examples: Sequence[Example], preprocess: Preprocess) -> Preprocess:
    """Return the preprocessing for a model that is fitted on these images.

    If they have more than 8 bits and no window, it holds one black and one white for all of them.
    """

    def survey(example: Example) -> Survey | None:
        source = example.fetch()
        if isinstance(source, Tensor | np.ndarray) or is_array(source, preprocess):
            return None
        deep = measured(open_image(source))
        if deep is None or deep.windowed is not None:
            return None
        if is_taken_as_stored(deep, preprocess):
            return Survey(example.name, deep.levels, deep.levels[0], deep.levels[1], deep.levels[1])
        return Survey(example.name, deep.levels, deep.extent[0], deep.reach, deep.peak)

    preprocess = replace(preprocess, stretched=False)
    if preprocess.levels or preprocess.in_file_units or not any(map(survey, sample(examples, _LEVELS_SAMPLE, 0))):
        return preprocess
    try:
        black, white = common_levels(list(filter(None, map(survey, examples))))
    except UnknownLevels as error:
        raise InputError(f"{error.cause} Leave it out, or {units_advice(error, preprocess)}") from error
    return replace(preprocess, levels=(float(black), float(white)))


def readers(
    examples: Iterable[Example], preprocess: Preprocess, ahead: int, photos: bool = False
) -> Iterator[Callable[[], Input]]:
    """Yield a function for each example that returns its input or raises its error.

    Worker threads read or compose `ahead` images in advance. The inputs have their `photos` only if asked, since those
    can be large. Without them, each thread is given more, so that one slow image does not leave the others idle.
    """
    started = (example.reader(preprocess, photos) for example in examples)
    ahead += 0 if photos else _QUEUED * WORKERS
    return (reading.result for _, reading in in_workers(call, started, ahead))


def read_batches(
    examples: Sequence[Example], preprocess: Preprocess, size: int, photos: bool = False
) -> Iterator[tuple[list[Example], list[Input], Tensor]]:
    """Yield the examples, their inputs and the stacked pixels for each batch. `photos` is as in `readers`."""
    inputs = (read() for read in readers(examples, preprocess, size, photos))
    for batch in batches(zip(examples, inputs, strict=True), size):
        images = [image for _, image in batch]
        yield [example for example, _ in batch], images, torch.stack([image.pixels for image in images])


def read_pixels(examples: Sequence[Example], preprocess: Preprocess) -> Tensor:
    """(images, 3, H, W). All must have the first one's size."""
    inputs = [read().pixels for read in readers(examples, preprocess, WORKERS)]
    for example, pixels in zip(examples, inputs, strict=True):
        if pixels.shape != inputs[0].shape:
            raise InputError(f"{example.name} has another size than the first image. Use --resize squash.")
    return torch.stack(inputs)


def batches(items: Iterable[tuple[T, Input]], size: int) -> Iterator[list[tuple[T, Input]]]:
    """Yield batches of at most `size` consecutive items whose pixels have the same shape."""
    check_counts(batch_size=size)
    batch: list[tuple[T, Input]] = []
    for item in items:
        if batch and item[1].pixels.shape != batch[0][1].pixels.shape:
            yield batch
            batch = []
        batch.append(item)
        if len(batch) == size:
            yield batch
            batch = []
    if batch:
        yield batch


def _is_read(source: Any) -> bool:
    """Whether the source already consists of examples."""
    if isinstance(source, list) and source:
        return all(isinstance(item, Example) for item in source)
    return isinstance(source, Listing)


def _is_data_frame(source: Any) -> bool:
    return hasattr(source, "columns") and hasattr(source, "iloc")


def _listing(data: Data, split: str | None, limit: int | None, seed: int, progress: bool = False) -> Listing:
    source, usual_split = data.source, split or "val"
    if is_hub_object(source):
        return list_hub_object(source, data, usual_split, limit, seed)
    if _is_data_frame(source):
        table = from_records("the table", Path(), dict(enumerate(source.to_dict("records"), 1)), "row")
        return list_table(table, data, usual_split)
    if isinstance(source, DataLoader):
        raise InputError("A DataLoader gives batches, and vitscope makes its own. Give its .dataset.")
    if isinstance(source, Dataset):
        indices = range(length_of(source))
        used = None if limit is None or limit >= len(indices) else sample(indices, limit, seed)
        return list_dataset(source, used, progress and not is_follower())
    if is_hub_name(source):
        return list_repository(source, data, usual_split)
    if isinstance(source, str | os.PathLike) and not is_url(source):
        return _list_path(Path(source).expanduser(), data, split)
    return list_items(source if isinstance(source, list | tuple) else [source])


def _list_path(path: Path, data: Data, split: str | None) -> Listing:
    if not path.exists():
        if is_shard(path) and (files := sorted(Path(file).as_posix() for file in glob.glob(str(path)))):
            return list_table(read_shards(path, files), data, split or "val")
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        if is_funnybirds(path):
            return Listing.of(read_funnybirds(path))
        segmented = find_split(path)
        return Listing.of(read_imagenet_s(segmented)) if segmented else list_folder(path, data, split or "val")
    if is_table(path) or is_shard(path):
        return list_table_file(path, data, split or "val")
    if path.suffix.lower() != ".npz":
        return Listing.of([Example(str(path), path)])
    splits = sorted(splits_of(path))
    chosen = [split or "test"] if data.split is None else choose_splits(path, splits, data.split, "test")
    examples = [example for name in chosen for example in read_npz(path, name)]
    return replace(Listing.of(examples), notes=split_notes(splits, chosen), splits=splits)


def _with_options(listing: Listing, data: Data, name: str) -> Listing:
    """Store the options with the examples, drop unwanted labels, and find the options that cannot apply."""
    options = data.options()
    if data.label_column == NO_COLUMN and listing.counts:
        make = listing.make
        listing = replace(
            listing, labels=[None] * len(listing), make=lambda row: replace(make(row), label=None), naming=Naming()
        )
    has_splits = listing.splits or isinstance(data.source, str | os.PathLike)
    met = {"label_column": NO_COLUMN, "group_column": NO_COLUMN, "split": data.split if has_splits else ALL}
    if not listing.is_table and (unmet := [option for option, value in options.items() if value != met.get(option)]):
        sentence = f"{' and '.join(map(flag, unmet))} cannot apply to {name}, which is not a table."
        listing.notes.append(sentence)
        if not met.keys().isdisjoint(unmet):  # where the images lie is not in doubt
            listing = listing.doubted(f"{sentence} Give a table, or leave that out.")
    return replace(listing, options=options)
