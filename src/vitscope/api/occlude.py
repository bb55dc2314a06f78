"""`occlude`: what happens to the scores when a part of the image is hidden?"""

from collections.abc import Iterable
from typing import Any

from vitscope.api.dictionaries import FeaturesLike, load_dictionary
from vitscope.api.models import ModelLike, load
from vitscope.attribution.registry import MethodLike
from vitscope.data.aliases import ImageLike
from vitscope.data.example import prepare
from vitscope.explanations.config import OccludeConfig
from vitscope.explanations.explaining import explain_images, targets_by_reader
from vitscope.explanations.explanation import Explanation
from vitscope.explanations.occluding import occlude_patches
from vitscope.explanations.occlusion import Occlusion
from vitscope.metrics.hiding import Reading
from vitscope.models.model import Model
from vitscope.runs.run import Out, Run
from vitscope.sparse.dictionary import Dictionary
from vitscope.targets.resolving import TargetLike
from vitscope.targets.viewers import viewer_of
from vitscope.vlm.question import NO_QUESTION, Question


def occlude(
    model: ModelLike,
    image: ImageLike,
    target: TargetLike | slice = None,
    method: MethodLike | Explanation = None,
    out: Out = None,
    *,
    patches: str | Iterable[int] | None = OccludeConfig.patches,
    top: int | None = OccludeConfig.top,
    donor: ImageLike | None = None,
    steps: int | None = OccludeConfig.steps,
    features: FeaturesLike | None = None,
    prompt: str | None = OccludeConfig.prompt,
    answer: str | None = OccludeConfig.answer,
    tiles: bool = OccludeConfig.tiles,
    max_tokens: int = OccludeConfig.max_tokens,
    batch_size: int = OccludeConfig.batch_size,
    seed: int = OccludeConfig.seed,
    progress: bool = True,
) -> Occlusion:
    """Hide patches of an image, or take them from a donor image, and compare the model's scores before and after.

    Args:
        model: Anything that `load` takes.
        image: One image, as in `explain`.
        target: Any target that `explain` takes. By default it is the top class of the unchanged image.
        method: The method whose heatmap ranks the patches for `top` and `steps`. You can also pass an `Explanation` of
            this image and target, so that the heatmap is not computed again.
        out: A folder for occlusion.json and occlusion.png.
        patches: The patches to change, counted row by row from 0, as numbers or as text such as "3-7,12".
        top: Instead of `patches`, change this many of the most relevant patches.
        donor: An image that supplies the changed patches, from the same positions. Without one, they are filled with
            the ImageNet mean colour.
        steps: Also record the score in this many steps, hiding the most relevant patches first and the least relevant
            first.
        features: A folder of features, so that the target can be a feature.
        prompt: What to ask a vision-language model. Its answer for the unchanged image is held fixed.
        answer: Score this answer instead of one that the model generates.
        tiles: False shows a vision-language model the photo as one tile.
        max_tokens: The maximum number of tokens to generate.
        batch_size: The number of images in each pass through the model.
        seed: The seed for methods that draw at random, and for ties between patches.
        progress: Whether to show progress.

    Returns:
        The scores of the target and of the top classes, before and after, and with `steps` the two curves.

    Example:
        ```python
        result = vitscope.occlude("google/vit-base-patch16-224", "photo.jpg", top=10)
        before, after = result.target.scores
        print(f"Hiding patches {result.patches} moved the score from {before:.2f} to {after:.2f}")
        ```
    """
    config = OccludeConfig(
        patches=patches,
        top=top,
        steps=steps,
        prompt=prompt,
        answer=answer,
        tiles=tiles,
        max_tokens=max_tokens,
        batch_size=batch_size,
        seed=seed,
    )
    loaded = load(model)
    dictionary = None if features is None else load_dictionary(features)
    reading = read_target(loaded, image, target, dictionary, config.question)

    def make_heatmap() -> Explanation:
        if isinstance(method, Explanation):
            return method
        return explain_images(loaded, [image], [target], method, dictionary, config, progress)[0]

    with Run(out, "occlude", progress, reads=[image, donor]) as run:
        result = occlude_patches(loaded.name, reading, make_heatmap, donor, config, progress)
        run.save(result)
    return result


def read_target(
    model: Model,
    image: ImageLike,
    target: TargetLike | slice,
    features: Dictionary[Any] | None,
    question: Question = NO_QUESTION,
) -> Reading:
    """Run the model once on one image, and fix the target from its outputs. The arguments are as in `explain`."""
    ((reader, targets),) = targets_by_reader(model, [target], features, question).items()
    view = viewer_of(reader).view(prepare(image, reader.preprocess), question)
    return Reading.of(view, targets[0])
