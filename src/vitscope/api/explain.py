"""`explain`: where did the model look? `methods`: in which ways can that be asked?"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
from torch import Tensor

from vitscope.api.dictionaries import FeaturesLike, load_dictionary
from vitscope.api.models import ModelLike, load
from vitscope.attribution.registry import DEFAULT, METHODS, MethodLike, choose_method
from vitscope.data.dataset import is_collection, read_data
from vitscope.data.example import Example
from vitscope.data.images import ImageSource
from vitscope.data.outputs import index_path, picture_paths
from vitscope.data.source import Data
from vitscope.errors import InputError
from vitscope.explanations.answer_explanation import AnswerExplanation
from vitscope.explanations.batch_explainer import LEFT_OUT, BatchExplainer
from vitscope.explanations.explaining import Settings, explain_images
from vitscope.explanations.explanation import Explanation
from vitscope.explanations.gallery import Gallery, Picture, Skipped, index_page
from vitscope.runs.files import make_folder, write_text
from vitscope.runs.run import Run
from vitscope.targets.resolving import TargetLike
from vitscope.vlm.question import MAX_TOKENS, NO_QUESTION, Question


@overload
def explain(
    model: ModelLike,
    image: ImageSource | Tensor,
    target: str | int | slice | None = ...,
    method: MethodLike = ...,
    *,
    prompt: str,
    answer: str | None = ...,
    tiles: bool = ...,
    max_tokens: int = ...,
    checkpoint: bool | None = ...,
    progress: bool = ...,
    seed: int = ...,
    check: bool | None = ...,
) -> AnswerExplanation: ...
@overload
def explain(
    model: ModelLike,
    image: ImageSource | Tensor,
    target: TargetLike = ...,
    method: MethodLike = ...,
    *,
    layer: int | None = ...,
    batch_size: int = ...,
    seed: int = ...,
    progress: bool = ...,
    features: FeaturesLike | None = ...,
    check: bool | None = ...,
) -> Explanation: ...
@overload
def explain(
    model: ModelLike,
    image: list[Any] | tuple[Any, ...] | Data,
    target: TargetLike | Sequence[TargetLike] = ...,
    method: MethodLike = ...,
    *,
    layer: int | None = ...,
    batch_size: int = ...,
    seed: int = ...,
    progress: bool = ...,
    prompt: str | None = ...,
    answer: str | None = ...,
    tiles: bool = ...,
    max_tokens: int = ...,
    checkpoint: bool | None = ...,
    features: FeaturesLike | None = ...,
    check: bool | None = ...,
) -> list[Explanation]: ...
def explain(
    model: ModelLike,
    image: Any,
    target: Any = None,
    method: MethodLike = None,
    *,
    layer: int | None = None,
    batch_size: int = 8,
    seed: int = 0,
    progress: bool = True,
    prompt: str | None = None,
    answer: str | None = None,
    tiles: bool = True,
    max_tokens: int = MAX_TOKENS,
    checkpoint: bool | None = None,
    features: FeaturesLike | None = None,
    check: bool | None = None,
) -> Explanation | list[Explanation]:
    """A heatmap of the pixels that made a model's decision.

    model:       anything that `load` takes.
    image:       a path, a URL, a PIL image or an array. A float (channels, H, W) tensor is already preprocessed,
                 and so is (channels, frames, H, W) for a model of volumes or video.
                 A list, a batch in one tensor, or data such as a folder or a table gives a list.
    target:      by default the top class. An index, a label or part of one, `Contrast(a, b)` or "a vs b", a text
                 prompt for CLIP and SigLIP, or a function from the (1, outputs) tensor to one number.
                 `Similar`, `InRegion` and `Detection` ask about a second image, a dense output and a detector.
                 A list gives each image its own, or explains one image several times.
    method:      a name from `vitscope.methods()`, or an `LRP` recipe.
    layer:       map the relevance of the tokens after this block, and not of the pixels.
    batch_size:  images for each pass through the model.
    seed:        for methods and checks that draw at random.
    progress:    whether to show progress.
    features:    a folder from `train_features`, or its result. A target such as "L6#123" is then that feature's
                 activation, summed over the tokens.
    check:       test each map by hiding its top tenth, and random tenths, which takes five more forward passes. The
                 result is `Explanation.check`. By default a single image is checked, and a list is not.

    A vision-language model gives an `AnswerExplanation`. Its target is the whole answer, or words from it, a token's
    index or a slice of tokens.

    prompt:      what to ask about the image. Such a model needs one.
    answer:      explain this answer, and not the model's own.
    tiles:       False shows the model the photo as one tile, which is much faster.
    max_tokens:  the length of the longest answer to generate.
    checkpoint:  trade time for memory. By default it is used where the pass would keep over 4 GB.
    """
    if is_collection(image) and not isinstance(image, list | tuple):
        sources = (example.source for example in read_data(image, progress=progress))
        image = [source() if callable(source) else source for source in sources]
    elif isinstance(image, Data):
        image = image.source
    loaded = load(model)
    is_batch = isinstance(image, Tensor | np.ndarray) and image.ndim == (5 if loaded.call.frames else 4)
    several = is_batch or isinstance(image, list | tuple)
    images = list(image) if several else [image]
    check = not several if check is None else check
    if isinstance(target, list | tuple) or (isinstance(target, Tensor | np.ndarray) and target.ndim == 1):
        wanted = list(target)
        if not several:
            images, several = images * len(wanted), True
        if len(wanted) != len(images):
            raise InputError(
                f"There are {len(images)} images and {len(wanted)} targets. Give one target, or one for each."
            )
    else:
        wanted = [target] * len(images)

    dictionary = None if features is None else load_dictionary(features)
    question = Question(prompt, answer, tiles, max_tokens, checkpoint)
    settings = Settings(question, dictionary, layer, check, batch_size, seed)
    explanations = explain_images(loaded, images, wanted, method, settings, progress)
    return explanations if several else explanations[0]


def explain_to_folder(
    model: ModelLike,
    examples: Sequence[Example],
    out: str | os.PathLike[str],
    targets: Sequence[TargetLike] = (None,),
    methods: Sequence[MethodLike] = (None,),
    *,
    layer: int | None = None,
    save_raw: bool = False,
    batch_size: int = 8,
    seed: int = 0,
    progress: bool = True,
    question: Question = NO_QUESTION,
    features: FeaturesLike | None = None,
    shared: bool = False,
    check: bool | None = None,
    only: str | None = None,
) -> Gallery:
    """Write one PNG for each image, and an index page. An image that cannot be read is named and skipped.

    model:     anything that `load` takes.
    examples:  the images, from `data.dataset.gather`.
    out:       the folder, or for a single image the picture's own path. A picture of another image is never replaced
               unless it is named so. A run that is stopped resumes.
    targets:   a row of the picture for each.
    methods:   a column for each.
    layer, batch_size, seed, progress, features: as in `explain`.
    save_raw:  also write each picture's arrays, as .npz.
    question:  for a vision-language model, which gets an HTML page beside each picture.
    shared:    under torchrun, share the images among the processes.
    check:     test each map, as in `explain`. By default a single image is checked.
    only:      "wrong" keeps the images whose prediction is not their label, and "right" the others.
    """
    model, alone, path = load(model), len(examples) == 1, Path(out).expanduser()
    dictionary = None if features is None else load_dictionary(features)
    settings = Settings(question, dictionary, layer, alone if check is None else check, batch_size, seed)
    painter = BatchExplainer(model, examples, targets, methods, settings, save_raw, only)
    if (painter.presenter.has_page or model.call.frames) and path.suffix.lower() == ".html":
        path = path.with_suffix(".png")
    pictures = picture_paths([(example.name, example.source) for example in examples], path)
    folder = make_folder(pictures[0].parent)

    # A single image has nothing to resume and takes no lock, so that several can be drawn into one folder at once.
    claim, key = (None, "explain") if alone else (folder, f"explain-{painter.key()}")
    with Run(claim, key, progress, model.device, shared) as run:
        pictures = run.group.broadcast(pictures)
        entries = painter.paint_all(run, pictures)
        gallery = Gallery(
            model=model.name,
            preprocess=str(model.preprocess),
            written=[Picture(**entry) for entry in entries if "picture" in entry],
            skipped=[Skipped(**entry) for entry in entries if "error" in entry],
            left_out=entries.count(LEFT_OUT),
            index=None if alone else run.group.broadcast(str(index_path(pictures))),
        )
        if gallery.index and run.group.is_main:
            write_text(Path(gallery.index), index_page(gallery))
    return gallery


class MethodInfo(NamedTuple):
    name: str
    summary: str
    default: bool
    why_not: str | None  # None if the method applies


def methods(model: ModelLike | None = None) -> list[MethodInfo]:
    """Every heatmap method; with a model, also why any of them is undefined for it.

    model: anything that `load` takes.
    """
    loaded = None if model is None else load(model)
    default = choose_method(loaded, None).name if loaded else DEFAULT
    return [
        MethodInfo(name, method.summary, name == default, method.undefined_for(loaded) if loaded else None)
        for name, method in METHODS.items()
    ]
