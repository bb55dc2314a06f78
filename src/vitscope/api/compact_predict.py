"""`predict_compact`: labels and evidence from an exported file. It imports no torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vitscope.compact.prediction import NamedImage, predict_all
from vitscope.compact.prediction_result import Prediction, SkippedImage
from vitscope.compact.runtime import OnnxModel
from vitscope.data.folders import list_images
from vitscope.data.images import ImageSource
from vitscope.data.outputs import picture_paths
from vitscope.data.source import Data
from vitscope.data.suffixes import is_data_file
from vitscope.errors import InputError
from vitscope.runs.progress import say
from vitscope.runs.run import Out, Run


def predict_compact(
    graph: str | os.PathLike[str],
    images: ImageSource | Data | Sequence[ImageSource | Data],
    out: Out = None,
    *,
    progress: bool = True,
) -> list[Prediction | SkippedImage]:
    """Predict each image's class and its evidence, from an exported compact model. This does not import torch.

    Args:
        graph: A file from `export_compact`.
        images: An image, a folder or a table of images, or a list of those. Reading a table does import torch.
        out: A folder for a picture of each image's evidence, or a .png file for a single image. A run that is stopped
            resumes.
        progress: Whether to show progress.

    Returns:
        A `Prediction` for each image, with its label, the probabilities, and the 14×14 evidence for that label. If one
        of several images cannot be read, it gets a `SkippedImage` with the `error`.

    Example:
        ```python
        compact = vitscope.train_compact("photos/", shots=4, epochs=10)
        vitscope.export_compact(compact, "tiny.onnx")
        prediction = vitscope.predict_compact("tiny.onnx", "photo.jpg", "evidence.png")[0]
        print(prediction.label, prediction.probability)
        ```
    """
    deployed = OnnxModel(Path(graph).expanduser())
    named = _named_images(images, progress)
    pictures = None if out is None else picture_paths(named, Path(out).expanduser())
    folder = pictures[0].parent if pictures and len(named) > 1 else None  # a single picture needs no lock or journal
    with Run(folder, "compact-predict", progress) as run:
        return predict_all(run, deployed, named, pictures)


def _named_images(images: Any, progress: bool) -> list[NamedImage]:
    """Return the name and the source of each image."""
    named: list[NamedImage] = []
    for number, given in enumerate(images if isinstance(images, list | tuple) else [images]):
        is_path = isinstance(given, str | os.PathLike)
        if isinstance(given, Data) or (is_path and is_data_file(given)):
            from vitscope.data.dataset import read_data  # only tables and shards need torch

            examples = read_data(given, progress=progress)
            named += [(each.name, each.fetch()) for each in examples]
        elif not is_path:
            named.append((str(number), given))
        elif os.path.isdir(path := os.path.expanduser(given)):
            names = list_images(Path(path))
            named += [(name.as_posix(), Path(path, name)) for name in names]
            if progress and names:
                say(f"Read {given}: {len(names):,} image{'s' * (len(names) > 1)}.")
        else:
            named.append((path, path))
    if not named:
        raise InputError("No images were found. Give image files, or a folder of them.")
    return named
