"""`predict_compact`: labels and evidence from an exported file. It imports no torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vitscope.compact.prediction import Prediction, SkippedImage, predict
from vitscope.compact.prediction_result import drawn_prediction
from vitscope.compact.runtime import OnnxModel
from vitscope.data.folders import list_images
from vitscope.data.images import ImageSource, read_image
from vitscope.data.outputs import picture_paths
from vitscope.data.source import Data
from vitscope.data.suffixes import is_data_file
from vitscope.errors import InputError
from vitscope.runs.keys import digest
from vitscope.runs.progress import say
from vitscope.runs.run import Out, Run


def predict_compact(
    graph: str | os.PathLike[str],
    images: ImageSource | Data | Sequence[ImageSource | Data],
    out: Out = None,
    *,
    progress: bool = True,
) -> list[Prediction | SkippedImage]:
    """For each image: its label, the probabilities and the 14×14 evidence for that label.

    Among several images, one that cannot be read has only an `error`.

    graph:     a file from `export_compact`.
    images:    an image, a folder or a table of them, or a list of those.
    out:       a folder for a picture of each, or for one image a .png file. A run that is stopped resumes.
    progress:  whether to show progress.
    """
    deployed, named = OnnxModel(Path(graph).expanduser()), _named(images, progress)
    pictures = None if out is None else picture_paths(named, Path(out).expanduser())
    folder = pictures[0].parent if pictures and len(named) > 1 else None
    results: list[Prediction | SkippedImage] = []
    with Run(folder, "compact-predict", progress) as run, run.bar("Predicting", len(named)) as advance:
        key = deployed.content, pictures
        run.adopt(f".progress-{digest(*key)}.jsonl", run.journal(*key).path)
        journal = run.journal(*key)
        for position, (name, source) in enumerate(named):
            try:
                if pictures:
                    results.append(drawn_prediction(journal, deployed, name, source, pictures[position]))
                else:
                    results.append(predict(deployed, name, read_image(source), None))
            except InputError as error:
                if len(named) == 1:
                    raise
                say(f"Skipped: {error}")
                results.append(SkippedImage(name, str(error)))
            advance(1)
    return results


def _named(images: Any, progress: bool) -> list[tuple[str, Any]]:
    """The name and the source of each image."""
    named: list[tuple[str, Any]] = []
    for number, given in enumerate(images if isinstance(images, list | tuple) else [images]):
        is_path = isinstance(given, str | os.PathLike)
        if isinstance(given, Data) or (is_path and is_data_file(given)):
            from vitscope.data.dataset import read_data  # only tables and shards need torch

            examples = read_data(given, progress=progress)
            named += [(each.name, each.source() if callable(each.source) else each.source) for each in examples]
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
        raise InputError("There are no images there. Give image files, or a folder of them.")
    return named
