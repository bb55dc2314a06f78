"""`sample_data`: a small labelled data set with a planted shortcut, for learning vitscope."""

import os

from vitscope.data.config import SampleDataConfig
from vitscope.data.sample_drawing import draw_sample
from vitscope.data.sample_result import SampleData
from vitscope.runs.run import Run


def sample_data(
    out: str | os.PathLike[str],
    *,
    count: int = SampleDataConfig.count,
    seed: int = SampleDataConfig.seed,
    progress: bool = True,
) -> SampleData:
    """Draw images of smooth and rough cells, in which a sticker gives away the class.

    In train.csv, every rough cell has a square sticker and every smooth cell has a disc. In val.csv and test.csv, each
    class has both stickers, and the `group` column says which one an image has.

    Args:
        out: The folder for the images and the three CSV files.
        count: The number of training images of each class. val.csv and test.csv each get half as many.
        seed: Another seed draws other images.
        progress: Whether to show progress.

    Returns:
        The paths of the CSV files, as `.train`, `.val` and `.test`.

    Example:
        ```python
        data = vitscope.sample_data("sample/", count=4)
        print(data.train, data.test)
        ```
    """
    config = SampleDataConfig(count=count, seed=seed)
    with Run(out, "sample-data", progress) as run:
        assert run.folder is not None
        train, val, test = (str(run.folder / f"{split}.csv") for split in ("train", "val", "test"))
        result = SampleData(train, val, test, draw_sample(run, config))
        run.save(result)
    return result
