"""A pass resumes only with the images that it was started on, wherever they come from."""

import shutil

import datasets
import numpy as np
import pyarrow.parquet
import pytest
import torch
from data.test_shards import dataset, write_archive
from PIL import Image

from vitscope.data.dataset import read_data
from vitscope.data.example import Composed, Example
from vitscope.data.image_keys import images_stamp, quick_stamp
from vitscope.explanations.batch_explainer import Job
from vitscope.models.passes import collect
from vitscope.runs.run import Run

COUNT, CHANGED = 200, 7


def from_npz(greys, folder):
    images = np.array(greys, np.uint8)[:, None, None].repeat(8, 1).repeat(8, 2)
    np.savez(folder / "set.npz", test_images=images, test_labels=np.arange(len(greys)) % 2)
    return folder / "set.npz"


def from_parquet(greys, folder):
    dataset(greys).to_parquet(folder / "set.parquet")
    return folder / "set.parquet"


def from_archive(greys, folder):
    write_archive(folder / "set.tar", greys, "cls")
    return folder / "set.tar"


def from_saved_dataset(greys, folder):
    dataset(greys).save_to_disk(folder / "saved")
    return folder / "saved"


def from_paths_in_parquet(greys, folder):
    """The table stays as it is, and only the files that it names change."""
    for place, grey in enumerate(greys):
        Image.new("L", (8, 8), grey).save(folder / f"{place}.png")
    if not (folder / "set.parquet").exists():
        table = dataset(greys).data.table
        cells = [{"bytes": None, "path": str(folder / f"{place}.png")} for place in range(len(greys))]
        cells[0] = table["img"][0].as_py()  # a column may hold both
        table = table.set_column(0, table.field(0), pyarrow.array(cells, table.field(0).type))
        pyarrow.parquet.write_table(table, folder / "set.parquet")
    return folder / "set.parquet"


def from_paths_in_dataset(greys, folder):
    return datasets.Dataset.from_parquet(str(from_paths_in_parquet(greys, folder)), cache_dir=str(folder / "cache"))


def from_deleted_files(greys, folder):
    """The data set stays mapped in memory."""
    mapped = datasets.load_from_disk(from_saved_dataset(greys, folder))
    shutil.rmtree(folder / "saved")
    return mapped


def tensors(greys):
    return torch.tensor(greys).float().view(-1, 1, 1, 1).expand(-1, 3, 32, 32)


SOURCES = {
    "npz": from_npz,
    "parquet": from_parquet,
    "archive": from_archive,
    "saved dataset": from_saved_dataset,
    "paths in parquet": from_paths_in_parquet,
    "paths in a dataset": from_paths_in_dataset,
    "deleted files": from_deleted_files,
    "dataset in memory": lambda greys, _: dataset(greys),
    "torch dataset": lambda greys, _: torch.utils.data.TensorDataset(tensors(greys)),
    "list": lambda greys, _: [Image.new("L", (8, 8), grey) for grey in greys],
    "composed": lambda greys, _: [
        Example("swap", Composed(lambda pixels=pixels: pixels.clone)) for pixels in tensors(greys)
    ],
}


def means(model, examples, out, stop_after=None):
    """Each image's mean pixel, and the number of images that were read for it."""
    seen = []

    def read(pixels):
        if len(seen) == stop_after:
            raise KeyboardInterrupt
        seen.extend(pixels)
        return pixels.mean((1, 2, 3))

    with Run(out, "pass", progress=False) as run:
        return collect(run, model, examples, 20, "Reading", read), len(seen)


@pytest.mark.parametrize("source", SOURCES)
def test_a_stopped_pass_resumes_unless_one_of_its_images_has_changed(tiny, tmp_path, monkeypatch, source):
    monkeypatch.setattr("vitscope.runs.checkpoints.SAVE_EVERY", -1)
    greys = list(range(COUNT))
    data = SOURCES[source](greys, tmp_path)
    before = images_stamp(read_data(data), tiny.preprocess)
    for out in "same", "changed":
        with pytest.raises(KeyboardInterrupt):
            means(tiny, read_data(data), tmp_path / out, stop_after=60)
    resumed, read = means(tiny, read_data(data), tmp_path / "same")
    assert read == COUNT - 60 and torch.equal(resumed, means(tiny, read_data(data), None)[0])
    assert images_stamp(read_data(data), tiny.preprocess) == before

    greys[CHANGED] = 255
    changed = read_data(SOURCES[source](greys, tmp_path))
    again = means(tiny, changed, tmp_path / "changed")[0]
    assert torch.equal(again, means(tiny, changed, None)[0]) and again[CHANGED] != resumed[CHANGED]
    assert images_stamp(changed, tiny.preprocess) != before


@pytest.mark.parametrize("source", ["npz", "parquet", "archive", "saved dataset"])
def test_images_inside_a_file_are_stamped_without_being_decoded(tmp_path, source):
    stamps = [quick_stamp(example) for example in read_data(SOURCES[source]([1, 2, 3], tmp_path))]
    assert all(stamps) and len(set(stamps)) == 3


@pytest.mark.parametrize("drawn", [False, True])
@pytest.mark.parametrize("source", ["parquet", "paths in parquet"])
def test_a_gallery_does_not_resume_with_an_image_that_has_changed(tmp_path, source, drawn):
    def key(greys):
        return Job(read_data(SOURCES[source](greys, tmp_path))[1], tmp_path / "picture.png").key(drawn)

    (tmp_path / "picture.png").touch()
    before, after = key([0, 1]), key([0, 9])
    assert before != after if drawn or source == "parquet" else before is None
