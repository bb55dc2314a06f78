"""`sample_data`: a small labelled set with a planted shortcut, to learn vitscope on."""

import os

from vitscope.data.drawn import draw_sample
from vitscope.data.sample_result import SampleData
from vitscope.errors import check_counts
from vitscope.runs.run import Run


def sample_data(out: str | os.PathLike[str], *, count: int = 24, seed: int = 0, progress: bool = True) -> SampleData:
    """Draw smooth and rough cells, and give the paths of train.csv, val.csv and test.csv.

    In train.csv every rough cell has a square sticker and every smooth one a disc. In the other two, each class has
    both, and the `group` column says which.

    out:       the folder for the images and the CSVs.
    count:     training images of each class. val and test each get half as many.
    seed:      another one draws other images.
    progress:  whether to show progress.
    """
    check_counts(count=count)
    with Run(out, "sample-data", progress) as run:
        assert run.folder is not None
        train, val, test = (str(run.folder / f"{split}.csv") for split in ("train", "val", "test"))
        result = SampleData(train, val, test, draw_sample(run, count, seed))
        run.save(result)
    return result
