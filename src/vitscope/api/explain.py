"""`explain`: where did the model look? `methods`: which heatmap methods are there?"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, overload

import numpy as np
from torch import Tensor

from vitscope.api.dictionaries import FeaturesLike, load_dictionary
from vitscope.api.models import ModelLike, load
from vitscope.attribution.registry import DEFAULT, METHODS, MethodLike
from vitscope.data.aliases import DataLike, ImageLike
from vitscope.data.dataset import is_collection, read_data
from vitscope.data.example import Example
from vitscope.data.source import Data
from vitscope.errors import InputError
from vitscope.explanations.answer_explanation import AnswerExplanation
from vitscope.explanations.batch_explainer import BatchExplainer
from vitscope.explanations.config import ExplainConfig, GalleryConfig
from vitscope.explanations.explaining import explain_images
from vitscope.explanations.explanation import Explanation
from vitscope.explanations.gallery import Gallery
from vitscope.runs.records import Record
from vitscope.targets.resolving import TargetLike


@overload
def explain(
    model: ModelLike,
    image: ImageLike,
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
    image: ImageLike,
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
    image: ImageLike | DataLike,
    target: TargetLike | slice | Sequence[TargetLike] = None,
    method: MethodLike = None,
    *,
    layer: int | None = ExplainConfig.layer,
    batch_size: int = ExplainConfig.batch_size,
    seed: int = ExplainConfig.seed,
    progress: bool = True,
    prompt: str | None = ExplainConfig.prompt,
    answer: str | None = ExplainConfig.answer,
    tiles: bool = ExplainConfig.tiles,
    max_tokens: int = ExplainConfig.max_tokens,
    checkpoint: bool | None = ExplainConfig.checkpoint,
    features: FeaturesLike | None = None,
    check: bool | None = ExplainConfig.check,
) -> Explanation | list[Explanation]:
    """Make a heatmap of the pixels that led to a model's prediction.

    Args:
        model: Anything that `load` takes.
        image: A path, a URL, a PIL image or an array. A float tensor of shape (channels, H, W) is taken as already
            preprocessed, and so is (channels, frames, H, W) for a model of volumes or video. For several images, give
            a list, a batch in one tensor, or data such as a folder or a table.
        target: What to explain, by default the top class. It can be an index, a label or part of one, `Contrast(a, b)`
            or "a vs b", a text prompt for CLIP and SigLIP, or a function from the (1, outputs) tensor to one number.
            `Similar` explains the similarity to a second image, `InRegion` a segmentation or depth map, and `Detection`
            a detected object. For a vision-language model the default is the whole answer, and a target is words from
            the answer, a token's index or a slice of tokens. A list gives each image its own target, or explains one
            image for several targets.
        method: A name from `vitscope.methods()`, or an `LRP` recipe.
        layer: Map the relevance of the tokens after this block, counted from 0, instead of that of the pixels.
        batch_size: The number of images in each pass through the model.
        seed: The seed for methods and checks that draw at random.
        progress: Whether to show progress.
        prompt: What to ask a vision-language model about the image. Such a model needs a prompt.
        answer: Explain this answer instead of one that the model generates.
        tiles: False shows a vision-language model the photo as one tile, which is much faster.
        max_tokens: The maximum number of tokens to generate.
        checkpoint: Whether a vision-language model uses gradient checkpointing, which takes more time and less memory.
            By default it does if the pass would keep over 4 GB.
        features: The result of `train_features`, or its folder. A target such as "L6#123" then means that feature's
            activation, summed over the tokens.
        check: Test each heatmap by hiding its most relevant half, and other halves. This takes five more forward
            passes, and fills in `Explanation.check`. By default a single image is checked, and a list is not.

    Returns:
        An `Explanation`, or a list of them if there are several images or targets. For a vision-language model, each
        is an `AnswerExplanation`, which also has a heatmap for each word.

    Example:
        ```python
        explanation = vitscope.explain("google/vit-base-patch16-224", "photo.jpg")
        print(explanation.label, explanation.probability, explanation.relevance.shape)
        explanation.save("heatmap.png")
        ```
    """
    given = _read_sources(image, progress)
    loaded = load(model)
    is_batch = isinstance(given, Tensor | np.ndarray) and given.ndim == (5 if loaded.call.frames else 4)
    several_images = is_batch or isinstance(given, list | tuple)
    images = list(given) if several_images else [given]
    config = ExplainConfig(
        layer=layer,
        check=not several_images if check is None else check,
        batch_size=batch_size,
        seed=seed,
        prompt=prompt,
        answer=answer,
        tiles=tiles,
        max_tokens=max_tokens,
        checkpoint=checkpoint,
    )

    targets = _as_list(target)
    if targets is None:
        wanted = [target] * len(images)
    else:
        wanted = targets
        images = images if several_images else images * len(wanted)
    if len(wanted) != len(images):
        raise InputError(f"There are {len(images)} images and {len(wanted)} targets. Give one target, or one for each.")

    dictionary = None if features is None else load_dictionary(features)
    explanations = explain_images(loaded, images, wanted, method, dictionary, config, progress)
    return explanations if several_images or targets is not None else explanations[0]


def _read_sources(image: Any, progress: bool) -> Any:
    """Turn data such as a folder or a table into a list of images. One image, a list or a tensor stays as it is."""
    if is_collection(image) and not isinstance(image, list | tuple):
        return [example.fetch() for example in read_data(image, progress=progress)]
    return image.source if isinstance(image, Data) else image


def _as_list(target: Any) -> list[Any] | None:
    """None if this is a single target."""
    is_vector = isinstance(target, Tensor | np.ndarray) and target.ndim == 1
    return list(target) if is_vector or isinstance(target, list | tuple) else None


def explain_to_folder(
    model: ModelLike,
    examples: Sequence[Example],
    out: str | os.PathLike[str],
    config: GalleryConfig,
    *,
    targets: Sequence[TargetLike] = (None,),
    methods: Sequence[MethodLike] = (None,),
    features: FeaturesLike | None = None,
    progress: bool = True,
    shared: bool = False,
) -> Gallery:
    """What the command `explain` does: write one picture for each image, and an index page.

    Args:
        model: Anything that `load` takes.
        examples: The images, from `data.dataset.gather`.
        out: A folder, or for a single image the path of its picture. The picture of another image is replaced only if
            `out` names that file. A run that is stopped resumes.
        config: The command's options.
        targets: Each picture has a row for each of these.
        methods: Each picture has a column for each of these.
        features: As in `explain`.
        progress: Whether to show progress.
        shared: Under torchrun, share the images among the processes.

    Returns:
        What was written, and which images were skipped.
    """
    loaded = load(model)
    dictionary = None if features is None else load_dictionary(features)
    explainer = BatchExplainer(loaded, examples, targets, methods, dictionary, config)
    return explainer.write(Path(out).expanduser(), progress, shared)


@dataclass(frozen=True, eq=False)
class MethodInfo(Record):
    """One heatmap method.

    Attributes:
        name: The name to pass as `method`.
        summary: What the method is, in one line.
        default: Whether it is the default method.
        why_not: Why it does not apply to the given model. None if it applies, or if no model was given.
    """

    name: str
    summary: str = field()  # type: ignore[assignment]  # this JSON key takes the place of the method `summary`
    default: bool
    why_not: str | None

    def __post_init__(self) -> None:
        dict.update(self, {entry.name: getattr(self, entry.name) for entry in fields(self)})


def methods(model: ModelLike | None = None) -> list[MethodInfo]:
    """List the heatmap methods, and say which of them apply to a model.

    Args:
        model: Anything that `load` takes.

    Returns:
        An entry for each method, with its `name`, a one-line `summary`, whether it is the `default`, and in `why_not`
        the reason if it does not apply to the model.

    Example:
        ```python
        usable = [method.name for method in vitscope.methods("google/vit-base-patch16-224") if not method.why_not]
        ```
    """
    loaded = None if model is None else load(model)
    return [
        MethodInfo(name, method.summary, name == DEFAULT, method.undefined_for(loaded) if loaded else None)
        for name, method in METHODS.items()
    ]
